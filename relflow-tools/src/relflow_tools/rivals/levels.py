"""Nested records as flat arrays: for the records, and for each list, its items' numbers and labels."""

from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

import relflow as rf
from relflow_data.column_names import is_text
from relflow_data.nested_paths import Indices, owners, unnest, values_at

Numbers: TypeAlias = NDArray[np.float64]
Flags: TypeAlias = NDArray[np.bool_]
#: The names from a record down to some values. A step into a list has none.
Place: TypeAlias = tuple[str, ...]

_DAY = 86_400
_TICKS = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
#: A list of numbers that always has one length is a vector, whose places each mean something.
_LONGEST_VECTOR = 1_024
#: A map's commonest keys become columns.
_MAP_KEYS = 100


def plain(values: pa.Array) -> pa.Array:
    if isinstance(values, pa.ExtensionArray):
        return plain(values.storage)
    return plain(values.dictionary_decode()) if pa.types.is_dictionary(values.type) else values


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_nested(kind) and (hasattr(kind, "value_type") or pa.types.is_map(kind)))


def is_number(kind: pa.DataType) -> bool:
    return any(test(kind) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal))


def as_text(values: pa.Array) -> pa.Array:
    """Labels are compared as text, so that 7 from one file is "7" from another."""
    values = plain(values)
    if pa.types.is_floating(values.type):
        # Adding zero turns -0.0, whose text differs, into 0.0.
        values = pa.array(values.to_numpy(zero_copy_only=False) + 0.0, from_pandas=True)
    # Bytes need not be UTF-8, and are only ever compared.
    return values.cast(options=pc.CastOptions(pa.large_string(), allow_invalid_utf8=True))


def as_numbers(values: pa.Array) -> Numbers:
    """Times are in seconds. What is null or not finite is NaN."""
    values = plain(values)
    if pa.types.is_date(values.type):
        values = values.cast(pa.timestamp("ms"))
    ticks = _TICKS[values.type.unit] if hasattr(values.type, "unit") else None
    if ticks:
        values = values.view(pa.int64() if values.type.bit_width == 64 else pa.int32())
    numbers = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False) / (ticks or 1)
    return np.where(np.isfinite(numbers), numbers, np.nan)


@dataclass(frozen=True)
class Labels:
    """`codes` index `values`, which training's commonest lead. It met the first `known`. A null is -1."""

    codes: Indices
    values: pa.Array
    known: int

    @classmethod
    def of(cls, texts: pa.Array, trained: Flags) -> "Labels":
        encoded = pc.dictionary_encode(texts)
        codes = encoded.indices.fill_null(-1).to_numpy().astype(np.int64)
        counts = np.bincount(codes[trained & (codes >= 0)], minlength=len(encoded.dictionary))
        order = np.argsort(-counts, kind="stable")
        return cls(np.append(np.argsort(order), -1)[codes], encoded.dictionary.take(order), int((counts > 0).sum()))

    def among(self, values: pa.Array) -> Indices:
        """The codes as places in other `values`, or -1."""
        places = pc.index_in(self.values, values).fill_null(-1).to_numpy()
        return np.append(places, -1).astype(np.int64)[self.codes]


@dataclass
class Level:
    """The records, or the items of one list. `owner` is each one's parent, and `record` its record."""

    place: Place
    owner: Indices
    record: Indices
    trained: Flags
    numbers: dict[Place, Numbers] = field(default_factory=dict)
    labels: dict[Place, Labels] = field(default_factory=dict)
    lists: list["Level"] = field(default_factory=list)
    #: The columns here that gave numbers or labels.
    columns: list[Place] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.owner)

    @property
    def back(self) -> Indices:
        """How many items follow each in its list."""
        return np.cumsum(np.bincount(self.owner))[self.owner] - 1 - np.arange(len(self))

    def age(self, ages: Collection[Place]) -> Place | None:
        """The numbers that say how long ago each item was, by the records' roles or else by a name like `days_ago`."""
        named = [place for place in self.numbers if place in ages]
        return next(iter(named or (place for place in self.numbers if place[-1].endswith("_ago"))), None)

    def chains(self) -> Iterator[tuple["Level", ...]]:
        """Each list beneath this level, after the lists that it is in."""
        for each in self.lists:
            yield (each,)
            yield from ((each, *rest) for rest in each.chains())

    def all_columns(self) -> list[Place]:
        return [*self.columns, *(place for each in self.lists for place in each.all_columns())]


@dataclass(frozen=True)
class Layout:
    """How to read the columns.

    Attributes:
        banned: Those to leave out.
        orders: For some lists, the member that sorts them, and whether it descends.
        labelled: Those that hold labels, even if they look like numbers.
    """

    banned: Container[Place] = ()
    orders: Mapping[Place, tuple[Place, bool]] = field(default_factory=dict)
    labelled: Container[Place] = ()


def flattened(tables: Sequence[pa.Table], layout: Layout) -> Level:
    """The tables' records, one after another, in the columns that all have. Only the first table is training's."""
    rows = np.arange(sum(map(len, tables)))
    root = Level((), rows, rows, rows < len(tables[0]))
    for name in tables[0].column_names:
        if (name,) not in layout.banned and all(name in table.column_names for table in tables):
            _add(root, (name,), [table[name].combine_chunks() for table in tables], layout)
    return root


def _add(level: Level, place: Place, parts: Sequence[pa.Array], layout: Layout) -> None:
    parts = [plain(part) for part in parts]
    kind = parts[0].type
    if place in layout.banned or pa.types.is_null(kind):
        return
    parts = [pa.nulls(len(part), kind) if part.null_count == len(part) else part for part in parts]
    try:
        if any(_shape(part.type) != _shape(kind) for part in parts):
            raise pa.ArrowInvalid("they are nested differently")
        if pa.types.is_struct(kind):
            for name in (name for name in kind.names if all(name in part.type.names for part in parts)):
                _add(level, (*place, name), [pc.struct_field(part, [name]) for part in parts], layout)
        elif pa.types.is_map(kind):
            keys = pc.value_counts(unnest(parts[0])[0].field(0)).sort("descending", by="counts").field("values")
            for key in keys[:_MAP_KEYS]:
                _add(level, (*place, str(key)), [pc.map_lookup(part, key, "last") for part in parts], layout)
        elif is_list(kind):
            _add_list(level, place, parts, layout)
        else:
            _add_values(level, place, parts, labelled=place in layout.labelled and is_number(kind))
    except pa.ArrowException as error:
        raise rf.DataError(
            f"{'/'.join(place)} cannot be read alike in the training rows and the others, where it is "
            f"{' and '.join(dict.fromkeys(str(part.type) for part in parts))} ({error}). Give it one type in all."
        ) from error


def _shape(kind: pa.DataType) -> tuple[bool, bool, bool]:
    return pa.types.is_struct(kind), pa.types.is_map(kind), is_list(kind)


def _add_list(level: Level, place: Place, parts: Sequence[pa.Array], layout: Layout) -> None:
    items, sizes = zip(*map(unnest, parts), strict=True)
    if place in layout.orders:
        items = tuple(_sorted(each, size, *layout.orders[place]) for each, size in zip(items, sizes, strict=True))
    owner, lengths = owners(np.concatenate(sizes)), np.unique(sizes[0][sizes[0] > 0])
    inner = Level(place, owner, level.record[owner], level.trained[owner])
    _add(inner, place, items, layout)
    if place in inner.numbers and len(lengths) == 1 and lengths[0] <= _LONGEST_VECTOR:
        back = inner.back
        vectors = np.full((lengths[0], len(level)), np.nan)
        within = back < lengths[0]
        vectors[back[within], owner[within]] = inner.numbers[place][within]
        level.numbers |= {(*place, str(at)): each for at, each in enumerate(vectors[::-1])}
    # A list of nothing but answers may tell them by its length.
    if inner.columns or inner.lists:
        level.lists.append(inner)


def _sorted(items: pa.Array, sizes: Indices, member: Place, descending: bool) -> pa.Array:
    keys = pa.table({"owner": owners(sizes), "key": plain(values_at(items, member))})
    way = "descending" if descending else "ascending"
    return items.take(pc.sort_indices(keys, [("owner", "ascending"), ("key", way)]))


def _add_values(level: Level, place: Place, parts: Sequence[pa.Array], *, labelled: bool) -> None:
    kind = parts[0].type
    if pa.types.is_date(kind) or pa.types.is_timestamp(kind):
        times = pa.concat_arrays([part.cast(kind, safe=False) for part in parts])
        if getattr(kind, "tz", None):
            times = pc.local_timestamp(times)
        seconds = as_numbers(times)
        level.numbers[place] = seconds / _DAY
        level.numbers[*place, "weekday"] = as_numbers(pc.day_of_week(times))
        level.numbers[*place, "month"] = as_numbers(pc.month(times))
        level.numbers[*place, "time"] = seconds % _DAY
    elif not labelled and (is_number(kind) or pa.types.is_boolean(kind) or pa.types.is_temporal(kind)):
        alike = (part.cast(kind) if is_text(part.type) and not is_number(kind) else part for part in parts)
        level.numbers[place] = np.concatenate([as_numbers(part) for part in alike])
    else:
        level.labels[place] = Labels.of(pa.concat_arrays([as_text(part) for part in parts]), level.trained)
    level.columns.append(place)

"""Arrow's values, as columns and as predictions. Only this module imports pyarrow."""

import base64
import functools
import re
from collections import Counter
from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from relflow_scoring.columns import (
    PER_SECOND,
    AbsentError,
    Column,
    Flags,
    Indices,
    Numbers,
    UnfitError,
    kind_named,
    ranks_within,
)
from relflow_scoring.errors import DataError
from relflow_scoring.members import Scalar
from relflow_scoring.vocabularies import Vocabulary

#: Longer than the start of any type's name that tells its kind.
_NAME_START = 20


class Arrow(Column):
    """The values of `source` at `index`, where -1 is null. Lists and structs are never copied."""

    __slots__ = ("index", "source")

    def __init__(self, source: pa.Array, index: Indices | None = None) -> None:
        self.source, self.index = _decoded(source, index)
        self.kind = _kind(self.source.type)
        if self.kind not in ("dict", "list", "map"):
            self.source, self.index = _single(self._taken()), None
            self.kind = _kind(self.source.type)

    def _taken(self) -> pa.Array:
        return self.source if self.index is None else self.source.take(_indices(self.index))

    def _places(self) -> Indices:
        return np.arange(len(self.source)) if self.index is None else self.index

    def __len__(self) -> int:
        return len(self.source if self.index is None else self.index)

    def type_name(self) -> str:
        return str(self.source.type)

    def value(self, index: int) -> Any:
        scalar = self.source[int(self._places()[index])]
        try:
            return scalar.as_py()
        except (OverflowError, ValueError):
            return getattr(scalar, "value", None)

    def missing(self) -> Flags | None:
        if self.kind == "float":
            missing = np.isnan(self.source.to_numpy(zero_copy_only=False))
        elif self.index is None:
            return _flags(self.source.is_null()) if self.source.null_count else None
        elif self.source.null_count:
            missing = ~_flags(self.source.is_valid().take(_indices(self.index)))
        else:
            missing = self.index < 0
        return missing if missing.any() else None

    def take(self, index: Indices) -> Column:
        return Arrow(self.source, index if self.index is None else self.index[index])

    def nulls(self) -> Column:
        return Arrow(pa.nulls(len(self)))

    def member(self, key: str | int) -> Column:
        if self.kind == "map":
            try:
                return Arrow(pc.map_lookup(self._taken(), pa.scalar(key, self.source.type.key_type), "last"))
            except (pa.ArrowException, OverflowError):
                raise AbsentError([str(self.source.type.key_type)]) from None
        found = self.source.type.get_all_field_indices(str(key))
        if len(found) != 1:
            raise AbsentError(self.source.type.names)
        missing = self.missing() if self.source.null_count else None
        return Arrow(
            self.source.field(found[0]), self.index if missing is None else np.where(missing, -1, self._places())
        )

    def items(self) -> tuple[Column, Indices]:
        lists, index, missing = self.source, self._places(), self.missing()
        if self.kind not in ("list", "map") or not len(lists):
            values = pa.nulls(0, lists.type.value_type) if self.kind == "list" else pa.nulls(0)
            return Arrow(values), np.full(len(index), -1)
        if pa.types.is_fixed_size_list(lists.type):
            starts, sizes = (index + lists.offset) * lists.type.list_size, np.full(len(index), lists.type.list_size)
        else:
            offsets = lists.offsets.to_numpy()
            starts = offsets[index].astype(np.int64)
            sizes = (
                lists.sizes.to_numpy()[index].astype(np.int64)
                if hasattr(lists, "sizes")
                else offsets[index + 1] - starts
            )
        sizes = sizes if missing is None else np.where(missing, -1, sizes)
        counts, values = np.maximum(sizes, 0), lists.values
        if self.kind == "map":
            values = pa.StructArray.from_arrays(values.flatten(), ["key", "value"])
        return Arrow(values, starts.repeat(counts) + ranks_within(counts)), sizes

    def numbers(self) -> Numbers:
        if self.kind == "timedelta":
            return np.asarray(self.source.cast(pa.int64()).to_numpy() / float(PER_SECOND[self.source.type.unit]))
        values = self.source.cast(pa.float64(), safe=False) if self.kind == "Decimal" else self.source
        return np.asarray(values.to_numpy(zero_copy_only=False), np.float64)

    def whole(self) -> tuple[Column, Flags]:
        numbers = self.source.to_numpy()
        exact = (numbers == np.floor(numbers)) & (np.abs(numbers) < 2.0 ** (np.finfo(numbers.dtype).nmant + 1))
        return Arrow(pa.array(np.where(exact, numbers, 0).astype(np.int64))), exact

    def distinct(self) -> tuple[Sequence[Any], Indices | None]:
        encoded = self.source.dictionary_encode()
        labels = encoded.dictionary
        # to_pylist makes an Arrow scalar of each on the way.
        found = labels.to_numpy(zero_copy_only=False).tolist() if self.kind in ("str", "int") else labels.to_pylist()
        return found, encoded.indices.to_numpy().astype(np.int64)

    def ranks(self) -> NDArray[Any] | None:
        if self.kind in ("list", "dict", "map", "other"):
            return None
        if self.kind in ("datetime", "timedelta"):
            return np.asarray(self.source.cast(pa.int64()))
        if self.kind in ("int", "float"):
            return np.asarray(self.source)
        return np.asarray(pc.rank(self.source, tiebreaker="dense"), np.int64)

    def octets(self) -> tuple[NDArray[np.uint8], Indices]:
        spelled = (self.source.cast(pa.large_string()) if self.kind == "int" else self.source).cast(pa.large_binary())
        _, offsets, data = spelled.buffers()
        ends = np.frombuffer(offsets, np.int64, len(spelled) + 1, 8 * spelled.offset)
        return np.frombuffer(data or b"", np.uint8)[ends[0] : ends[-1]], np.diff(ends)

    def ticks(self) -> tuple[Indices, int, bool]:
        times = self.source
        if self.kind == "date":
            times = times.cast(pa.timestamp("s" if pa.types.is_date32(times.type) else "ms"))
        return times.cast(pa.int64()).to_numpy(), PER_SECOND[times.type.unit], times.type.tz is not None

    def matches(self, pattern: str) -> Flags:
        return _flags(pc.match_substring_regex(self.source, pattern))

    def parsed(self, zoned: bool) -> Indices:
        text = pc.replace_substring_regex(self.source, r"(\.\d{6})\d+", r"\1")
        datatype = pa.timestamp("us", "UTC" if zoned else None)
        try:
            return np.asarray(text.cast(datatype).cast(pa.int64()))
        except pa.ArrowInvalid:
            # Arrow does not say which value failed, so halve until one is left.
            start, stop = 0, len(text)
            while stop - start > 1:
                middle = (start + stop) // 2
                try:
                    text[start:middle].cast(datatype)
                    start = middle
                except pa.ArrowInvalid:
                    stop = middle
            raise UnfitError(start, self.value(start), "") from None

    def to_utc(self, micros: Indices, zone: str) -> Indices:
        clock = pa.array(micros, pa.timestamp("us"))
        return np.asarray(pc.assume_timezone(clock, zone, ambiguous="earliest", nonexistent="latest").cast(pa.int64()))

    def to_clock(self, micros: Indices, zone: str) -> Indices:
        return np.asarray(pc.local_timestamp(pa.array(micros, pa.timestamp("us", zone))).cast(pa.int64()))


_KINDS: dict[int, str] = {}


def _kind(datatype: pa.DataType) -> str:
    if datatype.id not in _KINDS:
        _KINDS[datatype.id] = kind_named(str(datatype)[:_NAME_START])
    return _KINDS[datatype.id]


def _flags(array: pa.Array) -> Flags:
    return np.asarray((array.fill_null(False) if array.null_count else array).to_numpy(zero_copy_only=False))


def _indices(index: Indices) -> pa.Array:
    return pa.array(index, mask=index < 0) if index.min(initial=0) < 0 else pa.array(index)


def _decoded(array: pa.Array, index: Indices | None) -> tuple[pa.Array, Indices | None]:
    """The same values, in an array that is no dictionary, run or extension."""
    if isinstance(array, pa.DictionaryArray):
        codes = array.indices if index is None else array.indices.take(_indices(index))
        return _decoded(array.dictionary, codes.cast(pa.int64()).fill_null(-1).to_numpy())
    if isinstance(array, pa.RunEndEncodedArray):
        index = np.arange(len(array)) if index is None else index
        runs = np.searchsorted(array.run_ends.to_numpy(), array.offset + index, side="right")
        return _decoded(array.values, np.where(index < 0, -1, runs))
    # A pandas period is stored as an ordinal that depends on its frequency, and would be misread as a number.
    if isinstance(array, pa.ExtensionArray) and array.type.extension_name != "pandas.period":
        return _decoded(array.storage, index)
    if isinstance(array, pa.StringViewArray | pa.BinaryViewArray):
        return array.cast(pa.large_string() if isinstance(array, pa.StringViewArray) else pa.large_binary()), index
    return array, index


def _single(array: pa.Array) -> pa.Array:
    """Single values in a type that Arrow's kernels take."""
    datatype = array.type
    if isinstance(array, pa.HalfFloatArray):
        return array.cast(pa.float32())
    if isinstance(array, pa.Decimal32Array | pa.Decimal64Array):
        return array.cast(pa.decimal128(datatype.precision, datatype.scale))
    return _promoted(array) if isinstance(array, pa.UnionArray) and len(array) else array


def _promoted(union: pa.Array) -> pa.Array:
    """A union of numbers as one type, if that changes no value."""
    # `type_codes` and `offsets` ignore a slice's start, and take() gives an array without one.
    union = union.take(np.arange(len(union)))
    members = [union.field(number) for number in range(union.type.num_fields)]
    within = union.offsets.to_numpy() if union.type.mode == "dense" else np.arange(len(union))
    chosen = [np.flatnonzero(union.type_codes.to_numpy() == code) for code in union.type.type_codes]
    try:
        schemas = [pa.schema({"value": member.type}) for member in members]
        common = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        common = pa.float64() if pa.types.is_floating(common) else common
        parts = [member.take(within[at]).cast(common) for member, at in zip(members, chosen, strict=True)]
    except pa.ArrowException:
        return union
    return pa.concat_arrays(parts).take(np.argsort(np.concatenate(chosen)))


def table_of(data: Any, wanted: Container[str]) -> pa.Table:
    """The `wanted` columns. Any other is never converted, and stays as nulls so that an error can offer its name."""
    names, given = None, type(data).__name__
    if isinstance(data, pa.Table | pa.RecordBatch):
        data = pa.table(data) if isinstance(data, pa.RecordBatch) else data
    elif hasattr(data, "columns") and not hasattr(data, "fetchall"):  # A frame, and not a database's relation.
        pandas = hasattr(data, "reset_index")
        if pandas and (index := [name for name in data.index.names if name in wanted and name not in data.columns]):
            data = data.reset_index(index)
        names = list(map(str, data.columns))
        if kept := [name for name in dict.fromkeys(data.columns) if str(name) in wanted]:
            data = data[kept]
        data = data.reset_index(drop=True) if pandas else data
    try:
        table = data if isinstance(data, pa.Table) else pa.RecordBatchReader.from_stream(data).read_all()
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise DataError(
            f"The {given} cannot be converted to Arrow: {error}. Give each column one type and one name."
        ) from error
    for name, count in Counter(names := names or table.column_names).items():
        if count > 1 and name in wanted:
            raise DataError(f"The data has {count} columns called {name!r}. Rename or drop all but one.")
    return pa.table({name: table[name] if name in wanted else pa.nulls(len(table)) for name in names})


def records_of(table: pa.Table) -> Column:
    """A slice of a table, as one column of structs."""
    if not table.num_columns:
        return Arrow(pa.array([{}] * len(table), pa.struct([])) if len(table) else pa.nulls(0))
    columns = [each.chunk(0) if each.num_chunks == 1 else each.combine_chunks() for each in table.columns]
    return Arrow(pa.StructArray.from_arrays(columns, table.column_names))


def schema_of(stored: str) -> pa.Schema:
    """Raises ValueError if it is not a schema."""
    try:
        return pa.ipc.read_schema(pa.py_buffer(base64.urlsafe_b64decode(stored)))
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"a schema cannot be read ({error})") from error


def joined(parts: list[pa.Array], schema: pa.Schema) -> pa.Table:
    """The runs' predictions as one table. Raises ValueError if they do not fit the schema."""
    try:
        table = pa.Table.from_struct_array(pa.chunked_array(parts)).combine_chunks()
        return table if table.schema == schema else table.cast(schema)
    except pa.ArrowException as error:
        raise ValueError(f"its outputs do not fit their schema ({error})") from error


@functools.cache
def _type_named(name: str) -> pa.DataType:
    if sized := re.fullmatch(r"(decimal\d+|fixed_size_binary)[(\[](\d+)(, (-?\d+))?[)\]]", name):
        if sized[4] is None:
            return pa.binary(int(sized[2]))
        return (pa.decimal256 if sized[1] == "decimal256" else pa.decimal128)(int(sized[2]), int(sized[4]))
    return pa.type_for_alias(name)


class Builder:
    """Makes each column of a prediction as an Arrow array."""

    def __init__(self) -> None:
        self._labels: dict[Vocabulary, pa.Array] = {}

    def nulls(self, count: int, member: Scalar) -> pa.Array:
        return pa.nulls(count)

    def values(self, values: NDArray[Any]) -> pa.Array:
        return pa.array(values)

    def durations(self, ticks: Indices, unit: str) -> pa.Array:
        return pa.array(ticks, pa.duration(unit))

    def labels(self, slots: Indices, vocabulary: Vocabulary, unknown: Sequence[Any]) -> pa.Array:
        if vocabulary not in self._labels:
            self._labels[vocabulary] = pa.array(vocabulary.labels, _type_named(vocabulary.type))
        known, new = self._labels[vocabulary], slots < -1
        if not new.any():
            return known.take(_indices(slots))
        named, places = np.unique(-2 - slots[new], return_inverse=True)
        try:
            added = pa.array([unknown[at] for at in named.tolist()], known.type)
        except (pa.ArrowException, OverflowError) as error:
            raise DataError(
                f"A label that the data holds does not fit {known.type}, the type that its vocabulary learned "
                f"({error}). Train on a column of a wider type."
            ) from error
        slots = slots.copy()
        slots[new] = len(known) + places
        return pa.concat_arrays([known, added]).take(_indices(slots))

    def vectors(self, items: pa.Array, count: int, width: int) -> pa.Array:
        return pa.FixedSizeListArray.from_arrays(items, width)

    def structs(self, members: dict[str, pa.Array], count: int) -> pa.Array:
        if not members:
            return pa.array([{}] * count, pa.struct([]))
        return pa.StructArray.from_arrays(list(members.values()), list(members))

    def table(self, rows: NDArray[Any], names: Sequence[str]) -> pa.Array:
        return pa.StructArray.from_arrays(list(np.ascontiguousarray(rows.T)), list(names))

    def take(self, items: pa.Array, index: Indices) -> pa.Array:
        return items.take(_indices(index))

    def lists(self, items: pa.Array, sizes: Indices) -> pa.Array:
        offsets = np.concatenate([[0], np.maximum(sizes, 0).cumsum()])
        return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items, mask=pa.array(sizes < 0))

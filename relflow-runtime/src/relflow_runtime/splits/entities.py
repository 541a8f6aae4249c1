"""Finds, from the values alone, the rows that are about one thing: one customer, or copies of one row."""

import contextlib
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from relflow.arrow.hashing import Hashes, hashes
from relflow.arrow.layouts import Indices, stored
from relflow.errors import DataError
from relflow.random_draws import scramble
from relflow_data.source import Source
from relflow_runtime.splits.in_memory import Rows
from relflow_runtime.splits.streamed import Split, Stream, sample

#: With fewer values than this, a column is a plain category, and a tenth of them would be too few to judge by.
_FEWEST_ENTITIES = 20
#: An input with more rows than this for each value is worth learning by value, as a shop or a product is.
_MOST_ROWS_EACH = 20
#: One column fixes another if rows that share it differ in the other at most this often, relative to chance.
_EXCEPTIONS = 0.05
#: That is judged only where chance would have made at least this many pairs of rows differ.
_FEWEST_PAIRS = 10
#: Equal rows are copies if they are this many times as common as independent columns would make them.
_BEYOND_CHANCE = 10
#: Text of more bytes than this is no label.
_LONGEST_LABEL = 32
_MOST_PAIRS, _MOST_CANDIDATES, _ROWS_AT_ONCE = 2_000, 50, 4_096


@dataclass(frozen=True, eq=False)
class Groups:
    numbers: Indices  # (rows,) the same for rows that stay together
    description: str


@dataclass(frozen=True, eq=False)
class _Column:
    """A column of the sample, in a random order."""

    name: str
    kind: pa.DataType
    values: Hashes
    chance: float  # that two rows have the same value
    pairs: tuple[Indices, Indices]  # some pairs of rows that do, other than null
    label: bool  # whether it holds short, discrete values

    @classmethod
    def of(cls, name: str, array: pa.Array) -> Self:
        label = _may_identify(array.type) and not pa.types.is_floating(array.type)
        label = label and array.nbytes <= (_LONGEST_LABEL + 8) * len(array)
        values = hashes(array)[np.argsort(scramble(np.arange(len(array))))]
        order = np.argsort(values, kind="stable")
        same = np.flatnonzero((values[order[1:]] == values[order[:-1]]) & (values[order[1:]] != 0))
        same = same[:: len(same) // _MOST_PAIRS + 1]
        return cls(name, array.type, values, _chance(values), (order[same], order[same + 1]), label)

    def fixes(self, other: "_Column") -> bool:
        first, second = self.pairs
        expected = len(first) * (1 - other.chance)
        differing = int(np.count_nonzero(other.values[first] != other.values[second]))
        return other is not self and expected >= _FEWEST_PAIRS and differing <= _EXCEPTIONS * expected


def groups_of(data: Source, rows: Split, read: Container[str], answers: Container[str]) -> Groups | None:
    """The entities of `rows`, or else their copies, if they have any. They are the `read` columns of `data`."""
    if len(rows) <= _FEWEST_ENTITIES:
        return None
    unread = _unread(data, rows, [name for name in rows.names if name not in read])
    drawn = sample(rows)
    columns = [_Column.of(name, drawn.column(name)) for name in rows.names if name in read]
    inputs = [each for each in columns if each.name not in answers and each.chance < 1]
    targets = [each for each in columns if each.name in answers]
    others = [each for part, names in unread for each in _sampled(part, names, drawn.numbers)]
    if key := _entity(others, inputs, targets, len(rows)):
        holder = next((part for part, names in unread if key.name in names), rows)
        return Groups(_numbered(holder, [key.name]), f"keeping together the rows of each {key.name!r}")
    if _has_copies(inputs):
        return Groups(_numbered(rows, [each.name for each in inputs]), "keeping together rows with the same inputs")
    return None


def _entity(others: list[_Column], inputs: list[_Column], targets: list[_Column], rows: int) -> _Column | None:
    """The column that best passes for an entity's id: it has many values, they repeat, and they fix other columns."""
    ranked: list[tuple[tuple[bool, int], _Column]] = []
    candidates = [each for each in (*others, *inputs) if _may_identify(each.kind) and _among_valued(each)]
    for key in candidates[:_MOST_CANDIDATES]:
        fixed = [each for each in inputs if key.fixes(each)]
        # A code and its name are one column.
        synonyms = [each for each in fixed if each.label and each.fixes(key)]
        traits, answered = len(fixed) - len(synonyms), any(map(key.fixes, targets))
        if key in inputs or synonyms:
            # Holding out whole values of an input hides what the model learns of each, so it takes more evidence.
            few_rows = _among_valued(key) * rows <= _MOST_ROWS_EACH
            passes = traits + answered >= 2 if few_rows else answered and traits >= 2
        else:
            passes = traits + answered >= 1
        if passes:
            ranked.append(((answered, traits), key))
    if not ranked:
        return None
    best = max(ranked, key=lambda each: each[0])[1]
    # Orders lie within customers, so holding out customers keeps both together.
    return max((key for _, key in ranked if key is best or best.fixes(key)), key=lambda key: key.chance)


def _among_valued(column: _Column) -> float:
    """The chance that two rows with a value have the same, or 0 if the values are too few for an id."""
    chance = _chance(column.values[column.values != 0])
    return chance if chance * _FEWEST_ENTITIES <= 1 else 0.0


def _has_copies(inputs: Sequence[_Column]) -> bool:
    """Whether equal rows are copies. With a few plain categories they are separate cases that happen to be alike."""
    if not inputs:
        return False
    whole = _combined(each.values for each in inputs)
    distinct = len(np.unique(whole))
    if not max(_FEWEST_ENTITIES, len(whole) / _MOST_ROWS_EACH) <= distinct < len(whole):
        return False
    # A single column of amounts or lists shows nothing of how often its values would meet by chance.
    if sum(not (each.label or pa.types.is_boolean(each.kind)) for each in inputs) == 1:
        return True
    return bool(_chance(whole) > _BEYOND_CHANCE * np.prod([each.chance for each in inputs]))


def _chance(values: Hashes) -> float:
    counts = np.unique(values, return_counts=True)[1]
    return float(counts @ (counts - 1)) / max(len(values) * (len(values) - 1), 1)


def _combined(columns: Iterable[Hashes]) -> Hashes:
    first, *rest = columns
    for column in rest:
        first = scramble(first) ^ column
    return first


def _may_identify(kind: pa.DataType) -> bool:
    return not (kind.num_fields or pa.types.is_temporal(kind) or pa.types.is_boolean(kind) or pa.types.is_null(kind))


def _unread(data: Source, rows: Split, names: list[str]) -> list[tuple[Split, list[str]]]:
    """The columns that the model does not read, which is where an id usually is. One that cannot be read is no id."""
    if not names:
        return []
    with contextlib.suppress(DataError):
        if (scan := data.select(()).scan) is None:
            again = Rows.read(data, set(names))
            return [(again, names)] if len(again) == len(rows) else []  # Some sources can be read only once.
        names = [name for name in names if _may_identify(stored(pa.nulls(0, scan.schema.field(name).type)).type)]
        scan = data.select(set(names)).scan
        return [(Stream(scan, 0), names)] if names and scan is not None else []
    half = len(names) // 2
    return [*_unread(data, rows, names[:half]), *_unread(data, rows, names[half:])] if half else []


def _sampled(part: Split, names: list[str], numbers: Indices) -> list[_Column]:
    chosen = np.zeros(len(part), dtype=np.bool_)
    chosen[numbers] = True
    drawn = part.only(chosen)
    columns: dict[str, list[pa.Array]] = {name: [] for name in names}
    with contextlib.suppress(DataError):
        for batch in drawn.dealt(_ROWS_AT_ONCE):
            for field in batch.fields:
                if field.name in columns and _may_identify(field.type):
                    # An id is short. Long text is let go at once, so that it takes no memory.
                    if (array := batch.column(field.name)).nbytes > 4 * _LONGEST_LABEL * len(array):
                        del columns[field.name]
                    else:
                        columns[field.name].append(array)
        return [_Column.of(name, pa.concat_arrays(arrays)) for name, arrays in columns.items() if arrays]
    return []


def _numbered(rows: Split, names: list[str]) -> Indices:
    """A number for each value of the columns together. A row whose id is null stands alone."""
    parts = rows.dealt(_ROWS_AT_ONCE)
    keys = np.concatenate([_combined(hashes(part.column(name)) for name in names) for part in parts])
    keys[keys == 0] = scramble(np.flatnonzero(keys == 0), seed=1)
    return np.unique(keys, return_inverse=True)[1]

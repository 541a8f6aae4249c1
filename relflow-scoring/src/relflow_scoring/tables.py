"""Arrow tables in, and Arrow tables of predictions out. Only this module and `arrow_columns` import pyarrow."""

import base64
import functools
import re
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from relflow_scoring.arrow_columns import Arrow, nullable
from relflow_scoring.columns import Column, Indices
from relflow_scoring.errors import DataError
from relflow_scoring.levels import Level
from relflow_scoring.outputs import Scalar
from relflow_scoring.vocabularies import Vocabulary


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


def shown(levels: list[Level]) -> Iterator[tuple[str, pa.Array]]:
    """By address, the lengths of each list, and the values of each leaf that are neither dropped nor hidden."""
    for level in levels:
        if level.branch.length and not level.branch.always_hidden:
            yield level.branch.address, pa.array(level.sizes, mask=level.sizes < 0)
        for leaf in (each for each in level.branch.leaves if not each.always_hidden):
            selection = level.masked(leaf)
            if len(visible := np.flatnonzero(~selection.hidden) if selection else np.arange(level.count)):
                yield leaf.address, cast(Arrow, level.column(leaf.source, leaf.address).take(visible)).array()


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
            return known.take(nullable(slots))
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
        return pa.concat_arrays([known, added]).take(nullable(slots))

    def vectors(self, items: pa.Array, count: int, width: int) -> pa.Array:
        return pa.FixedSizeListArray.from_arrays(items, width)

    def structs(self, members: dict[str, pa.Array], count: int) -> pa.Array:
        if not members:
            return pa.array([{}] * count, pa.struct([]))
        return pa.StructArray.from_arrays(list(members.values()), list(members))

    def table(self, rows: NDArray[Any], names: Sequence[str]) -> pa.Array:
        return pa.StructArray.from_arrays(list(np.ascontiguousarray(rows.T)), list(names))

    def take(self, items: pa.Array, index: Indices) -> pa.Array:
        return items.take(nullable(index))

    def lists(self, items: pa.Array, sizes: Indices) -> pa.Array:
        offsets = np.concatenate([[0], np.maximum(sizes, 0).cumsum()])
        return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items, mask=pa.array(sizes < 0))

"""Predictions that rank labels, which are known by their shape: a list of `{value, probability}`."""

from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import relflow as rf
from relflow_tools.models.outputs import ranked_member


def label_rows(tables: Iterator[pa.Table], target: rf.RequestBase, retained: Collection[str]) -> Iterator[pa.Table]:
    """A row for each label that `target` ranks, beside the columns that are not the model's own outputs."""
    root, start = target.ancestors[-1], 0
    outputs = {"embedding", *(node.name for node in (*root.leaves, *root.branches))} - set(retained)
    for table in tables:
        rows, own = _entries(table, target)
        kept = {name: table[name].take(rows) for name in table.column_names if name not in outputs}
        columns = [*(kept or {"row": pa.array(rows + start)}).items(), *own]
        names = [name for name, _ in columns]
        if twice := next((name for name in names if names.count(name) > 1), None):
            problem = f"{target.address}: its rows would have two columns called {twice}. Rename one, as"
            raise rf.SchemaError(
                f'{problem} retain={{"other_{twice}": "{twice}"}} does.',
                option="retain",
                command_message=f"{problem} --retain other_{twice}={twice} does.",
            )
        start += len(table)
        yield pa.table(dict(columns))


def _entries(table: pa.Table, target: rf.RequestBase) -> tuple[np.ndarray, list[tuple[str, pa.Array]]]:
    """The row that each ranked label is from, and its columns: its place in each list, rank, label and probability."""
    values = pa.StructArray.from_arrays([column.combine_chunks() for column in table.columns], table.column_names)
    rows, places = np.arange(len(table)), list[tuple[str, np.ndarray]]()
    for branch in reversed(target.ancestors[:-1]):
        values = _member(values, branch.name, target)
        if branch.length is not None:
            values, owners, within = _items(values)
            rows, places = rows[owners], [*((name, each[owners]) for name, each in places), (branch.name, within)]
    values = _member(values, target.name, target)
    inferred = _member(values, "inferred", target)
    if (member := ranked_member(values.type)) is None:
        raise rf.SchemaError(
            f"{target.address} ranks no labels: its members are {', '.join(values.type.names)}. "
            "Name another target, or ask for no ranking.",
            option="ranked",
        )
    # Where the model saw the value, it predicted nothing.
    (hidden,) = inferred.fill_null(False).to_numpy(zero_copy_only=False).nonzero()
    entries, owners, within = _items(_member(values, member, target).take(hidden))
    # The shape does not promise an order.
    entries = entries.take(np.lexsort((-entries.field("probability").to_numpy(zero_copy_only=False), owners)))
    return rows[hidden[owners]], [
        *((name, pa.array(each[hidden[owners]])) for name, each in places),
        ("rank", pa.array(within + 1)),
        ("label", entries.field("value")),
        ("probability", entries.field("probability")),
    ]


def _member(values: pa.Array, name: str, target: rf.RequestBase) -> pa.Array:
    if not pa.types.is_struct(values.type) or name not in values.type.names:
        raise rf.SchemaError(f"{target.address}: a postprocess step removed {name}. Keep it, or ask for no ranking.")
    return pc.struct_field(values, [name])


def _items(lists: pa.Array) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """The items of some lists, the list that each is in, and its place there."""
    sizes = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    return lists.flatten(), owners, np.arange(len(owners)) - (sizes.cumsum() - sizes)[owners]

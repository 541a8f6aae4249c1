"""Cuts records into runs whose memory is bounded, and takes each from the graph's inputs to its predictions."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from relflow_scoring.columns import Flags
from relflow_scoring.drift import Watch
from relflow_scoring.errors import DataError
from relflow_scoring.fields import Field, Inputs
from relflow_scoring.levels import Level, Selection, select, uncut
from relflow_scoring.manifest import Branch, Leaf, Manifest
from relflow_scoring.outputs import Builder, Outputs, Unknown
from relflow_scoring.readers import Reader

_STATES = ("valued", "null", "padded", "masked", "other")
_MASKED, _SKIPPED = 3, -1

#: Records are looked at so many at a time.
RECORDS_AT_ONCE = 4_096
#: The items of a run, records included. On retail, half as many or twice as many are some 5% slower.
RUN_ITEMS = 16_384
#: So many scores, of labels or of attention, take the memory of one item.
SCORES_PER_ITEM = 256
#: As in relflow itself. A record is never cut, so this bounds the largest run.
MAX_RECORD_ITEMS = 1_000_000


class Run:
    """Reads its records as it is made."""

    __slots__ = ("arrays", "hidden", "levels", "unknown", "watch")

    def __init__(self, levels: list[Level], watch: Watch | None = None) -> None:
        self.watch = watch
        self.levels = {level.branch: level for level in levels}
        self.hidden: dict[Leaf, Flags] = {}
        inputs = Inputs(levels[0].count)
        self.arrays = inputs.arrays
        for level in levels:
            self._read(level, inputs)
        self.unknown: Unknown = inputs.settle()

    def _read(self, level: Level, inputs: Inputs) -> None:
        branch, arrays = level.branch, inputs.arrays
        if branch.parent:
            arrays[branch.parent] = level.owner if branch.length else np.arange(level.count)
        if branch.counted:
            own = level.selection
            arrays[branch.counted] = own.counted if own else np.ones(level.count, np.bool_)
        if branch.totals:
            arrays[branch.totals] = level.totals
        if self.watch and branch.length and not branch.always_hidden:
            self.watch.add(branch.address, len(level.sizes), int(np.count_nonzero(level.sizes >= 0)))
        valued = np.zeros(level.count, np.int64)
        for leaf in branch.leaves:
            if not leaf.state and not leaf.readers and leaf.always_hidden and len(leaf.reaching) == 1:
                continue
            selection = level.masked(leaf)
            missing = _values(leaf, leaf.readers, level, selection, inputs, self.watch)
            if leaf.seen:
                _seen(leaf, *leaf.seen, level, inputs)
            if selection:
                self.hidden[leaf] = selection.hidden
            if leaf.state:
                state = valued if missing is None else missing.astype(np.int64)
                if selection:
                    state = np.where(selection.skipped, _SKIPPED, np.where(selection.hidden, _MASKED, state))
                arrays[leaf.state] = state

    def write(self, branch: Branch, outputs: Outputs, builder: Builder) -> Any:
        """One struct for each kept item of the branch."""
        level, members = self.levels[branch], {}
        for node in branch.written:
            if isinstance(node, Leaf):
                members[node.name] = self._leaf(node, level.count, outputs, builder)
            else:
                members[node.name] = _nested(self.write(node, outputs, builder), self.levels[node], builder)
        if branch.embedding:
            members["embedding"] = _vectors(outputs[branch.embedding], level.count, builder)
        return builder.structs(members, level.count)

    def _leaf(self, leaf: Leaf, count: int, outputs: Outputs, builder: Builder) -> Any:
        members = {member.name: member.build(outputs, count, self.unknown, builder) for member in leaf.members}
        if leaf.states:
            members["state"] = builder.table(outputs[leaf.states].reshape(count, len(_STATES)), _STATES)
            hidden = self.hidden.get(leaf)
            members["inferred"] = builder.values(
                np.array([leaf.always_hidden]).repeat(count) if hidden is None else hidden
            )
        if leaf.embedding:
            members["embedding"] = _vectors(outputs[leaf.embedding], count, builder)
        return builder.structs(members, count)


def _values(
    leaf: Leaf,
    readers: list[Reader],
    level: Level,
    selection: Selection | None,
    inputs: Inputs,
    watch: Watch | None = None,
) -> Flags | None:
    """Give the readers the values that the model may see, and say which items have none."""
    missing, field = None, None
    if not selection or not selection.hidden.all():
        values = level.column(leaf.source, leaf.address)
        missing, places = values.missing(), None
        if selection:
            missing = selection.hidden if missing is None else missing | selection.hidden
        if missing is not None:
            places = (~missing).nonzero()[0]
            values = values.take(places)
        field = Field(values, places, level, leaf.address) if len(values) else None
        if watch:
            shown = level.count - (int(np.count_nonzero(selection.hidden)) if selection else 0)
            watch.add(leaf.address, shown, len(values), values)
    for reader in readers:
        if field is None:
            reader.blank(level.count, inputs)
        else:
            reader.read(_member(field, reader) if reader.member else field, inputs)
    return missing


def _seen(leaf: Leaf, reader: Reader, records: str, level: Level, inputs: Inputs) -> None:
    """Give the labels of all the leaf's items, unless the graph has them all already."""
    if not level.cut:
        reader.blank(0, inputs)
        inputs.arrays[records] = np.zeros(0, np.int64)
        return
    whole = uncut(level)
    _values(leaf, [reader], whole, whole.masked(leaf), inputs)
    inputs.arrays[records] = whole.owners()


def _member(field: Field, reader: Reader) -> Field:
    """A part of each struct, which must have it."""
    if field.values.kind not in ("dict", "map"):
        raise DataError(
            f"{field.address}: the data has the type {field.values.type_name()}, with values such as "
            f"{field.values.value(0)!r:.80}, but {reader.datatype} takes dict. "
            "Cast the column, or choose another datatype."
        )
    values = field.level.follow(field.values, reader.member, field.address, field.row, "query")
    if (missing := values.missing()) is not None:
        lacking = f"which has no {reader.member[-1]!r}. Give it, or make the whole value null."
        field.require(~missing, reader.reason or lacking)
    return field.having(values)


def _vectors(rows: np.ndarray, count: int, builder: Builder) -> Any:
    return builder.vectors(builder.values(rows.reshape(count * rows.shape[1])), count, rows.shape[1])


def _nested(items: Any, level: Level, builder: Builder) -> Any:
    """The items in their parents' lists, item for item, with null where one was dropped."""
    if not level.branch.length:
        return items
    if level.moved is not None:
        source = np.full(np.maximum(level.sizes, 0).sum(), -1)
        source[level.moved] = np.arange(level.count)
        items = builder.take(items, source)
    return builder.lists(items, level.sizes)


def split_into_runs(levels: list[Level], manifest: Manifest) -> Iterator[list[Level]]:
    """The same records, in consecutive runs. A record that exceeds a run's budget is a run of its own."""
    root = levels[0]
    if root.count <= 1 and sum([level.count for level in levels]) <= MAX_RECORD_ITEMS:
        yield levels
        return
    items, costs = np.zeros(root.count, np.int64), np.zeros(root.count)
    padded = []
    for level in levels:
        branch, owners = level.branch, level.owners()
        kept = np.bincount(owners, minlength=root.count)
        if branch.length or level is root:
            items, costs = items + kept * (level is not root), costs + kept
        costs += kept * sum(bool(leaf.states) for leaf in branch.leaves) * (manifest.widest / SCORES_PER_ITEM)
        if manifest.attends and branch.length and level.parent:
            longest, above = np.zeros(root.count, np.int64), level.parent.owners()
            np.maximum.at(longest, above, level.counts)
            padded.append((np.bincount(above, minlength=root.count), longest))
    if items.max() > MAX_RECORD_ITEMS:
        raise DataError(
            f"Row {root.row(int(items.argmax())):,} keeps {items.max():,} items in all its branches, and a record may "
            f"keep {MAX_RECORD_ITEMS:,}. Lower the branches' lengths."
        )
    start = 0
    while start < root.count:
        totals = costs[start:].cumsum()
        for lists, longest in padded:
            # Attention pads every list of a run to the longest.
            width = np.maximum.accumulate(longest[start:])
            totals += lists[start:].cumsum() * (width + width**2 / SCORES_PER_ITEM)
        stop = start + max(1, int(totals.searchsorted(RUN_ITEMS, "right")))
        if stop - start == root.count:
            yield levels
        else:
            yield select(manifest.root, root.items.take(np.arange(start, stop)), root.first + start)
        start = stop

"""Cuts records into runs whose memory is bounded."""

from collections.abc import Iterator

import numpy as np

from relflow_scoring.errors import DataError
from relflow_scoring.levels import Level, select
from relflow_scoring.manifest import Manifest

#: Records are looked at so many at a time.
RECORDS_AT_ONCE = 4_096
#: The items of a run, records included. On retail, half as many or twice as many are some 5% slower.
RUN_ITEMS = 16_384
#: So many scores, of labels or of attention, take the memory of one item.
SCORES_AN_ITEM = 256
#: As in relflow itself. A record is never cut, so this bounds the largest run.
MAX_RECORD_ITEMS = 1_000_000


def bounded(levels: list[Level], manifest: Manifest) -> Iterator[list[Level]]:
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
        costs += kept * sum(bool(leaf.states) for leaf in branch.leaves) * (manifest.widest / SCORES_AN_ITEM)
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
            totals += lists[start:].cumsum() * (width + width**2 / SCORES_AN_ITEM)
        stop = start + max(1, int(totals.searchsorted(RUN_ITEMS, "right")))
        if stop - start == root.count:
            yield levels
        else:
            yield select(manifest.root, root.items.take(np.arange(start, stop)), root.first + start)
        start = stop

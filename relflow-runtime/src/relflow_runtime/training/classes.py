"""Finds the classes of a target that a holdout would leave training without."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relflow.arrow.hashing import Hashes, hashes
from relflow.arrow.layouts import Indices, flags, is_list, stored
from relflow.errors import DataError
from relflow.growth.vocabulary import Vocabulary
from relflow.masking.selection import select
from relflow.random_draws import derive, scramble
from relflow.tokens import Strata
from relflow_runtime.batching.pipeline import Feed
from relflow_runtime.network.network import Network
from relflow_runtime.splits.streamed import Split

_ROWS_AT_ONCE = 4096


def rows_of_lost_classes(network: Network, feed: Feed, train: Split, validate: Split) -> Indices:
    """The number of one validation row for each class that no training row has."""
    # A target that shares its vocabulary with an input learns its labels there too.
    labelled = {
        str(leaf.address): any(isinstance(each, Vocabulary) for each in network.leaves[leaf.address].modules())
        for leaf in network.schema.targets
        if leaf.always_hidden and not leaf.label_holders
    }
    lost, rows = np.zeros(0, dtype=np.uint64), np.arange(0)
    try:
        if met := list(_classes(validate, feed, labelled)):
            lost, first = np.unique(np.concatenate([classes for classes, _ in met]), return_index=True)
            rows = np.concatenate([numbers for _, numbers in met])[first]
            for classes, _ in _classes(train, feed, labelled):
                lacking = ~np.isin(lost, classes)
                lost, rows = lost[lacking], rows[lacking]
                if not len(lost):
                    break
    except DataError:  # The checks before the first step report bad data, in its own order.
        return rows[:0]
    return np.unique(rows)


def _classes(split: Split, feed: Feed, labelled: dict[str, bool]) -> Iterator[tuple[Hashes, Indices]]:
    """Batch by batch, the hashes of the targets' distinct classes, and the first row that has each."""
    for dealt in split.dealt(feed.schema.batch_size if feed.steps else _ROWS_AT_ONCE) if labelled else ():
        rows = feed.prepared(dealt, Strata.train, trace=True)
        if (weights := feed.weights(rows)) is not None:
            rows = rows.only(weights > 0)
        for branch, level, selection in select(feed.schema.root, rows.level(), Strata.validate, seed=0):
            for leaf in (leaf for leaf in branch.leaves if leaf.address in labelled):
                asked = selection.masked(leaf, level, Strata.validate, seed=0).reconstructed
                values, owners = stored(level.column(leaf.source_keys, leaf.address)).filter(asked), level.rows[asked]
                if labelled[leaf.address] and is_list(values.type):
                    values, owners = values.flatten(), owners[pc.list_parent_indices(values).to_numpy()]
                owners, values = owners[flags(values.is_valid())], values.drop_null()
                if len(values) and (labelled[leaf.address] or _is_yes_or_no(values)):
                    classes, first = np.unique(hashes(values), return_index=True)
                    yield scramble(classes, derive(leaf.address)), owners[first]


def _is_yes_or_no(values: pa.Array) -> bool:
    if pa.types.is_integer(values.type):
        return bool(np.isin(values.to_numpy(), (0, 1)).all())
    return bool(pa.types.is_boolean(values.type))

"""Counts each record's labels, for the direct path to a target and for the pool by kind."""

import numpy as np
import torch
from numpy.typing import NDArray

from relflow.arrow.layouts import Indices
from relflow.growth import ranks
from relflow.schema.nodes import RequestBase
from relflow_runtime.batching.batch import Encoded
from relflow_runtime.batching.label_matches import Holding
from relflow_runtime.batching.layouts import numbered
from relflow_runtime.network.label_layers import CENTRING_RECORDS, COUNT_BUCKETS, LabelCounts
from relflow_runtime.network.layout import CountInput, KindInput
from relflow_runtime.network.segments import Segments

#: With the path's gain, this makes a weight the effect of about one standard deviation.
MEASUREMENT_SCALE = 0.3
_EDGE = np.array([True])


def counted(holding: Holding, part: Encoded) -> CountInput:
    """For each record, one more than the log of each known label's count, scaled to unit length."""
    known = holding.labels >= 0
    keys = (
        holding.beneath(holding.leaf.enclosing_scopes[0], part)[known] * COUNT_BUCKETS
        + holding.labels[known] % COUNT_BUCKETS
    )
    keys.sort()  # np.unique takes longer over a few keys than all the rest of this does.
    bounds = np.concatenate([_EDGE, keys[1:] != keys[:-1], _EDGE[: len(keys)]]).nonzero()[0]
    owners, places = np.divmod(keys[bounds[:-1]], COUNT_BUCKETS)
    values = 1 + np.log(bounds[1:] - bounds[:-1])
    values /= np.sqrt(np.bincount(owners, values**2))[owners]
    return _sparse(owners, places, values, part)


def measured(leaf: RequestBase, measures: tuple[Indices, NDArray[np.float64]], part: Encoded) -> CountInput:
    """For each record and each kind that it has: the mean and the last of each number."""
    (places,) = (measures[0] >= 0).nonzero()
    slots, numbers = measures[0][places], measures[1].take(places, axis=0)
    spread = part.positions[leaf.address].slots
    items = places if spread is None else spread.numpy().searchsorted(places)
    records = Holding(leaf, items, slots).beneath(leaf.enclosing_scopes[0], part)
    pairs, counts, last = _number_pairs(records, slots)
    means = [np.bincount(pairs, each) / counts for each in numbers.T]
    values = np.column_stack([*means, numbers[last]]) * MEASUREMENT_SCALE
    columns = (slots[last, None] * values.shape[1] + np.arange(values.shape[1])) % COUNT_BUCKETS
    return _sparse(records[last].repeat(values.shape[1]), columns.ravel(), values.ravel(), part)


def _sparse(owners: Indices, places: Indices, values: NDArray[np.float64], part: Encoded) -> CountInput:
    numbers = torch.from_numpy(values.astype(np.float32))
    return CountInput(torch.from_numpy(owners), torch.from_numpy(places), numbers, len(part.rows))


def _number_pairs(owners: Indices, labels: Indices) -> tuple[Indices, Indices, Indices]:
    """A number for each different pair, which ascends with `owners`; how often each comes, and where it comes last."""
    pairs = numbered(owners * (labels.max(initial=0) + 1) + labels)[0]
    counts = np.bincount(pairs)
    last = np.zeros(len(counts), dtype=np.int64)
    np.maximum.at(last, pairs, np.arange(len(pairs)))
    return pairs, counts, last


def learn_mean(path: LabelCounts, given: CountInput) -> None:
    if path.records < CENTRING_RECORDS:
        sums = np.bincount(given.places.numpy(), given.values.numpy(), minlength=COUNT_BUCKETS)
        for more, records in ranks.gather((sums, given.records)):
            path.sums += torch.from_numpy(more).to(path.sums)
            path.records += records


def kinds(holding: Holding, part: Encoded) -> KindInput:
    """Each item's share of the items that have its label in its list, and the last of those."""
    nesting = part.nesting[holding.leaf.parent.address]
    known = holding.labels >= 0
    items, labels = holding.items[known], holding.labels[known]
    pairs, counts, last = _number_pairs(nesting.owner[items], labels)
    weights, last = np.zeros(len(nesting.owner), dtype=np.float32), items[last]
    weights[items] = (1 / counts)[pairs]
    parents, owners = np.arange(len(nesting.sizes)), nesting.owner[last]
    every, latest = (Segments.of(each, each.searchsorted(parents)) for each in (nesting.owner, owners))
    return KindInput(holding.leaf.address, torch.from_numpy(weights), every, torch.from_numpy(last), latest)

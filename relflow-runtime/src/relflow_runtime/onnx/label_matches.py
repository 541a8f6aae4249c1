"""The graph of all that compares labels within a run: matching, pointing, counts and kinds.

It is the counterpart of `batching/label_matches.py`, `batching/label_counts.py` and `network/label_layers.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from relflow.datatype.export import through
from relflow.datatype.graph import Graph, Symbol
from relflow.datatype.pointer import SUMMARIES, Pointer
from relflow.schema.nodes import RequestBase
from relflow_runtime.batching.label_counts import MEASUREMENT_SCALE
from relflow_runtime.batching.label_matches import LABEL_KEY_RANGE
from relflow_runtime.network.label_layers import COUNT_BUCKETS, COUNT_GAIN, KIND_SUM_NORM, KindPool, LabelCounts, Match
from relflow_runtime.onnx.items import Items, latest, rows_or_zeros

#: As the end of a slice, it means that of the array.
_END = 2**63 - 1


@dataclass(frozen=True)
class Holding:
    """One field's visible labels, each with its item among `items`."""

    leaf: RequestBase
    items: Items
    labels: Symbol
    index: Symbol

    def keys(self, scope: str) -> Symbol:
        return _keys(self.items.climb(scope, self.index), self.labels)

    def known(self) -> "Holding":
        kept = self.labels >= 0
        return Holding(self.leaf, self.items, self.labels.only(kept), self.index.only(kept))


class Seen:
    """A field's known labels in all of its items, also those that are cut off. `reading` is how the kept are read."""

    def __init__(self, graph: Graph, address: str, reading: dict[str, Any]) -> None:
        name, ragged = f"{address}:seen", "items" in reading
        self.reading = reading | {"name": name, "records": f"{name}:record"}
        records = graph.input(self.reading["records"], np.int64, f"{name}:items")
        labels = graph.input(name, np.int64, f"{name}:n" if ragged else f"{name}:items")
        if ragged:
            self.reading["items"] = f"{name}:item"
            records = records[graph.input(self.reading["items"], np.int64, f"{name}:n")]
        self.keys = _keys(records, labels).only(labels >= 0)


def _keys(owners: Symbol, labels: Symbol) -> Symbol:
    keys: Symbol = owners * LABEL_KEY_RANGE + (labels + LABEL_KEY_RANGE // 2)
    return keys


@dataclass(frozen=True)
class Bundles:
    """Equal keys, gathered. The bundles are in ascending order."""

    distinct: Symbol  # (bundles,)
    of: Symbol  # (keys,) each key's bundle
    counts: Symbol  # (bundles,) floats
    sought: Symbol | None  # the bundle of each further key, which may be empty

    @classmethod
    def gathered(cls, keys: Symbol, sought: Symbol | None = None) -> Self:
        graph = keys.graph
        joined = keys if sought is None else graph.cat([keys, sought])
        distinct, _, of, counts = graph.ops("Unique", joined, dtypes=[np.int64] * 4)
        if sought is None:
            return cls(distinct, of, counts.cast(np.float32), None)
        of, sought = of[graph.arange(keys.size())], of[graph.arange(sought.size()) + keys.size()]
        return cls(distinct, of, graph.full([keys.size()], 1, np.float32).added(of, distinct.size()), sought)

    def shares(self) -> tuple[Symbol, Symbol]:
        """For each key: one over the size of its bundle, and 1 if it is the last there."""
        index = self.of.graph.arange(self.of.size())
        return 1 / self.counts[self.of], latest(index, self.of, self.distinct.size())[self.of].eq(index).cast(
            np.float32
        )


def matching(own: Holding, above: Holding) -> Symbol:
    """`(items,)`: whether each item of `own` holds a label that its ancestor holds in `above`."""
    scope = above.leaf.enclosing_scopes[-1].address
    bundles = Bundles.gathered(above.keys(scope), sought=own.keys(scope))
    assert bundles.sought is not None
    matches: Symbol = bundles.counts[bundles.sought].added(own.index, own.items.count) > 0
    return matches


def matched(match: Match, tokens: Symbol, matches: Symbol, items: Items, scope: Items, width: int) -> Symbol:
    """`Match.summarize`, before its gate."""
    assert match.pool is not None
    graph, index = items.graph, items.index.only(matches)
    owners = items.climb(scope.branch.address, index)
    total = tokens[index].added(owners, scope.count, width)
    counts = graph.full([index.size()], 1, np.float32).added(owners, scope.count).unsqueeze()
    last = rows_or_zeros(tokens, latest(index, owners, scope.count), width)
    counted = [counts.clamp(high=1), (counts + 1).log(), counts.clamp(high=8) / 4]
    return through(match.pool, graph.cat([total / counts.clamp(1), (total / 4).asinh(), last, *counted]))


def by_kind(pool: KindPool, tokens: Symbol, holding: Holding, width: int) -> Symbol:
    known, items = holding.known(), holding.items
    shares = Bundles.gathered(known.keys(items.branch.parent.address)).shares()
    weighed = [tokens * share.added(known.index, items.count).unsqueeze() for share in shares]
    return through(pool.out, items.summed(items.graph.cat(weighed), 2 * width) / KIND_SUM_NORM)


def tallied(keys: Symbol) -> tuple[Symbol, Symbol]:
    """The distinct keys, none negative, and their counts. Sorting them is faster than Unique."""
    graph, padded = keys.graph, keys.graph.cat([keys, keys.alike([-1])])
    ordered = padded.topk(padded.size())[0]
    ends = graph.op("NonZero", _but_last(ordered) > graph.op("Slice", ordered, [1], [_END]), dtype=np.int64).reshape(-1)
    return ordered[ends], (ends - _but_last(graph.cat([ends.alike([-1]), ends]))).cast(np.float32)


def _but_last(values: Symbol) -> Symbol:
    return values.graph.op("Slice", values, [0], [-1])


def counted(holding: Holding, records: Symbol) -> Callable[[LabelCounts], Symbol]:
    """From a target's weights to its `(records,)` scores, by the counts of a field's labels."""
    known = holding.known()
    distinct, counts = tallied(known.items.climb("/", known.index) * COUNT_BUCKETS + known.labels % COUNT_BUCKETS)
    owners, values = distinct / COUNT_BUCKETS, counts.log() + 1
    values = values / (values * values).added(owners, records).sqrt()[owners]
    return lambda path: _scores(path, values.alike(path.weight)[distinct % COUNT_BUCKETS] * values, owners, records)


def measured(holding: Holding, numbers: Sequence[Symbol], records: Symbol) -> Callable[[LabelCounts], Symbol]:
    """Likewise, by the mean and the last of each kind's `(items,)` numbers."""
    known, graph = holding.known(), records.graph
    shares, owners = Bundles.gathered(known.keys("/")).shares(), known.items.climb("/", known.index)
    values = (
        graph.stack([share * each[known.index].cast(np.float32) for share in shares for each in numbers])
        * MEASUREMENT_SCALE
    )
    width = len(shares) * len(numbers)
    places = (known.labels.unsqueeze() * width + np.arange(width)) % COUNT_BUCKETS
    return lambda path: _scores(path, (values.alike(path.weight)[places] * values).sum(), owners, records)


def _scores(path: LabelCounts, terms: Symbol, owners: Symbol, records: Symbol) -> Symbol:
    scores: Symbol = (terms.added(owners, records) - path.mean()) * COUNT_GAIN
    return scores


def pointed(
    pointer: Pointer,
    features: Callable[[Symbol], Symbol] | None,
    target: RequestBase,
    items: Items,
    pooled: Symbol,
    held: Sequence[tuple[Holding, Symbol]],
    seen: Sequence[Seen],
) -> tuple[Symbol, Symbol, Symbol]:
    """`(positions, most)` held, labels and scores. Beside each holding is the token of each of its labels.

    The `seen` labels are held too, by no item.
    """
    graph, root, width = items.graph, items, pointer.query.out_features
    while root.parent is not None:
        root = root.parent
    if not held:
        return tuple(graph.full([items.count, 0], 0, each) for each in (np.bool_, np.int64, np.float32))  # type: ignore[return-value]
    further = graph.cat([each.keys for each in seen]) if seen else None
    whole = Bundles.gathered(graph.cat([each.keys("/") for each, _ in held]), further)
    sizes = graph.full([whole.distinct.size()], 1, np.int64).added(whole.distinct / LABEL_KEY_RANGE, root.count)
    records = items.climb("/")
    most = sizes[records].greatest()
    mask = graph.arange(most) < sizes[records].unsqueeze()
    places = graph.op("NonZero", mask, dtype=np.int64)
    positions, columns = places[np.int64(0)], places[np.int64(1)]  # type: ignore[index]
    pairs = (sizes.cumsum() - sizes)[records][positions] + columns
    labels, state = (
        whole.distinct[pairs] % LABEL_KEY_RANGE - LABEL_KEY_RANGE // 2,
        through(pointer.query, pooled)[positions],
    )
    for scope, summarize, count in zip(target.enclosing_scopes, pointer.summaries, pointer.counts, strict=True):
        inside = [each for each in held if any(scope.address == own.address for own in each[0].leaf.enclosing_scopes)]
        if not inside:
            continue
        bundles, found = whole, pairs
        if scope.ancestors:
            sought = _keys(items.climb(scope.address, positions), labels)
            bundles = Bundles.gathered(graph.cat([each.keys(scope.address) for each, _ in inside]), sought)
            assert bundles.sought is not None
            found = bundles.sought
        mean, last = bundles.shares()
        views = through(summarize, graph.cat([tokens for _, tokens in inside], axis=0))
        views = views.reshape(mean.size(), SUMMARIES, width) * graph.stack([mean, mean.sqrt(), last]).unsqueeze()
        counts = bundles.counts.unsqueeze()
        sized = through(count, (counts > 0).where(graph.cat([counts.clamp(1).log(), 1 / counts.clamp(1)]), 0))
        state = state + (sized + views.sum(1).added(bundles.of, bundles.distinct.size(), width))[found]
    if features is not None:
        state = state + features(labels).cast(np.float32) @ pointer.features.to(torch.float32)
    scores = through(pointer.head, through(pointer.block, state)).column(0)
    slots, size = positions * most + columns, items.count * most
    return (
        mask,
        labels.added(slots, size).reshape(items.count, most),
        scores.added(slots, size).reshape(items.count, most),
    )

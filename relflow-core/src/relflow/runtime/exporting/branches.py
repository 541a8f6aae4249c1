"""The graph of `network/branch.py` and `network/attention.py`."""

import numpy as np

from relflow.contracts.graph import Symbol
from relflow.contracts.layers import through
from relflow.runtime.exporting.items import Items, placed, rows_or_zeros
from relflow.runtime.exporting.terms import Terms
from relflow.runtime.network.attention import ItemAttention
from relflow.runtime.network.branch import POSITION_FEATURES, POSITION_SCALES, BranchNetwork, ItemPool
from relflow.runtime.network.gradients import SCORE_BOUND

#: The features of a branch no longer than this are computed once, as the file is loaded.
_STORED = 4096


def _described(items: Items) -> Symbol:
    """`(longest + 1, 8)` features of each count or position."""
    graph, length = items.graph, items.branch.length or 0
    place = graph.arange(items.counts.greatest() + 1) if length > _STORED else graph.constant(np.arange(length + 1))
    place = place.cast(np.float32).unsqueeze()
    decays = (place * (-1 / np.array(POSITION_SCALES))).exp()
    return graph.cat([(place + 1).log() / 2, decays, place.sin() / 2, place.cos() / 2])


def inherit(module: BranchNetwork, above: Symbol, items: Items, terms: Terms) -> None:
    """Add what items know beside their own fields: their parent, and in a list their position."""
    terms.add(items.spread(through(module.inherit, above)))
    if module.position is not None:
        for places, weight in zip(items.around, module.position.weight.T.split(POSITION_FEATURES), strict=True):
            terms.add((_described(items) @ weight)[places])


def summarize(module: BranchNetwork, tokens: Symbol, items: Items, width: int) -> tuple[Symbol, Symbol]:
    """The items' final tokens, and what they add to each parent's."""
    counted, kept = None if items.counted is None else items.counted.unsqueeze(), tokens
    for layer in module.layers:
        assert isinstance(layer, ItemAttention)
        kept = _attended(layer, kept, items, width)
    tokens = kept if counted is None or not module.layers else counted.where(kept, tokens)
    kept = kept if counted is None else counted.where(kept, 0)
    return tokens, (kept if module.pool is None else _pooled(module.pool, kept, items, width)) * module.gate


def _attended(layer: ItemAttention, tokens: Symbol, items: Items, width: int) -> Symbol:
    """Every list is padded to the longest."""
    assert items.parent is not None
    assert items.owner is not None
    graph, parents, longest, each = items.graph, items.parent.count, items.sizes.greatest(), width // layer.heads
    slots, size = items.owner * longest + items.places, parents * longest
    padded = placed(through(layer.project, through(layer.norm, tokens)), slots, size, 3 * width)
    # (3, parents, heads, longest, each)
    parts = graph.op("Transpose", padded.reshape(parents, longest, 3, layer.heads, each), perm=[2, 0, 3, 1, 4])
    query, key, value = (parts[np.int64(number)] for number in range(3))  # type: ignore[index]
    real = graph.full([items.count], 1, np.float32) if items.counted is None else items.counted.cast(np.float32)
    barred = (placed(real.unsqueeze(), slots, size, 1).reshape(parents, 1, 1, longest) - 1) * 1e30
    weights = ((query * each**-0.5) @ graph.op("Transpose", key, perm=[0, 1, 3, 2]) + barred).softmax()
    mixed = graph.op("Transpose", weights @ value, perm=[0, 2, 1, 3]).reshape(size, width)
    return through(layer.block, tokens + through(layer.out, mixed[slots]))


def _pooled(pool: ItemPool, tokens: Symbol, items: Items, width: int) -> Symbol:
    graph, heads, scores = items.graph, pool.score.out_features, through(pool.score, tokens)
    if pool.recent is not None:
        scores = scores - (_described(items).column([0]) * (2 * pool.decay))[items.around[1]]
    weights = ((scores / SCORE_BOUND).tanh() * SCORE_BOUND).exp()  # (items, heads)
    weights = graph.cat([weights, graph.full([items.count, 1], 1, np.float32)])
    if items.counted is not None:
        weights = items.counted.unsqueeze().where(weights, 0)
    weights = graph.op("Transpose", rows_or_zeros(weights, items.members, heads + 1), perm=[0, 2, 1])
    # (runs, heads + 1, width): every head's weighted sum of every channel, and the plain sum.
    products = weights @ tokens[items.members]
    blocks = products.reshape(products.size(), (heads + 1) * heads, width // heads)
    wanted = graph.op("Gather", blocks, np.flatnonzero(np.concatenate([np.eye(heads), np.ones((1, heads))])), axis=1)
    runs = graph.cat([graph.op("Flatten", wanted), weights.sum()])
    sums = items.joined(runs, 2 * width + heads + 1)
    weighted, total, mass, count = graph.ops("Split", sums, [width, width, heads, 1], dtypes=[None] * 4, axis=1)
    mean = total / count.clamp(1)
    channels = np.eye(heads).repeat(width // heads, axis=1)  # Gives each head's number to each of its channels.
    summary = graph.cat([weighted / (mass.clamp(1e-6) @ channels), mean, (total / 8).asinh()])
    pooled: Symbol = through(pool.out, summary) + through(pool.count, _described(items))[items.counts]
    if pool.recent is not None:
        last = rows_or_zeros(tokens, items.last, width)
        pooled = pooled + through(pool.recent, graph.cat([last, (weighted / 4).asinh(), (mass + 1).log()]))
    return pooled

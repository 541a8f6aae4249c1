"""The graph of `network/branch.py`, `network/item_pool.py` and `network/attention.py`."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from relflow.datatype.export import through
from relflow.datatype.graph import Symbol
from relflow_runtime.network.attention import ItemAttention
from relflow_runtime.network.branch import BranchNetwork
from relflow_runtime.network.item_pool import POSITION_FEATURES, POSITION_SCALES, SCORE_BOUND, ItemPool
from relflow_runtime.onnx.items import Items, placed, rows_or_zeros
from relflow_runtime.onnx.token_sums import Terms

#: The features of a branch no longer than this are computed once, as the file is loaded.
_STORED = 4096
#: Of each feature. They are kept apart, so that they can join a weight.
_FACTORS = np.array([0.5, *[1] * len(POSITION_SCALES), 0.5, 0.5])


def _described(items: Items) -> Symbol:
    """`(longest + 1, 8)` features of each count or position."""
    graph, length = items.graph, items.branch.length or 0
    place = graph.arange(items.counts.greatest() + 1) if length > _STORED else graph.constant(np.arange(length + 1))
    described: Symbol = _features(place) * _FACTORS
    return described


def _features(counts: Symbol) -> Symbol:
    """`(n, 8)`, before their factors."""
    place = counts.cast(np.float32).unsqueeze()
    decays = (place * (-1 / np.array(POSITION_SCALES))).exp()
    return counts.graph.cat([(place + 1).log(), decays, place.sin(), place.cos()])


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
    return tokens, kept * module.gate if module.pool is None else _pooled(module.pool, module.gate, kept, items, width)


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


def _pooled(pool: ItemPool, gate: Tensor, tokens: Symbol, items: Items, width: int) -> Symbol:
    """One record's time follows the number of operations, so all that is linear joins one product, with the gate."""
    graph, heads = items.graph, pool.score.out_features
    sums = _sums(pool, tokens, items, width)
    sums, masses = graph.ops("Split", sums, [2 * width, heads + 1], dtypes=[None] * 2, axis=1)
    # Gives each head's mass to its channels of the weighted sum, and the count to those of the plain one.
    channels = np.eye(heads + 1).repeat([width // heads] * heads + [width], axis=1)
    features = [sums / (masses.clamp([1e-6] * heads + [1]) @ channels), (sums / np.repeat([4, 8], width)).asinh()]
    means, total = pool.out.weight.split([2 * width, width], dim=1)
    weights = [means, torch.zeros_like(total), total]
    if pool.recent is not None:
        last, weights[1], mass = pool.recent.weight.split([width, width, heads], dim=1)
        features += [rows_or_zeros(tokens, items.last, width), (masses + 1).log()]
        weights += [last, pad(mass, (0, 1))]
    features.append(_features(items.counts if items.totals is None else items.totals))
    weights.append(pool.count.weight * gate.new_tensor(_FACTORS))
    pooled: Symbol = graph.cat(features) @ (torch.cat(weights, dim=1).T * gate)
    return pooled


def _sums(pool: ItemPool, tokens: Symbol, items: Items, width: int) -> Symbol:
    """`(parents, 2 * width + heads + 1)`: each list's weighted sum and plain sum, each head's mass, and the count."""
    graph, heads = items.graph, pool.score.out_features
    # One more head scores every item 0, and so weighs it 1.
    weight, bias = (tokens.alike(pad(each, (0, 1)) / SCORE_BOUND) for each in (pool.score.weight.T, pool.score.bias))
    if pool.decay is not None:
        bias = (bias - _described(items).column([0]) * pad(pool.decay * (2 / SCORE_BOUND), (0, 1)))[items.around[1]]
    weights = (graph.op("Gemm", tokens, weight, bias).tanh() * SCORE_BOUND).exp()  # (items, heads + 1)
    if items.counted is not None:
        weights = items.counted.unsqueeze().where(weights, 0)
    weights = graph.op("Transpose", rows_or_zeros(weights, items.members, heads + 1), perm=[0, 2, 1])
    # Every head's sum of every head's channels. A size of 0 keeps that of the runs.
    blocks = graph.op("Reshape", weights @ tokens[items.members], graph.shape(0, (heads + 1) * heads, width // heads))
    wanted = graph.op("Gather", blocks, np.flatnonzero(np.concatenate([np.eye(heads), np.ones((1, heads))])), axis=1)
    return items.joined(graph.cat([graph.op("Flatten", wanted), weights.sum()]), 2 * width + heads + 1)

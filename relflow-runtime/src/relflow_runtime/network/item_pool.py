"""Summarises each list's items as one vector."""

from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from relflow.arrow.layouts import Indices
from relflow.datatype.residual_block import weights_of_layers
from relflow.structs.geometry import Movable
from relflow_runtime.network.segments import Segments, bags

POSITION_FEATURES = 8
POSITION_SCALES = (0.25, 1.0, 4.0, 16.0, 64.0)
#: Scores within this bound need no running maximum, and the least weight stays far above zero.
SCORE_BOUND = 12
#: A head's weights start to fall with a power of how many items come later: from none in the first head to this.
_MAX_RECENCY_DECAY = 1.5
#: The plain sum and the weighted one are divided by these before their asinh.
_TOTAL_SCALE, _WEIGHTED_SCALE = 8, 4


def _features_of(counts: Indices) -> NDArray[np.float32]:
    """`(n, 8)` features of each count or position. None depends on a branch's length."""
    place = counts[:, None]
    waves = np.sin(place) / 2, np.cos(place) / 2
    return np.hstack([np.log1p(place) / 2, np.exp(-place / POSITION_SCALES), *waves], dtype=np.float32)


@cache
def _position_table(size: int) -> NDArray[np.float32]:
    """`(2 * size, 16)`: the features of each number of items before, and then those of each number after."""
    return np.kron(np.eye(2, dtype=np.float32), _features_of(np.arange(size)))


@dataclass(frozen=True, eq=False)
class Lists(Movable):
    """All that follows from the sizes of one branch's lists. Skipped items are left out."""

    segments: Segments
    positions: Tensor  # a `_position_table` that is long enough
    recency: Tensor  # (items,) minus the log of one more than the items that come later
    sizes: Tensor  # (parents, 1) at least 1
    counted: Tensor  # (parents, 8) the features of each list's size
    last: Tensor  # (lists that have items,) their last items
    last_starts: Tensor  # (parents,) places in `last`

    @classmethod
    def of(cls, owner: Indices, after: Indices, counts: Indices, totals: Indices | None) -> Self:
        """From each item's parent and how many follow it, and each list's size without and with what was cut off."""
        starts, (last,) = counts.cumsum() - counts, (after == 0).nonzero()
        table = _position_table(1 << int(counts.max(initial=0)).bit_length())
        arrays = (
            table,
            (-2 * table[:, 0])[after],  # The first feature is half of that log.
            np.maximum(counts, 1, dtype=np.float32)[:, None],
            # No length bounds the totals, so they get no table.
            table[counts, :POSITION_FEATURES] if totals is None else _features_of(totals),
            last,
            last.searchsorted(starts),
        )
        return cls(Segments.of(owner, starts), *map(torch.from_numpy, arrays))


class ItemPool(nn.Module):
    """Attention and a mean say what the items are like. A sum and the count say how many, which those cannot.

    With `recency`, the heads lean towards later items, and their sums and the last item join the summary.
    """

    channels: Tensor  # (heads, width) ones where a head weighs a channel

    def __init__(self, width: int, heads: int, recency: bool) -> None:
        super().__init__()
        self.score = nn.Linear(width, heads)
        self.out = nn.Linear(3 * width, width, bias=False)
        self.count = nn.Linear(POSITION_FEATURES, width, bias=False)
        self.recent = nn.Linear(2 * width + heads, width, bias=False) if recency else None
        self.decay = nn.Parameter(torch.linspace(0, _MAX_RECENCY_DECAY, heads)) if recency else None
        self.register_buffer("channels", torch.eye(heads).repeat_interleave(width // heads, 1), persistent=False)

    def forward(self, tokens: Tensor, lists: Lists) -> Tensor:
        (score, bias), (out, _), (count, _), *recent = weights_of_layers(self)
        channels = self.channels
        if _is_mixed(tokens):
            with torch.autocast(tokens.device.type, enabled=False):
                return self.forward(tokens.to(channels.dtype), lists)
        given = tokens, score, bias, self.decay, channels, lists
        features = _Features.apply(*given) if torch.is_grad_enabled() else _features(*given)[0]  # type: ignore[no-untyped-call]
        weight = torch.cat([count, out, *(each for each, _ in recent)], dim=1)
        return functional.linear(features if recent else features[:, : weight.shape[1]], weight)


def _is_mixed(like: Tensor) -> bool:
    """Whether precision is mixed on this device. The pool keeps its full precision, since it sums many items."""
    return torch.is_autocast_enabled("cuda" if like.is_cuda else "cpu")


def _features(
    tokens: Tensor, score: Tensor, bias: Tensor, decay: Tensor | None, channels: Tensor, lists: Lists
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """For each list, the inputs of the pool's `count`, `out` and `recent`. And what their gradient needs."""
    index, starts = lists.segments.index, lists.segments.starts
    scores = torch.addmm(bias.unsqueeze(1), score, tokens.t(), beta=1 / SCORE_BOUND, alpha=1 / SCORE_BOUND)
    if decay is not None:
        scores.addr_(decay, lists.recency.to(decay.dtype), alpha=1 / SCORE_BOUND)
    bounded = scores.tanh_()  # (heads, items)
    weights = (bounded * SCORE_BOUND).exp_()
    spread = weights.t().mm(channels)  # (items, width)
    mass, weighted = bags(spread, index, starts), bags(spread.mul_(tokens), index, starts)
    total, divisor, masses = bags(tokens, index, starts), mass.clamp(min=1e-6), mass[:, :: _each(channels)]
    attended = weighted / divisor
    plain = attended, total / lists.sizes, _asinh(total / _TOTAL_SCALE)
    recent = bags(tokens, lists.last, lists.last_starts), _asinh(weighted / _WEIGHTED_SCALE), masses.log1p()
    return torch.cat([lists.counted, *plain, *recent], dim=1), (bounded, weights, weighted, total, divisor, attended)


def _each(channels: Tensor) -> int:
    """How many channels a head has."""
    return channels.shape[1] // channels.shape[0]


def _asinh(values: Tensor) -> Tensor:
    """In place. On a CPU torch's own is not vectorised, and on many values takes as long as a layer."""
    if values.numel() < 4096:
        return values.asinh_()
    return values.square().add_(1).sqrt_().add_(values.abs()).log_().copysign_(values)


class _Features(torch.autograd.Function):
    """`_features` with its gradient written by hand, which reads and fills far fewer tensors than autograd's.

    `of_x` is the given gradient of the feature `x`, and `to_x` the one that is worked out for `x`.
    """

    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, score: Tensor, bias: Tensor, decay: Tensor | None, channels: Tensor, lists: Lists
    ) -> Tensor:
        features, saved = _features(tokens, score, bias, decay, channels, lists)
        ctx.lists, ctx.decays = lists, decay is not None
        ctx.save_for_backward(tokens, score, channels, *saved)
        return features

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if _is_mixed(gradient):  # A batch in several parts takes its gradients inside the step.
            with torch.autocast(gradient.device.type, enabled=False):
                return _Features.backward(ctx, gradient)
        tokens, score, channels, bounded, weights, weighted, total, divisor, attended = ctx.saved_tensors
        lists, owner, (heads, width) = ctx.lists, ctx.lists.segments.owner, channels.shape
        of = gradient.split([POSITION_FEATURES, *[width] * 5, heads], dim=1)
        _, of_attended, of_mean, of_total, of_last, of_weighted, of_masses = of
        # For each list.
        by_mass = of_attended / divisor
        to_weighted = by_mass.addcmul(of_weighted, weighted.square().add_(_WEIGHTED_SCALE**2).rsqrt_())
        to_total = (of_mean / lists.sizes).addcmul_(of_total, total.square().add_(_TOTAL_SCALE**2).rsqrt_())
        to_mass = (of_masses / (divisor[:, :: _each(channels)] + 1)).addmm_(by_mass * attended, channels.T, alpha=-1)
        # For each item.
        spread = to_weighted.index_select(0, owner)
        to_tokens = (weights.T @ channels).mul_(spread)
        to_weights = (channels @ spread.mul_(tokens).T).add_(to_mass.index_select(0, owner).T)  # (heads, items)
        to_tokens.add_(torch.index_select(to_total, 0, owner, out=spread))
        to_tokens.index_add_(0, lists.last, of_last.index_select(0, owner.index_select(0, lists.last)))
        to_scores = torch.ops.aten.tanh_backward(to_weights.mul_(weights), bounded)
        to_decay = to_scores @ lists.recency.to(score.dtype) if ctx.decays else None
        return to_tokens.addmm_(to_scores.T, score), to_scores @ tokens, to_scores.sum(1), to_decay, None, None

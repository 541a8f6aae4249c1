"""The two layers that run on every item of a list, with their gradients written by hand.

Over thousands of items, filling a fresh tensor costs as much as a matrix product, and autograd fills twice as many.
"""

from typing import Any

import torch
from torch import Tensor

from relflow.datatype.residual_block import GatedBlock
from relflow_runtime.network.segments import Segments, bags

#: From about here, these are faster than autograd on a CPU.
_MIN_ITEMS = 1024
#: So many items' temporary values stay in the processor's cache. Predicting 48,000 at once took three times as long.
ITEMS_IN_CACHE = 4096
#: Scores within this bound need no running maximum, and the least weight stays far above zero.
SCORE_BOUND = 12


def is_faster(tokens: Tensor) -> bool:
    """Whether this module's layers beat the plain ones for these tokens."""
    return tokens.is_cpu and len(tokens) >= _MIN_ITEMS and not torch.is_autocast_enabled("cpu")


def gated(block: GatedBlock, tokens: Tensor) -> Tensor:
    """`block(tokens)`, for one that is not damped."""
    weight, bias = torch.cat([block.gate.weight, block.value.weight]), torch.cat([block.gate.bias, block.value.bias])
    # The norm's own scale and shift are linear too, so they join the next layer.
    first = weight * block.norm.weight, torch.addmv(bias, weight, block.norm.bias)
    result: Tensor = _Gated.apply(tokens, *first, block.out.weight, block.out.bias, block.norm.eps)  # type: ignore[no-untyped-call]
    return result


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, weight: Tensor, bias: Tensor, out: Tensor, out_bias: Tensor, eps: float
    ) -> Tensor:
        result, saved = tokens + out_bias, []
        for some, theirs in zip(tokens.split(ITEMS_IN_CACHE), result.split(ITEMS_IN_CACHE), strict=True):
            # torch's own norm is slow on narrow rows.
            normed = some - some.mean(1, keepdim=True)
            scale = torch.linalg.vector_norm(normed, dim=1, keepdim=True).square_().div_(len(out)).add_(eps).rsqrt_()
            # With items along the last axis, each half is contiguous: (hidden, items).
            gate, value = (weight @ normed.mul_(scale).T).add_(bias[:, None]).chunk(2)
            share = gate.sigmoid()
            opened = gate.mul_(share)
            theirs.addmm_((opened * value).T, out.T)
            saved += [normed, scale, share, value, opened]
        ctx.save_for_backward(weight, out, *saved)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, out, *saved = ctx.saved_tensors
        to_tokens, to_weight, to_out = (
            gradient.new_empty(gradient.shape),
            torch.zeros_like(weight),
            torch.zeros_like(out),
        )
        to_bias = weight.new_zeros(len(weight))
        for own, theirs in zip(gradient.split(ITEMS_IN_CACHE), to_tokens.split(ITEMS_IN_CACHE), strict=True):
            normed, scale, share, value, opened, *saved = saved
            hidden, to_hidden, to_both = opened * value, out.T @ own.T, own.new_empty(len(weight), len(own))
            to_out.addmm_(own.T, hidden.T)
            to_gate, to_value = to_both.chunk(2)
            torch.mul(to_hidden, opened, out=to_value)
            torch.mul(hidden.lerp_(value, share), to_hidden, out=to_gate)  # `value` times the slope of SiLU
            to_weight.addmm_(to_both, normed)
            to_bias += to_both.sum(1)
            mean, spread, wanted = torch.zeros_like(scale), torch.ones_like(scale), [True, False, False]
            to_unscaled = torch.ops.aten.native_layer_norm_backward(
                to_both.T @ weight, normed, normed.shape[1:], mean, spread, None, None, wanted
            )[0]
            torch.addcmul(own, to_unscaled, scale, out=theirs)
        return to_tokens, to_weight, to_bias, to_out, gradient.sum(0), None


def pooled(
    tokens: Tensor, score: torch.nn.Linear, bias: Tensor | None, segments: Segments
) -> tuple[Tensor, Tensor, Tensor]:
    """For each parent: the sum of its items' `(heads,)` weights, of their weighted tokens, and of their tokens."""
    bias = score.bias[:, None].expand(-1, len(tokens)) if bias is None else score.bias[:, None] + bias
    sums: tuple[Tensor, Tensor, Tensor] = _Pooled.apply(tokens, score.weight, bias, segments)  # type: ignore[no-untyped-call]
    return sums


class _Pooled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, score: Tensor, bias: Tensor, segments: Segments) -> tuple[Tensor, ...]:
        heads, index, starts = len(score), segments.index, segments.starts
        bounded = torch.addmm(bias, score, tokens.T).div_(SCORE_BOUND).tanh_()  # (heads, items)
        weights = (SCORE_BOUND * bounded).exp_()
        # Each head's share of each token is a row of its own, so the weighted tokens are never written out.
        each = torch.arange(heads, device=index.device)[:, None]
        rows, runs = (index * heads + each).flatten(), (starts + len(index) * each).flatten()
        shares = tokens.detach().reshape(len(tokens) * heads, -1)
        weighted = torch.embedding_bag(shares, rows, runs, per_sample_weights=weights.flatten())[0]
        weights = weights.T.contiguous()
        ctx.save_for_backward(tokens, score, bounded, weights, segments.owner)
        weighted = weighted.view(heads, len(starts), -1).transpose(0, 1).flatten(1)
        return bags(weights, index, starts), weighted, bags(tokens, index, starts)

    @staticmethod
    def backward(ctx: Any, of_mass: Tensor, of_weighted: Tensor, of_total: Tensor) -> tuple[Tensor | None, ...]:
        tokens, score, bounded, weights, owner = ctx.saved_tensors
        shape = (*weights.shape, -1)
        spread = of_weighted.contiguous().index_select(0, owner)
        to_tokens = of_total.contiguous().index_select(0, owner)
        to_tokens.view(shape).addcmul_(spread.view(shape), weights[..., None])
        to_weights = spread.mul_(tokens).view(shape).sum(2).add_(of_mass.contiguous().index_select(0, owner))
        to_scores = (1 - bounded.square()).mul_(to_weights.mul_(weights).T)  # (heads, items)
        return to_tokens.addmm_(to_scores.T, score), to_scores @ tokens, to_scores, None


def asinh(values: Tensor) -> Tensor:
    """torch's own is not vectorised, and takes as long as a layer."""
    result: Tensor = values.asinh() if values.numel() < 4096 else _Asinh.apply(values)  # type: ignore[no-untyped-call]
    return result


class _Asinh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        slope = values.square().add_(1).sqrt_()
        ctx.save_for_backward(slope)
        return values.abs().add_(slope).log_().copysign_(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        result: Tensor = gradient / ctx.saved_tensors[0]
        return result

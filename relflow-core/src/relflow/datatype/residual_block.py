"""The residual block that branches and decoders share."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

#: A block that runs once a record can memorise records. Damped, it learns only after the linear path has.
RECORD_STRENGTH = 0.3
#: From about so many rows, `_ManyRows` is faster than autograd on a CPU.
_MANY_ROWS = 1024
#: Rows are taken so many values at a time, which bounds the temporary tensors. From 2**17 to 2**20, a step took
#: the same time to within 2%.
_VALUES_AT_ONCE = 2**19
_EPSILON = 1e-5


def weights_of_layers(module: nn.Module) -> list[Any]:
    """The weight and the bias of each of a module's layers, in the order that they were made.

    Calling the layers, or even naming them and their weights, takes torch as long as one record's arithmetic.
    """
    layers = module._modules.values()
    return [(layer._parameters["weight"], layer._parameters["bias"]) for layer in layers if layer is not None]


class GatedBlock(nn.Module):
    """A gated MLP. Its product lets one field scale another, which a sum of their vectors cannot."""

    strength: Tensor

    def __init__(self, width: int, hidden: int, strength: float = 1.0) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, _EPSILON)
        self.gate = nn.Linear(width, hidden)
        self.value = nn.Linear(width, hidden)
        self.out = nn.Linear(hidden, width)
        self.damped = strength != 1
        self.register_buffer("strength", torch.tensor(strength))

    def forward(self, tokens: Tensor) -> Tensor:
        """For `(rows, width)` tokens."""
        (scale, shift), (gate, gate_bias), (value, value_bias), (out, out_bias) = weights_of_layers(self)
        if tokens.shape[0] >= _MANY_ROWS and tokens.is_cpu and not torch.is_autocast_enabled("cpu"):
            # The norm's own scale and shift are linear too, so they join the next layer.
            weight, bias = torch.stack([gate, value]), torch.stack([gate_bias, value_bias])
            first = weight * scale, bias + weight @ shift
            last = (out * self.strength, out_bias * self.strength) if self.damped else (out, out_bias)
            result: Tensor = _ManyRows.apply(tokens, *first, *last, torch.is_grad_enabled())  # type: ignore[no-untyped-call]
            return result
        normed = torch.layer_norm(tokens, scale.shape, scale, shift, _EPSILON)
        opened = functional.silu(functional.linear(normed, gate, gate_bias))
        change = functional.linear(opened * functional.linear(normed, value, value_bias), out, out_bias)
        return tokens.addcmul(change, self.strength) if self.damped else tokens + change


class _ManyRows(torch.autograd.Function):
    """The block with its gradient written by hand, which fills fewer fresh tensors than autograd does.

    `weight` and `bias` have the gate's layer and then the value's. Rows stay on the first axis throughout, so that each
    of torch's threads keeps the same rows in its cache from one operation to the next. `to_x` is the gradient for `x`.
    """

    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, weight: Tensor, bias: Tensor, out: Tensor, out_bias: Tensor, learns: bool
    ) -> Tensor:
        result, saved, width = tokens + out_bias, [], tokens.shape[1]
        ctx.parts = -(-tokens.numel() // _VALUES_AT_ONCE)
        for rows, into in zip(tokens.tensor_split(ctx.parts), result.tensor_split(ctx.parts), strict=True):
            # torch's own norm is slow on narrow rows.
            normed = rows - rows.mean(1, keepdim=True)
            scale = torch.linalg.vector_norm(normed, dim=1, keepdim=True).square_().div_(width).add_(_EPSILON).rsqrt_()
            normed.mul_(scale)
            gate, value = (normed.mm(weight[at].T).add_(bias[at]) for at in range(2))
            sigmoid = gate.sigmoid()
            opened = gate.mul_(sigmoid)
            into.addmm_(opened * value if learns else value.mul_(opened), out.T)
            saved += [normed, scale, sigmoid, value, opened] if learns else []
        ctx.save_for_backward(weight, out, *saved)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, out, *saved = ctx.saved_tensors
        to_tokens, to_bias = gradient.new_empty(gradient.shape), weight.new_zeros(weight.shape[:2])
        to_weight, to_out = torch.zeros_like(weight), torch.zeros_like(out)
        for to_result, to_rows in zip(gradient.tensor_split(ctx.parts), to_tokens.tensor_split(ctx.parts), strict=True):
            normed, scale, sigmoid, value, opened, *saved = saved
            hidden, to_hidden = opened * value, to_result @ out
            to_out.addmm_(to_result.T, hidden)
            to_gate = hidden.lerp_(value, sigmoid).mul_(to_hidden)  # The lerp is `value` times the slope of SiLU.
            to_value = to_hidden.mul_(opened)
            for at, each in enumerate((to_gate, to_value)):
                to_weight[at].addmm_(each.T, normed)
                to_bias[at].add_(each.sum(0))
            to_normed = torch.mm(to_gate, weight[0], out=to_rows).addmm_(to_value, weight[1])
            mean, spread, wanted = torch.zeros_like(scale), torch.ones_like(scale), [True, False, False]
            to_unscaled = torch.ops.aten.native_layer_norm_backward(
                to_normed, normed, normed.shape[1:], mean, spread, None, None, wanted
            )[0]
            torch.addcmul(to_result, to_unscaled, scale, out=to_rows)
        return to_tokens, to_weight, to_bias, to_out, gradient.sum(0), None

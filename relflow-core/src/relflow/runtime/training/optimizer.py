"""The default optimizer, and what any optimizer needs when a table grows."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from relflow.growth.table import Table, extended, tables_in, touched

LEARNING_RATE = 2e-3


class LazyAdamW(Optimizer):
    """AdamW that, given a sparse gradient, updates only its rows. A step's cost then follows the batch."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        defaults = {"lr": LEARNING_RATE, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01, "fused": True}
        super().__init__(groups, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            operands: list[tuple[Tensor, ...]] = []
            gathered: list[tuple[Tensor, Tensor, Tensor]] = []
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    operands.append(self._operands(parameter, gradient, gathered))
            if not operands:
                continue
            weights, gradients, means, squares, steps = map(list, zip(*operands, strict=True))
            # What torch's adamw(fused=True) calls, without sorting the tensors by device and type in every step.
            torch._foreach_add_(steps, [steps[0].new_ones(())] * len(steps))
            torch._fused_adamw_(
                *(weights, gradients, means, squares, [], steps),
                amsgrad=False,
                maximize=False,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
            )
            for whole, rows, part in gathered:
                whole.index_copy_(0, rows, part)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            super().zero_grad(set_to_none)
            return
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def _operands(
        self, parameter: Tensor, gradient: Tensor, gathered: list[tuple[Tensor, Tensor, Tensor]]
    ) -> tuple[Tensor, ...]:
        """What AdamW updates. Operands that are copies of some rows are added to `gathered`, with their home."""
        state = self.state[parameter]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        if not gradient.is_sparse:
            return parameter, gradient, state["exp_avg"], state["exp_avg_sq"], state["step"]
        rows, values = touched(parameter)
        copies = [
            (each, rows, each.index_select(0, rows)) for each in (parameter, state["exp_avg"], state["exp_avg_sq"])
        ]
        gathered += copies
        return copies[0][2], values.contiguous(), copies[1][2], copies[2][2], state["step"]


def default_optimizer(model: nn.Module) -> Optimizer:
    """AdamW, with every table row-lazy whatever its size."""
    for table in tables_in(model):
        table.lazy = True
    return LazyAdamW([{"params": list(model.parameters())}])


def extend_history(optimizers: Iterable[Optimizer], tables: Iterable[Table]) -> None:
    """Give the rows that tables have gained a history of zeros. Step counters stay as they are."""
    for optimizer in optimizers:
        for table in tables:
            weight = table.weight
            state = optimizer.state.get(weight, {})
            for name, value in state.items():
                # A factored optimizer has one statistic for each row, and a single row of them for the columns.
                if isinstance(value, Tensor) and value.ndim == 2 and value.shape[0] not in (1, weight.shape[0]):
                    state[name] = extended(value, len(weight))


def clip_gradients(parameters: Iterable[Tensor], limit: float, by_value: bool) -> None:
    """Clip as torch does, which it cannot for sparse gradients."""
    gradients = []
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
        if parameter.grad is not None:
            gradients.append(parameter.grad.values() if parameter.grad.is_sparse else parameter.grad)
    scale = (limit / (nn.utils.get_total_norm(gradients) + 1e-6)).clamp(max=1.0)
    for gradient in gradients:
        if by_value:
            gradient.clamp_(-limit, limit)
        else:
            gradient.mul_(scale)

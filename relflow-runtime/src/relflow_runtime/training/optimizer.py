"""The default optimizer, and what any optimizer needs when a table grows."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from relflow.deferred_imports import Uncompiled
from relflow.growth.table import MAX_WHOLE_VALUES, Table, extended, tables_in, touched, zeros_like
from relflow_runtime.training.packed_rows import PackedRows

#: The rate up to a width of 64 and a batch of 256. It then falls with the root of the width, and rises with that of
#: the batch, up to 512.
LEARNING_RATE, WEIGHT_DECAY = 4e-3, 0.01

#: Where some rows are in a weight, and in each of its two moments.
_Places = tuple[Tensor, Tensor, Tensor]


def _inherited(method: Callable[..., Any]) -> Any:
    """A method of Optimizer, without the wrapper that imports torch's compiler only to switch it off."""
    return Uncompiled(inspect.unwrap(method), lambda: method)


class LazyAdamW(Optimizer):
    """AdamW that updates only the rows that a gradient has. A step's cost then follows the batch.

    That holds for every sparse gradient, and for the dense ones of `tables`, whose rows of zeros are passed over.
    """

    add_param_group = _inherited(Optimizer.add_param_group)
    state_dict = _inherited(Optimizer.state_dict)
    load_state_dict = _inherited(Optimizer.load_state_dict)

    def __init__(self, groups: list[dict[str, Any]], tables: Iterable[Table] = ()) -> None:
        defaults = {
            "lr": LEARNING_RATE,
            "betas": (0.9, 0.999),
            "eps": 1e-8,
            "weight_decay": WEIGHT_DECAY,
            "fused": True,
        }
        super().__init__(groups, defaults)
        self._tables = {id(table.weight) for table in tables}
        #: The moments of a table that was large from the first step, until something needs all of them.
        self._packed: dict[Tensor, PackedRows] = {}
        self.register_state_dict_pre_hook(LazyAdamW._unpack_all)  # type: ignore[arg-type]
        self.register_load_state_dict_post_hook(lambda optimizer: optimizer._packed.clear())  # type: ignore[attr-defined]

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            self._update(group)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            super().zero_grad(set_to_none)
            return
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def _update(self, group: dict[str, Any]) -> None:
        learning = [
            _Operands(each, *self._history(each, each.grad), each.grad)
            for each in group["params"]
            if each.grad is not None
        ]
        if not learning:
            return
        torch._foreach_add_([each.step for each in learning], [learning[0].step.new_ones(())] * len(learning))
        whole: list[_Operands] = []
        picked: list[tuple[_Operands, _Places, _Operands]] = []
        small: defaultdict[tuple[int, float], list[_Operands]] = defaultdict(list)
        for each in learning:
            if each.gradient.is_sparse:
                slots, values = touched(each.weight)
                packed = self._packed.get(each.weight)
                places = slots if packed is None else packed.places(slots, each.weight.shape[0])
                rows = slots, places, places
                picked.append((each, rows, each.at(rows, values.contiguous())))
            elif id(each.weight) in self._tables:
                small[each.weight.shape[1], each.step.item()].append(each)
            else:
                whole.append(each)
        # Small tables of one width and age are joined, so that their rows are picked all at once.
        joined = [(_joined(alike), alike) for alike in small.values()]
        for each, _ in joined:
            slots = each.gradient.any(1).nonzero()[:, 0]
            rows = slots, slots, slots
            picked.append((each, rows, each.at(rows, each.gradient.index_select(0, slots))))
        _adamw([*whole, *(part for _, _, part in picked)], group)
        for each, rows, part in picked:
            for home, index, updated in zip(each.learned, rows, part.learned, strict=True):
                home.index_copy_(0, index, updated)
        for each, alike in joined:
            sizes = [table.weight.shape[0] for table in alike]
            for homes, updated in zip(zip(*(table.learned for table in alike), strict=True), each.learned, strict=True):
                torch.split_with_sizes_copy(updated, sizes, out=list(homes))

    def _history(self, parameter: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        state = self.state[parameter]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
            state["exp_avg"], state["exp_avg_sq"] = zeros_like(parameter), zeros_like(parameter)
            if gradient.is_sparse and parameter.is_cpu and parameter.numel() > MAX_WHOLE_VALUES:
                self._packed[parameter] = PackedRows()
        if self._packed and not gradient.is_sparse:
            self._unpack(parameter)
        return state["exp_avg"], state["exp_avg_sq"], state["step"]

    def _unpack(self, parameter: Tensor) -> None:
        if (packed := self._packed.get(parameter)) is not None:
            state = self.state[parameter]
            state.update({name: packed.unpacked(state[name]) for name in ("exp_avg", "exp_avg_sq")})
            del self._packed[parameter]

    def _unpack_all(self) -> None:
        for parameter in list(self._packed):
            self._unpack(parameter)


class _Operands(NamedTuple):
    weight: Tensor
    mean: Tensor
    square: Tensor
    step: Tensor
    gradient: Tensor

    @property
    def learned(self) -> tuple[Tensor, ...]:
        return self[:3]

    def at(self, rows: _Places, gradient: Tensor) -> "_Operands":
        weight, mean, square = (each.index_select(0, index) for each, index in zip(self.learned, rows, strict=True))
        return _Operands(weight, mean, square, self.step, gradient)


def _joined(alike: list[_Operands]) -> _Operands:
    weights, means, squares, steps, gradients = zip(*alike, strict=True)
    return _Operands(torch.cat(weights), torch.cat(means), torch.cat(squares), steps[0], torch.cat(gradients))


def _adamw(operands: list[_Operands], group: dict[str, Any]) -> None:
    """What torch's `adamw(fused=True)` calls, without sorting the tensors by device and type in every step."""
    weights, means, squares, steps, gradients = zip(*operands, strict=True)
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


def default_optimizer(model: nn.Module, width: int, batch_size: int, **settings: float) -> Optimizer:
    """AdamW, with every table row-lazy whatever its size. `settings` are its `lr` and `weight_decay`."""
    for table in tables_in(model):
        table.lazy = True
    rate = LEARNING_RATE * (min(1, 64 / width) * min(max(batch_size / 256, 1), 2)) ** 0.5
    return LazyAdamW([{"params": list(model.parameters()), "lr": rate, **settings}], tables_in(model))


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

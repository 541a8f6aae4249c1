"""Data-parallel training with tables that grow.

DDP fixes every parameter's shape when it wraps a model. So tables are kept out of it and reduced here,
and the wrapper never has to change.
"""

import logging
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    SingleDeviceStrategy,
    Strategy,
    StrategyRegistry,
)
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from relflow.errors import TrainingError, logger
from relflow.growth import ranks
from relflow.growth.table import Table, extended, tables_in, touched
from relflow_runtime.training import lightning_internals

_FIXED_SHAPE_OPTIONS = ("static_graph", "mixed_precision", "delay_all_reduce_named_params")


def _first_rank_only(record: logging.LogRecord) -> bool:
    """All ranks read the same data and learn the same state, so the first speaks for them."""
    return not getattr(rank_zero_only, "rank", 0)


logger.addFilter(_first_rank_only)


def refuse_what_cannot_grow(trainer: Trainer, model: LightningModule) -> None:
    _refuse(_obstacle(trainer, model), model)


def refuse_sharding(strategy: object, model: nn.Module) -> None:
    """Refuse a Trainer's `strategy=` before Lightning asks for GPUs or packages that would not help."""
    if isinstance(strategy, Strategy):
        _refuse(_sharding(type(strategy)), model)
    elif isinstance(strategy, str) and strategy in StrategyRegistry:
        _refuse(_sharding(StrategyRegistry[strategy]["strategy"]), model)


def _sharding(kind: type) -> str | None:
    whole = issubclass(kind, SingleDeviceStrategy | DDPStrategy) and not issubclass(kind, DeepSpeedStrategy)
    return None if whole else f"strategy={kind.__name__}"


def _refuse(setting: str | None, model: nn.Module) -> None:
    if setting is None or not tables_in(model):
        return
    raise TrainingError(
        f"{setting} cannot be used with a vocabulary that may grow. "
        "Train on one device or with plain DDP, and average weights with fit(average=)."
    )


def _obstacle(trainer: Trainer, model: LightningModule) -> str | None:
    strategy = trainer.strategy
    for callback in getattr(trainer, "callbacks", ()):
        if isinstance(callback, StochasticWeightAveraging | WeightAveraging):
            return f"The callback {type(callback).__name__}"
    if not isinstance(strategy, DDPStrategy) or isinstance(strategy, DeepSpeedStrategy):
        return _sharding(type(strategy))
    if lightning_internals.has_comm_hook(strategy):
        return "A DDP communication hook (ddp_comm_hook)"
    if lightning_internals.is_compiled(model):
        return "DDP under torch.compile"
    options = lightning_internals.ddp_options(strategy)
    return next((f"DDP with {name}={options[name]!r:.40}" for name in _FIXED_SHAPE_OPTIONS if options.get(name)), None)


def unshare(model: nn.Module) -> None:
    """Give this rank its own copy of every tensor that spawning has put in shared memory.

    Lightning copies only parameters and buffers, and only in a spawned rank. A Metric's state is neither, so the
    ranks and their parent would add to one sum; and ranks that this parent forks later would share all its weights.
    """
    for module in model.modules():
        for value in (*module.parameters(recurse=False), *module.buffers(recurse=False), *vars(module).values()):
            if isinstance(value, Tensor) and value.is_cpu and value.layout == torch.strided and value.is_shared():
                value.data = value.data.clone()


def exempt_from_ddp(model: nn.Module) -> None:
    """Keep DDP away from tables, and from buffers, which each datatype reduces itself."""
    weights = {id(table.weight) for table in tables_in(model)}
    names = [name for name, parameter in model.named_parameters(remove_duplicate=False) if id(parameter) in weights]
    names += [name for name, _ in model.named_buffers(remove_duplicate=False)]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)


class _AllParameters(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return (gradient, *[None] * ctx.count)


def with_all_parameters(loss: Tensor, parameters: Iterable[Tensor]) -> Tensor:
    """The same loss, with every parameter in its graph. DDP would wait for ever for one that a rank did not use."""
    touched: Tensor = _AllParameters.apply(loss, *parameters)  # type: ignore[no-untyped-call]
    return touched.requires_grad_()  # A wholly frozen model still takes its steps, and admits labels.


def mean_through_pipes(group: dist.ProcessGroup, bucket: dist.GradBucket) -> Future[Tensor]:  # type: ignore[name-defined]
    """Average a bucket of gradients."""
    if bucket.buffer().is_sparse or not ranks.through_pipes(bucket.buffer()):
        return allreduce_hook(group, bucket)
    mean: Future[Tensor] = Future()
    mean.set_result(ranks.mean(bucket.buffer()))
    return mean


def reduce_tables(tables: list[Table]) -> None:
    """Average the tables' gradients over the ranks. A table that no rank used keeps none."""
    tables, sizes = list({id(table.weight): table for table in tables}.values()), []
    for table in tables:
        if table.weight.grad is not None and table.is_sparse:
            table.weight.grad = table.weight.grad.to_sparse(1)  # It may have been small in an earlier microbatch.
        sizes.append(-1 if table.weight.grad is None else len(touched(table.weight)[0]) if table.is_sparse else 0)
    dense = []
    for table, *counts in zip(tables, *ranks.gather(sizes), strict=True):
        if max(counts) < 0:
            continue
        gradient, empty = table.weight.grad, table.weight.detach()[:0]
        if table.is_sparse:
            shares = [max(count, 0) for count in counts]
            slots, values = (
                (empty.new_zeros(0, dtype=torch.int64), empty) if gradient is None else touched(table.weight)
            )
            values = ranks.concatenate(values, shares).div_(ranks.size())
            table.weight.grad = table.sparse(ranks.concatenate(slots, shares), values).coalesce()
        else:
            table.weight.grad = extended(empty, len(table.weight)) if gradient is None else gradient
            dense.append(table.weight.grad[: table.size].view(-1))
    if dense:
        torch.split_with_sizes_copy(ranks.mean(torch.cat(dense)), [len(each) for each in dense], out=dense)

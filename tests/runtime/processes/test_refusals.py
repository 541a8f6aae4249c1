"""Strategies that fix a parameter's shape are refused, by name, before anything is learned."""

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel.distributed import _MixedPrecision

import relflow as rf
from tests.runtime.processes.visits import small, visits
from tests.runtime.records import fitted, trainer


def ddp(**options):
    return DDPStrategy(start_method="fork", **options)


STRATEGIES = {
    "static_graph": lambda: ddp(static_graph=True),
    "ddp_comm_hook": lambda: ddp(ddp_comm_hook=fp16_compress_hook),
    "mixed_precision": lambda: ddp(mixed_precision=_MixedPrecision(param_dtype=torch.bfloat16)),
    "delay_all_reduce_named_params": lambda: ddp(delay_all_reduce_named_params=[("weight", torch.zeros(1))]),
    "FSDP": FSDPStrategy,
    "ModelParallel": ModelParallelStrategy,
}


@pytest.mark.parametrize("setting", STRATEGIES)
def test_fit_refuses_a_strategy_that_cannot_grow(setting):
    model = small()
    with pytest.raises(rf.TrainingError, match=f"{setting}.*vocabulary that may grow"):
        fitted(model, visits(), devices=2, strategy=STRATEGIES[setting]())
    assert rf.Category.vocabulary(model, "/page") == ()


@pytest.mark.parametrize("name", ["fsdp", "fsdp_cpu_offload", "deepspeed_stage_2"])
def test_fit_refuses_a_sharded_strategy_given_by_name(name):
    with pytest.raises(rf.TrainingError, match=f"(?i){name[:4]}.*vocabulary that may grow"):
        fitted(small(), visits(), devices=2, strategy=name)


def test_fit_refuses_compiled_ddp():
    model = small()
    model.compile()
    with pytest.raises(rf.TrainingError, match=r"torch\.compile"):
        fitted(model, visits(), devices=2)


def test_a_plain_trainer_refuses_too():
    model = small()
    with pytest.raises(Exception, match=r"static_graph=True.*vocabulary that may grow"):
        trainer(devices=2, strategy=ddp(static_graph=True)).fit(model, rf.ArrowDataModule(model, visits()))

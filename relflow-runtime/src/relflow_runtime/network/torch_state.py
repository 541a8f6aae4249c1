"""Changes torch's random seed, or a model's training mode, for the length of a block."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

#: Kept off the models, which must stay picklable.
_LOCKS: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Inside, torch's random functions follow from `seed`. Outside, they go on as if this had not run."""
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index or 0])
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """Inside, the model is in evaluation mode, without gradients, and used by one thread at a time."""
    # Not eval(), which would not restore a mixture of modes, and takes a tenth of the time of one prediction.
    with _LOCKS.setdefault(model, threading.RLock()), torch.no_grad():
        learning = _learning(model)
        try:
            _switch(*learning, training=False)
            yield
        finally:
            _switch(*learning, training=True)


def _learning(model: nn.Module) -> tuple[list[dict[str, Any]], list[nn.Module]]:
    """Of the modules in training mode: the attributes of the usual ones, and those that switch in their own way."""
    modules: list[Any] = [model]
    usual, others = [], []
    for module in modules:
        if module is not None:
            attributes = module.__dict__
            modules += module._modules.values()
            if attributes.get("training") and type(module).train is nn.Module.train:
                usual.append(attributes)
            elif module.training:
                others.append(module)
    return usual, others


def _switch(usual: list[dict[str, Any]], others: list[nn.Module], *, training: bool) -> None:
    for module in others:
        if type(module).train is nn.Module.train:  # TorchScript keeps its mode elsewhere.
            module.training = training
        else:
            module.train(training)
    for attributes in usual:
        attributes["training"] = training

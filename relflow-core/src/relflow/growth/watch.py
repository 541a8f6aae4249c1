"""Tells of each use of a large table's weight just before it happens, so that work on all its rows can be put off.

Looking rows up and overwriting them are known uses. Any other, such as a plugin's `weight.data`, has the work done
first and ends the watch. So whoever uses the weight finds what they would have found without it.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "is_cpu", "is_cuda", "is_sparse", "requires_grad", "grad")
#: These neither read nor write a row.
_HARMLESS = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in ("__len__", "numel", "size", "dim", "new_zeros", "new_empty")),
    vars(torch._C.TensorBase)["grad"].__set__,
    torch.zeros_like,
}


@dataclass(frozen=True, eq=False)
class Reader:
    """Gives a table's rows, or stand-ins for them. Its answer for a row is good until that row is next written."""

    #: Gives the rows of some slots.
    rows: Callable[[Tensor], Tensor]
    #: Gives the slots whose rows may differ from the weight's.
    differing: Callable[[], Tensor]


@dataclass(frozen=True, eq=False)
class Watcher:
    #: Does the work that was put off.
    settle: Callable[[], None]
    #: Is told of the slots whose rows are about to change.
    before_write: Callable[[Tensor], None] | None = None
    #: Answers lookups in the weight's place.
    read: Reader | None = None


class _Watched(nn.Parameter):
    """The class of a weight while it is watched. It stays the same object."""

    watchers: list[Watcher]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func in _HARMLESS:
                return func(*args, **kwargs or {})
            if (lookup := _lookup(func, args, kwargs or {})) is not None:
                weight, slots = lookup
                if (read := _stand_in(weight)) is None:
                    return func(*args, **kwargs or {})
                if not torch.is_grad_enabled():
                    return read.rows(slots.flatten()).view(*slots.shape, weight.shape[1])
            elif func is Tensor.index_copy_ and len(args) == 4 and args[1] == 0 and not isinstance(args[3], cls):
                announce_write(args[0], args[2])
                return func(*args)
        for weight in _watched_among([*args, *(kwargs or {}).values()]):
            settle(weight)
        return func(*args, **kwargs or {})

    def __deepcopy__(self, memo: Any) -> Any:
        settle(self)
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        settle(self)
        return self.__reduce_ex__(protocol)


def _lookup(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    """The weight and the slots, if this call only looks rows up."""
    if func is Tensor.index_select and len(args) == 3 and args[1] == 0 and args[2].ndim == 1:
        return args[0], args[2]
    if func is functional.embedding and kwargs.get("max_norm") is None:
        return args[1], args[0]
    return None


def _watched_among(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _watched_among(value)
        elif isinstance(value, _Watched):
            yield value


def _watchers(weight: Tensor) -> list[Watcher]:
    return weight.watchers if isinstance(weight, _Watched) else []


def _set_watchers(weight: Tensor, watchers: list[Watcher]) -> None:
    weight.__class__ = _Watched if watchers else nn.Parameter
    vars(weight).pop("watchers", None)
    if watchers:
        vars(weight)["watchers"] = watchers


def _stand_in(weight: Tensor) -> Reader | None:
    return next((each.read for each in _watchers(weight) if each.read is not None), None)


def watch(weight: nn.Parameter, watcher: Watcher) -> None:
    # One that stands in for the weight settles last, since that changes the rows.
    _set_watchers(weight, sorted([*_watchers(weight), watcher], key=lambda each: each.read is not None))


def unwatch(weight: Tensor, watcher: Watcher) -> None:
    """End one watch, if it has not ended, without doing its work."""
    if watcher in (watchers := _watchers(weight)):
        _set_watchers(weight, [each for each in watchers if each is not watcher])


def settle(weight: Tensor) -> None:
    """Do all the work that was put off, and end the watch."""
    if watchers := _watchers(weight):
        _set_watchers(weight, [])
        for each in watchers:
            each.settle()


def announce_write(weight: Tensor, slots: Tensor) -> None:
    for each in _watchers(weight):
        if each.before_write is not None:
            each.before_write(slots)


def unwatched(weight: Tensor) -> Tensor:
    """`weight.data`, with no watcher told. A caller may write only what no watcher still needs."""
    with torch._C.DisableTorchFunctionSubclass():
        return weight.data


def reader(weight: Tensor) -> Reader:
    """Gives the rows as lookups find them now."""
    rows = unwatched(weight)
    return _stand_in(weight) or Reader(partial(rows.index_select, 0), partial(rows.new_zeros, 0, dtype=torch.int64))

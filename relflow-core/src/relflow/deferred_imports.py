"""Keeps tensordict and Lightning from importing torchmetrics and torch's compiler before anything uses them.

Those two take twice as long to import as torch does. tensordict and Lightning want them at the top of their modules,
but only for two things that can wait:

- **Decorators that instruct the compiler.** Nothing is compiled before `torch._dynamo` is imported, so they are applied
  at the end of that import.
- **Classes for `isinstance`.** A class has no instance before its library is imported, so an empty placeholder gives
  the same answers. At the end of that import, the real class takes its place.

Both libraries run their own code, `sys.modules` holds only real modules, and whatever is patched is put back when their
import ends. A library that was imported before relflow, or that asks for anything else, is imported the usual way.
"""

import builtins
import functools
import gc
import importlib
import sys
from abc import ABC
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

_COMPILER, _METRICS = "torch._dynamo", "torchmetrics"

#: The release of Lightning whose use of these classes and decorators has been read. Any other is left alone.
LIGHTNING = "2.6."
_CLASSES = {_COMPILER: {"OptimizedModule"}, _METRICS: {"Metric", "MetricCollection"}}

#: What is left to do when a library has been imported.
_waiting: defaultdict[str, list[Callable[[], object]]] = defaultdict(list)


def install() -> None:
    """Watch for the imports of these libraries, in whichever module and order they come."""
    sys.meta_path.insert(0, _Finder())


class Uncompiled:
    """In a class's body, a method that the compiler must leave alone.

    It is `function` until the compiler is imported, and from then on what `disabled()` gives.
    """

    def __init__(self, function: Callable[..., Any], disabled: Callable[[], Callable[..., Any]]) -> None:
        self._function, self._disabled = function, disabled

    def __set_name__(self, owner: type, name: str) -> None:
        setattr(owner, name, self._function)
        _after_import(_COMPILER, lambda: setattr(owner, name, self._disabled()))


def _after_import(library: str, action: Callable[[], object]) -> None:
    if library in sys.modules:
        action()
    else:
        _waiting[library].append(action)


@contextmanager
def _replaced(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside, calls of the function go to `wrapper`, with the function itself as the first argument."""
    original = getattr(owner, name)
    setattr(owner, name, functools.partial(wrapper, original))
    try:
        yield
    finally:
        setattr(owner, name, original)


def _disable_later(disable: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`torch.compiler.disable`, which waits if it decorates one of these libraries' methods or top-level functions."""
    function = args[0] if args else None
    theirs = isinstance(function, FunctionType) and function.__module__.startswith(("lightning.", "tensordict."))
    if function is None or not theirs or _COMPILER in sys.modules:
        return disable(*args, **kwargs)
    if function.__qualname__ != function.__name__:
        return Uncompiled(function, lambda: disable(*args, **kwargs))
    _after_import(_COMPILER, lambda: function.__globals__.update({function.__name__: disable(*args, **kwargs)}))
    return function


@contextmanager
def _importing_tensordict() -> Iterator[None]:
    from torch import compiler

    def mark_later(mark: Callable[[Any], Any], function: Any) -> Any:
        _after_import(_COMPILER, lambda: mark(function))
        return function  # as both decorators do

    with (
        _replaced(compiler, "allow_in_graph", mark_later),
        _replaced(compiler, "assume_constant_result", mark_later),
        _replaced(compiler, "disable", _disable_later),
    ):
        yield


@contextmanager
def _importing_lightning() -> Iterator[None]:
    from importlib.metadata import distributions, version

    if not any(each.version.startswith(LIGHTNING) for each in distributions(name="lightning")):
        yield
        return

    from lightning_utilities.core import imports
    from torch import compiler

    def compare_version(compare: Callable[..., Any], package: str, op: Any, other: str, **kwargs: Any) -> Any:
        if package != _METRICS:
            return compare(package, op, other, **kwargs)
        return op(imports.Version(version(package)), imports.Version(other))  # type: ignore[attr-defined]

    with (
        _replaced(compiler, "disable", _disable_later),
        _replaced(imports, "compare_version", compare_version),
        _replaced(builtins, "__import__", _import_for_lightning),
    ):
        yield


def _import_for_lightning(
    usual: Callable[..., Any],
    name: str,
    globals: dict[str, Any] | None = None,
    locals: Mapping[str, Any] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> Any:
    """What an `import` statement calls while Lightning loads."""
    if name in _CLASSES and name not in sys.modules and globals is not None and globals is locals:
        importer = globals.get("__name__", "")
        if importer.startswith("lightning.") and fromlist and _CLASSES[name].issuperset(fromlist):
            return SimpleNamespace(**{each: _placeholder(name, each, globals) for each in fromlist})
        if importer == "lightning.pytorch._graveyard._torchmetrics":  # It only mends torchmetrics before 0.8.
            _after_import(name, lambda: globals.update({name: sys.modules[name]}))
            return None
    return usual(name, globals, locals, fromlist, level)


def _placeholder(library: str, name: str, namespace: dict[str, Any]) -> type:
    """An empty class, which gives way to the library's own in `namespace` and as the base of any subclass."""
    from torch.nn import Module

    class Placeholder(Module, ABC):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            # Lightning keeps each logged value in a subclass of Metric, so logging one needs the real class.
            getattr(importlib.import_module(library), name).__init__(self, *args, **kwargs)

    def give_way() -> None:
        real = namespace[name] = getattr(sys.modules[library], name)
        for subclass in Placeholder.__subclasses__():
            subclass.__bases__ = (real,)

    _after_import(library, give_way)
    return Placeholder


@contextmanager
def _without_collections() -> Iterator[None]:
    """These imports make a million objects that last, which the garbage collector would visit again and again."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # What the program has frozen must stay so.
            # Together, these move every object to the oldest generation without visiting it.
            gc.freeze()
            gc.unfreeze()
        gc.enable()


#: The context in which each is imported. The garbage collector pauses for all of them.
_WATCHED: dict[str, Callable[[], AbstractContextManager[None]]] = {
    "tensordict": _importing_tensordict,
    "lightning": _importing_lightning,
    "torch": nullcontext,
    "relflow_runtime.model": nullcontext,
    _COMPILER: nullcontext,
    _METRICS: nullcontext,
}


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in _WATCHED:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                if spec := finder.find_spec(name, path, target):
                    spec.loader = spec.loader and _Loader(spec.loader)  # type: ignore[assignment]
                    return spec
        return None


class _Loader:
    """Runs a watched library's own loader, and then what was waiting for that library."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        with _without_collections(), _WATCHED[module.__name__]():
            self._loader.exec_module(module)
        for action in _waiting.pop(module.__name__, ()):
            action()

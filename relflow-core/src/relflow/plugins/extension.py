"""A datatype's name, the Arrow types that it accepts, and its components."""

import importlib.util
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

import pyarrow as pa

from relflow.arrow.families import Families, Matcher
from relflow.arrow.layouts import plain, single
from relflow.errors import DataError, PluginError, closest
from relflow.plugins import components
from relflow.plugins.hookspecs import CONTRACT, hookimpl
from relflow.plugins.registry import registry

Component = TypeVar("Component", bound=Callable[..., Any])
Migration = Callable[..., tuple[dict[str, Any], dict[str, Any]]]


class Extension:
    """One datatype. Creating it registers it under `name`. `components` has what is registered, by name.

    Args:
        name: Lowercase letters, digits and underscores. `signed_scalar` appears as `rf.SignedScalar`.
        types: The accepted families of terminal values, such as `(int | float,)` or `(str, bytes)`. The first lets
            integers and floats mix in one field, and the second takes either but not a mix. `(dict,)` takes structs and
            maps. Nulls always pass, and so do lists of accepted values.
        arrow: Matchers for atoms in `types` that have no standard Arrow equivalent: `{Decimal: pa.types.is_decimal}`.
        requires: Optional dependencies, from import name to what the user installs. They are checked when a model is
            built or loaded, so import them inside the components.
        packed: Positions are independent, so every component gets the geometry `(n,)` without padding.
        weighted: `loss` and `calibrate` honour `batch.sample_weight`. Otherwise `loss` is called for each weight.
        features: What an input offers the trees that are blended with the network. "numbers": the content is one number
            or a row of them at each position. "label": it is one label, as a `LabelField` has it, or as its place in a
            fixed list. "labels": the field's `held` labels, any number at each position. To export trees that read one
            of the first two, `Export.encode` gives that content. Without this, only the network reads the field.
        structural: Each option that decides the shape or the meaning of learned state, with the component that is
            built from it, "Embedder" or "Decoder". The latter counts only in a field that has a decoder. Without this,
            every option counts as structural.
        maximized: The metrics of which more is better, for `fit(monitor=)`. A `*` stands for any text.
        version: The version of the options and state that a saved model holds for this datatype.
        migrate: `migrate(version, options, state)` returns a saved field's options and tensors as this version expects
            them. `state` has names such as `embedder.linear.weight`, and no `decoder.` ones without a decoder. It
            includes those that a model keeps for later, which return to where they were. A parameter named `ancestors`
            gets the saved options of the branches around the field, nearest first. For a checkpoint, it is called for
            the last state and for the best. The optimizer's state is not migrated, so a fit resumes only if the
            parameters stay the same.
        contract: The version of the plugin contract that this datatype needs, now 1. An older core refuses it.
    """

    def __init__(
        self,
        name: str,
        types: tuple[Any, ...],
        *,
        arrow: Mapping[type, Matcher] | None = None,
        requires: Mapping[str, str] | None = None,
        packed: bool = False,
        weighted: bool = False,
        features: Literal["numbers", "label", "labels"] | None = None,
        structural: Mapping[str, str] | None = None,
        maximized: Iterable[str] = (),
        version: int = 1,
        migrate: Migration | None = None,
        contract: int = 1,
    ) -> None:
        self.name = name
        if not re.fullmatch(r"[a-z0-9_]+", name) or name == "branch":
            raise self.fault("a name has only lowercase letters, digits and underscores, and is not 'branch'.")
        if contract > CONTRACT:
            raise self.fault(
                f"it needs plugin contract {contract}, and this relflow has {CONTRACT}. Upgrade relflow-core."
            )
        try:
            self._families = Families(types, arrow or {})
        except ValueError as error:
            raise self.fault(str(error)) from None
        if not isinstance(requires or {}, Mapping):
            raise self.fault('requires= maps an import name to what the user installs, as in {"yaml": "pyyaml"}.')
        if structural is not None and not (
            isinstance(structural, Mapping) and all(each in ("Embedder", "Decoder") for each in structural.values())
        ):
            raise self.fault('structural= maps an option to "Embedder" or "Decoder", as in {"width": "Embedder"}.')
        if features not in (None, "numbers", "label", "labels"):
            raise self.fault(f'features={features!r} is none of "numbers", "label" and "labels". Choose one, or None.')
        self.types = types
        self.features = features
        self.requires = dict(requires or {})
        self.packed = packed
        self.weighted = weighted
        self.structural = None if structural is None else dict(structural)
        self.maximized = (maximized,) if isinstance(maximized, str) else tuple(maximized)
        self.version = version
        self.migrate = migrate
        self.components: dict[str, Any] = {}
        self.callbacks: list[Callable[[], Any]] = []
        self.distribution = registry.add(self, name, module=sys._getframe(1).f_globals.get("__name__", ""))

    def __repr__(self) -> str:
        return f"Extension({self.name!r})"

    def register(self, component: Component) -> Component:
        """Add a component, whose own name says which one it is."""
        name = getattr(component, "__name__", repr(component))
        if name not in components.NAMES:
            known = ", ".join(components.NAMES)
            raise self.fault(f"{name!r} is not a component.{closest(name, components.NAMES)} Use one of: {known}.")
        if problem := components.fault(name, component):
            raise self.fault(problem)
        if name == "Request":
            request: Any = component
            if request.model_fields["type"].default != self.name:
                raise self.fault(f'Request must declare `type: Literal["{self.name}"] = "{self.name}"`.')
            for option in sorted((self.structural or {}).keys() - request.model_fields.keys()):
                hint = closest(option, request.model_fields)
                raise self.fault(f"structural= names {option!r}, which is not an option of its Request.{hint}")
            request.extension = self
        self.components[name] = component
        return component

    def callback(self, factory: Component, *more: Callable[[], Any]) -> Component:
        """Add Lightning callback classes or factories. Each is called once per run that uses this datatype."""
        for each in (factory, *more):
            if not callable(each):
                raise self.fault(f"callback() takes a class or a factory, not the instance {each!r}.")
            self.callbacks.append(each)
        return factory

    def accepts(self, datatype: pa.DataType) -> bool:
        """Whether `types` covers this Arrow type, or what its lists hold."""
        return self._families.accept(datatype)

    def prepare(self, values: pa.Array | pa.ChunkedArray, address: str = "/") -> pa.Array:
        """Check a whole leaf's type, decode dictionaries, and promote unions where no value changes."""
        array = single(values) if isinstance(values, pa.ChunkedArray) else plain(values)
        if self._families.accept(array.type):
            return self._families.prepare(array)
        if array.is_null(nan_is_null=True).false_count == 0:
            return pa.nulls(len(array))
        example = array.filter(array.is_valid())[0].as_py()
        raise DataError.at(
            address,
            f"the data has the type {array.type}, with values such as {example!r:.80}, but "
            f"{self.name} takes {self._families}. Cast the column, or choose another datatype.",
        )

    def check(self, address: str, *, reconstructed: bool, embedded: bool) -> None:
        """Refuse a field that needs a component which this datatype lacks."""
        needs = dict.fromkeys(("Request", "TensorField", "Embedder"), "every field")
        if embedded:
            needs["Decoder"] = "embed=True"
        if reconstructed:
            needs |= dict.fromkeys(("Decoder", "loss"), "a reconstructing mask")
        for first, second in (("output", "write"), ("observe", "learn")):
            if first in self.components or second in self.components:
                needs |= dict.fromkeys((first, second), f"the pair of {first} and {second}")
        for name, reason in needs.items():
            if name not in self.components:
                raise self.fault(f"it has no {name}, which {reason} needs. Register one, or change the field.", address)

    def check_requirements(self, address: str) -> None:
        """Refuse a field whose optional dependencies are not installed."""
        for module, distribution in self.requires.items():
            try:
                found = (sys.modules.get(module) or importlib.util.find_spec(module)) is not None
            except ImportError:
                found = False
            if not found:
                raise self.fault(f"it needs the module {module!r}. Install {distribution}.", address)

    def fault(self, problem: str, address: str | None = None) -> PluginError:
        """An error that names this datatype."""
        return PluginError(f"{address + ': ' if address else ''}datatype {self.name!r}: {problem}", address=address)

    @hookimpl
    def relflow_datatype(self, name: str) -> "Extension | None":
        return self if name == self.name else None

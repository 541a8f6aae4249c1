"""Finds datatypes: those defined in this process, then installed ones, loaded one at a time."""

import sys
import warnings
from functools import cached_property
from typing import Any

import importlib_metadata
import pluggy

from relflow.errors import PluginError, closest
from relflow.plugins import hookspecs


def public_name(name: str) -> str:
    """`signed_scalar` as `SignedScalar`."""
    return "".join(word.capitalize() for word in name.split("_"))


def distribution_of(entry: importlib_metadata.EntryPoint) -> str:
    return entry.dist.name if entry.dist else entry.module


class Registry:
    """The pluggy plugin manager, and the rules for two extensions that want one name."""

    def __init__(self) -> None:
        self.manager = pluggy.PluginManager(hookspecs.PROJECT)
        self.manager.add_hookspecs(hookspecs)
        self._scripted: set[str] = set()
        self._loading: set[str] = set()
        self._modules: dict[str, str] = {}

    @cached_property
    def installed(self) -> dict[str, list[importlib_metadata.EntryPoint]]:
        """The entry points by name. Listing them imports nothing."""
        entries: dict[str, list[importlib_metadata.EntryPoint]] = {}
        for entry in importlib_metadata.entry_points(group=hookspecs.DATATYPES):
            entries.setdefault(entry.name, []).append(entry)
        return entries

    def names(self) -> list[str]:
        return sorted({*self.installed, *self._scripted})

    def refresh(self) -> None:
        """Notice what has been installed since the last look."""
        self.__dict__.pop("installed", None)

    def add(self, extension: object, name: str, module: str) -> str | None:
        """Register an extension that `module` defines. Returns the distribution that installed it, if one did."""
        entries = self.installed.get(name, [])
        # An entry point may only name an extension that another package defines. It is installed all the same.
        package = module.split(".")[0]
        own = next((entry for entry in entries if name in self._loading or entry.module.split(".")[0] == package), None)
        if own is None or name not in self._scripted:
            previous = self.manager.unregister(name=name) if self.manager.has_plugin(name) else None
            self.manager.register(extension, name)
            self._modules[name] = module
            if previous is not None or (entries and own is None):
                warnings.warn(f"The datatype {name!r} defined in {module} replaces another of that name.", stacklevel=3)
        if own is None:
            self._scripted.add(name)
        return None if own is None else distribution_of(own)

    def get(self, name: str) -> Any:
        """The extension called `name`, imported now if it has to be."""
        extension = self._ask(name) if name in self._scripted else self._load(name)
        if extension is None:
            entry = self.installed[name][0]
            raise PluginError(
                f"{distribution_of(entry)} lists the datatype {name!r}, but {entry.value} defines no Extension "
                "of that name. An entry point must be named after its extension."
            )
        return extension

    def _ask(self, name: str) -> Any:
        return self.manager.hook.relflow_datatype(name=name, contract=hookspecs.CONTRACT)

    def _load(self, name: str) -> Any:
        if name not in self.installed:
            self.refresh()
        entries = self.installed.get(name, [])
        if not self.names():
            raise PluginError("No datatype is installed. Install relflow-tools[fit] for the built-in ones.")
        if not entries:
            raise PluginError(
                f"No datatype is called {name!r}.{closest(name, self.names())} "
                "Install the distribution that provides it, or import the module that defines it."
            )
        if len(entries) > 1:
            rivals = " and ".join(sorted(map(distribution_of, entries)))
            raise PluginError(f"{rivals} each provide a datatype called {name!r}. Uninstall all but one.")
        return self._ask(name) if self.manager.has_plugin(name) else self._import(entries[0])

    def _import(self, entry: importlib_metadata.EntryPoint) -> Any:
        before = dict(self.manager.list_name_plugin())
        self._loading.add(entry.name)
        try:
            loaded = entry.load()
            if not self.manager.has_plugin(entry.name) and not self.manager.is_registered(loaded):
                self.manager.register(loaded, f"{entry.name} = {entry.value}")
                self.manager.check_pending()
            return self._ask(entry.name)
        except Exception as error:
            # What a module created before its import failed is incomplete. Modules that it imported are whole.
            for name in dict(self.manager.list_name_plugin()).keys() - before.keys():
                if name == entry.name or self._modules.get(name) not in sys.modules:
                    self.manager.unregister(name=name)
                    self._scripted.discard(name)
            raise PluginError(
                f"The datatype {entry.name!r} of {distribution_of(entry)} failed to load: "
                f"{type(error).__name__}: {error}. Upgrade or reinstall that distribution."
            ) from error
        finally:
            self._loading.discard(entry.name)


registry = Registry()


def datatype(name: str) -> Any:
    """The request class of the datatype called `name`: `datatype("signed_scalar")` is `rf.SignedScalar`."""
    extension = registry.get(name)
    if "Request" not in extension.components:
        raise extension.fault("it has no Request. Register one.")
    return extension.components["Request"]


def datatypes() -> list[str]:
    """The names of the datatypes that are installed or defined in this process, sorted. None is imported."""
    registry.refresh()
    return registry.names()

"""A library's private names are used in one module, so that an upgrade can break only that one."""

import ast
import importlib
import tomllib
from pathlib import Path

import pytest
from lightning import Callback, LightningDataModule, LightningModule
from lightning.pytorch.strategies import Strategy
from packaging.requirements import Requirement
from packaging.version import Version
from torch import nn
from torchmetrics import Metric

ROOT = Path(__file__).parents[2]
SOURCES = {path: ast.parse(path.read_text()) for path in sorted(ROOT.glob("relflow-*/src/**/*.py"))}
LIBRARIES = {"lightning": "relflow-runtime", "torchmetrics": "relflow-runtime", "ray": "relflow-embed"}
OUTSIDE = {path: tree for path, tree in SOURCES.items() if path.stem not in {f"{name}_internals" for name in LIBRARIES}}
#: Private names that every torch module has, and those of the standard library.
NOT_THEIRS = {*dir(nn.Module()), "_exit", "_getframe"}
LOOPS = {"loops", "fit_loop", "validate_loop", "test_loop", "predict_loop"}


def private(name):
    return name.startswith("_") and not name.endswith("__")


def members(tree):
    """The names that the classes of a module define, for themselves or for their instances."""
    for kind in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for statement in kind.body:
            targets = getattr(statement, "targets", [getattr(statement, "target", statement)])
            yield from (getattr(target, "id", getattr(target, "name", "")) for target in targets)
        for node in ast.walk(kind):
            stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if stored and getattr(node.value, "id", "") in ("self", "cls"):
                yield node.attr


def attributes(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Subscript) and getattr(node.slice, "value", None) == "loops":
            yield "loops"
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "setattr", "hasattr"):
            yield from (each.value for each in node.args[1:2] if isinstance(each, ast.Constant))


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = [node.module] if getattr(node, "module", None) else []
            yield from (".".join([*prefix, alias.name]).split(".") for alias in node.names)


def internal_names():
    """Every private member of a class of Lightning's or of a Metric, and Ray's private modules and names."""
    names = set(dir(Metric)) | set(
        members(ast.parse(Path(importlib.import_module(Metric.__module__).__file__).read_text()))
    )
    for path in Path(importlib.import_module("lightning").__file__).parent.rglob("*.py"):
        names.update(members(ast.parse(path.read_text())))
    names.update(dir(importlib.import_module("ray")))
    return {name for name in names if private(name)} - NOT_THEIRS | LOOPS


def test_only_the_internals_modules_use_private_names():
    theirs = internal_names() - {name for tree in OUTSIDE.values() for name in members(tree)}
    found = {
        path.stem: names
        for path, tree in SOURCES.items()
        if (
            names := theirs.intersection(attributes(tree))
            | {".".join(parts) for parts in imports(tree) if parts[0] in LIBRARIES and any(map(private, parts))}
        )
    }
    assert sorted(found) == sorted(f"{name}_internals" for name in LIBRARIES), found


def test_no_other_class_overrides_a_private_member():
    found = []
    for path, tree in OUTSIDE.items():
        for node in (each for each in tree.body if isinstance(each, ast.ClassDef) and each.bases):
            module = ".".join(path.relative_to(ROOT).with_suffix("").parts[2:]).removesuffix(".__init__")
            kind = getattr(importlib.import_module(module), node.name)
            if isinstance(kind, type) and issubclass(
                kind, Callback | LightningDataModule | LightningModule | Metric | Strategy
            ):
                bases = [base for base in kind.__mro__ if base.__module__.partition(".")[0] in LIBRARIES]
                inherited = {name for base in bases for name in vars(base) if private(name)} - NOT_THEIRS
                found += [(module, node.name, name) for name in inherited.intersection(members(node))]
    assert found == []


def test_only_one_module_reads_scikit_learns_trees_by_their_private_names():
    """tests/data/tabular/test_forest.py checks that they still mean what it takes them to."""
    for name in "._predictors", "._baseline_prediction":
        assert [path.stem for path in SOURCES if name in path.read_text()] == ["boosting"]


@pytest.mark.parametrize("library", [*LIBRARIES, "scikit-learn"])
def test_a_declared_range_ends_with_the_minor_version_that_is_tested(library):
    part, extra = ("relflow-data", "trees") if library == "scikit-learn" else (LIBRARIES[library], library)
    project = tomllib.loads((ROOT / part / "pyproject.toml").read_text())["project"]
    lines = [*project["dependencies"], *project.get("optional-dependencies", {}).get(extra, ())]
    (allowed,) = (each.specifier for each in map(Requirement, lines) if each.name == library)
    pins = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line)
    pinned = Version(pins[library])
    assert pinned in allowed
    assert f"{pinned.major}.{pinned.minor + 1}" not in allowed

"""Each distribution declares the libraries that it imports, and requires no others."""

import ast
import sys
import tomllib
from functools import cache
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
FOLDERS = sorted(ROOT.glob("relflow-*"))
OURS = {package.name: [folder.name] for folder in FOLDERS for package in folder.glob("src/relflow*")}
#: `relflow.testing` only passes on two names, and says what to install if they are missing.
UNDECLARED = {"relflow-core": {"relflow-conformance"}}
#: The standard library reads tzdata, and the suite finds the scorer by its entry point. The runtime reads the
#: private state of a plugin's torchmetrics, so it bounds the version of a library that it need not import.
UNIMPORTED = {
    "relflow-scoring": {"tzdata"},
    "relflow-conformance": {"relflow-scoring"},
    "relflow-runtime": {"torchmetrics"},
}


@cache
def providers():
    return {**packages_distributions(), **OURS}


def imported_by(folder):
    modules = set()
    for file in folder.glob("src/**/*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                modules |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
    packages = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names
    return {canonicalize_name(providers()[package][0]) for package in packages} - {folder.name}


def names(lines):
    return {canonicalize_name(Requirement(line).name) for line in lines}


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_distribution_declares_what_it_imports_and_no_more(folder):
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    required, imported = names(project["dependencies"]), imported_by(folder)
    optional = names(line for lines in project.get("optional-dependencies", {}).values() for line in lines)
    assert imported - required - optional <= UNDECLARED.get(folder.name, set())
    assert required - imported <= UNIMPORTED.get(folder.name, set())

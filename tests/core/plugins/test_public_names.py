"""The public names, which are promised to users and to plugins."""

import ast
from pathlib import Path

import relflow as rf


def test_every_public_name_resolves_and_editors_see_the_same_ones():
    stub = ast.parse(Path(rf.__file__).with_suffix(".pyi").read_text())
    imports = [node for node in stub.body if isinstance(node, ast.ImportFrom) and node.module.startswith("relflow")]
    homes = {alias.name: node.module for node in imports for alias in node.names}
    assert sorted(homes) == rf.__all__
    for name, module in homes.items():
        assert getattr(rf, name) is getattr(__import__(module, fromlist=[name]), name)


def test_every_public_error_is_a_relflow_error():
    errors = [getattr(rf, name) for name in rf.__all__ if name.endswith("Error")]
    assert {issubclass(error, rf.RelflowError) for error in errors} == {True}

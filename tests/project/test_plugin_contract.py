"""The contract's pages name every class that the built-in datatypes use, and they or the reference every member."""

import ast
import functools
import inspect
import re
import textwrap
import types
from pathlib import Path

import relflow as rf
import relflow_types_builtin

PAGES = [Path(__file__).parents[2] / "docs" / "plugins" / f"{name}.md" for name in ("contract", "labels", "exporting")]
TEXT = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
NODES = [
    node
    for file in Path(relflow_types_builtin.__file__).parent.rglob("*.py")
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
]
ATTRIBUTES = [node for node in NODES if isinstance(node, ast.Attribute)]
CORE = {node.attr for node in ATTRIBUTES if getattr(node.value, "id", None) == "rf"} & set(rf.__all__)
#: Members are matched by name. The built-ins use these names only on other objects, such as tensors and tables.
NAMESAKES = {
    *("Address.names", "Graph.output", "Movable.to", "Node.embed", "Prediction.state", "RequestBase.weight"),
    *("Pointer.counts", "Pointer.forward", "Pointer.head", "Stored.restore", "Symbol.name", "Table.forward"),
    *(f"Schema.{name}" for name in ("columns", "counted", "embed", "fields", "kinds", "targets", "vocabularies")),
    *("TableGroup.tables", "TensorFieldBase.take", "TensorFieldBase.to", "TensorInput.valued"),
    *("Vocabulary.find", "Vocabulary.join", "Vocabulary.restore"),
}


def members(kind):
    """The public names that a class itself defines: methods, fields, and what its methods assign."""
    (tree,) = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
    names = {*vars(kind), *inspect.get_annotations(kind)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            names.add(node.attr)
    return {name for name in names if not name.startswith("_")}


def described(kind):
    """The words in code type, in the sections that name this class or one that is built on it."""
    names = [name for name in rf.__all__ if kind in getattr(getattr(rf, name), "__mro__", ())]
    prose = re.sub(r"^```python\n.*?^```$", "", TEXT, flags=re.MULTILINE | re.DOTALL)
    sections = [each for each in re.split(r"\n#+ ", prose) if re.search(rf"\brf\.({'|'.join(names)})\b", each)]
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", "\n".join(sections)))))


def in_reference(kind):
    """The members that have a docstring, and those that the class's own lists or has in code type."""
    text = kind.__doc__ or ""
    named = {
        *re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", text))),
        *re.findall(r"^ +(\w+): ", text, re.MULTILINE),
    }
    # A method that overrides another is described there.
    functions = (
        *vars(kind).items(),
        *(each for base in kind.__mro__[1:] if is_ours(base) for each in vars(base).items()),
    )
    routines = (types.FunctionType, classmethod, staticmethod, property, functools.cached_property)
    return named | {name for name, member in functions if isinstance(member, routines) and member.__doc__}


def is_ours(kind):
    return kind.__module__.startswith("relflow.")


def test_built_ins_reach_core_only_through_its_public_names():
    imported = {alias.name for node in NODES if isinstance(node, ast.Import) for alias in node.names}
    sources = {node.module for node in NODES if isinstance(node, ast.ImportFrom)}
    assert [name for name in imported | sources if name.startswith("relflow.")] == []
    assert "relflow" not in sources


def test_the_contract_names_every_class_and_function_that_a_built_in_uses():
    assert "Vocabulary" in CORE
    assert sorted(CORE - set(re.findall(r"\brf\.(\w+)", TEXT))) == []


def test_the_contract_describes_every_member_that_a_built_in_uses_or_overrides():
    classes = [node for node in NODES if isinstance(node, ast.ClassDef) and node.bases]
    methods = {each.name for node in classes for each in node.body if isinstance(each, ast.FunctionDef)}
    used = {node.attr for node in ATTRIBUTES} | methods
    # A built-in uses a Model only as a ModelView.
    public = [getattr(rf, name) for name in CORE - {"Model"} | {"Graph"}]
    kinds = {base for each in public for base in getattr(each, "__mro__", ()) if is_ours(base)}
    known = {kind: described(kind) | in_reference(kind) for kind in kinds}
    missing = {f"{kind.__name__}.{name}" for kind in kinds for name in members(kind) & used - known[kind]}
    missing -= NAMESAKES
    assert not missing, f"Describe each in a docstring, or list it as a namesake: {sorted(missing)}"

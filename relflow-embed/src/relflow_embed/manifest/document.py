"""YAML as plain mappings, lists and strings.

The schema, not YAML, gives each scalar its type, so `no`, `1.10` and `007` stay names and `1e-4` is a number.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from relflow_embed.errors import ManifestError

MAX_BYTES = 2**20
MAX_NODES = 20_000
MAX_DEPTH = 16
TAGS = {
    f"tag:yaml.org,2002:{name}"
    for name in ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "value", "merge")
}
SYNONYMS = {"min_token_count": "embed_min_token_count", "embed_min_token_count": "min_token_count"}


def parse(text: str | bytes) -> Any:
    left = MAX_NODES

    def plain(node: yaml.Node, path: tuple[str, ...]) -> Any:
        nonlocal left
        left -= 1
        where = f"{'.'.join(path) or 'the document'} (line {node.start_mark.line + 1})"
        if left < 0 or len(path) > MAX_DEPTH:
            raise ManifestError(
                f"{where}: expands to over {MAX_NODES:,} values or {MAX_DEPTH} levels. Remove the nested aliases."
            )
        if node.tag not in TAGS:
            raise ManifestError(f"{where}: the tag {node.tag!r} is not allowed. Write a plain value.")
        if isinstance(node, yaml.SequenceNode):
            return [plain(item, (*path, str(index))) for index, item in enumerate(node.value)]
        if not isinstance(node, yaml.MappingNode):
            return None if node.tag.endswith(":null") else node.value
        mapping: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.tag.endswith(":merge"):
                raise ManifestError(f"{where}: has a key that is not a name. Write each key out, without `<<`.")
            if key.value in mapping:
                name = ".".join((*path, key.value))
                raise ManifestError(f"{name} (line {key.start_mark.line + 1}): is repeated. Keep one.")
            mapping[key.value] = plain(value, (*path, key.value))
        return mapping

    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.reader.ReaderError as error:
        raise ManifestError(f"not text at position {error.position}: {error.reason}. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        for mark in filter(None, (error.context_mark, error.problem_mark)):
            mark.buffer = None  # The message then gives the line's number, and not its text, which may hold a password.
        raise ManifestError(f"not valid YAML. Correct it there, and indent with spaces:\n{error}") from None
    except RecursionError:
        raise ManifestError(f"nested deeper than {MAX_DEPTH} levels. Flatten it.") from None
    return None if root is None else plain(root, ())


def read(path: Path) -> Mapping[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ManifestError(f"cannot be read ({error.strerror}). Give the path of a manifest file.") from None
    if len(data) > MAX_BYTES:
        raise ManifestError("is larger than 1 MiB. Give the path of the manifest, not of the data.")
    tree = parse(data)
    if not isinstance(tree, dict):
        raise ManifestError("is not a mapping of keys. A manifest starts with `drtml: 4`.")
    return tree


def overridden(tree: Mapping[str, Any], override: str) -> dict[str, Any]:
    """A copy of `tree` with one `dotted.key=value` set. The `params.` before compute and runtime is optional."""
    name, equals, text = override.partition("=")
    keys = name.strip().split(".")
    if not equals or not all(keys):
        raise ManifestError(f"the override {override!r} is not dotted.key=value. Write, say, compute.embed_dim=64.")
    if keys[0] in ("compute", "runtime"):
        keys.insert(0, "params")
    root = node = dict(tree)
    for depth, key in enumerate(keys[:-1], 1):
        child = {} if node.get(key) is None else node[key]
        if not isinstance(child, Mapping):
            raise ManifestError(f"{'.'.join(keys[:depth])}: has no keys for {override!r} to set. Set it as a whole.")
        node[key] = copy = dict(child)
        node = copy
    if keys[:-1] == ["params", "compute"] and keys[-1] in SYNONYMS:
        node.pop(SYNONYMS[keys[-1]], None)
    try:
        node[keys[-1]] = parse(text)
    except ManifestError as error:
        raise ManifestError(f"the override of {name}: {error}") from None
    return root

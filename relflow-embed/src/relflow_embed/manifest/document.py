"""YAML as plain mappings, lists and strings.

The schema, not YAML, gives each scalar its type, so `no`, `1.10` and `007` stay names and `1e-4` is a number.
"""

import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

import relflow as rf
from relflow_data.strict_yaml import read_yaml
from relflow_embed.errors import ManifestError

MAX_BYTES = 2**20
MAX_ALIASED = 20_000
MAX_DEPTH = 16
SYNONYMS = {"min_token_count": "embed_min_token_count", "embed_min_token_count": "min_token_count"}


def parse(text: str | bytes) -> Any:
    try:
        return read_yaml(text, MAX_DEPTH, max_aliased=MAX_ALIASED, as_text=True)
    except rf.SchemaError as error:
        raise ManifestError(str(error)) from None
    except yaml.reader.ReaderError as error:
        raise ManifestError(f"not text at position {error.position}: {error.reason}. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        for mark in filter(None, (error.context_mark, error.problem_mark)):
            mark.buffer = None  # The message then gives the line's number, and not its text, which may hold a password.
        raise ManifestError(
            f"not plain YAML. Correct it there, with no tags, and indent with spaces:\n{error}"
        ) from None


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


def start_override(snapshot: str | PathLike[str]) -> str:
    """The override that makes a run an update of `snapshot`. JSON's quoting is also YAML's."""
    return f"embed_train.start_from={json.dumps(str(Path(snapshot).absolute()), ensure_ascii=False)}"

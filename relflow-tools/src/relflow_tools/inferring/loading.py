"""Reads a schema from YAML."""

import os
from pathlib import Path
from typing import Any

import yaml

import relflow as rf
from relflow_tools.strict_yaml import read_yaml

MAX_BYTES = 4 * 2**20
_MAX_NESTING = 80


def load_schema(path: str | os.PathLike[str]) -> rf.Schema:
    """The schema in a YAML file, as `relflow infer` writes one. Beside `fields`, it may set any option of a model."""
    try:
        with Path(path).open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise rf.SchemaError(f"{path} cannot be read ({error.strerror}). `relflow infer` writes a schema.") from error
    if len(text) > MAX_BYTES:
        raise rf.SchemaError(f"{path} is larger than {MAX_BYTES >> 20} MiB. Name a schema, not data or a model.")
    try:
        return parse(text)
    except rf.RelflowError as error:
        raise type(error)(f"{path}: {error}") from error
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise rf.SchemaError(f"{path} is not YAML: {' '.join(str(error).split())}") from error


def parse(text: str | bytes) -> rf.Schema:
    given = read_yaml(text, _MAX_NESTING)
    given = given if isinstance(given, dict) else {}
    return rf.Schema(**given | {"fields": _fields(given.get("fields"), rf.Address())})


def _fields(given: Any, parent: rf.Address) -> dict[str, Any]:
    if not isinstance(given, dict) or not given:
        raise rf.SchemaError(f"{parent} needs the key `fields`, with `NAME: {{type: DATATYPE}}` for each beneath it.")
    return {name: _node(each, parent.child(name)) for name, each in given.items()}


def _node(given: Any, address: rf.Address) -> Any:
    if not isinstance(given, dict) or not isinstance(given.get("type"), str):
        raise rf.SchemaError(f"{address} needs the key `type`: branch, or one of {', '.join(rf.datatypes())}.")
    fields = {"fields": _fields(given.get("fields"), address)} if given["type"] == "branch" else {}
    try:
        return (rf.Branch if fields else rf.datatype(given["type"]))(**given | fields)
    except rf.RelflowError as error:
        # A name that no datatype has is a mistake in the file, unlike a datatype that fails to load.
        kind = type(error) if given["type"] in rf.datatypes() else rf.SchemaError
        raise kind(f"{address}: {error}") from error

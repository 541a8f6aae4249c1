"""A schema as YAML: reading one, and writing a proposal so that no name or reason can be read as anything but text."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml

import relflow as rf
from relflow_data.locations import location
from relflow_data.strict_yaml import read_yaml
from relflow_tools.infer.sizes import Setting

MAX_BYTES = 4 * 2**20
_MAX_NESTING = 80


def load_schema(path: str | os.PathLike[str]) -> rf.Schema:
    """The schema in a YAML file, as `relflow infer` writes one. Beside `fields`, it may set any option of a model."""
    try:
        with location(path).open("rb") as file:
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


_LONGEST_SIMPLE_KEY = 1000


@dataclass(frozen=True)
class Choice:
    """A leaf, or with `fields` a branch."""

    options: Mapping[str, Any]
    reason: str
    fields: "Mapping[str, Choice]" = field(default_factory=dict)


def document(
    heading: str,
    settings: Mapping[str, Setting],
    fields: Mapping[str, Choice],
    left_out: Mapping[str, str],
    remarks: Mapping[str, str],
) -> str:
    options = [f"{name}: {each.value}  {as_comment(each.reason)}" for name, each in settings.items()]
    lines = [as_comment(heading), *options, "fields:", *_lines(fields, "  ")]
    if remarks:
        lines += ["", "# To check.", *(as_comment(f"  {address}: {remark}") for address, remark in remarks.items())]
    if left_out:
        lines += ["", "# Left out. --keep COLUMN brings one back."]
        lines += [as_comment(f"  {address}: {reason}") for address, reason in left_out.items()]
    return "\n".join(lines) + "\n"


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def _lines(fields: Mapping[str, Choice], indent: str) -> Iterator[str]:
    for name, choice in fields.items():
        key, comment = _key(name), as_comment(choice.reason)
        key = f"{indent}{key}:" if len(key) < _LONGEST_SIMPLE_KEY else f"{indent}? {key}\n{indent}:"
        if not choice.fields:
            yield f"{key} {_flow(dict(choice.options))}  {comment}"
            continue
        yield f"{key}  {comment}"
        yield from (f"{indent}  {option}: {_flow([value])[1:-1]}" for option, value in choice.options.items())
        yield f"{indent}  fields:"
        yield from _lines(choice.fields, indent + "    ")


def _key(name: str) -> str:
    if re.fullmatch(r"[A-Za-z_]\w*", name) and yaml.safe_load(name) == name:
        return name
    return yaml.safe_dump(name, default_style='"', width=sys.maxsize, allow_unicode=True).strip()


def _flow(value: Any) -> str:
    return yaml.safe_dump(value, default_flow_style=True, sort_keys=False, width=sys.maxsize).strip()


def as_comment(text: str) -> str:
    return f"# {printable(text)}"

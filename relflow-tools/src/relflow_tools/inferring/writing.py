"""A proposal as YAML, in which no name and no reason can be read as anything but text."""

import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml

from relflow_tools.inferring.sizing import Setting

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
    options = [f"{name}: {each.value}  {_comment(each.reason)}" for name, each in settings.items()]
    lines = [_comment(heading), *options, "fields:", *_lines(fields, "  ")]
    if remarks:
        lines += ["", "# To check.", *(_comment(f"  {address}: {remark}") for address, remark in remarks.items())]
    if left_out:
        lines += ["", "# Left out. --keep COLUMN brings one back."]
        lines += [_comment(f"  {address}: {reason}") for address, reason in left_out.items()]
    return "\n".join(lines) + "\n"


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def _lines(fields: Mapping[str, Choice], indent: str) -> Iterator[str]:
    for name, choice in fields.items():
        key, comment = _key(name), _comment(choice.reason)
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


def _comment(text: str) -> str:
    return f"# {printable(text)}"

"""YAML without what would be misread in silence or could exhaust memory: repeated keys, aliases and deep nesting."""

import math
from typing import Any

import yaml

import relflow as rf

_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """Keys are text as written, so that a column called `no` or `2024` needs no quotes, and each appears once."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise rf.SchemaError(f"line {key.start_mark.line + 1}: a key is a name. Put it in quotes.")
            if key.value in mapping:
                raise rf.SchemaError(f"line {key.start_mark.line + 1}: {key.value!r} appears twice. Remove one.")
            mapping[key.value] = self.construct_object(value, deep=True)
        return mapping


class _TextLoader(_Loader):
    """Every scalar but null is text as written."""

    yaml_constructors = {  # noqa: RUF012 (PyYAML's own attribute)
        **{tag: _Loader.yaml_constructors[tag] for tag in (None, _TAG + "map", _TAG + "seq", _TAG + "null")},
        **{_TAG + name: _Loader.construct_yaml_str for name in ("str", "int", "float", "bool", "timestamp", "value")},
    }


def read_yaml(text: str | bytes, max_depth: int, *, max_aliased: int = 0, as_text: bool = False) -> Any:
    """Plain mappings, lists and scalars.

    Args:
        text: The document.
        max_depth: How deep it may nest.
        max_aliased: How many values its aliases may stand for, in all.
        as_text: Whether to leave scalars as they are written, for a schema to give them their types.
    """
    _check_size(text, max_depth, max_aliased)
    return yaml.load(text, _TextLoader if as_text else _Loader)


def _check_size(text: str | bytes, max_depth: int, max_aliased: int) -> None:
    values = aliased = 0.0
    sizes: dict[str | None, float] = {}  # of what each anchor stands for
    unclosed: list[tuple[str | None, float]] = []  # each collection's anchor, and the number of values before it
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            size = sizes.get(event.anchor, 1)
            values, aliased = values + size, aliased + size
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values))
            values, sizes[event.anchor] = values + 1, math.inf  # An alias within it would never end.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            sizes[anchor] = values - before
        else:
            values += 1
        if len(unclosed) > max_depth or aliased > max_aliased:
            line = event.start_mark.line + 1 if event.start_mark else 1
            aliases = f"aliases for up to {max_aliased:,} values" if max_aliased else "no aliases"
            raise rf.SchemaError(f"line {line}: the file takes {aliases}, and nests at most {max_depth} levels deep.")

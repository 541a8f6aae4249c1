"""YAML without what would be misread in silence or could exhaust memory: repeated keys, aliases and deep nesting."""

from typing import Any

import yaml

import relflow as rf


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


def read_yaml(text: str | bytes, max_depth: int) -> Any:
    depth = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > max_depth or isinstance(event, yaml.AliasEvent):
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise rf.SchemaError(f"line {line}: the file takes no aliases, and nests at most {max_depth} levels deep.")
    return yaml.load(text, _Loader)

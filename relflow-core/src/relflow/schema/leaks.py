"""Refuses to train a schema in which one field shows what another must predict.

A `Schema` does not check this itself, so that a model that was saved with such a schema still opens.
"""

from collections.abc import Iterator

from relflow.errors import SchemaError
from relflow.schema.mask import Mask
from relflow.schema.nodes import Branch, Node, RequestBase, source_path
from relflow.schema.options import keys_of
from relflow.schema.tree import Schema

Path = tuple[str | None, ...]


def refuse_visible_targets(schema: Schema) -> None:
    paths = {node.address: source_path(node) for node in schema.root.walk()}
    queried = [
        (node, mask, _query_path(node, mask))
        for node in (*schema.branches.values(), *schema.leaves)
        for mask in node.mask
        if mask.query is not None
    ]
    for target in schema.targets:
        own = paths[target.address]
        for leaf in schema.leaves:
            if leaf is not target and _overlap(paths[leaf.address], own) and not _hides(target, leaf, *leaf.ancestors):
                raise SchemaError(
                    f"{leaf.address} reads the source of the target {target.address}, so the model would see the "
                    f"answer. Remove {leaf.address}, point its query at other data, or give it mask=True."
                )
        for branch in schema.branches.values():
            inside = branch.length is not None and len(own) < len(paths[branch.address])
            gone = any(mask.always and mask.skip for mask in branch.mask)
            if inside and _overlap(paths[branch.address], own) and not gone and not _hides(target, *branch.ancestors):
                raise SchemaError(
                    f"{branch.address} is a list in the source of the target {target.address}, so its length would "
                    "show a part of the answer. Keep only one of the two."
                )
        for node, mask, path in queried:
            # Such items are as good as deleted, with the target that is in them.
            deletes = mask.skip and not mask.reconstruct and any(node is each for each in target.ancestors)
            if _overlap(path, own) and not deletes and not _hides(target, *node.ancestors):
                raise SchemaError.at(
                    node.address,
                    f"its mask's query={mask.query!r} reads the source of the target {target.address}, "
                    "so what is hidden would give the answer away. Select by another key.",
                )


def _overlap(first: Path, second: Path) -> bool:
    """Whether one path leads into the other's data. The items of a map include the value of each of its keys."""
    for one, other in zip(first, second, strict=False):
        if one != other:
            return one is None or other is None
    return True


def _query_path(node: Node, mask: Mask) -> Path:
    holder = node if isinstance(node, Branch) else node.parent
    return (*source_path(holder), *map(str, keys_of(mask.query or ())))


def _masks(*nodes: Node) -> Iterator[tuple[Node, Mask]]:
    return ((node, mask) for node in nodes for mask in node.mask)


def _hides(target: RequestBase, *nodes: Node) -> bool:
    """Whether the masks of these nodes select all that the target is target_mask to predict."""
    return all(
        any(
            mask.always
            or node is target_node
            or (
                mask.rate is None
                and target_mask.query is not None
                and _query_path(node, mask) == _query_path(target_node, target_mask)
            )
            for node, mask in _masks(*nodes)
        )
        for target_node, target_mask in _masks(target, *target.ancestors)
        if target_mask.reconstruct
    )

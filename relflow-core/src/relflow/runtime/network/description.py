"""What `print(model)` shows."""

from collections.abc import Iterator

from torch import nn

from relflow.growth.table import tables_in
from relflow.growth.vocabulary import Vocabulary
from relflow.runtime.network.network import Network
from relflow.schema.nodes import Branch, Node


def describe(network: Network) -> str:
    """The schema as a tree, with each node's type, options, masks and size."""
    schema = network.schema
    options = ", ".join(f"{name}={getattr(schema, name)}" for name in ("d_model", "n_layers", "n_heads", "batch_size"))
    title = f"Model({options}{', embed=True' if schema.embed else ''})  {_parameters(network):,} parameters"
    return "\n".join([title, *_lines(network, schema.root, "")])


def _lines(network: Network, branch: Branch, indent: str) -> Iterator[str]:
    for number, (name, node) in enumerate(branch.fields.items(), 1):
        last = number == len(branch.fields)
        module = network.branches.get(node.address) or network.leaves.get(node.address)
        yield f"{indent}{'└─' if last else '├─'} {name}: {_declaration(node)}{_size(module) if module else ''}"
        if isinstance(node, Branch):
            yield from _lines(network, node, indent + ("   " if last else "│  "))


def _declaration(node: Node) -> str:
    changed = node.model_dump(exclude_defaults=True, exclude={"type", "fields", "mask"})
    options = [f"{name}={value!r:.60}" for name, value in changed.items()]
    if node.mask:
        options.append(f"mask={node.mask[0] if len(node.mask) == 1 else list(node.mask)!r}")
    return f"{node._title()}({', '.join(options)})" if options else node._title()


def _size(module: nn.Module) -> str:
    labels = [f"{len(each):,} labels, " for each in module.modules() if isinstance(each, Vocabulary)]
    return f"  {''.join(labels)}{_parameters(module):,} parameters"


def _parameters(module: nn.Module) -> int:
    spare = sum({id(table.weight): table.weight[table.size :].numel() for table in tables_in(module)}.values())
    return sum(parameter.numel() for parameter in module.parameters()) - spare

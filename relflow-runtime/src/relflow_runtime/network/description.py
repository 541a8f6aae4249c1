"""What `print(model)` and a notebook show."""

from collections.abc import Iterator, Mapping
from html import escape
from typing import Any

from torch import nn

from relflow.growth.table import tables_in
from relflow.growth.vocabulary import Vocabulary
from relflow.schema.nodes import Branch, Node
from relflow_runtime.network.network import Network


def describe(network: Network, members: Mapping[str, Any] | None = None) -> str:
    """The schema as a tree, with each node's type, options, masks and size. `members` is as `Model.members`."""
    return "\n".join([_title(network), *_lines(network, network.schema.root, ""), *_blends(members or {})])


def as_html(network: Network, members: Mapping[str, Any]) -> str:
    """The same tree as a table, with the targets in bold."""
    rows, targets = [], {leaf.address for leaf in network.schema.targets}
    for node in (node for node in network.schema.root.walk() if node is not network.schema.root):
        module = network.branches.get(node.address) or network.leaves.get(node.address)
        *above, name = map(escape, node.address.names)
        cells = (
            "&emsp;" * len(above) + (f"<b>{name}</b>" if node.address in targets else name),
            f"<code>{escape(declaration(node))}</code>",
            _size(module).strip() if module else "",
        )
        rows.append(_row("td", cells))
    # The classes keep a notebook from reading the text between two dollar signs as a formula.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(_title(network))}</p><table>'
        f"<thead>{_row('th', ('Field', 'Declaration', 'Size'))}</thead><tbody>{''.join(rows)}</tbody></table>"
        f"{''.join(f'<p>{escape(line)}</p>' for line in _blends(members))}</div>"
    )


def _blends(members: Mapping[str, Any]) -> Iterator[str]:
    for address, own in members.items():
        shares = (f"{share:.0%} {name}" for name, share in own["weights"].items() if share)
        yield f"{address} is a blend: {', '.join(shares)}."


def _row(tag: str, cells: tuple[str, ...]) -> str:
    return "<tr>" + "".join(f'<{tag} style="text-align:left">{cell}</{tag}>' for cell in cells) + "</tr>"


def _title(network: Network) -> str:
    schema = network.schema
    options = ", ".join(f"{name}={getattr(schema, name)}" for name in ("d_model", "n_layers", "n_heads", "batch_size"))
    return f"Model({options}{', embed=True' if schema.embed else ''})  {_parameters(network):,} parameters"


def _lines(network: Network, branch: Branch, indent: str) -> Iterator[str]:
    for number, (name, node) in enumerate(branch.fields.items(), 1):
        last = number == len(branch.fields)
        module = network.branches.get(node.address) or network.leaves.get(node.address)
        yield f"{indent}{'└─' if last else '├─'} {name}: {declaration(node)}{_size(module) if module else ''}"
        if isinstance(node, Branch):
            yield from _lines(network, node, indent + ("   " if last else "│  "))


def declaration(node: Node) -> str:
    changed = node.model_dump(exclude_defaults=True, exclude={"type", "fields", "mask"})
    options = [f"{name}={value!r:.60}{'…' * (len(repr(value)) > 60)}" for name, value in changed.items()]
    if node.mask:
        options.append(f"mask={node.mask[0] if len(node.mask) == 1 else list(node.mask)!r}")
    return f"{node._title()}({', '.join(options)})" if options else node._title()


def _size(module: nn.Module) -> str:
    labels = [f"{len(each):,} labels, " for each in module.modules() if isinstance(each, Vocabulary)]
    return f"  {''.join(labels)}{_parameters(module):,} parameters"


def _parameters(module: nn.Module) -> int:
    spare = sum({id(table.weight): table.weight[table.size :].numel() for table in tables_in(module)}.values())
    return sum(parameter.numel() for parameter in module.parameters()) - spare

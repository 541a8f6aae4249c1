"""From data and a target to a proposed schema."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jinja2
import pyarrow as pa

import relflow as rf
from relflow_data.column_names import named_by
from relflow_data.dialect import Dialect
from relflow_data.opener import open_table
from relflow_data.roles import Roles
from relflow_tools.infer import shared_options, sizes
from relflow_tools.infer.columns import find, root_of
from relflow_tools.infer.datatypes import Bidders
from relflow_tools.infer.fields import Planner, target_field
from relflow_tools.infer.leaks import Leaks
from relflow_tools.infer.roles import Declared, only_target
from relflow_tools.infer.schema_file import document, parse
from relflow_tools.infer.warnings import remarks

#: A schema is proposed from at most so many rows and bytes.
SAMPLE_ROWS, SAMPLE_BYTES = 50_000, 128 * 2**20
# The classes keep a notebook from reading the text between two dollar signs as a formula.
_NOTEBOOK_TABLES = jinja2.Template(
    """<div class="tex2jax_ignore mathjax_ignore">
{% for heads, rows in tables if rows %}<table>
<thead><tr>{% for head in heads %}<th style="text-align:left">{{ head }}</th>{% endfor %}</tr></thead>
<tbody>{% for row in rows %}
<tr>{% for cell in row %}<td style="text-align:left">{{ cell }}</td>{% endfor %}</tr>{% endfor %}
</tbody></table>
{% endfor %}</div>""",
    autoescape=True,
)


@dataclass(frozen=True)
class Proposal:
    """
    Attributes:
        yaml: The schema as a file to edit, with the reasons as comments.
        reasons: Why each field is what it is, by address.
        left_out: Why each other column is not a field, by address.
        settings: Why each option of the model has its value, by name.
        remarks: What to check about a field that is in the schema, by address.
    """

    schema: rf.Schema
    yaml: str
    reasons: Mapping[str, str]
    left_out: Mapping[str, str]
    settings: Mapping[str, str] = field(default_factory=dict)
    remarks: dict[str, str] = field(default_factory=dict)

    def _repr_html_(self) -> str:
        nodes = (node for node in self.schema.root.walk() if node is not self.schema.root)
        settings = [(name, getattr(self.schema, name), why) for name, why in self.settings.items()]
        tables = [
            (
                ("Field", "Type", "Why"),
                [(node.address, node.type, self.reasons.get(node.address, "")) for node in nodes],
            ),
            (("To check", "Why"), list(self.remarks.items())),
            (("Left out", "Why"), list(self.left_out.items())),
            (("Setting", "Value", "Why"), settings),
        ]
        return str(_NOTEBOOK_TABLES.render(tables=tables))


def infer(
    data: Any,
    target: str | Sequence[str] = (),
    *,
    keep: Sequence[str] = (),
    drop: Sequence[str] = (),
    dialect: Dialect | None = None,
) -> Proposal:
    """Propose a schema that predicts `target` from the rest of `data`.

    Args:
        data: A file, a folder of Parquet files, or a table in memory. Of a folder that `nest` split, only the
            training file is read.
        target: One column or several. Here and below, a column is a name or an address such as "/orders/total".
            By default, the only target of `nest`'s records.
        keep: Columns to use even if they look like identifiers, constants or leaks, or are `nest`'s keys, cutoff
            or other targets.
        drop: Columns to leave out.
        dialect: How a text file is written.
    """
    source = open_table(
        data, split="train", dialect=dialect, unread=named_by([drop] if isinstance(drop, str) else drop)
    )
    if not (total := len(source)):
        raise rf.DataError(f"{source.name} has no rows. Give data with examples of the target.")
    table = source.sample(SAMPLE_ROWS, SAMPLE_BYTES)
    root, roles = root_of(table), source.roles or Roles()
    target, declared = target or only_target(roles), Declared.of(roles, root)
    targets, kept, dropped = (
        [find(root, name, flag) for name in ([names] if isinstance(names, str) else names)]
        for flag, names in (("--target", target), ("--keep", keep), ("--drop", drop))
    )
    for gone in dropped:
        for wanted in filter(gone.holds, (*targets, *kept)):
            raise rf.SchemaError(f"--drop {gone.address} removes {wanted.address}, which is asked for. Choose one.")
    rows = f"{total:,} rows" if len(table) == total else f"a sample of {len(table):,} of the {total:,} rows"
    bidders = Bidders()
    coded = [each for each, kind in zip(root.children, table.schema.types, strict=True) if pa.types.is_dictionary(kind)]
    chosen = {
        each: target_field(each, [*targets, *dropped], bidders, rows, categorical=each in coded) for each in targets
    }
    planner = Planner(chosen, kept, dropped, len(table) / total, bidders, [Leaks(each) for each in targets], declared)
    fields = planner.fields(root, 1.0)
    if recurring := shared_options.recurring(planner):
        matched = [column for pair in recurring for column in pair if column in planner.identifiers]
        planner = Planner(chosen, kept, dropped, planner.sampled, bidders, planner.judges, declared, matched)
        fields = planner.fields(root, 1.0)
    fields = shared_options.tied(planner, root, fields, recurring)
    options = sizes.settings(total, planner.items / len(table))
    doubts = remarks(planner, root)
    text = document(f"Proposed from {rows}. `mask: true` marks a target.", options, fields, planner.left_out, doubts)
    schema = parse(text)
    if len(schema.leaves) == len(schema.targets):
        reasons = "".join(f" {address} is left out ({reason})." for address, reason in planner.left_out.items())
        raise rf.DataError(f"No column is left to predict from.{reasons[:1000]} Add one, or name one with --keep.")
    settings = {name: each.reason for name, each in options.items()}
    return Proposal(schema, text, planner.reasons, planner.left_out, settings, doubts)

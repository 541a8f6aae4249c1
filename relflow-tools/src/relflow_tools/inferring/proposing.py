"""From data and a target to a proposed schema."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import relflow as rf
from relflow_tools.dialect import Dialect
from relflow_tools.inferring import sizing, tying
from relflow_tools.inferring.bidding import Bidders
from relflow_tools.inferring.columns import find, root_of
from relflow_tools.inferring.leaks import Leaks
from relflow_tools.inferring.loading import parse
from relflow_tools.inferring.planning import Planner, target_field
from relflow_tools.inferring.sampling import sample
from relflow_tools.inferring.writing import document


@dataclass(frozen=True)
class Proposal:
    """
    Attributes:
        yaml: The schema as a file to edit, with the reasons as comments.
        reasons: Why each field is what it is, by address.
        left_out: Why each other column is not a field, by address.
        settings: Why each option of the model has its value, by name.
    """

    schema: rf.Schema
    yaml: str
    reasons: Mapping[str, str]
    left_out: Mapping[str, str]
    settings: Mapping[str, str] = field(default_factory=dict)


def infer(
    data: Any,
    target: str | Sequence[str],
    *,
    keep: Sequence[str] = (),
    drop: Sequence[str] = (),
    dialect: Dialect | None = None,
) -> Proposal:
    """Propose a schema that predicts `target` from the rest of `data`.

    Args:
        data: A file, a folder of Parquet files, or a table in memory.
        target: One column or several. Here and below, a column is a name or an address such as "/orders/total".
        keep: Columns to use even if they look like identifiers, constants or leaks.
        drop: Columns to leave out.
        dialect: How a text file is written.
    """
    if not target:
        raise rf.SchemaError("No target is named. Say which column to predict with --target.")
    table, total = sample(data, dialect)
    root = root_of(table)
    targets, kept, dropped = (
        [find(root, name, flag) for name in ([names] if isinstance(names, str) else names)]
        for flag, names in (("--target", target), ("--keep", keep), ("--drop", drop))
    )
    for gone in dropped:
        for wanted in filter(gone.holds, (*targets, *kept)):
            raise rf.SchemaError(f"--drop {gone.address} removes {wanted.address}, which is asked for. Choose one.")
    rows = f"{total:,} rows" if len(table) == total else f"a sample of {len(table):,} of the {total:,} rows"
    bidders = Bidders()
    chosen = {each: target_field(each, [*targets, *dropped], bidders, rows) for each in targets}
    planner = Planner(chosen, kept, dropped, len(table) / total, bidders, [Leaks(each) for each in targets])
    fields = planner.fields(root, 1.0)
    if recurring := tying.recurring(planner):
        matched = [column for pair in recurring for column in pair if column in planner.identifiers]
        planner = Planner(chosen, kept, dropped, planner.sampled, bidders, planner.judges, matched)
        fields = planner.fields(root, 1.0)
    fields = tying.tied(planner, root, fields, recurring)
    options = sizing.settings(total, planner.items / len(table))
    text = document(f"Proposed from {rows}. `mask: true` marks a target.", options, fields, planner.left_out)
    schema = parse(text)
    if len(schema.leaves) == len(schema.targets):
        reasons = "".join(f" {address} is left out ({reason})." for address, reason in planner.left_out.items())
        raise rf.DataError(f"No column is left to predict from.{reasons[:1000]} Add one, or name one with --keep.")
    return Proposal(
        schema, text, planner.reasons, planner.left_out, {name: each.reason for name, each in options.items()}
    )

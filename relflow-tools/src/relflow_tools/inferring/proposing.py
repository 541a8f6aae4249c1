"""Decides, column by column, what goes into the schema and as what."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import relflow as rf
from relflow_tools.dialect import Dialect
from relflow_tools.inferring import screening
from relflow_tools.inferring.bidding import Bid, Bidders
from relflow_tools.inferring.columns import Column, find, root_of
from relflow_tools.inferring.leaks import Leaks
from relflow_tools.inferring.loading import parse
from relflow_tools.inferring.sampling import sample
from relflow_tools.inferring.writing import Choice, document

#: A length holds this share of the lists that have items, unless a limit comes first.
_WHOLE = 0.99
MAX_LENGTH = 256
#: The limit on the product of the lengths along a path. A list deeper than that allows still keeps a few items.
MAX_ITEMS, _LEAST_LIMIT = 2048, 4


@dataclass(frozen=True)
class Proposal:
    """
    Attributes:
        yaml: The schema as a file to edit, with the reasons as comments.
        reasons: Why each field is what it is, by address.
        left_out: Why each other column is not a field, by address.
    """

    schema: rf.Schema
    yaml: str
    reasons: Mapping[str, str]
    left_out: Mapping[str, str]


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
    chosen = {each: _target(each, [*targets, *dropped], bidders, rows) for each in targets}
    planner = _Planner(chosen, kept, dropped, len(table) / total, bidders, [Leaks(each) for each in targets])
    fields = planner.fields(root, MAX_ITEMS)
    text = document(f"Proposed from {rows}. `mask: true` marks a target.", fields, planner.left_out)
    schema = parse(text)
    if len(schema.leaves) == len(schema.targets):
        reasons = "".join(f" {address} is left out ({reason})." for address, reason in planner.left_out.items())
        raise rf.DataError(f"No column is left to predict from.{reasons[:1000]} Add one, or name one with --keep.")
    return Proposal(schema, text, planner.reasons, planner.left_out)


def _target(column: Column, named: list[Column], bidders: Bidders, rows: str) -> Choice:
    for inner in named:
        if inner is not column and column.holds(inner):
            raise rf.SchemaError(f"{inner.address} lies in the target {column.address}. Name only one of them.")
    if screening.is_empty(column):
        raise rf.DataError(f"{column.address}: the target has no value in {rows}. Give data with examples of it.")
    bid = bidders.best(column, target=True)
    if bid is None:
        remedy = f"Name a column in it, such as {column.children[0].address}." if column.children else "Convert it."
        raise rf.SchemaError(f"{column.address}: no installed datatype offers to predict such values. {remedy}")
    if not column.nested and column.distinct == 1:
        raise rf.DataError(
            f"{column.address}: the target is always {column.present[0]} in {rows}. Give data in which it varies. "
            "A null is no answer: if it means false or zero, write that."
        )
    return _leaf(bid, f"the target: {bid.reason}", mask=True)


@dataclass
class _Planner:
    targets: dict[Column, Choice]
    kept: list[Column]
    dropped: list[Column]
    sampled: float
    bidders: Bidders
    judges: list[Leaks]
    reasons: dict[str, str] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)

    def fields(self, parent: Column, room: int) -> dict[str, Choice]:
        fields = {}
        for column in parent.children:
            choice = self.targets.get(column) or self._input(column, room)
            if isinstance(choice, str):
                if column in self.kept:
                    raise rf.SchemaError(f"--keep {column.address} cannot be met ({choice}). Fill or convert it.")
                self.left_out[column.address] = choice
                continue
            if column.query is not None:
                choice = replace(choice, options={**choice.options, "query": column.query})
            fields[column.address.names[-1]], self.reasons[column.address] = choice, choice.reason
        return fields

    def _input(self, column: Column, room: int) -> Choice | str:
        """The field, or why there is none."""
        if column in self.dropped:
            return "dropped on request"
        if screening.is_empty(column):
            return "empty: it has no value"
        named = [each for each in (*self.targets, *self.kept, *self.dropped) if column.holds(each)]
        bid = None if set(named) - {column} else self.bidders.best(column, target=False)
        if bid is None and not column.children:
            return f"no installed datatype offers to read {column.values.type}"
        objection = screening.objection(column, self.sampled) if bid else None
        if not objection and not any(column.holds(each) for each in self.targets):
            objection = next(filter(None, (judge.reason(column) for judge in self.judges)), None)
        if objection and not any(column.holds(each) or each.holds(column) for each in self.kept):
            return objection
        choice = _leaf(bid, bid.reason) if bid else self._branch(column, room)
        if objection and isinstance(choice, Choice):
            return replace(choice, reason=f"{choice.reason}; kept on request ({objection})")
        return choice

    def _branch(self, column: Column, room: int) -> Choice | str:
        options: dict[str, Any] = {"type": "branch"}
        reason = "a struct"
        if column.listed:
            sizes = column.sizes[column.sizes > 0]
            usual = int(np.quantile(sizes, _WHOLE, method="higher"))
            length = min(1 << (usual - 1).bit_length(), MAX_LENGTH, max(room, _LEAST_LIMIT))
            options["length"], room = length, room // length
            reason = f"lists of up to {sizes.max():,} items"
            if cut := np.count_nonzero(sizes > length):
                reason += f"; {cut:,} of {len(sizes):,} are longer than {length} and keep their last"
        fields = self.fields(column, room)
        return Choice(options, reason, fields) if fields else "everything in it is left out"


def _leaf(bid: Bid, reason: str, **more: Any) -> Choice:
    return Choice({"type": bid.datatype, **bid.options, **more}, reason)

"""Decides, column by column, what goes into the schema and as what."""

from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

import relflow as rf
from relflow_tools.infer import sizes, useless_columns
from relflow_tools.infer.columns import Column
from relflow_tools.infer.datatypes import Bid, Bidders
from relflow_tools.infer.leaks import Leaks
from relflow_tools.infer.roles import Declared
from relflow_tools.infer.schema_file import Choice


def target_field(column: Column, named: list[Column], bidders: Bidders, rows: str, *, categorical: bool) -> Choice:
    """The integers of a `categorical` column are labels, however many there are."""
    for inner in named:
        if inner is not column and column.holds(inner):
            raise rf.SchemaError(f"{inner.address} lies in the target {column.address}. Name only one of them.")
    if useless_columns.is_empty(column):
        raise rf.DataError(f"{column.address}: the target has no value in {rows}. Give data with examples of it.")
    readings = (True, False) if categorical and pa.types.is_integer(column.values.type) else (False,)
    bids = (bidders.best(column, target=True, as_text=each) for each in readings)
    bid = max(filter(None, bids), key=lambda each: each.score, default=None)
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
class Planner:
    """It notes what it decides as it goes, so each serves for one pass over the columns."""

    targets: dict[Column, Choice]
    kept: list[Column]
    dropped: list[Column]
    sampled: float
    bidders: Bidders
    judges: list[Leaks]
    roles: Declared
    matched: list[Column] = field(default_factory=list)  # identifiers to keep, since their labels recur in a record
    identifiers: dict[Column, Choice] = field(default_factory=dict)  # those left out, as they would be if kept
    reasons: dict[str, str] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    leaves: dict[Column, Choice] = field(default_factory=dict)
    items: float = 0.0  # that all the lists keep

    def fields(self, parent: Column, inside: float) -> dict[str, Choice]:
        """`inside` is the share of the parent's items that are kept."""
        fields = {}
        for column in parent.children:
            choice = self.targets.get(column) or self._input(column, inside)
            if isinstance(choice, str):
                if column in self.kept:
                    raise rf.SchemaError(f"--keep {column.address} cannot be met ({choice}). Fill or convert it.")
                self.left_out[column.address] = choice
                continue
            if column.query is not None:
                choice = replace(choice, options={**choice.options, "query": column.query})
            fields[column.address.names[-1]], self.reasons[column.address] = choice, choice.reason
            if not choice.fields:
                self.leaves[column] = choice
        return fields

    def _input(self, column: Column, inside: float) -> Choice | str:
        """The field, or why there is none."""
        if column in self.dropped:
            return "dropped on request"
        if useless_columns.is_empty(column):
            return "empty: it has no value"
        named = [each for each in (*self.targets, *self.kept, *self.dropped) if column.holds(each)]
        asked = any(column.holds(each) for each in (*self.targets, *self.kept))
        if not asked and (barred := self.roles.objection(column, self.kept)):
            return barred
        # A bid for the whole column would take in whatever it holds.
        named += filter(column.holds, self.roles.barred)
        bid = None if set(named) - {column} else self.bidders.best(column, target=False)
        if bid is None and not column.children:
            return f"no installed datatype offers to read {column.values.type}"
        objection = self.roles.barred.get(column) if column in self.kept else None
        if bid and column in self.roles.ages and column.distinct > 1:
            bid = replace(bid, reason=f"an age at the cutoff: {bid.reason}")
        elif bid and not objection and column not in self.matched:
            objection = useless_columns.objection(column, self.sampled)
        if bid and objection and objection.startswith("an identifier"):
            self.identifiers[column] = _leaf(bid, bid.reason)
        if not objection and not any(column.holds(each) for each in self.targets):
            objection = next(filter(None, (judge.reason(column) for judge in self.judges)), None)
        if objection and not any(column.holds(each) or each.holds(column) for each in self.kept):
            return objection
        choice = _leaf(bid, bid.reason) if bid else self._branch(column, inside)
        if objection and isinstance(choice, Choice):
            return replace(choice, reason=f"{choice.reason}; kept on request ({objection})")
        return choice

    def _branch(self, column: Column, inside: float) -> Choice | str:
        options: dict[str, Any] = {"type": "branch"}
        reason = "a struct"
        length, kept = sizes.length_of(column, inside) if column.listed else (1, 1.0)
        fields = self.fields(column, inside * kept)
        if column.listed:
            within = (choice.options["type"] for leaf, choice in self.leaves.items() if column.holds(leaf))
            if not all(rf.datatype(name).extension.packed for name in within):
                length, kept = sizes.length_of(column, inside, padded=True)
            options["length"], inside = length, inside * kept
            reason = f"lists of up to {column.sizes.max():,} items"
            if kept < 1:
                reason += f"; the last {length:,} of each are {kept:.1%} of them"
        self.items += inside * int(column.sizes.sum()) if fields and column.listed else 0
        return Choice(options, reason, fields) if fields else "everything in it is left out"


def _leaf(bid: Bid, reason: str, **more: Any) -> Choice:
    return Choice({"type": bid.datatype, **bid.options, **more}, reason)

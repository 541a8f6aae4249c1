"""Decides, column by column, what goes into the schema and as what."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import relflow as rf
from relflow_tools.dialect import Dialect
from relflow_tools.inferring import relating, screening, sizing
from relflow_tools.inferring.bidding import Bid, Bidders
from relflow_tools.inferring.columns import Column, find, root_of
from relflow_tools.inferring.leaks import Leaks
from relflow_tools.inferring.loading import parse
from relflow_tools.inferring.sampling import sample
from relflow_tools.inferring.writing import Choice, document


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
    chosen = {each: _target(each, [*targets, *dropped], bidders, rows) for each in targets}
    planner = _Planner(chosen, kept, dropped, len(table) / total, bidders, [Leaks(each) for each in targets])
    fields = planner.fields(root, 1.0)
    if recurring := planner.recurring():
        planner = _Planner(chosen, kept, dropped, planner.sampled, bidders, planner.judges, recurring)
        fields = planner.fields(root, 1.0)
    fields = planner.related(fields, root)
    options = sizing.settings(total, planner.items / len(table))
    text = document(f"Proposed from {rows}. `mask: true` marks a target.", options, fields, planner.left_out)
    schema = parse(text)
    if len(schema.leaves) == len(schema.targets):
        reasons = "".join(f" {address} is left out ({reason})." for address, reason in planner.left_out.items())
        raise rf.DataError(f"No column is left to predict from.{reasons[:1000]} Add one, or name one with --keep.")
    return Proposal(
        schema, text, planner.reasons, planner.left_out, {name: each.reason for name, each in options.items()}
    )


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
    matched: list[Column] = field(default_factory=list)  # identifiers to keep, since their labels recur in a record
    objected: dict[Column, Choice] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)

    leaves: dict[Column, Choice] = field(default_factory=dict)
    items: float = 0.0  # that all the lists keep

    def recurring(self) -> list[Column]:
        """The columns that were left out as identifiers, and that could be matched or pointed at."""
        labelled = [column for column, choice in (self.leaves | self.objected).items() if _has_labels(choice)]
        return [
            column
            for column in labelled
            if column in self.objected and any(relating.recurs(column, other, self.targets) for other in labelled)
        ]

    def related(self, fields: dict[str, Choice], root: Column) -> dict[str, Choice]:
        """The fields, with the options that tie them to one another."""
        labelled = [column for column, choice in self.leaves.items() if _has_labels(choice)]
        more = {
            column: ("vocabulary", *why) for column, why in relating.shared_vocabularies(labelled, self.targets).items()
        }
        beside = [column for column in labelled if column not in self.targets]
        for column, choice in self.leaves.items():
            takes = "by" in rf.datatype(choice.options["type"]).model_fields and column not in self.targets
            if takes and (found := relating.kind_of(column, beside)):
                more[column] = "by", *found

        def tied(parent: Column, own: Mapping[str, Choice]) -> dict[str, Choice]:
            children, result = {each.address.names[-1]: each for each in parent.children}, {}
            for name, choice in own.items():
                result[name] = replace(choice, fields=tied(children[name], choice.fields)) if choice.fields else choice
                if children[name] in more:
                    option, value, why = more[children[name]]
                    result[name] = Choice({**choice.options, option: value}, f"{choice.reason}; {why}")
                    self.reasons[children[name].address] = result[name].reason
            return result

        return tied(root, fields)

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
        if screening.is_empty(column):
            return "empty: it has no value"
        named = [each for each in (*self.targets, *self.kept, *self.dropped) if column.holds(each)]
        bid = None if set(named) - {column} else self.bidders.best(column, target=False)
        if bid is None and not column.children:
            return f"no installed datatype offers to read {column.values.type}"
        objection = screening.objection(column, self.sampled) if bid and column not in self.matched else None
        if bid and objection and objection.startswith("an identifier"):
            self.objected[column] = _leaf(bid, bid.reason)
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
        if column.listed:
            length, kept = sizing.length_of(column, int(column.owners["/"].max()) + 1, inside)
            options["length"], inside = length, inside * kept
            reason = f"lists of up to {column.sizes.max():,} items"
            if kept < 1:
                reason += f"; the last {length:,} of each are {kept:.1%} of them"
        fields = self.fields(column, inside)
        self.items += inside * int(column.sizes.sum()) if fields and column.listed else 0
        return Choice(options, reason, fields) if fields else "everything in it is left out"


def _has_labels(choice: Choice) -> bool:
    return _learns_labels(choice.options["type"], json.dumps({**choice.options, "mask": False}))


@functools.cache
def _learns_labels(datatype: str, options: str) -> bool:
    """Whether a field of these options can name a vocabulary, which only building one tells."""
    try:
        rf.Model(d_model=4, value=rf.datatype(datatype)(**json.loads(options), vocabulary="labels"))
    except rf.RelflowError:
        return False
    return True


def _leaf(bid: Bid, reason: str, **more: Any) -> Choice:
    return Choice({"type": bid.datatype, **bid.options, **more}, reason)

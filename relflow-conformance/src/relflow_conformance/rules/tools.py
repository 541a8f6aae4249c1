"""Rules on what a datatype tells the tools: which columns suit it, and how its predictions meet the truth."""

import json
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from relflow.plugins.advice import Suggestion
from relflow.plugins.registry import datatype
from relflow.schema.tree import Schema
from relflow_conformance import probe
from relflow_conformance.cases import Case, Item
from relflow_conformance.differences import require
from relflow_conformance.rule import rule
from relflow_conformance.subject import WIDTH, Subject
from relflow_runtime.model import Model

#: Columns that were not meant for the datatype. It is asked about each whose type it accepts.
_UNRELATED_COLUMNS = (
    pa.array([3, 1, 4]),
    pa.array([0.5, -2.25]),
    pa.array([True, False]),
    pa.array(["a", "b c", ""]),
    pa.array([[1.5], [], [2.5, 3.5]]),
    pa.array([[1], [], [2, 3]]),
    pa.array([["a"], [], ["b", "c"]]),
    pa.array([{"other": 1}, {"other": 2}]),
)
_TABLES = {
    "calibration": pa.schema({"predicted": pa.float64(), "actual": pa.bool_()}),
    "chances": pa.schema(
        {"horizon": pa.float64(), "predicted": pa.float64(), "actual": pa.float64(), "observed": pa.bool_()}
    ),
    "confusion": pa.schema({"predicted": pa.string(), "actual": pa.string()}),
    "ranking": pa.schema({"predicted": pa.float64(), "actual": pa.bool_()}),
    "residuals": pa.schema({"predicted": pa.float64(), "actual": pa.float64()}),
    "waits": pa.schema({"predicted": pa.float64(), "actual": pa.float64(), "observed": pa.bool_()}),
}


def _every_value(subject: Subject) -> list[Case]:
    return [subject.listed([Item(value) for value in subject.pool.values])]


@rule(applies=lambda subject: "suggest" in subject.extension.components, cases=_every_value)
def suggestion_builds_a_field_for_its_column(subject: Subject, case: Case) -> None:
    """For any column, suggest gives None or a Suggestion whose options build a field that accepts the column."""
    extension = subject.extension
    for column in (subject.table(case)["value"].combine_chunks().drop_null(), *_UNRELATED_COLUMNS):
        if not len(column) or not extension.accepts(column.type):
            continue
        for name in ("value", subject.name):
            for target in (False, True) if subject.can_be_target else (False,):
                found = extension.components["suggest"](extension.prepare(column), name=name, target=target)
                if found is None:
                    continue
                require(isinstance(found, Suggestion), f"suggest gives {found!r:.80} for a column of {column.type}.")
                request = datatype(subject.name)(**json.loads(json.dumps(dict(found.options))), mask=target)
                schema = Schema(d_model=WIDTH, n_heads=2, fields={"value": request, "cue": probe.Request()})
                Model(schema).encode(pa.table({"value": column, "cue": [0] * len(column)}), "train")


@rule(applies=lambda subject: subject.can_be_target and "compare" in subject.extension.components, cases=_every_value)
def comparison_has_the_agreed_tables(subject: Subject, case: Case) -> None:
    """compare gives tables of the agreed names and columns, with no null or NaN, and probabilities from 0 to 1."""
    case = case.changed(lambda item: replace(item, hide=True))
    truth, output = (table["value"].combine_chunks() for table in (subject.table(case), subject.predict(case)))
    tables = subject.extension.components["compare"](truth.drop_null(), output.filter(truth.is_valid()))
    for name, table in tables.items():
        require(name in _TABLES, f"{name!r} is not one of {', '.join(_TABLES)}.")
        require(table.schema == _TABLES[name], f"{name} has the columns\n{table.schema}\nand not\n{_TABLES[name]}")
        missing = any(pc.any(column.is_null(nan_is_null=True)).as_py() for column in table.columns)
        require(not missing, f"{name} holds a null or NaN.")
        if name in ("calibration", "chances", "ranking"):
            require(all(0 <= each <= 1 for each in table["predicted"].to_pylist()), "A probability is outside 0 to 1.")

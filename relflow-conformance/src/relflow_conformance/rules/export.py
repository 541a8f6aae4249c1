"""The rule on a datatype's Export."""

import importlib.util
from dataclasses import replace
from importlib.metadata import entry_points
from typing import Any

from relflow.datatype.export import ExportBase
from relflow.errors import PluginError, SchemaError
from relflow_conformance.cases import SHAPES, Case, Item, Shape
from relflow_conformance.differences import columns_of, same_output
from relflow_conformance.rule import rule
from relflow_conformance.subject import Subject
from relflow_runtime.model import Model


def _scorer(subject: Subject) -> Any:
    """The class that runs an exported file. It is in another distribution, which this one does not depend on."""
    found = entry_points(group="relflow.scorers", name="onnx")
    needed = {"relflow-runtime[export]": importlib.util.find_spec("onnx"), "relflow-scoring": found}
    if missing := [name for name, present in needed.items() if not present]:
        raise PluginError(f"The Export of {subject.name!r} cannot be checked. Install {' and '.join(missing)}.")
    return next(iter(found)).load()


def _cases(subject: Subject) -> list[Case]:
    _scorer(subject)  # What is not installed is no fault of the datatype, so this fails outside the check.
    every = subject.listed([Item(value, hide) for value in subject.pool.values for hide in (False, True)])
    return [every, *map(subject.varied, SHAPES[1:])]


def _models(subject: Subject, shape: Shape) -> dict[str, Model]:
    components = subject.extension.components
    if components["Export"].write is ExportBase.write and "write" in components:
        return {"As an input": subject.new_model(shape, mask=subject.input_masks)}
    models = {"With its masks": subject.new_model(shape)}
    if shape == SHAPES[1] and subject.can_be_target:
        models["Always hidden"] = subject.new_model(shape, mask=True)
    if shape == SHAPES[1] and models["With its masks"].network.leaves[Case(shape, ()).address].vocabulary is not None:
        models["In a shared vocabulary"] = subject.new_model(shape, sharing=True)
    return models


def _compare(subject: Subject, model: Model, case: Case, when: str) -> None:
    scorer = _scorer(subject).load(model.to_onnx())
    bare = replace(case, rows=tuple(replace(row, tree=None if case.shape else Item(None)) for row in case.rows[:2]))
    tables = [subject.table(each) for each in (case, bare)]
    expected = [model.predict(table) for table in tables]
    for table, output in zip(tables, expected, strict=True):
        same_output(scorer.predict(table), output, columns_of(expected[0]), f"{when}, once exported")


def compare_exported(subject: Subject, model: Model, case: Case, when: str) -> None:
    try:
        _compare(subject, model, case, when)
    except AssertionError:
        # Rounding may swap two labels that are all but tied. Other weights undo a tie, and leave a fault.
        _compare(subject, subject.with_noise(model), case, when)
    except SchemaError as error:
        if not any(f"{option}=" in str(error) for option in subject.options):
            raise


@rule(applies=lambda subject: "Export" in subject.extension.components, cases=_cases, shrinks=30)
def exported_equals_eager(subject: Subject, case: Case) -> None:
    """An exported model predicts what the model does, unless Export refuses one of the options by its name."""
    for when, model in _models(subject, case.shape).items():
        compare_exported(subject, model, case, when)

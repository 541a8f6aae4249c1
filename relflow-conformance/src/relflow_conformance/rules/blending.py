"""The rules on joining the trees: `features=` for an input, and `Decoder.task` for a target."""

from typing import Any
from unittest import mock

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from relflow.datatype.export import ExportBase
from relflow.tokens import Tokens
from relflow_conformance.cases import SHAPES, Case, Item
from relflow_conformance.differences import close, columns_of, require
from relflow_conformance.rule import rule
from relflow_conformance.rules.export import compare_exported
from relflow_conformance.subject import Subject
from relflow_data.tabular.aggregates import Plan, features
from relflow_data.tabular.forest import Forest
from relflow_data.tabular.planning import plan_for
from relflow_runtime.batching.batch import Encoded
from relflow_runtime.blend.levels import BatchReading, level_of
from relflow_runtime.blend.members import NETWORK, TREES, Members, Target
from relflow_runtime.model import Model

#: Trees split only between values that differ by this share, so that rounding sends none the other way.
_GAP = 1e-3


def _stumps(matrix: np.ndarray) -> Forest:
    """Trees of one split, which together tell every value of `(features, rows)` from the others, and from NaN."""
    splits = []
    for feature, row in enumerate(matrix):
        values = np.unique(row[~np.isnan(row)])
        apart = np.diff(values) > _GAP * np.maximum(abs(values[1:]), 1)
        splits += [(feature, each) for each in (-1e38, *(values[:-1] / 2 + values[1:] / 2)[apart])]
    (read, thresholds), trees = np.array(splits).T[:, None], len(splits)
    return Forest(
        outputs=1,
        features=read.astype(np.int32),
        thresholds=thresholds.astype(np.float32),
        missing_right=np.zeros((1, trees), np.bool_),
        children=np.array([[[~0]], [[~1]]], np.int8).repeat(trees, axis=2),
        leaves=np.random.default_rng(0).normal(size=(2, trees)).astype(np.float32),
        subsets=np.full((1, trees), -1, np.int32),
        members=np.zeros((0, 0), np.uint8),
    )


def _target(task: Any, matrix: np.ndarray, classes: int = 2) -> Target:
    places = np.arange(classes) % 2 if task == "classes" else None
    return Target(task, {TREES: _stumps(matrix)}, {NETWORK: 0.5, TREES: 0.5}, classes=places)


def _unbound(model: Model, table: pa.Table) -> Encoded:
    with mock.patch.object(model, "_bound", lambda batch: batch):
        part: Encoded = model.encode(table).parts[0]
    return part


def _check_content(kind: str | None, part: Encoded, address: str, has_vocabulary: bool) -> None:
    field: Any = part.fields[address]
    inputs, has_labels = field.inputs(part.positions[address].slots), hasattr(field, "labels")
    if kind != "numbers":
        require(has_labels == has_vocabulary, "A field has `labels` just if its embedder has a `vocabulary`.")
    if kind == "labels":
        require(has_labels and field.held is not None, "The field has no `held` labels, though `schema.holds` it.")
        return
    require(isinstance(inputs.content, Tensor), f"The content is a {type(inputs.content).__name__}, not a tensor.")
    content = inputs.content[inputs.state == Tokens.valued]
    found = f"Each position has {content.dtype} of the shape {tuple(content.shape[1:])}"
    if kind == "numbers":
        require(content.dim() <= 2, f"{found}, which is neither a number nor a row of them.")
        require(not content.isnan().any(), "A position with a value has NaN.")
    else:
        require(content.dim() == 1 and content.dtype == torch.int64, f"{found}, not one int64.")
        require((content >= 0).all(), "A position with a value has a negative label.")


def _inputs(subject: Subject) -> list[Case]:
    every = subject.listed([Item(None), Item(subject.pool.values[0], hide=True), *map(Item, subject.pool.values)])
    return [every] if subject.extension.packed else [every, subject.varied(SHAPES[1])]


@rule(applies=lambda subject: subject.extension.features is not None, cases=_inputs, shrinks=30)
def trees_read_the_declared_features(subject: Subject, case: Case) -> None:
    """An input's content is what `features=` says, and `Export.encode` gives trees the same."""
    model = subject.new_model(case.shape, mask=subject.input_masks)
    part, vocabulary = _unbound(model, subject.table(case)), model.network.leaves[case.address].vocabulary
    _check_content(subject.extension.features, part, case.address, vocabulary is not None)
    fields = (*map(str, model.schema.branches), str(case.address))
    reading = BatchReading(part, lambda _, labels: model.embedder(case.address).vocabulary.find(labels))
    plan = plan_for(records := level_of(model.schema.root, fields, reading))
    codes = {} if vocabulary is None else {str(case.address): np.arange(len(vocabulary))}
    model.blend.members = Members(fields, codes, plan, {"/answer": _target("classes", features(records, plan))}, {})
    if "Export" in subject.extension.components:
        compare_exported(subject, model, case, "With trees that read the field")


def _answers(subject: Subject) -> list[Case]:
    return [subject.listed([Item(value) for value in subject.known])]


@rule(applies=lambda subject: subject.can_be_target, cases=_answers, shrinks=30)
def blend_changes_loss_and_output_alike(subject: Subject, case: Case) -> None:
    """If a Decoder has a `task`, `loss`, `write` and `Export.write` all blend the same scores, and use the result."""
    if (task := subject.model(case.shape).decoder(case.address).task) is None:
        return
    model, table, passed = subject.new_model(case.shape, mask=True), subject.table(case), list[Tensor]()
    components = subject.extension.components
    steps: dict[str, Any] = {"loss": lambda: model.evaluate(table)[case.address]["loss"]}
    if "write" in components:
        steps["write"] = lambda: columns_of(model.predict(table))

    def changed(scores: Tensor) -> Tensor:
        passed.append(scores)
        return scores.flip(0) / 2 + torch.linspace(-1, 2, scores.numel()).view(scores.shape)

    for name, step in steps.items():
        model.blend.members, calls = None, len(passed)
        alone = step()
        model.blend.members = Members((), {}, Plan(0, (), ()), {}, {})
        with mock.patch.object(model.blend, "of", return_value={case.address: changed}):
            blended = step()
        require(len(passed) > calls, f"{name} does not call prediction.blended.")
        require(blended != alone, f"{name} does not use what prediction.blended returns.")
    first, rows = passed[0], len(table)
    whole = len(first) == rows and (task == "classes" or first.numel() == rows)
    require(whole, f"For {rows} positions, prediction.blended was given scores of the shape {tuple(first.shape)}.")
    alike = all(close(each.flatten().double(), first.flatten().double()) for each in passed)
    require(alike, "loss and write give prediction.blended different scores.")
    if "write" in components and components.get("Export", ExportBase).write is not ExportBase.write:
        target = _target(task, np.zeros((1, 1), np.float32), min(first.numel() // rows, 2))
        model.blend.members = Members((), {}, Plan(0, (), ()), {str(case.address): target}, {})
        compare_exported(subject, model, case, "As a blend")

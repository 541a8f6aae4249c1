"""Rules on learned state."""

import tempfile
from pathlib import Path

import torch
from torch import Tensor

from relflow.growth.table import tables_in
from relflow.growth.vocabulary import Vocabulary
from relflow_conformance.cases import SHAPES, Case, Item
from relflow_conformance.differences import close, fingerprints, require, same_output, same_state
from relflow_conformance.rule import rule
from relflow_conformance.subject import Subject
from relflow_runtime.model import Model


def _nested(subject: Subject) -> list[Case]:
    return [subject.varied(SHAPES[1])]


@rule(cases=_nested, shrinks=30)
def evaluation_changes_no_state(subject: Subject, case: Case) -> None:
    """Validating, testing and predicting leave every tensor of the learned state as it was."""
    # A model of its own, since another rule may already have shown these values to the shared one.
    model, table = subject.model_for(subject.listed([Item(subject.pool.values[0])], case.shape)), subject.table(case)
    before = fingerprints(model)
    with torch.no_grad():
        model.validation_step(model.encode(table, "validate"))
    model.evaluate(table)
    model.predict(table)
    same_state(fingerprints(model), before, "After evaluation")


@rule(cases=_nested, shrinks=20)
def saved_model_predicts_the_same(subject: Subject, case: Case) -> None:
    """All that a datatype learns is in state_dict(), so a model that is saved and loaded gives the same output."""
    model = subject.model(case.shape)
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder) / "model.relflow")
        loaded = Model.load(Path(folder) / "model.relflow")
    same_state(fingerprints(loaded), fingerprints(model), "After loading")
    found = loaded.predict(subject.table(case))
    same_output(found, subject.predict(case), subject.reference(case.shape), "After loading")


@rule(
    applies=lambda subject: subject.has_bind,
    cases=lambda subject: [subject.listed([Item(v) for v in subject.pool.values])],
    shrinks=30,
)
def growth_keeps_what_was_learned(subject: Subject, case: Case) -> None:
    """Admitting new labels leaves the known ones their slots, their rows and their vectors."""
    known = subject.listed([Item(value) for value in subject.pool.values[: min(4, len(subject.pool.values) // 2)]])
    model = subject.model_for(known)
    embedder = model.embedder(case.address)

    def learned() -> tuple[list[tuple[object, ...]], list[Tensor], Tensor]:
        with torch.no_grad():
            labels = [each.labels for each in model.modules() if isinstance(each, Vocabulary)]
            vectors = embedder.embed(model.encode(subject.table(known), "test")[case.address]).payload
            return labels, [table.rows().clone() for table in tables_in(model) if table.learned], vectors

    labels, tables, vectors = learned()
    model.encode(subject.table(case), "train")
    later_labels, later_tables, later_vectors = learned()
    for old, new in zip(labels, later_labels, strict=True):
        require(new[: len(old)] == old, f"The labels {old} became {new[: len(old)]}.")
    for rows, later in zip(tables, later_tables, strict=True):
        require(torch.equal(later[: len(rows)], rows), "The rows of known labels changed in a Table.")
    # A running scale, which `learn` or a field without labels keeps in `bind`, rightly moves every vector.
    if labels and "learn" not in subject.extension.components:
        require(close(later_vectors, vectors), "The vectors of known values changed.")

"""Fits the rivals, and scores them and the model on the same answers."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

import relflow as rf
from relflow_data import nested_paths
from relflow_data.dialect import Dialect
from relflow_data.opener import training_file
from relflow_data.provenance import remembered_roles, weight_column, weights_in
from relflow_data.roles import Roles, roles_of
from relflow_tools.explain.samples import Progress, Tally, drawn, without_repeats
from relflow_tools.rivals import inputs
from relflow_tools.rivals.baselines import Baseline, assigned
from relflow_tools.rivals.levels import plain
from relflow_tools.rivals.model_scores import Contestant
from relflow_tools.rivals.preprocessing import stepped, traced
from relflow_tools.rivals.questions import Choice, Incomparable, Question, Wait, log_loss, question_of
from relflow_tools.rivals.results import Entities, Results, Scorecard
from relflow_tools.rivals.training_rows import training_rows

#: Enough to fit a constant on.
_SAMPLED_ROWS = 4096
_NO_MEMORY = (
    "The rivals cannot hold all the training rows in this machine's memory, and on fewer they would be at a "
    "disadvantage. Use a larger machine, or give your own predictions with --baseline."
)


def compete(
    model: rf.Model,
    data: pa.Table,
    *,
    train: Any = None,
    baseline: Sequence[str] = (),
    sample_weight: str | None = None,
    preprocess: Any = None,
    dialect: Dialect | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> Results:
    """Compare a model with what could be built instead, on rows that neither was trained on.

    Args:
        data: The rows to judge by, with their answers, keys and baseline columns.
        train: What to fit the rivals on: a file, `nest`'s folder, a table or a dataset. Without it, the only rivals
            are the baselines.
        baseline: Columns of your own predictions. If the model has several targets, write `TARGET=COLUMN`.
        sample_weight: The column of each row's weight. By default, the one that the model was trained with.
        preprocess: The model's steps. Rivals learn from what they return.
        dialect: How `train` is written, if it is a text file.
        progress: Is told the steps that are done, and how many there are.
    """
    targets = model.schema.targets
    columns = assigned(baseline, model.schema, data.column_names)
    if train is None and not columns:
        reason = "There is no rival. Give the training rows with --train, or your own predictions with --baseline."
        return Results([], {str(leaf.address): reason for leaf in targets})
    if not len(data):
        raise rf.DataError("There are no rows to judge by. Check the path or the filter that produced them.")
    known = [each for each in (roles_of(data), roles_of(training_file(train)), remembered_roles(model)) if each]
    roles, tally = known[0] if known else Roles(), Tally(progress, 2 * len(targets) + 1)
    judged, origin = traced(model.schema, data, preprocess)
    weight = weight_column(model, sample_weight)
    weights = weights_in(judged, weight) if weight is not None and weight in judged.column_names else None
    contestant = Contestant(model, data.take(origin) if preprocess else data, preprocess, weights)
    entered, skipped, notes = list[tuple[rf.RequestBase, Question, Scorecard]](), dict[str, str](), list[str]()
    # The model and the baselines come first, so that a faulty column is refused before any long fit.
    with without_repeats():
        for leaf in targets:
            own = {column: data[column].take(origin) for address, column in columns if address == leaf.address}
            try:
                with _reading_answers(leaf, "judged"):
                    entered.append((leaf, *_entered(contestant, leaf, judged, own, notes)))
            except Incomparable as problem:
                skipped[str(leaf.address)] = str(problem)
            tally.step()
    found, material, unfitted = (
        Results([], skipped),
        None,
        "There is no rival for it. Give the training rows with --train.",
    )
    try:
        if train is not None:
            rows = training_rows(model, train, data, roles, dialect, preprocess, weight)
            notes += [rows.overlap] if rows.overlap else []
            tables = [stepped(each, preprocess) for each in (rows.train, rows.validate)]
            sample = tables[0].take(drawn(len(tables[0]), _SAMPLED_ROWS, seed))
            found = dataclasses.replace(found, training_sample=sample, overlap=rows.overlap)
        if train is not None and entered:
            read = inputs.chosen(model.schema, [*tables, judged], known, weight, seed)
            material, count = read.material, len(read.material.records) - len(judged)
            found = dataclasses.replace(found, inputs=read.used, left_out=read.left_out, training_rows=count)
    except (Incomparable, MemoryError) as problem:
        unfitted = _reason(problem)
        notes += [unfitted] if columns else []
    tally.step(1 + len(skipped))
    cards = []
    for leaf, question, card in entered:
        rivals, reason = {}, unfitted
        try:
            if material is not None:
                with _reading_answers(leaf, "training"):
                    fitted = question.rivals(material, material.truths(nested_paths.path_to(leaf)))
                    rivals = {name: scores[card.rows] for name, scores in fitted}
        except (Incomparable, MemoryError) as problem:
            reason = _reason(problem)
            notes += [f"{card.address}: {reason}"] if card.rivals else []
        rivals |= {f"{name} (yours)" if name in rivals else name: each for name, each in card.rivals.items()}
        card = dataclasses.replace(card, rows=origin[card.rows], rivals=rivals)  # noqa: PLW2901
        if rivals and isinstance(question, Choice):
            card = _nameable(card, notes)  # noqa: PLW2901
            reason = "Its answers are all labels that training never met. Check their spelling and letter case."
        if rivals and len(card.rows):
            cards.append(card)
        else:
            skipped[card.address] = reason
        tally.step()
    entities = Entities.of(data, roles.keys)
    if roles.keys and not entities.columns:
        notes.append(f"The data lacks the keys {', '.join(roles.keys)}, so the intervals may be too narrow.")
    found = dataclasses.replace(found, notes=tuple(notes), _cards=cards, _entities=entities, _seed=seed)
    return dataclasses.replace(found, contests=found.within(np.ones(len(data), np.bool_)))


def _reason(problem: Exception) -> str:
    return _NO_MEMORY if isinstance(problem, MemoryError) else str(problem)


@contextlib.contextmanager
def _reading_answers(leaf: rf.RequestBase, rows: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise rf.DataError(
            f"{leaf.address}: the {rows} rows' answers cannot be read ({error}). "
            "Give them the type that the model was trained on."
        ) from error


def _entered(
    contestant: Contestant, leaf: rf.RequestBase, judged: pa.Table, own: dict[str, pa.ChunkedArray], notes: list[str]
) -> tuple[Question, Scorecard]:
    """The scores of the model and of the user's `own` predictions."""
    path = nested_paths.path_to(leaf)
    if None in path:
        raise Incomparable("It is inside a list, and rivals predict one answer for each record.")
    if path[0] not in judged.column_names:
        raise Incomparable(f"The data has no column {path[0]!r} to judge by.")
    truth = plain(nested_paths.values_at(nested_paths.as_records(judged.select([path[0]])), path))
    if truth.null_count == len(truth):
        raise Incomparable("None of these rows has an answer.")
    question = question_of(truth.type, contestant.output(leaf), leaf.value_for(rf.Role.ranking_length))
    scores = contestant.scores(leaf, question, truth)
    answered, rivals = ~np.isnan(scores), {}
    if not answered.any():
        raise Incomparable("None of these rows has an answer.")
    waits = question.waits(truth, weights=contestant.weights)[answered] if isinstance(question, Wait) else None
    if waits and not waits.comparable:
        raise Incomparable("No wait of these rows ends in the event before another ends, so none can be put in order.")
    for column, values in own.items():
        each, note = Baseline(column, values.combine_chunks(), answered).scores(question, truth)
        rivals[column] = each[answered]
        notes += [note] if note else []
    rows, weights = np.flatnonzero(answered), None if contestant.weights is None else contestant.weights[answered]
    address = str(leaf.address)
    network = (
        contestant.network.scores(leaf, question, truth)[answered] if address in contestant.model.members else None
    )
    return question, Scorecard(address, question.metric, rows, scores[answered], rivals, waits, weights, network)


def _nameable(card: Scorecard, notes: list[str]) -> Scorecard:
    """Without the answers to which no contestant gives any chance. Their loss would only be the floor's."""
    kept = np.min([card.model, *card.rivals.values()], axis=0) < log_loss(np.zeros(1))
    if not kept.all():
        notes.append(f"{card.address}: {(~kept).sum():,} answers are left out, being labels that nothing predicts.")
    rivals = {name: each[kept] for name, each in card.rivals.items()}
    weights, network = (None if each is None else each[kept] for each in (card.weights, card.network))
    return dataclasses.replace(
        card, rows=card.rows[kept], model=card.model[kept], rivals=rivals, weights=weights, network=network
    )

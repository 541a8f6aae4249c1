"""Adds the members to a trained network: fits them, weighs them on validation, and fits them again with its rows."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from relflow.datatype import checks
from relflow.errors import logger
from relflow.schema.nodes import RequestBase
from relflow.structs.packages import Prediction
from relflow.tokens import Strata
from relflow_data.tabular.boosting import Settings
from relflow_runtime.batching.batch import Bound
from relflow_runtime.batching.encoder import Draw, Encoder
from relflow_runtime.batching.pipeline import Feed
from relflow_runtime.blend.examples import Reader, Table
from relflow_runtime.blend.learning import Clock, Student
from relflow_runtime.blend.levels import readable
from relflow_runtime.blend.members import NETWORK, Members, Target, padded
from relflow_runtime.blend.module import blender, scores_of
from relflow_runtime.blend.weights import best_weights, held_out_weights
from relflow_runtime.inference.executor import Executor
from relflow_runtime.metrics.collector import Scores, Tracker
from relflow_runtime.metrics.loss import Objective, decoded_part
from relflow_runtime.network.torch_state import frozen
from relflow_runtime.splits.streamed import Split

#: Every slot of a target's vocabulary gets a score in each prediction.
_MAX_SLOTS = 1_000
#: The weights are chosen on an even spread of at most so many validation rows.
_MAX_WEIGHED_ROWS = 20_000
#: Under a time limit, the shares of what is left for reading the rows, and then for the first fits.
_READING_SHARE, _LEARNING_SHARE = 0.3, 0.5
_ROWS_AT_ONCE = 1_024


def blended_targets(model: Executor) -> list[RequestBase]:
    """The targets that members can learn: one answer for each record, of a datatype that declares a task."""
    targets = (leaf for leaf in model.schema.targets if leaf.always_hidden and len(leaf.enclosing_scopes) == 1)
    return [leaf for leaf in targets if model.decoder(leaf.address).task and readable(model.schema) != ("/",)]


class Blending:
    """`learn` needs nothing of the network's training. `finish` comes after both."""

    def __init__(self, model: Executor, train: Split, validate: Split, feed: Feed, seed: int) -> None:
        self.model, self.train, self.validate, self.feed, self.seed = model, train, validate, feed, seed
        self.clock, self.students = Clock(), dict[str, Student]()
        self.targets = blended_targets(model)

    def learn(self) -> None:
        if not self.targets:
            return
        self.reader = reader = Reader(Encoder.of(self.model.network), self.feed, self.targets, self.train)
        share = reader.room / (len(self.train) + len(self.validate))
        train = reader.read(self.train, Strata.train, share, self.clock.share(_READING_SHARE))
        validate = reader.read(self.validate, Strata.validate, share, self.clock.share(_READING_SHARE))
        if train is None or validate is None:
            return
        table, trained, labelled = Table.joined([train, validate]), len(train), reader.plan.labelled()
        del train, validate
        base = Settings(
            "binary", labelled=np.flatnonzero(labelled).tolist(), seed=self.seed, threads=torch.get_num_threads()
        )
        for done, leaf in enumerate(self.targets):
            student = Student.of(table, trained, leaf.address, self.model.decoder(leaf.address).task, base)
            if student is not None:
                student.learn(self.clock, _LEARNING_SHARE / (len(self.targets) - done * _LEARNING_SHARE))
                self.students[str(leaf.address)] = student

    def finish(self) -> None:
        model = self.model
        model.blend.members = None
        targets = {at: target for at, student in self.students.items() if (target := self._for_network(at, student))}
        if not targets:
            return
        vocabularies = {at: leaf.vocabulary for at, leaf in model.network.leaves.items() if at in self.reader.fields}
        codes = {str(at): self.reader.codes(at, each) for at, each in vocabularies.items() if each is not None}
        members = Members(self.reader.fields, codes, self.reader.plan, targets, {})
        members = _weighed(model, members, _validations(model, members.pruned(), self.validate, self.feed))
        # Ctrl-C from here on leaves a whole model.
        model.blend.members = members.pruned() if members.targets else None
        for address, target in members.targets.items():
            student = self.students[address]
            if time.time() + 1.5 * sum(map(student.seconds.__getitem__, target.members)) < self.clock.end:
                members.targets[address] = replace(target, members=student.relearned(target.members))
                members.validation[address]["refitted"] = True
                model.blend.members = members.pruned()

    def _for_network(self, address: str, student: Student) -> Target | None:
        """The student's members, with their classes in the order of the decoder's."""
        if student.target.task != "classes":
            return student.target
        vocabulary = self.model.network.leaves[address].vocabulary
        if vocabulary is not None and len(vocabulary) > _MAX_SLOTS:
            return None
        codes = np.arange(student.classes.max() + 1) if vocabulary is None else self.reader.codes(address, vocabulary)
        places = np.where(np.isin(codes, student.classes), student.classes.searchsorted(codes), -1)
        return replace(student.target, classes=places)


@dataclass(frozen=True)
class _Validation:
    """One target in one microbatch of validation rows."""

    part: Bound
    prediction: Prediction
    scores: np.ndarray  # (members, outputs, positions), the network's first
    answers: np.ndarray  # (positions,)
    weights: np.ndarray  # (positions,) zero where there is no answer to go by


def _validations(model: Executor, members: Members, validate: Split, feed: Feed) -> dict[str, list[_Validation]]:
    found: dict[str, list[_Validation]] = {address: [] for address in members.targets}
    encoder, draw = Encoder.of(model.network), Draw.fixed(model.schema)
    spread = np.arange(len(validate)) % -(-len(validate) // _MAX_WEIGHED_ROWS) == 0
    with frozen(model):
        for rows in validate.only(spread).dealt(model.schema.batch_size if feed.steps else _ROWS_AT_ONCE):
            for part in feed.batch(rows, encoder, Strata.validate, draw).parts:
                theirs, bound = scores_of(members, model.network, part), model._bind(part)
                predictions = model._run(bound)[1]
                for address in found.keys() & predictions.keys():
                    leaf = model.schema.leaf(address)
                    found[address].append(_validation(model, leaf, bound, predictions[address], theirs[address]))
    return found


def _validation(
    model: Executor, leaf: RequestBase, part: Bound, prediction: Prediction, theirs: Mapping[str, np.ndarray]
) -> _Validation:
    passed: list[Tensor] = []

    def record(scores: Tensor) -> Tensor:
        passed.append(scores)
        return scores

    part = _for_loss(part, leaf)
    field = decoded_part(leaf, part)
    _metrics(model, [(part, replace(prediction, blend=record))])
    answers = field.targets["content"].cpu().numpy().ravel().astype(np.float64)
    weights = field.answered.cpu().numpy().ravel() * (1.0 if part.weights is None else part.weights)
    if not passed and weights.any():
        raise checks.fault(leaf, "its Decoder has a task, but loss does not call prediction.blended. Call it.")
    others = list(theirs.values())
    own = passed[0].double().cpu().numpy().reshape(len(answers), -1).T if passed else others[0]
    scores = np.stack([own, *(padded(each, len(own)) for each in others)])
    unknown = (answers < 0) & (model.decoder(leaf.address).task == "classes")
    return _Validation(part, prediction, scores, answers, np.where(unknown, 0, weights))


def _for_loss(part: Bound, leaf: RequestBase) -> Bound:
    """Without all that only the forward pass needs, which would take much memory to keep."""
    address, unread = str(leaf.address), ("layouts", "counts", "pointing", "seen", "shares")
    kept: dict[str, Any] = {
        "fields": {address: part.fields[address]},
        "positions": {address: part.positions[address]},
        "items": {each.address: part.items[each.address] for each in leaf.ancestors},
        "nesting": {"/": part.nesting["/"]},
        "groups": (),
        **{name: {} for name in unread},
    }
    return replace(part, **kept)


def _metrics(model: Executor, predicted: list[tuple[Bound, Prediction]]) -> Scores:
    model.tracker = Tracker()
    with frozen(model):
        for part, prediction in predicted:
            Objective(model, model.network, model.tracker)(part, {prediction.address: prediction})
    return model.tracker.close(Strata.validate)


def _weighed(model: Executor, members: Members, validations: Mapping[str, list[_Validation]]) -> Members:
    """With the weights that suit validation, and without the members and the targets that get none."""
    targets, reports = {}, {}
    for address, parts in validations.items():
        if not any(each.weights.any() for each in parts):
            continue
        target, scores = members.targets[address], np.concatenate([each.scores for each in parts], axis=-1)
        answers, weights = (np.concatenate([getattr(each, name) for each in parts]) for name in ("answers", "weights"))
        given = target.task, scores[..., weights > 0], answers[weights > 0], weights[weights > 0]
        best = best_weights(*given)
        shares = np.tile(best[:, None], len(weights))
        shares[:, weights > 0] = held_out_weights(*given)
        blended = []
        ends = np.cumsum([len(each.answers) for each in parts])
        for each, own in zip(parts, np.split(shares, ends[:-1], axis=1), strict=True):
            blend = blender(own[0], (own[1:, None] * each.scores[1:]).sum(0))
            blended.append((each.part, replace(each.prediction, blend=blend)))
        named = dict(zip([NETWORK, *target.members], best.tolist(), strict=True))
        logger.info(f"{address} is a blend: " + ", ".join(f"{share:.0%} {name}" for name, share in named.items()) + ".")
        if kept := {name: member for name, member in target.members.items() if named[name]}:
            targets[address] = replace(target, members=kept, weights={name: named[name] for name in (NETWORK, *kept)})
            alone = _metrics(model, [(each.part, each.prediction) for each in parts])[address]
            reports[address] = {
                "weights": named,
                "blend": _metrics(model, blended)[address],
                "network": alone,
                "refitted": False,
            }
    return replace(members, targets=targets, validation=reports)

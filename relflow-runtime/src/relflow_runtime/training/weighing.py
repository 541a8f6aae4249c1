"""Weighs the network and the other members on the validation rows, and scores their blend there."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from relflow.datatype import checks
from relflow.schema.nodes import RequestBase
from relflow.structs.packages import Prediction
from relflow.tokens import Strata
from relflow_runtime.batching.batch import Bound
from relflow_runtime.batching.encoder import Draw, Encoder
from relflow_runtime.batching.pipeline import Feed
from relflow_runtime.blend.examples import even_spread
from relflow_runtime.blend.learning import MIN_VALIDATION_ANSWERS
from relflow_runtime.blend.members import NETWORK, Members, padded
from relflow_runtime.blend.module import blender, scores_of
from relflow_runtime.blend.teaching import say_why_alone
from relflow_runtime.blend.weights import best_weights, held_out_weights
from relflow_runtime.inference.executor import Executor
from relflow_runtime.metrics.collector import Scores, Tracker
from relflow_runtime.metrics.loss import Objective, decoded_part
from relflow_runtime.network.torch_state import frozen
from relflow_runtime.splits.streamed import Split

#: The weights are chosen on an even spread of at most so many validation rows.
_MAX_ROWS = 20_000
_ROWS_AT_ONCE = 1_024


def weighed(model: Executor, members: Members, validate: Split, feed: Feed, stop: Callable[[], bool]) -> Members:
    """With weights, and without the members and the targets that get none. `model` must have no members yet."""
    return _with_weights(model, members, _validations(model, members.pruned(), validate, feed, stop))


@dataclass(frozen=True)
class _Validation:
    """One target in one microbatch of validation rows."""

    part: Bound
    prediction: Prediction
    scores: np.ndarray  # (members, outputs, positions), the network's first
    answers: np.ndarray  # (positions,)
    weights: np.ndarray  # (positions,) zero where there is no answer to go by


def _validations(
    model: Executor, members: Members, validate: Split, feed: Feed, stop: Callable[[], bool]
) -> dict[str, list[_Validation]]:
    found: dict[str, list[_Validation]] = {address: [] for address in members.targets}
    encoder, draw = Encoder.of(model.network), Draw.fixed(model.schema)
    with frozen(model):
        for rows in even_spread(validate, _MAX_ROWS).dealt(model.schema.batch_size if feed.steps else _ROWS_AT_ONCE):
            for part in feed.batch(rows, encoder, Strata.validate, draw).parts:
                theirs, bound = scores_of(members, model.network, part), model._bind(part)
                predictions = model._run(bound)[1]
                for address in found.keys() & predictions.keys():
                    leaf = model.schema.leaf(address)
                    found[address].append(_validation(model, leaf, bound, predictions[address], theirs[address]))
            if stop():
                break
    return found


def _validation(
    model: Executor, leaf: RequestBase, part: Bound, prediction: Prediction, theirs: Mapping[str, np.ndarray]
) -> _Validation:
    """The network's scores are those that the datatype's loss passes to `prediction.blended`."""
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
        "nesting": {"/": part.nesting["/"]},
        "groups": (),
        **{name: {} for name in unread},
    }
    return replace(part, **kept)


def _metrics(model: Executor, predicted: list[tuple[Bound, Prediction]]) -> Scores:
    model.tracker = Tracker()
    try:
        with frozen(model):
            for part, prediction in predicted:
                Objective(model, model.network, model.tracker)(part, {prediction.address: prediction})
        return model.tracker.close(Strata.validate)
    finally:
        model.tracker.discard(Strata.validate)


def _with_weights(model: Executor, members: Members, validations: Mapping[str, list[_Validation]]) -> Members:
    targets, reports = {}, {}
    for address, parts in validations.items():
        if sum(np.count_nonzero(each.weights) for each in parts) < MIN_VALIDATION_ANSWERS:
            say_why_alone(address, f"validation gave fewer than {MIN_VALIDATION_ANSWERS} answers to weigh trees on")
            continue
        target, scores = members.targets[address], np.concatenate([each.scores for each in parts], axis=-1)
        answers, weights = (np.concatenate([getattr(each, name) for each in parts]) for name in ("answers", "weights"))
        given = target.task, scores[..., weights > 0], answers[weights > 0], weights[weights > 0]
        best = best_weights(*given)
        # The blend is scored with weights that were chosen without the row at hand.
        shares = np.tile(best[:, None], len(weights))
        shares[:, weights > 0] = held_out_weights(*given)
        blended = []
        ends = np.cumsum([len(each.answers) for each in parts])
        for each, own in zip(parts, np.split(shares, ends[:-1], axis=1), strict=True):
            blend = blender(own[0], (own[1:, None] * each.scores[1:]).sum(0))
            blended.append((each.part, replace(each.prediction, blend=blend)))
        named = dict(zip([NETWORK, *target.members], best.tolist(), strict=True))
        if kept := {name: member for name, member in target.members.items() if named[name]}:
            targets[address] = replace(target, members=kept, weights={name: named[name] for name in (NETWORK, *kept)})
            alone = _metrics(model, [(each.part, each.prediction) for each in parts])[address]
            reports[address] = {
                "weights": named,
                "blend": _metrics(model, blended)[address],
                "network": alone,
                "refitted": False,
            }
        else:
            say_why_alone(address, "it won all the weight on validation")
    return replace(members, targets=targets, validation=reports)

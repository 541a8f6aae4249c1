"""Runs a model on data with its learned state frozen, which needs no Trainer."""

import math
import time
import warnings
from collections.abc import Iterable, Iterator

import numpy as np

from relflow.arrow.layouts import Flags
from relflow.datatype import checks
from relflow.datatype.tensorfield import TensorFieldBase
from relflow.errors import DataError, RelflowWarning, SchemaError
from relflow.schema.nodes import RequestBase
from relflow.schema.tree import Schema
from relflow.structs.packages import Prediction
from relflow.tokens import Strata
from relflow_data.source import Source
from relflow_runtime.batching.batch import Batch, Bound, Encoded
from relflow_runtime.batching.encoder import Draw, Encoder
from relflow_runtime.batching.pipeline import Feed
from relflow_runtime.batching.summaries import Watch
from relflow_runtime.blend.members import Members
from relflow_runtime.blend.refitted_rows import Hashes, RefittedRows, hashes_of
from relflow_runtime.inference.executor import Executor
from relflow_runtime.metrics.collector import Scores
from relflow_runtime.metrics.diagnostics import warn_of_rare_labels
from relflow_runtime.metrics.loss import decoded_part
from relflow_runtime.network.torch_state import frozen
from relflow_runtime.splits.streamed import Split, open_split

#: The most rows to calibrate on, and the fewest that are worth it when there is no time for all.
_MAX_CALIBRATION_ROWS, _MIN_CALIBRATION_ROWS = 250_000, 2_000
_REFITTED = (
    "These are the validation rows, which the model's trees were fitted on in the end, so the figures flatter it. "
    "Judge it by other rows, such as a test split. `relflow inspect` and `model.members` say how it validated before."
)


def _batches(
    model: Executor, split: Split, feed: Feed, strata: Strata, chosen: Flags | None = None
) -> Iterator[Batch[Bound]]:
    return map(model._bound, _encoded(model, split, feed, strata, chosen))


def _encoded(
    model: Executor, split: Split, feed: Feed, strata: Strata, chosen: Flags | None = None, watch: Watch | None = None
) -> Iterator[Batch[Encoded]]:
    """The rows in order. `chosen` picks among them as they are after preprocessing."""
    encoder, draw, done = Encoder.of(model.network), Draw.fixed(model.schema), 0
    if chosen is not None and not feed.steps:
        split, chosen = split.only(chosen), None
    for rows in split.dealt(model.schema.batch_size):
        prepared = feed.prepared(rows, strata)
        if chosen is not None:
            prepared, done = prepared.only(np.flatnonzero(chosen[done:][: len(prepared)])), done + len(prepared)
        if watch is not None:
            watch.add(prepared)
        yield feed.encoded(rows, prepared, encoder, strata, draw)


def evaluate(model: Executor, data: Source, feed: Feed, warn: bool) -> Scores:
    if not model.schema.targets:
        raise SchemaError("The model has no target to evaluate. Give a field mask=True.")
    model.trained_with.require(feed.steps)
    split, feed = open_split(data, feed.columns), feed.knowing(model.network)
    if not len(split):
        raise DataError("The data has no rows to evaluate. Check the path or the filter that produced it.")
    warn_of_rare_labels(model.network)
    watch, members, hashes = Watch(model, warn), model.blend.members, list[Hashes]()
    refitted = members.refitted_on if members and warn else None

    def bound(batch: Batch[Encoded]) -> Batch[Bound]:
        if members and refitted:
            hashes.append(_hashes(model, members, [batch]))
        return model._bound(batch)

    scores, unseen = _score(model, map(bound, _encoded(model, split, feed, Strata.test, watch=watch)))
    watch.warn(Strata.test)
    if refitted and refitted.hold(np.concatenate(hashes)):
        warnings.warn(_REFITTED, RelflowWarning, stacklevel=3)
    if not len(unseen):
        raise DataError("The preprocess steps leave no rows to evaluate. Check their filters.")
    if unseen.any():
        for group, chosen in {"known": ~unseen, "unseen": unseen}.items():
            for address, part in _score(model, _batches(model, split, feed, Strata.test, chosen))[0].items():
                scores[address] |= {f"{group}_{name}": value for name, value in part.items()}
    return scores


def refitted_rows(model: Executor, members: Members, validate: Split, feed: Feed) -> RefittedRows:
    return RefittedRows.of(_hashes(model, members, _encoded(model, validate, feed, Strata.validate)))


def was_refitted_on(model: Executor, data: Source, feed: Feed) -> bool:
    if (members := model.blend.members) is None or members.refitted_on is None:
        return False
    batches = _encoded(model, open_split(data, feed.columns), feed, Strata.test)
    return members.refitted_on.hold(_hashes(model, members, batches))


def _hashes(model: Executor, members: Members, batches: Iterable[Batch[Encoded]]) -> Hashes:
    parts = (part for batch in batches for part in batch.parts if len(part.rows))
    hashes = (hashes_of(model.network, members.fields, sorted(members.targets), part) for part in parts)
    return np.concatenate([np.zeros(0, np.uint64), *hashes])


def _score(model: Executor, batches: Iterator[Batch[Bound]]) -> tuple[Scores, Flags]:
    """The targets' metrics, and for each row whether some input has a label that training never met."""
    unseen = [np.zeros(0, dtype=np.bool_)]
    try:
        with frozen(model):
            for batch in batches:
                model._loss(batch)
                unseen += [_unseen(model.schema, part) for part in batch.parts]
        scores = model.tracker.close(Strata.test)
    finally:
        model.tracker.discard(Strata.test)
    targets = {str(leaf.address): scores.get(leaf.address, {"count": 0}) for leaf in model.schema.targets}
    return targets, np.concatenate(unseen)


def _unseen(schema: Schema, part: Bound) -> Flags:
    found = {
        group.addresses[0]: (group.valued & (group.content < 0)).any(axis=0) for group in part.groups if group.labels
    }
    for address, field in part.fields.items():
        if (flags := field.unseen) is not None:
            slots = part.positions[address].slots
            found[address] = (flags if slots is None else flags.flatten()[slots]).cpu().numpy()
    unseen = np.zeros(len(part.rows), dtype=np.bool_)
    for address, items in found.items():
        index = np.flatnonzero(items)
        for branch in schema.requests[address].ancestors:
            index = part.nesting[branch.address].owner[index]
        unseen[index] = True
    return unseen if part.weights is None else unseen & (part.weights > 0)


def _rows_in_time(model: Executor, train: Split, feed: Feed, seconds: float) -> float:
    """How many rows each target can be offered in so many seconds, going by the time of one batch."""
    batches, began = _batches(model, train, feed.knowing(model.network), Strata.validate), time.time()
    with frozen(model):
        for part in next(batches).parts:
            model._run(part)
    return seconds / max(time.time() - began, 1e-6) * model.schema.batch_size / len(model.schema.targets)


def calibrate(model: Executor, train: Split, feed: Feed, seconds: float | None = None) -> None:
    """Offer each target's decoder its predictions on the training rows, or on an even spread that fits `seconds`."""
    most = min(_MAX_CALIBRATION_ROWS, math.inf if seconds is None else _rows_in_time(model, train, feed, seconds))
    if most < min(_MIN_CALIBRATION_ROWS, len(train)):
        return
    spread = np.zeros(len(train), dtype=np.bool_)
    spread[:: math.ceil(len(train) / most)] = True

    def decoded(leaf: RequestBase) -> Iterator[tuple[Prediction, TensorFieldBase]]:
        for batch in _batches(model, train.only(spread), feed.knowing(model.network), Strata.validate):
            for part in batch.parts:
                if prediction := model._run(part)[1].get(leaf.address):
                    yield prediction, decoded_part(leaf, part)

    with frozen(model):
        for leaf in model.schema.targets:
            decoder = model.decoder(leaf.address)
            if any(parameter.requires_grad for parameter in decoder.parameters()):
                with checks.calling(leaf, "Decoder.calibrate"):
                    decoder.calibrate(model, decoded(leaf))

"""Runs a model on data with its learned state frozen, which needs no Trainer."""

import math
from collections.abc import Iterator

import numpy as np

from relflow.arrow.layouts import Flags
from relflow.contracts import checks
from relflow.contracts.tensorfield import TensorFieldBase
from relflow.errors import DataError, SchemaError
from relflow.runtime.batching.batch import Batch
from relflow.runtime.batching.encoder import Draw, Encoder
from relflow.runtime.batching.pipeline import Feed
from relflow.runtime.data import sources
from relflow.runtime.data.stream import Split, open_split
from relflow.runtime.inference.modes import frozen
from relflow.runtime.scoring.diagnostics import warn_of_rare_labels
from relflow.runtime.scoring.loss import decoded_part
from relflow.runtime.scoring.metrics import Scores
from relflow.runtime.training.module import Module
from relflow.schema.nodes import RequestBase
from relflow.schema.tree import Schema
from relflow.structs.packages import Prediction
from relflow.tokens import Strata

_CALIBRATION_ROWS = 250_000


def _batches(model: Module, split: Split, feed: Feed, strata: Strata, chosen: Flags | None = None) -> Iterator[Batch]:
    """The rows in order. `chosen` picks among them as they are after preprocessing."""
    encoder, draw, done = Encoder.of(model.network), Draw.fixed(model.schema), 0
    if chosen is not None and not feed.steps:
        split, chosen = split.only(chosen), None
    for rows in split.dealt(model.schema.batch_size):
        if chosen is None:
            yield feed.batch(rows, encoder, strata, draw)
        else:
            prepared = feed.prepared(rows, strata)
            yield feed.encoded(prepared.only(np.flatnonzero(chosen[done:][: len(prepared)])), encoder, strata, draw)
            done += len(prepared)


def evaluate(model: Module, data: sources.Data, feed: Feed) -> Scores:
    if not model.schema.targets:
        raise SchemaError("The model has no target to evaluate. Give a field mask=True.")
    model.trained_with.require(feed.steps)
    split, feed = open_split(data, feed.columns), feed.knowing(model.network)
    if not len(split):
        raise DataError("The data has no rows to evaluate. Check the path or the filter that produced it.")
    warn_of_rare_labels(model.network)
    scores, unseen = _score(model, _batches(model, split, feed, Strata.test))
    if not len(unseen):
        raise DataError("The preprocess steps leave no rows to evaluate. Check their filters.")
    if unseen.any():
        for group, chosen in {"known": ~unseen, "unseen": unseen}.items():
            for address, part in _score(model, _batches(model, split, feed, Strata.test, chosen))[0].items():
                scores[address] |= {f"{group}_{name}": value for name, value in part.items()}
    return scores


def _score(model: Module, batches: Iterator[Batch]) -> tuple[Scores, Flags]:
    """The targets' metrics, and for each row whether some input has a label that training never met."""
    unseen = [np.zeros(0, dtype=np.bool_)]
    try:
        with frozen(model):
            for batch in batches:
                model.test_step(batch)
                unseen += [_unseen(model.schema, part) for part in batch.parts]
        scores = model.tracker.close(Strata.test)
    finally:
        model.tracker.discard(Strata.test)
    targets = {str(leaf.address): scores.get(leaf.address, {"count": 0}) for leaf in model.schema.targets}
    return targets, np.concatenate(unseen)


def _unseen(schema: Schema, batch: Batch) -> Flags:
    unseen = np.zeros(len(batch.nesting["/"].rows), dtype=np.bool_)
    for leaf in schema.leaves:
        if (flags := batch.fields[leaf.address].unseen) is not None:
            slots = batch.positions[leaf.address].slots
            index = np.flatnonzero((flags if slots is None else flags.flatten()[slots]).cpu().numpy())
            for branch in leaf.ancestors:
                index = batch.nesting[branch.address].owner[index]
            unseen[index] = True
    return unseen if batch.weights is None else unseen & (batch.weights > 0)


def calibrate(model: Module, train: Split, feed: Feed) -> None:
    """Offer each target's decoder its predictions on the training rows, or on an even spread of them."""
    spread = np.zeros(len(train), dtype=np.bool_)
    spread[:: math.ceil(len(train) / _CALIBRATION_ROWS)] = True

    def decoded(leaf: RequestBase) -> Iterator[tuple[Prediction, TensorFieldBase]]:
        for batch in _batches(model, train.only(spread), feed.knowing(model.network), Strata.validate):
            for part in batch.parts:
                if prediction := model(part).get(leaf.address):
                    yield prediction, decoded_part(leaf, part)

    with frozen(model):
        for leaf in model.schema.targets:
            decoder = model.decoder(leaf.address)
            if any(parameter.requires_grad for parameter in decoder.parameters()):
                with checks.calling(leaf, "Decoder.calibrate"):
                    decoder.calibrate(model, decoded(leaf))

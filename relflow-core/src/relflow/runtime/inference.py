"""`Model.evaluate` and `Model.predict`, which need no Trainer."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import torch

from relflow.arrow import sources
from relflow.arrow.layouts import Indices
from relflow.contracts import checks
from relflow.contracts.tensorfield import TensorFieldBase
from relflow.errors import DataError, SchemaError, closest
from relflow.runtime.batch import Batch
from relflow.runtime.diagnostics import warn_of_rare_labels
from relflow.runtime.encoder import Draw, Encoder
from relflow.runtime.metrics import Scores
from relflow.runtime.module import Module
from relflow.runtime.objective import decoded_part
from relflow.runtime.output import Writer
from relflow.runtime.rows import Rows
from relflow.schema.nodes import RequestBase
from relflow.schema.tree import writes
from relflow.structs.packages import Prediction
from relflow.tokens import Strata

Retain = str | Sequence[str] | Mapping[str, str] | None

_CALIBRATION_ROWS = 250_000


@contextmanager
def _frozen(model: Module) -> Iterator[None]:
    learning = [module for module in model.modules() if module.training]
    for module in learning:
        module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for module in learning:
            module.training = True


def _batches(model: Module, rows: Rows, strata: Strata) -> Iterator[Batch]:
    encoder, draw = Encoder.of(model.network), Draw.fixed(model.schema)
    return (encoder(root, strata, draw) for root in rows.batches(model.schema.batch_size))


def evaluate(model: Module, data: sources.Data) -> Scores:
    if not model.schema.targets:
        raise SchemaError("The model has no target to evaluate. Give a field mask=True.")
    rows = Rows.read(data, model.schema)
    if not len(rows):
        raise DataError("The data has no rows to evaluate. Check the path or the filter that produced it.")
    warn_of_rare_labels(model.network)
    scores, unseen = _score(model, rows)
    if len(unseen):
        groups = {"known": np.setdiff1d(rows.index, unseen), "unseen": unseen}
        for group, index in groups.items():
            for address, part in _score(model, rows.subset(index))[0].items():
                scores[address] |= {f"{group}_{name}": value for name, value in part.items()}
    return scores


def _score(model: Module, rows: Rows) -> tuple[Scores, Indices]:
    """The targets' metrics, and the rows in which some input has a label that training never met."""
    unseen = [np.zeros(0, dtype=np.int64)]
    try:
        with _frozen(model):
            for batch in _batches(model, rows, Strata.test):
                model.test_step(batch)
                for leaf in model.schema.leaves:
                    if (flags := batch.fields[leaf.address].unseen) is not None:
                        slots = batch.positions[leaf.address].slots
                        flags = flags if slots is None else flags.flatten()[slots]
                        unseen.append(batch.nesting[leaf.parent.address].rows[flags.cpu().numpy()])
        scores = model.tracker.close(Strata.test)
    finally:
        model.tracker.discard(Strata.test)
    targets = {str(leaf.address): scores.get(leaf.address, {"count": 0}) for leaf in model.schema.targets}
    return targets, np.unique(np.concatenate(unseen))


def calibrate(model: Module, train: Rows) -> None:
    """Offer each target's decoder its predictions on the training rows, or on an even spread of them."""
    rows = train.subset(train.index[:: math.ceil(len(train) / _CALIBRATION_ROWS)])

    def decoded(leaf: RequestBase) -> Iterator[tuple[Prediction, TensorFieldBase]]:
        for batch in _batches(model, rows, Strata.validate):
            if prediction := model(batch).get(leaf.address):
                yield prediction, decoded_part(leaf, batch)

    with _frozen(model):
        for leaf in model.schema.targets:
            with checks.calling(leaf, "Decoder.calibrate"):
                model.decoder(leaf.address).calibrate(model, decoded(leaf))


def predict(model: Module, data: sources.Data, retain: Retain) -> pa.Table:
    retained = _retained(model, retain)
    table = sources.read(data, model.schema.columns | set(retained.values()))
    for source in retained.values():
        if source not in table.column_names and table.num_columns:
            raise DataError(
                f"retain= names {source!r}, but the data has no such column.{closest(source, table.column_names)}"
            )
    rows = Rows(sources.records(table, model.schema.columns), np.arange(len(table)))
    with _frozen(model):
        writer = Writer(model)
        output = pa.concat_tables(model._written(batch, writer) for batch in _batches(model, rows, Strata.predict))
    kept = {name: table[source] if table.num_columns else pa.nulls(0) for name, source in retained.items()}
    return pa.table({**kept, **dict(zip(output.column_names, output.combine_chunks().columns, strict=True))})


def _retained(model: Module, retain: Retain) -> dict[str, str]:
    """From each retained column's name in the output to its name in the data."""
    names = [retain] if isinstance(retain, str) else () if retain is None else retain
    retained = dict(names) if isinstance(names, Mapping) else {name: name for name in names}
    outputs = {name for name, node in model.schema.fields.items() if writes(node)}
    for name in retained.keys() & (outputs | {"embedding"} if model.schema.embed else outputs):
        raise SchemaError(
            f"The retained column {name!r} has the name of an output. "
            f'Rename it as you retain it: retain={{"actual": "{retained[name]}"}}.'
        )
    return retained

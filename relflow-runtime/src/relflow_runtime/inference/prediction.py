"""`Model.predict` and `Model.prepare`, a batch at a time."""

import os
from collections.abc import Iterator
from typing import Any, cast

import pyarrow as pa
import torch

from relflow.errors import DataError, SchemaError
from relflow.tokens import Strata
from relflow_data.locations import is_within, location
from relflow_data.predictions import Retain, absent_column, joined, retained_columns
from relflow_data.provenance import data_for
from relflow_data.source import Data, Source
from relflow_data.steps import Steps, steps_of
from relflow_data.uploads import whole
from relflow_data.writer import writer_for
from relflow_runtime.batching.encoder import Draw, Encoder
from relflow_runtime.batching.pipeline import Feed, known_labels
from relflow_runtime.batching.summaries import Watch
from relflow_runtime.inference.executor import Executor
from relflow_runtime.inference.output import Writer
from relflow_runtime.network.torch_state import frozen
from relflow_runtime.splits.in_memory import Rows


def prepare(data: Source, feed: Feed, strata: Strata, in_order: bool = False) -> pa.Table:
    """The columns that the schema reads, and any weights. The steps run a batch at a time, as in any other call."""
    size, wanted, tables = feed.schema.batch_size, {*feed.schema.columns, feed.weight}, []
    whole = Rows.read(data, feed.columns)
    for rows in whole.dealt(size) if feed.steps else [whole]:
        left = feed.prepared(rows, strata, trace=in_order)
        # Selecting keeps the number of rows even if no column is left.
        table = pa.table({name: left.column(name) for name in left.names})
        table = table.take(left.numbers.argsort(kind="stable")) if in_order and feed.steps and len(left) else table
        tables.append(table.select([name for name in left.names if name in wanted]))
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(
            f"The batches that the preprocess steps return do not make one table ({error}). "
            "Give each column the same type in all."
        ) from error


class Predictions:
    """An iterable of output tables. The arguments are checked at once, and the data as it is read."""

    def __init__(
        self,
        model: Executor,
        data: Data,
        retain: Retain,
        before: Steps,
        after: Steps,
        warn: bool = True,
    ) -> None:
        self.model = model
        self.watch = Watch(model, warn)
        self.after = steps_of(after, "postprocess")
        schema = model.schema
        self.outputs = {name for name, node in schema.fields.items() if node.address in schema.written}
        self.outputs |= {"embedding"} if schema.embed else set()
        self.retained = retained_columns(retain, self.outputs)
        self.declared = {name for step in self.after for name in step.columns or ()} - self.outputs
        self.feed = Feed.of(schema, before, also={*self.retained.values(), *self.declared})
        model.trained_with.require(self.feed.steps)
        self.data = data_for(cast(Any, model), data, targets=False, also=self.feed.also).select(self.feed.columns)
        self.writer = Writer(model)
        if warn:
            model._warn_if_unfitted("its predictions mean nothing")

    def __iter__(self) -> Iterator[pa.Table]:
        network, size, first = self.model.network, self.feed.schema.batch_size, 0
        feed, encoder = self.feed.knowing(network), Encoder.of(network, without_blank=True)
        asked = any("encoding_context" in step.asks for step in self.after)
        offered = {"strata": Strata.predict, "encoding_context": known_labels(network) if asked else {}}
        for table in self.data.batches(multiple=size):
            for number, rows in enumerate(Rows.of(table, feed.columns, first).dealt(size)):
                if network.schema is not feed.schema:
                    raise SchemaError(
                        "The model has changed since predict_batches() was called. Read all its batches first."
                    )
                output = self._output(table.slice(number * size, len(rows)), rows, feed, encoder)
                for step in self.after:
                    output = step.run(output, offered)
                yield output
            first += len(table)
        self.watch.warn(Strata.predict)

    def table(self) -> pa.Table:
        return joined(self)

    def write(self, path: str | os.PathLike[str]) -> None:
        target = location(path)
        given = [self.data.path] if self.data.path else getattr(self.data.data, "files", ())
        if target.exists() and any(is_within(target, each) for each in given):
            raise DataError(f"{path} is a part of the data to predict, and would be lost. Write to another file.")
        write = writer_for(target, default=".parquet")
        with whole(target, DataError) as file:
            write(iter(self), file)

    def _output(self, given: pa.Table, rows: Rows, feed: Feed, encoder: Encoder) -> pa.Table:
        prepared = feed.prepared(rows, Strata.predict, trace=True)
        batch = feed.encoded(rows, prepared, encoder, Strata.predict, Draw.fixed(feed.schema))
        self.watch.add(prepared)
        with frozen(self.model), torch.inference_mode():
            output = self.model._written(batch, self.writer)
        if not (self.retained or self.declared):
            return output
        kept = {}
        available = {*given.column_names, *prepared.names}
        for name, source in ({each: each for each in sorted(self.declared & available)} | self.retained).items():
            if source in given.column_names:
                kept[name] = given[source]
            elif source in prepared.names:
                kept[name] = prepared.column(source).take(batch.origin.placement)
            elif len(prepared) or (given.num_columns and not feed.steps):
                raise absent_column(source, available)
            else:
                kept[name] = pa.nulls(len(given))
        return pa.table({**kept, **dict(zip(output.column_names, output.columns, strict=True))})

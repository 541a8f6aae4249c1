"""The member `reasons` of each target: the fields that moved its prediction most, as `explain` gives them."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

import relflow as rf
from relflow_data import nested_paths, open_table
from relflow_data.dialect import Dialect
from relflow_data.source import Source
from relflow_data.steps import Step
from relflow_data.writer import flattened
from relflow_tools.explain.fields import MAX_FIELDS
from relflow_tools.explain.readout import Readout
from relflow_tools.explain.records import Records
from relflow_tools.explain.reference import Reference, predictions_of
from relflow_tools.explain.samples import Rows, check_explainable, typical_records

logger = logging.getLogger("relflow")

_REASON = pa.struct([("field", pa.string()), ("effect", pa.float64())])


def check_reasons(reasons: int | None, against: Any, ranked: str | None = None) -> None:
    if reasons is None:
        if against is not None:
            raise rf.SchemaError("--against says what reasons compare with. Ask for some, as with --reasons 3.")
    elif isinstance(reasons, bool) or not isinstance(reasons, int) or not 1 <= reasons <= MAX_FIELDS:
        raise rf.SchemaError(f"--reasons {reasons!r} is not a number of fields. Ask for 1 to {MAX_FIELDS}.")
    elif ranked is not None:
        raise rf.SchemaError("--reasons explains each record, and --ranked writes labels. Give only one of them.")


def with_reasons(
    model: "rf.Model", rows: Source, count: int | None, against: Any, preprocess: Sequence[Any], dialect: Dialect | None
) -> tuple[Source, list[Step]]:
    """The rows to predict on, and the postprocess step that adds their reasons, which must run before any other."""
    if count is None:
        return rows, []
    check_explainable(model)
    # The rows are read more than once, which a stream in memory cannot be.
    rows = open_table(rows.read()) if rows.scan is None else rows
    read = rows if preprocess else rows.select(set(model.input_schema().names))
    others = Rows(model, against, dialect, targets=False) if against is not None else None
    reasons = _Reasons(model, read, count, others, list(preprocess))
    return rows, [Step("postprocess", reasons.added, (), "reasons", keeps_rows=True)]


def reason_columns(table: pa.Table, count: int | None) -> pa.Table:
    """Flat, with `late.reasons.1.field`, `late.reasons.1.effect` and so on in place of each list of reasons."""
    if count is None:
        return table
    flat = flattened(table)
    names, columns = flat.column_names, flat.columns
    for at, (name, column) in enumerate(zip(names, flat.columns, strict=True)):
        if name.endswith(".reasons") and column.type == pa.list_(_REASON):
            entries, sizes = nested_paths.unnest(column.combine_chunks())
            ranks = [entries.take(pa.array(sizes.cumsum() - sizes + n, mask=sizes <= n)) for n in range(count)]
            columns[at] = pa.StructArray.from_arrays(ranks, [str(n + 1) for n in range(count)])
    return flattened(pa.table(columns, names))


class _Reasons:
    """Reads the rows in step with the batches of predictions that it is given."""

    def __init__(self, model: "rf.Model", rows: Source, count: int, others: Rows | None, steps: list[Any]) -> None:
        self._model, self._count, self._steps = model, count, steps
        self._batches: Iterator[pa.Table] = rows.batches()
        self._unread: list[pa.Table] = []
        self._references: dict[str, Reference] = {}
        self._typical, self._notes = None, list[str]()
        if others is not None or len(rows):
            others = others or Rows(model, rows, None, targets=False)
            self._typical = typical_records(model, others, steps, 0, self._notes)

    def added(self, table: pa.Table) -> pa.Table:
        predictions, explained, refusals = nested_paths.as_records(table), False, []
        prepared = self._model.prepare(self._next(len(table)), preprocess=self._steps, in_order=True)
        for leaf in self._model.schema.targets:
            path = nested_paths.output_path(leaf)
            # A row that the steps drop has null here, as has an item that overflow drops.
            outputs = nested_paths.values_at(predictions, path).drop_null()
            try:
                Readout.of(leaf.address, outputs)
            except rf.SchemaError as error:
                refusals.append(error)
                continue
            reasons = self._reasons(leaf, prepared, outputs)
            predictions, explained = nested_paths.rewritten(predictions, path, partial(_with, leaf, reasons)), True
        if not explained:
            raise refusals[0]
        while self._notes:
            logger.warning(self._notes.pop(0))
        return nested_paths.as_table(predictions)

    def _next(self, count: int) -> pa.Table:
        while not self._unread or sum(map(len, self._unread)) < count:
            self._unread.append(next(self._batches))
        table = pa.concat_tables(self._unread)
        self._unread = [table.slice(count)]
        return table.slice(0, count)

    def _reasons(self, leaf: rf.RequestBase, prepared: pa.Table, outputs: pa.Array) -> pa.Array:
        """A list for each output, which is empty where nothing was predicted."""
        if self._typical is None or not len(outputs):
            return pa.array([[]] * len(outputs), pa.list_(_REASON))
        if leaf.address not in self._references:
            self._references[leaf.address] = Reference.of(self._model, leaf, self._typical, 0, self._notes)
        reference, records = self._references[leaf.address], Records(self._model, prepared, leaf, outputs)
        positions, followed = predictions_of(records)
        effects = np.full((len(outputs), len(reference.fields)), np.nan)
        effects[positions] = reference.effects(records, followed)
        # NaN sorts last.
        largest = np.argsort(-np.abs(effects), axis=1, kind="stable")[:, : self._count]
        effects = np.take_along_axis(effects, largest, axis=1)
        known, names = ~np.isnan(effects), pa.array([each.address for each in reference.fields], pa.string())
        entries = pa.StructArray.from_arrays([names.take(largest[known]), effects[known]], fields=list(_REASON))
        return pa.ListArray.from_arrays(pa.array(np.append(0, known.sum(axis=1).cumsum()), pa.int32()), entries)


def _with(leaf: rf.RequestBase, reasons: pa.Array, outputs: pa.StructArray) -> pa.StructArray:
    """`reasons` has an entry for each output that is not null."""
    if "reasons" in outputs.type.names:
        raise rf.SchemaError(f"{leaf.address} already has a member called reasons. Leave out --reasons.")
    valid = np.asarray(outputs.is_valid())
    members = [*outputs.flatten(), reasons.take(pa.array(valid.cumsum() - 1, mask=~valid))]
    return pa.StructArray.from_arrays(members, [*outputs.type.names, "reasons"], mask=outputs.is_null())

"""The rows that rivals are fitted on, and those that stop them. Neither are rows that they are judged on."""

from dataclasses import dataclass, replace
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import relflow as rf
from relflow_data.dialect import Dialect
from relflow_data.duckdb_connection import connect
from relflow_data.opener import open_table, split_file, training_file
from relflow_data.roles import Roles, roles_of
from relflow_tools.explain.samples import Rows, drawn
from relflow_tools.rivals import memory
from relflow_tools.rivals.levels import Flags, as_text

_PROBE_ROWS = 500
#: The rows as they are read, split in two, and as flat arrays.
_COPIES = 4
_MARGIN = 0.1


@dataclass(frozen=True)
class TrainingRows:
    """`overlap` is a note on the judged rows that were among them, if there were any."""

    train: pa.Table
    validate: pa.Table
    overlap: str | None


def training_rows(
    model: rf.Model,
    source: Any,
    judged: pa.Table,
    roles: Roles,
    dialect: Dialect | None,
    preprocess: Any = (),
    weight: str | None = None,
) -> TrainingRows:
    train, overlap = _whole(model, training_file(source), dialect, weight), None
    if (shared := _among(train, judged, roles)).any():
        if shared.sum() > len(train) - 3:
            raise rf.DataError("The training rows are the rows to judge by. Judge by others, such as a test split.")
        train = train.filter(~shared)
        overlap = (
            f"{shared.sum():,} of the judged rows are training rows too. The rivals were not fitted on them. If the "
            "model was, it seems better than it is."
        )
    if file := split_file(source, "validate"):
        validate = _whole(model, file, dialect, weight) if len(open_table(file, ())) else pa.table({})
        if len(validate) and not _among(validate, judged, roles).any():
            return TrainingRows(train, validate, overlap)
    # Each file says when its own answers were known.
    roles = roles_of(training_file(source)) or roles
    # A model that was fitted with --keep may read a target.
    rows = replace(open_table(train), stated_roles=roles.model_copy(update={"kept": roles.targets}))
    fitted, held = model.split(rows, preprocess=preprocess, sample_weight=weight if weight in rows.names else None)
    # A few rows may have a class each, so that the model could spare none.
    return TrainingRows(fitted, held, overlap) if len(held) else TrainingRows(fitted[:-1], fitted[-1:], overlap)


def _whole(model: rf.Model, source: Any, dialect: Dialect | None, weight: str | None) -> pa.Table:
    rows = Rows(model, source, dialect, targets=True, weight=weight)
    probe = rows.take(drawn(rows.count, _PROBE_ROWS, 0))
    memory.require(_COPIES * probe.nbytes * rows.count / len(probe))
    return rows.take(np.arange(rows.count))


def _among(rows: pa.Table, judged: pa.Table, roles: Roles) -> Flags:
    """Which rows are judged rows too: by their keys and cutoff, or without those by all their values."""
    names = [*roles.keys, *filter(None, [roles.cutoff])]
    if not roles.keys or not set(names) <= set(rows.column_names) & set(judged.column_names):
        return _copies(rows, judged)
    codes = np.zeros(len(rows) + len(judged), np.int64)
    for name in names:
        own, other = rows[name].combine_chunks(), judged[name].combine_chunks()
        if pa.types.is_temporal(own.type) and pa.types.is_temporal(other.type):
            other = other.cast(own.type, safe=False)
        found = pc.dictionary_encode(pa.concat_arrays([as_text(own), as_text(other)]), "encode").indices.to_numpy()
        codes = np.unique(codes * len(codes) + found, return_inverse=True)[1]
    return np.isin(codes[: len(rows)], codes[len(rows) :])


def _copies(rows: pa.Table, judged: pa.Table) -> Flags:
    """Rows can be equal by chance, so none counts unless more are than the rows' own repeats would explain."""
    none, names = np.zeros(len(rows), np.bool_), [name for name in rows.column_names if name in judged.column_names]
    if not names:
        return none
    renamed, hashes = [f"c{number}" for number in range(len(names))], []
    try:
        with connect() as connection:
            for table in (rows, judged):
                hashed = connection.from_arrow(table.select(names).rename_columns(renamed))
                hashes.append(hashed.project(f"hash({', '.join(renamed)}) AS h").fetchnumpy()["h"])
    except duckdb.NotImplementedException:  # DuckDB lacks some of Arrow's types, such as float16.
        return none
    counts = np.unique(hashes[0], return_counts=True)[1]
    repeated = counts[counts > 1].sum() / len(rows)
    return np.isin(hashes[0], hashes[1]) if np.isin(hashes[1], hashes[0]).mean() > repeated + _MARGIN else none

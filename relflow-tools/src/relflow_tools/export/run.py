"""Writes the file, once it has predicted as the model does."""

import logging
import os
from typing import Any

import pyarrow as pa

import relflow as rf
from relflow_data import open_table
from relflow_data.dialect import Dialect
from relflow_data.locations import Location, location
from relflow_data.output_kinds import EXPORTED
from relflow_data.outputs import check_writable
from relflow_data.provenance import data_for, remembered_roles
from relflow_data.uploads import whole
from relflow_tools.export.differences import largest_difference
from relflow_tools.export.made_up_records import made_up_records
from relflow_tools.models.exported import Exported
from relflow_tools.models.load import as_relflow_errors, opened

#: The most that a number may differ by: absolutely up to 1, and relatively above.
TOLERANCE = 1e-4
_MOST_ROWS = 10_000

logger = logging.getLogger("relflow")


def export(
    model: "rf.Model | str | os.PathLike[str]",
    out: str | os.PathLike[str],
    *,
    data: Any = None,
    dialect: Dialect | None = None,
) -> dict[str, Any]:
    """Write an ONNX file that `relflow_scoring`, `predict` and `serve` run without torch.

    The file must first predict as the model does, on the first 10,000 rows of `data` or else on made-up records.
    Returns its `bytes`, its `identity`, how many `records` it was checked on, and the `largest_difference`.
    A warning says if the model's spec cannot be scored live.
    """
    from relflow_scoring import Scorer

    path = location(out)
    check_writable(path, EXPORTED, model, data)
    loaded = opened(model)
    content = loaded.to_onnx()
    with as_relflow_errors():
        exported = Exported(Scorer.load(content))
    if data is None:
        rows = _accepted(loaded, made_up_records(exported, loaded.training_summary))
    else:
        given = data_for(loaded, data, targets=False, dialect=dialect)
        rows = open_table(given, set(loaded.input_schema().names)).head(_MOST_ROWS)
    if not len(rows):
        raise rf.DataError("There are no records to check the file on. Give some that the model takes, with --data.")
    expected = loaded.predict(rows, warn=False)
    try:
        found = exported.predict(rows, warn=False)
    except rf.DataError as error:
        raise _unfaithful(path, f"The file refuses records that the model takes. {error}") from error
    difference, where = largest_difference(expected, found, TOLERANCE)
    if difference > TOLERANCE:
        raise _unfaithful(path, f"{where} They may differ by {TOLERANCE:g}.")
    with whole(path) as partial:
        partial.write_bytes(content)
    _check_live(loaded, path)
    identity = exported.scorer.identity
    return {"bytes": len(content), "identity": identity, "records": len(rows), "largest_difference": difference}


def _check_live(model: "rf.Model", path: Location) -> None:
    try:
        if (roles := remembered_roles(model)) and roles.spec is not None:
            from relflow_tools.live import RecordBuilder

            RecordBuilder(model.provenance).prepare()
    except rf.RelflowError as error:
        logger.warning("%s predicts on whole records, but cannot score raw rows. %s", path, error)


def _unfaithful(path: Location, how: str) -> rf.ModelFileError:
    return rf.ModelFileError(
        f"{path} was not written. {how} Serve the saved model, and tell the author of that field's datatype."
    )


def _accepted(model: "rf.Model", rows: pa.Table) -> pa.Table:
    """A datatype may have rules that the file does not state, and which some made-up records break."""
    try:
        model.encode(rows)
    except rf.DataError:
        half = len(rows) // 2
        return pa.concat_tables([_accepted(model, rows[:half]), _accepted(model, rows[half:])]) if half else rows[:0]
    return rows

"""A saved or exported model's predictions, as a file or as a pandas frame."""

import contextlib
import importlib
import itertools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import pyarrow as pa

import relflow as rf
from relflow_data import open_table
from relflow_data.databases.connection_strings import names_database, without_password
from relflow_data.dialect import Dialect
from relflow_data.locations import as_url, asking_once, local_only, location
from relflow_data.output_kinds import predictions
from relflow_data.outputs import check_writable, replacing
from relflow_data.predictions import retained_columns
from relflow_data.provenance import data_for
from relflow_data.writer import column_names, is_delimited, writer_for
from relflow_tools.models.exported import as_model
from relflow_tools.models.load import AnyModel, predicting_model, target_named
from relflow_tools.predict.flat_columns import answer_columns, without_details
from relflow_tools.predict.rankings import label_rows
from relflow_tools.predict.reasons import check_reasons, reason_columns, with_reasons
from relflow_tools.predict.threshold import check_threshold, with_decisions

Steps = Sequence[Callable[..., Any]]

logger = logging.getLogger("relflow")

#: A field is named if over this share of its labels in so many first rows are new.
_NOTABLE_SHARE, _SAMPLE_ROWS = 0.1, 1_000


@asking_once()
def predict(
    model: AnyModel,
    data: Any,
    out: str | os.PathLike[str],
    *,
    retain: Sequence[str] | Mapping[str, str] = (),
    table: str | None = None,
    if_exists: str = "fail",
    details: bool = False,
    ranked: str | None = None,
    threshold: float | None = None,
    reasons: int | None = None,
    against: Any = None,
    preprocess: Steps = (),
    postprocess: Steps = (),
    dialect: Dialect | None = None,
    progress: Callable[[int], None] | None = None,
    accelerator: str | None = None,
) -> int:
    """Write `Model.predict`'s table to `out` as its suffix says, and return how many rows it has.

    With `table`, `out` is a SQLite or DuckDB file or a connection string for PostgreSQL, and is written in one
    transaction. A table that exists is refused unless `if_exists` is "replace" or "append". There and in a CSV or TSV
    file, a target has its members `state` and `inferred` only with `details`.

    `model` may be an exported file, and torch is then not imported. `ranked` names a target that ranks labels. The
    file then has a row for each label, with the retained columns, `rank`, `label` and `probability`. With a
    `threshold`, each yes-or-no target gains the member `decision`, which is true where the chance of yes is at least
    that. `progress` is told the rows of each batch that is done.

    With `reasons`, each target gains the member `reasons`: so many of the fields that `explain` gives, each as its
    `field` and `effect`. Their typical values come from `against`, or else from `data`.
    """
    if threshold is not None:
        check_threshold(threshold, ranked)
    check_reasons(reasons, against, ranked)
    write, written = _writer(out, table, if_exists, data, model, against), 0

    def counted(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
        nonlocal written
        for batch in batches:
            written += len(batch)
            yield batch

    def reported(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
        for batch in batches:
            yield batch
            if progress:
                progress(len(batch))

    # An exported model has what these calls ask of a model, and its outline what they ask of a schema.
    loaded = cast("rf.Model", as_model(predicting_model(model, accelerator)))
    target = None if ranked is None else target_named(loaded.schema, ranked, "--ranked")
    retained = retained_columns(retain)
    rows = data_for(loaded, data, targets=False, dialect=dialect, also=retained.values())
    rows, steps = with_reasons(loaded, rows, reasons, against, preprocess, dialect)
    batches = reported(
        loaded.predict_batches(rows, retain=retain, preprocess=list(preprocess), postprocess=[*steps, *postprocess])
    )
    if threshold is not None:
        batches = with_decisions(batches, loaded.schema, threshold)
    first = next(batches)
    batches = itertools.chain([first], batches)
    if target is not None:
        batches = label_rows(batches, target, retained)
    elif not details and (table is not None or is_delimited(location(out))):
        batches = (without_details(batch, loaded.schema, retained) for batch in batches)
    if table is not None or is_delimited(location(out)):
        batches = (reason_columns(batch, reasons) for batch in batches)
    write(counted(batches), answer_columns(first, retained))
    # The sample only advises: a step may refuse it although it took the real batches.
    with contextlib.suppress(rf.RelflowError, pa.ArrowException):
        read = None if preprocess or loaded.preprocess_names else set(loaded.input_schema().names)
        _note_new_labels(loaded, open_table(rows, read).head(_SAMPLE_ROWS), preprocess)
    return written


def _writer(
    out: str | os.PathLike[str], table: str | None, if_exists: str, *inputs: object
) -> Callable[[Iterator[pa.Table], list[str]], None]:
    """Checks the destination. The result takes the rows, and the columns by which an earlier output is known."""
    if table is not None:
        local_only(out, "a database to write to")
        from relflow_data.databases.destination import Destination  # It imports DuckDB, which is slow.

        destination = Destination(os.fspath(out), table, if_exists)
        if destination.file is not None:
            check_writable(destination.file, None, *inputs)
        return lambda batches, answers: destination.write(batches)
    if not as_url(out) and names_database(os.fspath(out)):
        shown = without_password(os.fspath(out))
        raise rf.SchemaError.of_option("table", f"is needed to write to the database {shown}. Name the table.")
    if if_exists != "fail":
        raise rf.SchemaError.of_option("if_exists", "is for a database. Name its table too, or leave this out.")
    path = location(out)
    write = writer_for(path)
    check_writable(path, None, *inputs)

    def to_file(batches: Iterator[pa.Table], answers: list[str]) -> None:
        first = next(batches)
        with replacing(path, predictions(column_names(first, path), answers), *inputs) as partial:
            write(itertools.chain([first], batches), partial)

    return to_file


def _note_new_labels(model: "rf.Model", sample: pa.Table, preprocess: Steps) -> None:
    """Names the fields with too few rows or new labels for the warning of drift, which the others have had."""
    for address, found in model.summarize(sample, preprocess=list(preprocess)).items() if len(sample) else ():
        training = (model.training_summary or {}).get(address)
        if (found.unknown or 0) > _NOTABLE_SHARE and not (training and found.unlike(training)):
            logger.warning(
                f"{address}: {found.unknown:.0%} of its values in the first {len(sample):,} rows never came up in "
                "training. Check their spelling, letter case and leading zeros."
            )


def predict_frame(
    model: AnyModel,
    data: Any,
    *,
    retain: Sequence[str] | Mapping[str, str] = (),
    reasons: int | None = None,
    against: Any = None,
    preprocess: Steps = (),
) -> Any:
    """`Model.predict` as a pandas frame, with a column such as `churns.probability` for each member of a target.

    If `data` is a pandas frame, the result has its index. A list, such as `topk`, stays in one cell. `reasons`
    and `against` are as in `predict`, and give columns such as `churns.reasons.1.field`.
    """
    try:
        pandas = importlib.import_module("pandas")
    except ImportError:
        raise rf.RelflowError("predict_frame needs pandas. Install it, or use Model.predict for a table.") from None
    check_reasons(reasons, against)
    loaded = cast("rf.Model", as_model(predicting_model(model)))
    rows = data_for(loaded, data, targets=False, also=retained_columns(retain).values())
    rows, steps = with_reasons(loaded, rows, reasons, against, preprocess, None)
    table = reason_columns(loaded.predict(rows, retain=retain, preprocess=list(preprocess), postprocess=steps), reasons)
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    frame = table.to_pandas()
    return frame.set_axis(data.index) if isinstance(data, pandas.DataFrame) else frame

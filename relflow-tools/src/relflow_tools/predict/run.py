"""A saved or exported model's predictions on a file."""

import contextlib
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import pyarrow as pa

import relflow as rf
from relflow_data.dialect import Dialect
from relflow_data.output_kinds import predictions
from relflow_data.outputs import check_writable, replacing
from relflow_data.reading import first_rows
from relflow_data.writer import column_names, writer_for
from relflow_tools.models.exported import Exported, as_model
from relflow_tools.models.load import AnyModel, predicting_model, target_named
from relflow_tools.models.provenance import data_for
from relflow_tools.predict.rankings import label_rows
from relflow_tools.predict.threshold import check_threshold, with_decisions

Steps = Sequence[Callable[..., Any]]

logger = logging.getLogger("relflow")

_SAMPLE_ROWS = 1_000
_NOTABLE_SHARE = 0.1


def predict(
    model: AnyModel,
    data: Any,
    out: str | os.PathLike[str],
    *,
    retain: Sequence[str] | Mapping[str, str] = (),
    ranked: str | None = None,
    threshold: float | None = None,
    preprocess: Steps = (),
    postprocess: Steps = (),
    dialect: Dialect | None = None,
    progress: Callable[[int], None] | None = None,
    accelerator: str | None = None,
) -> int:
    """Write `Model.predict`'s table to `out` as its suffix says, and return how many rows it has.

    `model` may be an exported file, and torch is then not imported. `ranked` names a target that ranks labels. The
    file then has a row for each label, with the retained columns, `rank`, `label` and `probability`. With a
    `threshold`, each yes-or-no target gains the member `decision`, which is true where the chance of yes is at least
    that. `progress` is told the rows of each batch that is done.
    """
    if threshold is not None:
        check_threshold(threshold, ranked)
    write, written = writer_for(Path(out)), 0

    def counted(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
        nonlocal written
        for number, batch in enumerate(batches):
            if not number:
                check_writable(Path(out), predictions(column_names(batch, Path(out))))
            written += len(batch)
            yield batch

    def reported(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
        for batch in batches:
            yield batch
            if progress:
                progress(len(batch))

    with replacing(Path(out), None, data, model) as partial:
        # An exported model has what these calls ask of a model, and its outline what they ask of a schema.
        loaded = cast("rf.Model", as_model(predicting_model(model, accelerator)))
        target = None if ranked is None else target_named(loaded.schema, ranked, "--ranked")
        retained = retain.values() if isinstance(retain, Mapping) else retain
        rows = data_for(loaded, data, targets=False, dialect=dialect, also=retained)
        batches = reported(
            loaded.predict_batches(rows, retain=retain, preprocess=list(preprocess), postprocess=list(postprocess))
        )
        if threshold is not None:
            batches = with_decisions(batches, loaded.schema, threshold)
        write(counted(batches if target is None else label_rows(batches, target, retain)), partial)
    # The sample only advises: a step may refuse it although it took the real batches.
    with contextlib.suppress(rf.RelflowError, pa.ArrowException):
        _note_unknown_labels(loaded, rows, preprocess)
    return written


def _note_unknown_labels(model: "rf.Model | Exported", rows: Any, preprocess: Steps) -> None:
    if isinstance(rows, str | os.PathLike):
        rows = first_rows(rows, _SAMPLE_ROWS)
    elif hasattr(rows, "scanner"):
        rows = rows.head(_SAMPLE_ROWS)
    if not isinstance(rows, pa.Table | list) or not len(rows):
        return
    sample = rows[:_SAMPLE_ROWS]
    found = model.unknown_labels(sample) if isinstance(model, Exported) else _unknown_labels(model, sample, preprocess)
    for address, count, unknown, shared in found:
        if unknown > _NOTABLE_SHARE * count > 0:
            cost = "the model can only compare them within a record" if shared else "they tell the model nothing"
            logger.warning(
                f"{address}: {unknown / count:.0%} of its values in the first {len(sample):,} rows never came "
                f"up in training, so {cost}. Check their spelling, letter case and leading zeros."
            )


def _unknown_labels(model: "rf.Model", sample: Any, preprocess: Steps) -> Iterator[tuple[str, int, int, bool]]:
    values, unknown, size = Counter[str](), Counter[str](), model.schema.batch_size
    for start in range(0, len(sample), size):
        batch = model.encode(sample[start : start + size], preprocess=list(preprocess))
        for leaf in model.schema.leaves:
            if (unseen := batch[leaf.address].unseen) is not None:
                values[leaf.address] += int((batch[leaf.address].state == rf.Tokens.valued).sum())
                unknown[leaf.address] += int(unseen.sum())
    for address, count in values.items():
        yield address, count, unknown[address], model.schema.leaf(address).vocabulary_name is not None

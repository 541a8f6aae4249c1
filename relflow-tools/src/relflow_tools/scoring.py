"""A saved model's metrics and predictions on a file."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

import relflow as rf
from relflow_tools.dialect import Dialect
from relflow_tools.outputs import replacing
from relflow_tools.reading import open_data
from relflow_tools.writing import writer_for

Steps = Sequence[Callable[..., Any]]


def opened(model: "rf.Model | str | os.PathLike[str]") -> rf.Model:
    return model if isinstance(model, rf.Model) else rf.Model.load(model)


def evaluate(
    model: "rf.Model | str | os.PathLike[str]",
    data: Any,
    *,
    preprocess: Steps = (),
    sample_weight: str | None = None,
    dialect: Dialect | None = None,
) -> dict[str, dict[str, float]]:
    """Each target's metrics by its address. A text file is read in the types that the model was trained on."""
    loaded = opened(model)
    rows = open_data(data, types=loaded.input_schema(targets=True), dialect=dialect)
    return loaded.evaluate(rows, preprocess=list(preprocess), sample_weight=sample_weight)


def predict(
    model: "rf.Model | str | os.PathLike[str]",
    data: Any,
    out: str | os.PathLike[str],
    *,
    retain: Sequence[str] | Mapping[str, str] = (),
    preprocess: Steps = (),
    postprocess: Steps = (),
    dialect: Dialect | None = None,
    progress: Callable[[int], None] | None = None,
) -> int:
    """Write `Model.predict`'s table to `out` as its suffix says, and return how many rows it has.

    `progress` is told the rows of each batch that is done.
    """
    write, written = writer_for(Path(out)), 0

    def counted(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
        nonlocal written
        for batch in batches:
            written += len(batch)
            yield batch
            if progress:
                progress(len(batch))

    with replacing(Path(out), data, model) as partial:
        loaded = opened(model)
        read = {*loaded.input_schema().names, *(retain.values() if isinstance(retain, Mapping) else retain)}
        types = pa.schema([column for column in loaded.input_schema(targets=True) if column.name in read])
        rows = open_data(data, types=types, dialect=dialect)
        batches = loaded.predict_batches(
            rows, retain=retain, preprocess=list(preprocess), postprocess=list(postprocess)
        )
        write(counted(batches), partial)
    return written

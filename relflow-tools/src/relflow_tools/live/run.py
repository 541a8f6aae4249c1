"""`score`: from one entity's raw rows to its predictions."""

import functools
import json
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

from relflow_data.locations import as_url
from relflow_tools.live.builder import RecordBuilder
from relflow_tools.live.notes import as_json, notes_of
from relflow_tools.live.recipe import as_text
from relflow_tools.models.exported import as_model
from relflow_tools.models.load import AnyModel, predicting_model

#: How many model files stay open, and how many specs keep their process.
_CACHE_SIZE = 4
_LOCK = threading.Lock()


def score(
    model: AnyModel,
    tables: Mapping[str, Any],
    *,
    at: str | datetime | float | None = None,
    retain: Sequence[str] = (),
    preprocess: Sequence[Callable[..., Any]] = (),
) -> list[dict[str, Any]]:
    """Builds one entity's record by the spec that the model was trained with, and returns the rows of `predict`.

    There is one row, unless the spec makes a record for each candidate or event. If given rows were left out, or a
    lookup found nothing, each row also has `notes`, which count them.

    Args:
        model: A `Model`, a `Scorer`, or the file of either, which is read again only when it has changed.
        tables: The entity's rows of each table, by its name: a list of dicts, or a pandas, polars or Arrow table.
        at: The time to score at. Rows from then on are ignored. To score an event, give its own time. A spec without
            cutoffs takes none.
        retain: Columns of the record to repeat in the answer, such as a candidate's key.
        preprocess: The steps that the model was trained with, which run on the record.
    """
    with _LOCK:
        loaded = _opened(model)
        builder = _builder(as_text(loaded.provenance.get("roles")))
    records = builder.records(tables, at)
    answers = as_model(loaded).predict(records, retain=retain, preprocess=preprocess, warn=False)
    rows: list[dict[str, Any]] = answers.to_pylist()
    if notes := notes_of(records):
        name = "notes"
        while name in answers.column_names:
            name = f"_{name}"
        return [row | {name: as_json(notes)} for row in rows]
    return rows


def _opened(model: AnyModel) -> Any:
    if isinstance(model, str | os.PathLike) and (url := as_url(model)) and (info := url.info()).is_file:
        return _file(str(url), info.size, info.mtime_ns)
    if isinstance(model, str | os.PathLike) and os.path.isfile(path := os.path.expanduser(model)):  # noqa: PTH111, PTH113
        found = os.stat(path)  # noqa: PTH116
        return _file(path, found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
    return predicting_model(model)


@functools.lru_cache(_CACHE_SIZE)
def _file(path: str, *version: int) -> Any:
    return predicting_model(path)


@functools.lru_cache(_CACHE_SIZE)
def _builder(roles: str) -> RecordBuilder:
    return RecordBuilder({"roles": json.loads(roles)})

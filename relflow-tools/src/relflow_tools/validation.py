"""Which rows `fit` validates on when the user has not said, and whether they are apart from the training rows."""

import logging
from collections.abc import Container, Sequence
from typing import Any

import duckdb
import numpy as np
import pyarrow.compute as pc

import relflow as rf
from relflow_tools.reading import connect
from relflow_tools.reading.engine import identifier
from relflow_tools.roles import Roles

logger = logging.getLogger("relflow")

#: Holding out the latest cutoff costs too much of the training data if it has more than this share of the rows.
_LARGEST_SHARE = 1 / 3
#: Rows may be equal by chance. Past this share above training's own rate of repeats, they are the same rows.
_MARGIN = 0.1


def holdout_for(train: Any, roles: Roles, targets: Sequence[str]) -> rf.Holdout:
    """By time if there are cutoffs to spare, or else by entity, since an entity's records are much alike."""
    if roles.cutoff is not None and roles.cutoff in train.schema.names and _can_spare(train, roles.cutoff, targets):
        return rf.Holdout(time=roles.cutoff)
    for key in (key for key in roles.keys if key in train.schema.names):
        entities = train.to_table([key])[0]
        if not entities.null_count and 1 / _LARGEST_SHARE <= pc.count_distinct(entities).as_py() < len(entities):
            return rf.Holdout(by=key)
    return rf.Holdout()


def _can_spare(train: Any, cutoff: str, targets: Sequence[str]) -> bool:
    """Whether the latest records are few enough, and have answers. A window past the data's end gives none."""
    times = train.to_table([cutoff])[0]
    if times.null_count or not len(times):
        return False
    latest = pc.value_counts(times).sort("descending", by="values")
    totals = latest.field("counts").to_numpy().cumsum() / len(times)
    last = int(np.abs(totals - rf.Holdout().fraction).argmin())
    held = pc.field(cutoff) >= latest.field("values")[last]
    return bool(totals[0] <= _LARGEST_SHARE) and all(
        train.count_rows(filter=held & answered) >= totals[last] * train.count_rows(filter=answered) / 2
        for answered in (pc.field(name).is_valid() for name in targets if name in train.schema.names)
    )


def warn_of_overlap(train: Any, validate: Any, roles: Roles | None, read: Container[str] | None) -> None:
    """Both are datasets. Records are the same if their keys and cutoffs are, or else if all that is `read` is."""
    shared = [name for name in train.schema.names if name in validate.schema.names]
    identity = [*roles.keys, *filter(None, [roles.cutoff])] if roles and roles.keys else []
    known = bool(identity) and set(identity) <= set(shared)
    if not (names := identity if known else [name for name in shared if read is None or name in read]):
        return
    try:
        met, rows, repeated = _overlap(train, validate, names)
    except duckdb.NotImplementedException:  # DuckDB lacks some of Arrow's types, such as float16.
        return
    if met and met / rows > (0 if known else repeated + _MARGIN):
        logger.warning(
            f"{met:,} of the {rows:,} validation rows are also training rows, so validation will flatter the model "
            "and stop it too late. Make both files in one run, or leave out --validate."
        )


def _overlap(train: Any, validate: Any, names: Sequence[str]) -> tuple[int, int, float]:
    """How many validation rows are training rows, of how many, and the share of training rows that have a twin."""
    columns = {f"c{number}": pc.field(name) for number, name in enumerate(names)}
    hashed = f"hash({', '.join(map(identifier, columns))}) h"
    with connect() as connection:
        for name, dataset in {"train": train, "validate": validate}.items():
            connection.register(name, dataset.scanner(columns, batch_readahead=1, fragment_readahead=1).to_reader())
        connection.execute(f"CREATE TEMP TABLE seen AS SELECT {hashed}, count(*) n FROM train GROUP BY h")
        [(repeated,)] = connection.execute("SELECT sum(n * (n > 1)::INT) / sum(n) FROM seen").fetchall()
        [(met, rows)] = connection.execute(
            f"SELECT count(n), count(*) FROM (SELECT {hashed} FROM validate) LEFT JOIN seen USING (h)"
        ).fetchall()
    return met, rows, repeated

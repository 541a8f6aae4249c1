"""Which rows `fit` validates on when the user has not said, and whether they are apart from the training rows."""

import logging
import math
from collections.abc import Container, Iterable, Sequence
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import relflow as rf
from relflow_data.duckdb_connection import identifier
from relflow_data.known_answers import Flags, UnknownTimingError, known_answers
from relflow_data.known_dataset import KnownDataset
from relflow_data.reading import arrow_dataset, connect
from relflow_data.roles import Roles

logger = logging.getLogger("relflow")

#: Holding out the latest cutoff costs too much of the training data if it has more than this share of the answers.
_LARGEST_SHARE = 1 / 3
#: It also costs too much if under this share of a target's answers were known before validation begins.
_SMALLEST_KNOWN_SHARE = 1 / 2
#: Rows may be equal by chance. Past this share above training's own rate of repeats, they are the same rows.
_MARGIN = 0.1


def holdout_for(train: Any, roles: Roles, targets: Sequence[str], whole: bool = False) -> rf.Holdout:
    """By time if there are cutoffs to spare, or else by entity, since an entity's records are much alike.

    `train` is a dataset, and `whole` is as for `known_answers`. Pass the result to `purged`.
    """
    if _can_spare(train, roles, targets, whole):
        return rf.Holdout(time=roles.cutoff)
    for key in (key for key in roles.keys if key in train.schema.names):
        entities = train.to_table([key])[0]
        if not entities.null_count and 1 / _LARGEST_SHARE <= pc.count_distinct(entities).as_py() < len(entities):
            return rf.Holdout(by=key)
    return rf.Holdout()


def purged(
    train: Any, holdout: rf.Holdout, roles: Roles, targets: Sequence[str], whole: bool = False
) -> tuple[Any, rf.Holdout]:
    """The first two arguments of `Model.fit`, without the answers that came after a holdout by cutoff begins.

    A table stays a table, and files stay where they are.
    """
    if not targets or holdout.time is None or holdout.time != roles.cutoff:
        return train, holdout
    dataset = arrow_dataset(train)
    if (times := _cutoffs(dataset, roles)) is None:
        return train, holdout
    start, held = _latest(times, _answered(dataset, len(times), targets, whole).values(), holdout.fraction)
    known = known_answers(times, start, roles, targets, whole).sparing(held)
    for name, answers in known.answers.items():
        usable = answers & known.rows
        if not usable[~held].any():
            raise rf.DataError(
                f"No answer of {name} was known when validation begins, at {start}. "
                "Let the cutoffs begin earlier, or hold out by entity."
            )
        if name in known.watched:
            logger.info(f"Training on {name} as it stood when validation begins.")
        if late := int((~usable).sum()):
            logger.info(f"Not training on {name} in {late:,} rows, where it is known only after validation begins.")
    holdout = rf.Holdout(time=holdout.time, fraction=float(held.sum() / known.rows.sum()))
    if known.rows.all() and not known.watched and all(answers.all() for answers in known.answers.values()):
        return train, holdout
    return known.apply(train) if isinstance(train, pa.Table) else KnownDataset.of(dataset, known), holdout


def _cutoffs(train: Any, roles: Roles) -> pa.ChunkedArray | None:
    """The column of cutoffs, if the records can be split by it."""
    if roles.cutoff not in train.schema.names:
        return None
    times = train.to_table([roles.cutoff])[0]
    return None if times.null_count or pc.count_distinct(times).as_py() < 2 else times


def _answered(train: Any, rows: int, targets: Sequence[str], whole: bool) -> dict[str, Flags]:
    """The rows that have each target's answer. One that was worked out from the targets is taken to be in all."""
    stored = {name: pc.field(name).is_valid() for name in targets if name in train.schema.names and not whole}
    valid = train.to_table(stored)
    return {name: np.asarray(valid[name]) if name in stored else np.ones(rows, np.bool_) for name in targets}


def _latest(times: pa.ChunkedArray, answered: Iterable[Flags], fraction: float) -> tuple[pa.Scalar, Flags]:
    """The cutoff from which on each target has about `fraction` of its answers or more, and the rows from then on.

    Answers are counted and not rows, since the last records of a file often have none yet.
    """
    distinct = pc.unique(times).sort("descending")
    places, last = np.asarray(pc.index_in(times, distinct)), 0
    for rows in [each for each in answered if each.any()] or [np.ones(len(times), np.bool_)]:
        totals = np.bincount(places[rows], minlength=len(distinct)).cumsum()[:-1]
        last = max(last, int(np.where(totals, np.abs(totals - fraction * rows.sum()), np.inf).argmin()))
    return distinct[last], places <= last


def _can_spare(train: Any, roles: Roles, targets: Sequence[str], whole: bool) -> bool:
    """Whether the latest answers are few enough, and enough of the others were known before them."""
    if (times := _cutoffs(train, roles)) is None:
        return False
    answered = _answered(train, len(times), targets, whole)
    start, _ = _latest(times, answered.values(), rf.Holdout().fraction)
    try:
        known = known_answers(times, start, roles, targets, whole)
    except UnknownTimingError as error:
        logger.info(f"Not holding out by time: {error}")
        return False
    for answer_times in [times.filter(rows) for rows in answered.values()] or [times]:
        last = pc.sum(pc.equal(answer_times, pc.max(answer_times)), min_count=0).as_py()
        if last > _LARGEST_SHARE * len(answer_times):
            return False
    return all(
        (rows & known.answers[name] & known.rows).sum() >= _SMALLEST_KNOWN_SHARE * rows.sum()
        for name, rows in answered.items()
    )


def answers_read(roles: Roles, schema: rf.Schema, preprocessed: bool) -> list[str]:
    """The records' targets that a model learns from. Preprocess steps may read any of them."""
    return [name for name in roles.targets if preprocessed or name in schema.columns]


def refuse_overlap(train: Any, validate: Any, roles: Roles | None, read: Container[str] | None) -> None:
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
    chance = repeated + _MARGIN + 3 * math.sqrt(repeated * (1 - repeated) / max(rows, 1))
    if met and met / rows > (0 if known and not repeated else chance):
        raise rf.DataError(
            f"{met:,} of the {rows:,} validation rows are also training rows, so validation would flatter the model "
            "and stop it too late. Take them out of one side, or leave out --validate."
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
    return met, rows, repeated or 0.0

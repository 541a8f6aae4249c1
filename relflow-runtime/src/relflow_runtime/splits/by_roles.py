"""What the roles in `nest`'s records decide about a fit: which rows it validates on, and which answers it may see."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relflow.arrow.layouts import Flags, single
from relflow.errors import DataError, SchemaError, logger
from relflow.schema.nodes import source_path
from relflow.schema.tree import Schema
from relflow_data.known_answers import UnknownTimingError, known_answers
from relflow_data.roles import Roles
from relflow_data.source import Source
from relflow_runtime.splits.holdout import Holdout

#: Holding out the latest cutoff costs too much of the training data if it has more than this share of the answers.
_LARGEST_SHARE = 1 / 3
#: It also costs too much if under this share of a target's answers were known before validation begins.
_SMALLEST_KNOWN_SHARE = 1 / 2


def refuse_answers_as_inputs(schema: Schema, roles: Roles) -> None:
    for leaf in schema.leaves:
        column = next(filter(None, source_path(leaf)), None)
        if column in roles.targets and column not in roles.kept and not (leaf.always_hidden or leaf.reconstructed):
            raise SchemaError(
                f"{leaf.address} is an input, but the records say that it is a target, known only after the cutoff. "
                "Take it out of the schema, or give it mask: true."
            )


def holdout_for(train: Source, roles: Roles, targets: Sequence[str], fraction: float) -> Holdout:
    """By time if there are cutoffs to spare, or else by entity, since an entity's records are much alike.

    `targets` are those of the records' that the model learns from. Pass the result to `purged`.
    """
    if _can_spare(train, roles, targets, fraction):
        return Holdout(time=roles.cutoff, fraction=fraction)
    for key in (key for key in roles.keys if key in train.names):
        entities = single(train.column(key))
        if not entities.null_count and 1 / _LARGEST_SHARE <= len(entities.unique()) < len(entities):
            return Holdout(by=key, fraction=fraction)
    return Holdout(fraction=fraction)


def purged(train: Source, holdout: Holdout, roles: Roles, targets: Sequence[str]) -> tuple[Source, Holdout]:
    """The rows and their holdout, without the answers that came after a holdout by cutoff begins."""
    if not targets or holdout.time is None or holdout.time != roles.cutoff:
        return train, holdout
    if (times := _cutoffs(train, roles)) is None:
        return train, holdout
    start, held = _latest(times, _answered(train, len(times), roles, targets).values(), holdout.fraction)
    known = known_answers(times, start, roles, targets, whole=bool(roles.derived_from)).sparing(held)
    for name, answers in known.answers.items():
        usable = answers & known.rows
        if not usable[~held].any():
            raise DataError(
                f"No answer of {name} was known when validation begins, at {start}. "
                "Let the cutoffs begin earlier, or hold out by entity."
            )
        if name in known.watched:
            logger.info(f"Training on {name} as it stood when validation begins.")
        if late := int((~usable).sum()):
            logger.info(f"Not training on {name} in {late:,} rows, where it is known only after validation begins.")
    holdout = Holdout(time=holdout.time, fraction=float(held.sum() / known.rows.sum()))
    if known.rows.all() and not known.watched and all(answers.all() for answers in known.answers.values()):
        return train, holdout
    return replace(train, known=known), holdout


def _cutoffs(train: Source, roles: Roles) -> pa.ChunkedArray | None:
    """The column of cutoffs, if the records can be split by it."""
    if roles.cutoff is None or roles.cutoff not in train.names:
        return None
    times = train.column(roles.cutoff)
    if not any(is_kind(times.type) for is_kind in (pa.types.is_temporal, pa.types.is_integer, pa.types.is_floating)):
        return None
    return None if times.null_count or pc.count_distinct(times).as_py() < 2 else times


def _answered(train: Source, rows: int, roles: Roles, targets: Sequence[str]) -> dict[str, Flags]:
    """The rows that have each target's answer. One that was worked out from the targets is taken to be in all."""
    stored = () if roles.derived_from else set(targets).intersection(train.names)
    return {
        name: np.concatenate([np.asarray(table[name].is_valid()) for table in train.select({name}).batches()])
        if name in stored
        else np.ones(rows, np.bool_)
        for name in targets
    }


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


def _can_spare(train: Source, roles: Roles, targets: Sequence[str], fraction: float) -> bool:
    """Whether the latest answers are few enough, and enough of the others were known before them."""
    if (times := _cutoffs(train, roles)) is None:
        return False
    answered = _answered(train, len(times), roles, targets)
    start, _ = _latest(times, answered.values(), fraction)
    try:
        known = known_answers(times, start, roles, targets, whole=bool(roles.derived_from))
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

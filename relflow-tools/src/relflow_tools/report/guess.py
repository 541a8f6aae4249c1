"""The guess, which knows only training, and how far the judged answers have moved from what it knows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa

import relflow as rf
from relflow_tools.explain.samples import drawn

#: A target inside a list has many answers in a row, and a constant needs no more than these.
_MAX_ANSWERS = 50_000
#: A shift is named if it is so many standard errors, and a rate moved by this share or a mean by so many deviations.
_STANDARD_ERRORS, _MIN_SHIFT = 3.0, 0.2

Scores = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Shift:
    """The judged answers' base rate or mean is `change` above training's."""

    what: Literal["base rate", "mean"]
    change: float


def guessed(
    model: rf.Model, table: pa.Table, train: pa.Table | None, answers: int, weight: str | None, seed: int
) -> tuple[Scores, int]:
    """Its scores on `table`, and how many rows of `train` it was fitted on. Both have been through the steps."""
    if train is not None and not {*table.column_names, weight} - {None} <= set(train.column_names):
        train = None
    if train is not None:
        train = train.take(drawn(len(train), max(1, _MAX_ANSWERS * len(table) // answers), seed))
    weight = weight if train is not None or weight in table.column_names else None
    scores = model.baseline(table, train=train, preprocess=False, sample_weight=weight)
    return scores, 0 if train is None else len(train)


def shift_of(guess: Mapping[str, float], training_answers: float) -> Shift | None:
    """From the guess's own scores: what it predicts is training's rate or mean."""
    luck = _STANDARD_ERRORS * math.sqrt(1 / max(guess["count"], 1) + 1 / max(training_answers, 1))
    if {"base_rate", "mean_probability"} <= guess.keys():
        now, before = guess["base_rate"], guess["mean_probability"]
        least = max(luck * math.sqrt(abs(before * (1 - before))), _MIN_SHIFT * min(before, 1 - before))
        return Shift("base rate", now - before) if abs(now - before) > least else None
    if {"bias", "rmse"} <= guess.keys() and abs(guess["bias"]) > max(luck, _MIN_SHIFT) * guess["rmse"]:
        return Shift("mean", -guess["bias"])
    return None

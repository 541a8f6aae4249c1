"""What a record is compared with: for each field, a few weighted draws that stand in for many.

Averaging 64 draws for each field of each record would cost hundreds of predictions a record. So all of them are tried
only on a few typical records, the **probes**, and the draws whose weighted mean comes closest there are kept.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import relflow as rf
from relflow_data import nested_paths
from relflow_tools.explain.fields import MAX_DRAWS, Field, fields_of, tried
from relflow_tools.explain.records import Followed, Records
from relflow_tools.explain.samples import drawn

#: The items to predict on for all draws of all fields.
_BUDGET = 300_000
_FEWEST_PROBES, _MOST_PROBES = 4, 8
#: The draws that are kept: so many for each field on average, and at least so many in all. Each costs a prediction.
_DRAWS_A_FIELD, _FEWEST_DRAWS = 1.5, 12
#: A draw of whole lists is not kept if it makes the probes so much larger than the mean draw does: it would be slow.
_MOST_GROWTH = 1.25
#: Squared errors count as equal within this share of the squared effects, so that rounding, in which a model and its
#: export differ, seldom decides between draws. At 1e-6 it did for a model whose effects were under 0.01.
_TIE = 1e-4

Numbers = NDArray[np.float64]


@dataclass(frozen=True)
class Reference:
    """For each field, the `weights` of its draws, which sum to 1."""

    fields: list[Field]
    weights: list[Numbers]

    @classmethod
    def of(cls, model: "rf.Model", target: rf.RequestBase, typical: pa.Array, seed: int, notes: list[str]) -> Self:
        """It depends on the model, the `typical` records and the seed, and not on the records to explain."""
        if not (fields := fields_of(model, target, typical, seed, notes)):
            return cls([], [])
        trials = _affordable(fields, _items(model, typical) // len(typical))
        count = int(np.clip(trials // MAX_DRAWS, _FEWEST_PROBES, _MOST_PROBES))
        probes = Records(model, nested_paths.as_table(typical.take(drawn(len(typical), count, seed))), target)
        draws = np.arange(np.clip(trials // count, 2, MAX_DRAWS))
        followed = predictions_of(probes)[1]
        numbers = tried(probes, followed, ((field, draws) for field in fields))
        baseline = probes.baseline(followed) if len(followed.rows) else np.zeros(0)
        scale = sum(float(np.nansum(np.square(baseline - each.mean(axis=0)))) for each in numbers)
        errors = [np.nan_to_num(each - each.mean(axis=0)) for each in numbers]
        allowed = [_cheap(model, field, probes.values, len(draws)) for field in fields]
        return cls(fields, _weights(errors, allowed, _TIE * scale))

    @classmethod
    def thorough(cls, record: Records, typical: pa.Array, seed: int, notes: list[str]) -> Self:
        """As many draws as one record can afford, of equal weight."""
        fields = fields_of(record.model, record.target, typical, seed, notes)
        draws = int(np.clip(_affordable(fields, record.size), 2, MAX_DRAWS))
        return cls(fields, [np.full(draws, 1 / draws)] * len(fields))

    def effects(self, records: Records, followed: Followed) -> Numbers:
        """`(followed, fields)`, with NaN where a record lacks a field."""
        effects = np.full((len(followed.rows), len(self.fields)), np.nan)
        if effects.size:
            trials = zip(self.fields, map(np.flatnonzero, self.weights), strict=True)
            baseline = records.baseline(followed)
            for at, (numbers, weights) in enumerate(zip(tried(records, followed, trials), self.weights, strict=True)):
                effects[:, at] = weights[weights > 0] @ (baseline - numbers)
        return effects


def predictions_of(records: Records) -> tuple[nested_paths.Indices, Followed]:
    """The positions at which the model predicts something that can be followed, and what to follow there."""
    positions = np.flatnonzero(records.hidden())
    followed = records.at(positions)
    if followed.readout.labels is None:
        return positions, followed
    ranked = np.flatnonzero(followed.readout.labels.is_valid())
    return positions[ranked], followed.take(ranked)


def _affordable(fields: list[Field], items: int) -> int:
    """The copies of a record that each field may have. Ten fields cost about as much as an item."""
    return _BUDGET // max(1, len(fields) * (items + len(fields) // 10))


def _items(model: "rf.Model", records: pa.Array) -> int:
    lists = (branch for branch in model.schema.branches.values() if branch.length is not None)
    return len(records) + sum(len(nested_paths.values_at(records, nested_paths.items_of(each))) for each in lists)


def _cheap(model: "rf.Model", field: Field, probes: pa.Array, draws: int) -> NDArray[np.bool_]:
    if not nested_paths.is_branch(field.node):
        return np.ones(draws, dtype=np.bool_)
    sizes = np.array([_items(model, field.redrawn(probes, np.full(len(probes), draw))) for draw in range(draws)])
    return np.asarray(sizes <= _MOST_GROWTH * sizes.mean())


def _weights(errors: list[Numbers], allowed: list[NDArray[np.bool_]], tie: float) -> list[Numbers]:
    """Each field gets its best draw. The others go one by one to where they lower the error most, as in Frank-Wolfe.

    `errors` has for each field how far each of its draws is from their mean, as `(draws, predictions)`.
    """
    weights = [np.zeros(len(each)) for each in errors]
    for own, each, usable in zip(weights, errors, allowed, strict=True):
        own[_first_least(np.where(usable, np.square(each).sum(axis=1), np.inf), tie)] = 1
    offers = [_best_step(*each, tie) for each in zip(weights, errors, allowed, strict=True)]
    most = max(_FEWEST_DRAWS, int(_DRAWS_A_FIELD * len(errors)))
    spare = most - len(errors)
    # A step that only changes the weight of a draw that is kept already costs nothing.
    for _ in range(4 * most):
        at = _first_least(np.array([-gain for gain, _, _ in offers]), tie)
        gain, draw, share = offers[at]
        if gain <= tie or (spare := spare - (weights[at][draw] == 0)) < 0:
            break
        weights[at] *= 1 - share
        weights[at][draw] += share
        offers[at] = _best_step(weights[at], errors[at], allowed[at], tie)
    return weights


def _best_step(weights: Numbers, errors: Numbers, allowed: NDArray[np.bool_], tie: float) -> tuple[float, int, float]:
    """How far the squared error can fall by giving one draw a share of the weight, which draw, and what share."""
    left = weights @ errors
    towards = errors - left
    shares = np.clip(-(towards @ left) / np.maximum(np.square(towards).sum(axis=1), 1e-300), 0, 1)
    after = np.where(allowed, np.square(left + shares[:, None] * towards).sum(axis=1), np.inf)
    draw = _first_least(after, tie)
    return float(left @ left - after[draw]), draw, float(shares[draw])


def _first_least(values: Numbers, tie: float) -> int:
    return int(np.argmax(values <= values.min() + tie))

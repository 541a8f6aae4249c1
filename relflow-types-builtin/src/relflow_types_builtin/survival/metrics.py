"""How well predicted waits are ordered and calibrated, when some answers are only known to be longer than a time."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relflow_types_builtin.kept_answers import KeptAnswers
from relflow_types_builtin.survival.curve import PIECES, mean_chance

Doubles = NDArray[np.float64]
_BINS = 10


def concordance(durations: Doubles, events: Doubles, weights: Doubles, predicted: Doubles) -> float | None:
    """Harrell's C: of the pairs whose order is known, the share that is predicted in that order. A tie counts half."""
    # A watch that ended at the time of an event outlasted it.
    turns = 2 * np.unique(durations, return_inverse=True)[1] + (events == 0)
    ranks, right, pairs = np.unique(predicted, return_inverse=True)[1], 0.0, 0.0
    # Two turns first differ in one bit. For each bit, set the events without it against all that have it.
    for bit in range(int(turns.max()).bit_length()):
        blocks, later = (turns >> bit + 1) * len(ranks), (turns >> bit & 1) == 1
        keys, earlier = blocks + ranks, ~later & (events > 0)
        order = np.argsort(keys[later])
        found, sums = keys[later][order], np.append(0, weights[later][order].cumsum())
        start, below, above, end = (
            sums[np.searchsorted(found, each[earlier])] for each in (blocks, keys, keys + 1, blocks + len(ranks))
        )
        right += weights[earlier] @ (end - (above + below) / 2)
        pairs += weights[earlier] @ (end - start)
    return right / pairs if pairs else None


def risks(durations: Doubles, events: Doubles, times: Doubles, curves: Doubles) -> Doubles:
    """Each curve's mean chance of the event by the deciles of the times at which events came.

    Medians would not do: where most records never have the event, they lie beyond the data, and tie at their cap.
    """
    ended = (events > 0) & (durations > 0)
    if not ended.any():
        return mean_chance(curves, times.min(keepdims=True))
    firsts = np.unique(durations[ended], return_index=True)[1]
    return mean_chance(curves, times[ended][np.unique(firsts[np.arange(1, _BINS) * len(firsts) // _BINS])])


def kaplan_meier(durations: Doubles, events: Doubles, weights: Doubles, horizon: float) -> float | None:
    """The estimated share with the event by `horizon`. None if all watching ended sooner, with some still waiting."""
    times, places = np.unique(durations, return_inverse=True)
    hazards = np.bincount(places, weights * events) / np.bincount(places, weights)[::-1].cumsum()[::-1]
    lasting = float(np.prod(1 - hazards[times <= horizon]))
    return 1 - lasting if times[-1] >= horizon or not lasting else None


def error_by(durations: Doubles, events: Doubles, weights: Doubles, chances: Doubles, horizon: float) -> float | None:
    """The mean gap between the predicted chance and Kaplan-Meier's, in bins of the chance."""
    bins, gaps, sizes = np.minimum(chances * _BINS, _BINS - 1).astype(int), [], []
    for inside in (bins == each for each in np.unique(bins)):
        if (actual := kaplan_meier(durations[inside], events[inside], weights[inside], horizon)) is not None:
            gaps.append(abs(np.average(chances[inside], weights=weights[inside]) - actual))
            sizes.append(weights[inside].sum())
    # The bins that were watched long enough must speak for most of the answers.
    return float(np.average(gaps, weights=sizes)) if sum(sizes) > weights.sum() / 2 else None


def error_of_deciles(weights: Doubles, least: Doubles, most: Doubles) -> float:
    """A tenth of the events should come before their predicted first decile, and so on. This is the mean gap.

    Each event came when its predicted chance was from `least` to `most`, and is spread evenly over those chances.
    """
    levels, spread = np.arange(1, _BINS) / _BINS, np.maximum(most - least, 1e-12)
    shares = np.clip((levels[:, None] - least) / spread, 0, 1)
    return float(np.abs(np.average(shares, axis=1, weights=weights) - levels).mean())


class Survival(KeptAnswers):
    """Concordance and calibration. Each needs all the answers at once, and is left out where they cannot tell."""

    def __init__(self, horizons: Mapping[str, float]) -> None:
        super().__init__()
        self.horizons = horizons

    def update(self, answers: Tensor) -> None:
        """A row for each: its curve's `terms`, duration, event, weight, standard time, `reached`, and chances."""
        self.keep(answers)

    def compute(self) -> dict[str, Tensor]:
        curves, answers = np.hsplit(self.answers().numpy(), [1 + PIECES])
        durations, events, weights, times, least, most, *chances = answers.T
        scores = {
            "concordance": concordance(durations, events, weights, -risks(durations, events, times, curves)),
            "calibration_error": error_of_deciles(weights, least, most),
        }
        for (name, horizon), predicted in zip(self.horizons.items(), chances, strict=True):
            scores[f"calibration_error_at_{name}"] = error_by(durations, events, weights, predicted, horizon)
        return {name: torch.tensor(score, dtype=torch.float64) for name, score in scores.items() if score is not None}

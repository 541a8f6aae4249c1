"""The chance that an event has come by a time. Its log odds rise in straight pieces over the logarithm of time.

One slope for all pieces is a log-logistic distribution. A slope for each lets the curve level off, as it does when some
never have the event, or rise twice. The likelihood and the median both have closed forms.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

import relflow as rf
from relflow_types_builtin.numbers.scale import Scale

#: Time is the standardised logarithm of a duration. It is kept within this many deviations.
_MAX_DEVIATIONS = 20.0
_KNOTS = np.linspace(-2, 2, 9)
_STARTS, _ENDS = np.append(-_MAX_DEVIATIONS, _KNOTS), np.append(_KNOTS, _MAX_DEVIATIONS)
_ANCHORS = np.clip(0, _STARTS, _ENDS)  # each piece's end that is nearer to time 0
PIECES = len(_STARTS)
SUMMARIES = 5

_USUAL_SLOPE = math.pi / math.sqrt(3)  # that of a logistic distribution with a variance of 1
_SHARPEST_BEND = 10.0

#: A median is at most this many times the longest duration in training. Nothing is known that far out.
_MAX_MEDIAN_RATIO = 100.0

#: A span of time shorter than this is taken as an instant, since rounding would spoil a difference over it.
_MIN_SPAN = 1e-7


def _covered(times: NDArray[np.float64]) -> NDArray[np.float64]:
    """`(PIECES, times)`: how much of each piece lies on the way from time 0 to each time. Negative backwards."""
    return np.asarray((np.clip(times[:, None], _STARTS, _ENDS) - _ANCHORS).T)


def summarized(durations: NDArray[np.float64], events: NDArray[np.float64], step: float) -> NDArray[np.float64]:
    """`(SUMMARIES, durations above zero)`: the columns whose Scale places a curve."""
    durations, events = durations[durations > 0], events[durations > 0]
    logs = np.log(durations)
    return np.stack([logs, events, step * (durations % step == 0), events * logs, events * logs**2])


def _terms(scale: Scale) -> tuple[float, float, float, float]:
    """The mean and deviation of the logarithms, the shortest duration above zero, and the log odds at time 0."""
    (mean, share, _, logs, squares), (deviation, *_), (least, *_), _ = scale.standard.tolist()
    # Where nearly every watch ends at one time, the deviation is tiny, and a curve would shoot up just after that time.
    # The events' own deviation then takes over. It cannot while a quarter of the waits end in one.
    of_events = math.sqrt(max(squares / share - (logs / share) ** 2, 0)) if share else 0
    deviation = max(deviation, of_events - deviation)
    count = float(scale.moments[0, 1])
    # About half of the events come before the middle duration.
    before = (share * count + 0.5) / (count + 1) / 2
    return (
        mean,
        deviation,
        math.exp(max(least, mean - _MAX_DEVIATIONS * deviation, -700)),
        math.log(before / (1 - before)),
    )


def _step(scale: Scale) -> float:
    """What every duration in training was a whole number of, or 0."""
    return max(float(scale.standard[2, 2]), 0.0)


def _log_limit(scale: Scale, longest: float) -> float:
    return min(float(scale.standard[3, 0]) + math.log(_MAX_MEDIAN_RATIO), math.log(longest))


def standard(scale: Scale, durations: Tensor) -> Tensor:
    """Times from durations. Zero, which has no logarithm, counts as the shortest duration above it."""
    mean, deviation, shortest, _ = _terms(scale)
    return ((durations.where(durations > 0, shortest).log() - mean) / deviation).clamp(
        -_MAX_DEVIATIONS, _MAX_DEVIATIONS
    )


def exported_standard(scale: Scale, durations: rf.Symbol) -> rf.Symbol:
    mean, deviation, shortest, _ = _terms(scale)
    times: rf.Symbol = ((durations > 0).where(durations, shortest).log() - mean) / deviation
    return times.clamp(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)


@dataclass(frozen=True)
class Curve:
    """A curve for each position, in double precision."""

    scale: Scale
    heights: Tensor  # (positions,) the log odds at time 0
    slopes: Tensor  # (positions, PIECES)
    longest: float

    @classmethod
    def of(cls, scale: Scale, shift: Tensor, bends: Tensor, longest: float) -> Self:
        slopes = _USUAL_SLOPE * bends.double().clamp(-_SHARPEST_BEND, _SHARPEST_BEND).exp()
        return cls(scale, shift.double() + _terms(scale)[3], slopes, longest)

    def _log_odds(self, times: Tensor) -> Tensor:
        covered = self.slopes.new_tensor(_covered(times.cpu().numpy()).T)
        return self.heights + (self.slopes * covered).sum(1)

    def at(self, durations: Tensor) -> Tensor:
        """Each position's chance of the event by its own duration."""
        return self._log_odds(standard(self.scale, durations)).sigmoid()

    def _earliest(self, durations: Tensor) -> Tensor:
        """An event came after this, and by its duration: a whole number stands for the step that it ends."""
        return (durations - _step(self.scale)).clamp(min=0)

    def reached(self, durations: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the most that the chance can have risen to when each event came, or comes."""
        earliest = self._earliest(durations).where(observed, durations)
        return self.at(earliest) * (earliest > 0), self.at(durations).where(observed, 1)

    def by(self, horizons: Tensor) -> Tensor:
        """`(positions, horizons)`: the chance of the event by each."""
        covered = self.slopes.new_tensor(_covered(standard(self.scale, horizons).cpu().numpy()))
        return (self.heights[:, None] + self.slopes @ covered).sigmoid()

    def log_likelihood(self, durations: Tensor, observed: Tensor) -> Tensor:
        """The density of an event at its time, or the chance of lasting that long without one.

        For whole numbers it is the mean density over the step, or half of a step's events would seem to come after it.
        An event at zero came by the shortest duration above zero. A watch of no length says nothing.
        """
        times, earliest = standard(self.scale, durations), self._earliest(durations)
        log_odds, pieces = self._log_odds(times), torch.bucketize(times, times.new_tensor(_KNOTS))
        came, lasted = functional.logsigmoid(log_odds), functional.logsigmoid(-log_odds)
        # The density is the chance of having come, times the rest.
        rest = lasted + self.slopes.gather(1, pieces[:, None])[:, 0].log()
        if _step(self.scale):
            starts = standard(self.scale, earliest)
            before, wide = self._log_odds(starts), times - starts > _MIN_SPAN
            rise, width = (log_odds - before).where(wide, 1), (times - starts).where(wide, 1)
            rest = (functional.logsigmoid(-before) + (-torch.expm1(-rise) / width).log()).where(wide, rest)
        return (came + (earliest > 0) * rest).where(observed, (durations > 0) * lasted)

    @property
    def time_unit(self) -> Tensor:
        """One unit of standard time, in logarithms of a duration. A density is per this unit."""
        return self.slopes.new_tensor(_terms(self.scale)[1])

    def has_density(self, durations: Tensor, observed: Tensor) -> Tensor:
        """Where `log_likelihood` is of a density, and not of a chance."""
        return observed & (self._earliest(durations) > 0)

    def terms(self) -> Tensor:
        """`(positions, 1 + PIECES)`: what `mean_chance` needs of each curve."""
        return torch.cat([self.heights[:, None], self.slopes], dim=1)

    def median(self) -> Tensor:
        starts, ends, anchors, covered = map(self.slopes.new_tensor, (_STARTS, _ENDS, _ANCHORS, _covered(_ANCHORS)))
        # The way from time 0 to even odds, piece by piece.
        crossings = anchors - (self.heights[:, None] + self.slopes @ covered) / self.slopes
        mean, deviation, _, _ = _terms(self.scale)
        logarithms = (crossings.clamp(starts, ends) - anchors).sum(1) * deviation + mean
        return logarithms.clamp(max=_log_limit(self.scale, self.longest)).exp()


def mean_chance(terms: NDArray[np.float64], times: NDArray[np.float64]) -> NDArray[np.float64]:
    """Each curve's chance of the event, averaged over some standard times."""
    log_odds = terms[:, :1] + terms[:, 1:] @ _covered(times)
    return np.asarray(np.exp(-np.logaddexp(0, -log_odds)).mean(1))


def exported(
    scale: Scale, shift: rf.Symbol, bends: rf.Symbol, horizons: NDArray[np.float64], longest: float
) -> tuple[rf.Symbol, rf.Symbol]:
    """`Curve.median` and `Curve.by`, as a graph."""
    mean, deviation, _, prior = _terms(scale)
    heights, slopes = (shift + prior).unsqueeze(), bends.clamp(-_SHARPEST_BEND, _SHARPEST_BEND).exp() * _USUAL_SLOPE
    crossings = (heights + slopes @ _covered(_ANCHORS)) / slopes * -1 + _ANCHORS
    logarithms = (crossings.clamp(_STARTS, _ENDS) - _ANCHORS).sum(1) * deviation + mean
    covered = _covered(standard(scale, torch.from_numpy(horizons)).numpy())
    return logarithms.clamp(-700.0, _log_limit(scale, longest)).exp(), (heights + slopes @ covered).sigmoid()

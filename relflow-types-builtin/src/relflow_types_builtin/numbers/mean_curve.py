"""The rising curve from a Number's raw score to its standardised mean, and the loss that trains it."""

from dataclasses import dataclass
from typing import Self, TypeVar

from torch import Tensor

import relflow as rf
from relflow_types_builtin.numbers.scale import Scale

Values = TypeVar("Values", Tensor, rf.Symbol)

#: How fast each of the two pure curves grows. For the exponential, a rate of 2 and `_WEIGHT_POWER` together cut the
#: validation RMSE of two kinds of sales by 14% and 3% (one seed). A rate of 1 with no weights did worse than the sinh.
_SINH_RATE, _EXP_RATE = 0.5, 2.0
#: A mean this many deviations above the least value gets the exponential, and the sinh. Between them they are mixed.
_EXP_GAP, _SINH_GAP = 0.5, 1.0
_MIN_GAP = 1e-3  # A constant target has no gap.
#: An error counts by its prediction to this power, as in Tweedie's loss. Below `_MIN_WEIGHED` the weight rises no more.
_WEIGHT_POWER, _MIN_WEIGHED = -0.5, -2.0
_MAX_EXPONENT = 12.0  # Past this, the curve is far beyond any standardised value, and would soon overflow.


@dataclass(frozen=True)
class MeanCurve:
    """A sinh is linear near the mean, and reaches either tail in a few steps.

    Most counts and amounts lie close to their least value, and their causes multiply. They get an exponential that
    starts at that value. Both curves give training's mean for a score of zero.
    """

    skew: float = 0.0  # the exponential's share
    rate: float = _SINH_RATE
    height: float = 1 / _SINH_RATE

    @classmethod
    def of(cls, scale: Scale) -> Self:
        """The curve that suits the values so far. It changes gradually with them."""
        mean, deviation, least, _ = scale.standard[:, 0].tolist()
        gap = max((mean - least) / deviation, _MIN_GAP)
        skew = min(max((_SINH_GAP - gap) / (_SINH_GAP - _EXP_GAP), 0.0), 1.0)
        rate = _SINH_RATE + skew * (_EXP_RATE - _SINH_RATE)
        return cls(skew, rate, min(gap / _EXP_GAP, 1.0) / rate)

    def __call__(self, raw: Values) -> Values:
        """Standardised means, from scores in double precision."""
        exponent = (raw * self.rate).clamp(-_MAX_EXPONENT, _MAX_EXPONENT)
        standard: Values = (exponent.sinh() * (1 - self.skew) + (exponent.exp() - 1) * self.skew) * self.height
        return standard

    def inverse(self, standard: Tensor) -> Tensor:
        """The scores that give these standardised means, or the nearest that the curve reaches."""
        shifted = standard / self.height + self.skew
        growth = (shifted + (shifted.square() + (1 - self.skew**2)).sqrt()) / (1 + self.skew)
        return growth.clamp(min=0).log().clamp(-_MAX_EXPONENT, _MAX_EXPONENT) / self.rate

    def deviance(self, raw: Tensor, truths: Tensor) -> Tensor:
        """The loss whose gradient is the error times a weight. As squared error does, it leads to the conditional mean.

        The weight follows the prediction and not the truth. It keeps a few large records from drowning all the others.
        """
        raw, best = raw.double(), self.inverse(truths)
        exponent = (raw.detach() * self.rate).clamp(_MIN_WEIGHED, _MAX_EXPONENT)
        weights = (_WEIGHT_POWER * self.skew * exponent).exp()
        # An exponential never reaches the least value, so the push towards it ends at `best`.
        return 2 * weights * (self._integral(raw) - self._integral(best) - truths * (raw - best)).clamp(min=0)

    def _integral(self, raw: Tensor) -> Tensor:
        within = raw.clamp(-_MAX_EXPONENT / self.rate, _MAX_EXPONENT / self.rate)
        exponent = within * self.rate
        area = exponent.cosh() * (1 - self.skew) + (exponent.exp() - exponent) * self.skew
        return area * (self.height / self.rate) + self(within) * (raw - within)

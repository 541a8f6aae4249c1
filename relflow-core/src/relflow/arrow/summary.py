"""What a field's values look like, in few enough numbers to store in a model and to compare later data with."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from relflow.arrow.layouts import flags, is_list, plain

#: With fewer records than this, chance explains too much.
FEWEST_RECORDS = 20
#: A label is named only if it has this share and this count, so that a summary singles nobody out.
_COMMON_SHARE, _COMMON_COUNT, _LONGEST_LABEL = 0.01, 10, 100
_PERCENTILES = np.linspace(0, 1, 101)
#: How many times larger or smaller values may be. Below ten, so that a tenfold unit is noticed in a sample.
_MAX_SIZE_RATIO = 8
#: Minus the logarithm of the chance that so many values are missing by luck: one in a million.
_SIGNIFICANCE = 14
#: Numbers that differ by less than this part are the same: it is a few steps of a 32-bit float.
_FLOAT32_TOLERANCE = 5e-7
#: A number that is this small beside the largest is a zero that arithmetic has blurred.
_NEARLY_ZERO = 1e-12


@dataclass(frozen=True)
class Summary:
    """A sample of one field's values, or of one list's lengths. Of times and structs, only what is missing is known.

    Attributes:
        kind: What was measured.
        records: How many records the sample had. It may have had more values than that.
        values: How many values it had, missing ones included.
        missing: The share of the values that are null or NaN.
        percentiles: Of the numbers or the lengths, from the lowest to the highest: 101 of them, or none.
        labels: Each common label's share of the values that are present.
        bounds: Of a quantity, rounded so that none is one record's value: the two ends of its range, and then, unless
            all are zero, a small, the usual and a large size.
        unknown: Of a field that learns labels, the share of them that the model does not know. In a training summary
            it is the share to expect in fresh data.
    """

    kind: Literal["numbers", "lengths", "labels", "other"]
    records: int
    values: int
    missing: float
    percentiles: tuple[float, ...] = ()
    labels: dict[str, float] = field(default_factory=dict)
    bounds: tuple[float, ...] = ()
    unknown: float | None = field(default=None, compare=False)

    @classmethod
    def of(cls, values: pa.Array, records: int | None = None, *, lengths: bool = False) -> Self:
        """`records` is how many the values came from, if not one each. `lengths` says that they are those of lists."""
        values = plain(values.storage if isinstance(values, pa.ExtensionArray) else values)
        if is_list(values.type):
            values, lengths = pc.list_value_length(values), True
        present = values.filter(~flags(values.is_null(nan_is_null=True)))
        sizes = len(values) if records is None else records, len(values), 1 - len(present) / (len(values) or 1)
        numeric = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
        if any(matches(values.type) for matches in numeric):
            numbers = present.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            numbers = np.sort(numbers[np.isfinite(numbers)])
            if len(numbers):
                numbers = numbers[np.rint(_PERCENTILES * (len(numbers) - 1)).astype(np.int64)]
            percentiles = tuple(numbers.tolist())
            if lengths:
                return cls("lengths", *sizes, percentiles)
            return cls("numbers", *sizes, percentiles, bounds=_bounds(percentiles))
        if values.type in (pa.string(), pa.large_string(), pa.bool_()):
            labels, counts = pc.value_counts(present.cast(pa.large_string())).flatten()
            common = flags(pc.less_equal(pc.utf8_length(labels), _LONGEST_LABEL))
            common = common & (counts.to_numpy() >= max(_COMMON_COUNT, _COMMON_SHARE * len(present)))
            shares = (counts.to_numpy()[common] / len(present)).tolist() if len(present) else []
            return cls("labels", *sizes, labels=dict(zip(labels.filter(common).to_pylist(), shares, strict=True)))
        return cls("other", *sizes)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """From what `dataclasses.asdict` gave. Earlier releases stored no `bounds`."""
        percentiles = tuple(stored["percentiles"])
        bounds = stored.get("bounds", _bounds(percentiles) if stored["kind"] == "numbers" else ())
        members: dict[str, Any] = stored | {"percentiles": percentiles, "bounds": tuple(bounds)}
        return cls(**members)

    def rounded(self) -> Self:
        """For a file that is handed to others: a percentile that may be one record's own value is rounded.

        It becomes the roundest number that is nearer to it than to its neighbours, so it stays in its place among them.
        """
        values, repeats = np.unique(self.percentiles, return_counts=True)
        if len(values) < 2:
            return self
        middles = values[:-1] / 2 + values[1:] / 2
        lows, highs = np.append(values[0], middles), np.append(middles, values[-1])
        common = (repeats - 1) * self.values * (1 - self.missing) >= len(_PERCENTILES)
        shown = np.where(common, values, list(map(_roundest, lows.tolist(), highs.tolist())))
        return replace(self, percentiles=tuple(shown.repeat(repeats).tolist()))

    def unlike(self, training: "Summary") -> str | None:
        """Sentences on a difference so gross that predictions are likely to be wrong, if there is one."""
        count = min(self.records, self.values)
        if count < FEWEST_RECORDS or not training.values:
            return None
        before = min(training.records, training.values)
        if _lost_half(self.missing, count, training.missing, before):
            return (
                f"{self.missing:.0%} of its values are missing, against {training.missing:.0%} in training. "
                "Check how the column was exported or joined."
            )
        present, advice = count * (1 - self.missing), "Check its unit, and how missing values are written."
        if self.unknown is not None and training.unknown is not None:
            if present < FEWEST_RECORDS or not _lost_half(self.unknown, present, training.unknown, before):
                return None
            return (
                f"{self.unknown:.0%} of its values are new labels, which training never met. "
                "Check their spelling, letter case and leading zeros, or train on newer rows."
            )
        if self.kind != "numbers" or not (self.percentiles and training.bounds):
            return None
        (low, high, *sizes), now = training.bounds, _sizes(self.percentiles)
        if sizes and present * len(now) / len(self.percentiles) >= FEWEST_RECORDS:
            typical, (small, usual, large) = np.median(now), sizes
            if (
                not min(small * (1 - _FLOAT32_TOLERANCE), usual / _MAX_SIZE_RATIO)
                <= typical
                <= max(large * (1 + _FLOAT32_TOLERANCE), usual * _MAX_SIZE_RATIO)
            ):
                return f"its typical size is {typical:.4g}, against {usual:.4g} in training. {advice}"
        slack = _FLOAT32_TOLERANCE * max(abs(low), abs(high)) or _NEARLY_ZERO
        outside = np.mean([not low - slack <= each <= high + slack for each in self.percentiles])
        if outside > 0.5 and present >= FEWEST_RECORDS:
            return f"{outside:.0%} of its values lie outside training's range, {low:.4g} to {high:.4g}. {advice}"
        return None

    @staticmethod
    def unknown_share(labels: pa.Array, known: Container[Any]) -> float | None:
        """The share of the labels that are not `known`, if there are any. Lists of labels are flattened."""
        labels = plain(labels.storage if isinstance(labels, pa.ExtensionArray) else labels)
        labels = plain(labels.flatten()) if is_list(labels.type) else labels
        labels = labels.filter(~flags(labels.is_null(nan_is_null=True)))
        if not len(labels) or pa.types.is_nested(labels.type):
            return None
        try:
            distinct, counts = pc.value_counts(labels).flatten()
        except pa.ArrowNotImplementedError:
            return None
        new = np.array([label not in known for label in distinct.to_pylist()])
        return float(counts.to_numpy()[new].sum() / len(labels))


def _lost_half(lost: float, count: float, lost_before: float, count_before: int) -> bool:
    """Whether half the usable values that training had are `lost`, and by Chernoff's bound not by chance."""
    edge = 1 / (count_before + 2)
    now, before = np.clip(lost, 1e-9, 1 - 1e-9), np.clip(lost_before, edge, 1 - edge)
    divergence = now * np.log(now / before) + (1 - now) * np.log((1 - now) / (1 - before))
    return bool(before < now and 1 - now <= (1 - before) / 2 and lost_before < 1 and count * divergence > _SIGNIFICANCE)


def _sizes(percentiles: Sequence[float]) -> NDArray[np.float64]:
    """The percentiles that are not zero, without their signs. Zero is the same in any unit."""
    sizes = np.abs(percentiles)
    return np.asarray(sizes[sizes > _NEARLY_ZERO * np.quantile(sizes, 0.99)])


def _bounds(percentiles: Sequence[float]) -> tuple[float, ...]:
    """The range is widened to three digits of its width, and the sizes have two digits."""
    if not percentiles:
        return ()
    low, high, sizes = percentiles[0], percentiles[-1], _sizes(percentiles)
    ends = _rounded(low, high - low, 3, math.floor), _rounded(high, high - low, 3, math.ceil)
    if not len(sizes):
        return ends
    small, usual, large = np.quantile(sizes, [0.1, 0.5, 0.9]).tolist()
    typical = _rounded(usual, usual, 2, round)
    return *ends, _rounded(small, small, 2, math.floor), typical, _rounded(large, large, 2, math.ceil)


def _roundest(low: float, high: float) -> float:
    """The number with the fewest digits from `low` to `high`."""
    candidates = (float(f"{low / 2 + high / 2:.{digits}e}") for digits in range(17))
    return 0.0 if low <= 0 <= high else next((each for each in candidates if low <= each <= high), low)


def _rounded(value: float, scale: float, digits: int, direction: Callable[[float], int]) -> float:
    """To the place of the last of `scale`'s first `digits` digits."""
    if not 1e-300 < scale < 1e300:
        return value
    place = math.floor(math.log10(scale)) + 1 - digits
    return float(f"{direction(value / 10.0**place)}e{place}")

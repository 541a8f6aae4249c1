"""What a field's values look like, in few enough numbers to store in a model and to compare later data with."""

from dataclasses import dataclass, field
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
#: Below ten, so that a unit that is ten times as large is still noticed in a sample.
_TIMES = 8
#: Minus the logarithm of the chance that so many values are missing by luck: one in a million.
_SURPRISE = 14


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
    """

    kind: Literal["numbers", "lengths", "labels", "other"]
    records: int
    values: int
    missing: float
    percentiles: tuple[float, ...] = ()
    labels: dict[str, float] = field(default_factory=dict)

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
            return cls("lengths" if lengths else "numbers", *sizes, tuple(numbers.tolist()))
        if values.type in (pa.string(), pa.large_string(), pa.bool_()):
            labels, counts = pc.value_counts(present.cast(pa.large_string())).flatten()
            common = flags(pc.less_equal(pc.utf8_length(labels), _LONGEST_LABEL))
            common = common & (counts.to_numpy() >= max(_COMMON_COUNT, _COMMON_SHARE * len(present)))
            shares = (counts.to_numpy()[common] / len(present)).tolist() if len(present) else []
            return cls("labels", *sizes, labels=dict(zip(labels.filter(common).to_pylist(), shares, strict=True)))
        return cls("other", *sizes)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """From what `dataclasses.asdict` gave."""
        members: dict[str, Any] = stored | {"percentiles": tuple(stored["percentiles"])}
        return cls(**members)

    def unlike(self, training: "Summary") -> str | None:
        """Sentences on a difference so gross that predictions are likely to be wrong, if there is one."""
        count = min(self.records, self.values)
        if count < FEWEST_RECORDS or not training.values:
            return None
        if self._emptier(training, count):
            return (
                f"{self.missing:.0%} of its values are missing, against {training.missing:.0%} in training. "
                "Check how the column was exported or joined."
            )
        if self.kind != "numbers" or training.kind != "numbers" or not (self.percentiles and training.percentiles):
            return None
        present, advice = count * (1 - self.missing), "Check its unit, and how missing values are written."
        now, before = self._sizes(), training._sizes()
        if len(before) and present * len(now) / len(self.percentiles) >= FEWEST_RECORDS:
            typical, (small, usual, large) = np.median(now), np.quantile(before, [0.1, 0.5, 0.9])
            if not min(small, usual / _TIMES) <= typical <= max(large, usual * _TIMES):
                return f"its typical size is {typical:.4g}, against {usual:.4g} in training. {advice}"
        low, high = training.percentiles[0], training.percentiles[-1]
        outside = np.mean([not low <= each <= high for each in self.percentiles])
        if outside > 0.5 and present >= FEWEST_RECORDS:
            return f"{outside:.0%} of its values lie outside training's range, {low:.4g} to {high:.4g}. {advice}"
        return None

    def _emptier(self, training: "Summary", count: int) -> bool:
        """Whether half the values that training had are gone, and by Chernoff's bound not by chance."""
        edge = 1 / (min(training.records, training.values) + 2)
        now, before = np.clip(self.missing, 1e-9, 1 - 1e-9), np.clip(training.missing, edge, 1 - edge)
        divergence = now * np.log(now / before) + (1 - now) * np.log((1 - now) / (1 - before))
        return bool(
            before < now and 1 - now <= (1 - before) / 2 and training.missing < 1 and count * divergence > _SURPRISE
        )

    def _sizes(self) -> NDArray[np.float64]:
        """The percentiles that are not zero, without their signs. Zero is the same in any unit."""
        sizes = np.abs(self.percentiles)
        return np.asarray(sizes[sizes > 0])

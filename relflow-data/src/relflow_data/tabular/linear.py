"""A linear model on the features. Unlike trees, it follows a trend that few rows show, as in a heavy tail."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from relflow_data.tabular.arrays import NUMPY, Array, Arrays


@dataclass(frozen=True, eq=False)
class Linear:
    """Its scores are as those of trees.

    Attributes:
        features: `(inputs,)` those that it reads.
        scales: `(4, inputs, 1)` the mean and the deviation of each, and the range that training met, in deviations.
        bend: How much large values are drawn in: `x / (1 + bend * |x|)`.
        weights: `(outputs, inputs)`.
        intercepts: `(outputs,)`.
    """

    features: np.ndarray
    scales: np.ndarray
    bend: float
    weights: np.ndarray
    intercepts: np.ndarray

    @classmethod
    def unfitted(cls, train: np.ndarray, features: np.ndarray, bend: float) -> Self:
        """With the scales of a `(features, rows)` matrix, for those of the `features` that vary in it."""
        kept, scales = [], []
        for feature in features:
            values = train[feature][np.isfinite(train[feature])].astype(np.float64)
            if len(values) and 1e-30 < (deviation := np.sqrt(values.var() * len(values) / train.shape[1])) < 1e30:
                kept.append(feature)
                scales.append(
                    [mean := values.mean(), deviation, *(np.array([values.min(), values.max()]) - mean) / deviation]
                )
        shaped = np.array(scales, np.float32).reshape(-1, 4).T[..., None].copy()
        return cls(
            np.array(kept, np.int32), shaped, bend, np.zeros((1, len(kept)), np.float32), np.zeros(1, np.float32)
        )

    @property
    def outputs(self) -> int:
        return len(self.intercepts)

    def used(self) -> np.ndarray:
        return self.features

    def renumbered(self, places: np.ndarray) -> Self:
        return replace(self, features=places[self.features].astype(np.int32))

    def inputs(self, matrix: Array, arrays: Arrays = NUMPY) -> Array:
        """The standardised features. A missing one is the mean, and none leaves training's range."""
        mean, deviation, least, greatest = self.scales
        with np.errstate(over="ignore"):
            values = (matrix[self.features] - mean) / deviation
        values = arrays.where(arrays.isnan(values), 0, values)
        values = arrays.where(values < least, least, arrays.where(values > greatest, greatest, values))
        return values / (arrays.where(values < 0, -values, values) * self.bend + 1) if self.bend else values

    def scores(self, matrix: Array, arrays: Arrays = NUMPY) -> Array:
        """`(outputs, rows)`."""
        return arrays.constant(self.weights) @ self.inputs(matrix, arrays) + self.intercepts[:, None]

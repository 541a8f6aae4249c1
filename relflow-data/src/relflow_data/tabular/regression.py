"""A linear model on how often each record holds each label in its lists, as TF-IDF."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from relflow_data.tabular.arrays import NUMPY, Array, Arrays
from relflow_data.tabular.boosting import Examples
from relflow_data.tabular.levels import Level, tally

#: The inverse strengths of the penalty, strongest first.
_LOOSENESS = (0.1, 0.3, 1, 3, 10, 30, 100)
#: For each column of labels: the record, the code and the count of each distinct pair.
Tallies = Sequence[tuple[Array, Array, Array]]


def tallies_of(records: Level, arrays: Arrays = NUMPY) -> Tallies:
    return [tally(codes, owners, arrays) for codes, owners in records.listed_labels()]


@dataclass(frozen=True, eq=False)
class Regression:
    """Its scores are as those of trees. The labels of all columns are numbered one after another.

    Attributes:
        known: For each column, how many of its labels count.
        rarity: `(labels,)` each one's inverse document frequency.
        weights: `(outputs, labels)`.
        intercepts: `(outputs,)`.
    """

    known: tuple[int, ...]
    rarity: np.ndarray
    weights: np.ndarray
    intercepts: np.ndarray

    @property
    def outputs(self) -> int:
        return len(self.intercepts)

    @cached_property
    def _tables(self) -> list[np.ndarray]:
        """For each column: each label's weights times its rarity, and its rarity squared. Then zeros, for code -1."""
        whole = np.vstack([self.weights * self.rarity, np.square(self.rarity)])
        return [np.pad(each, ((0, 0), (0, 1))) for each in np.split(whole, np.cumsum(self.known)[:-1], axis=1)]

    def scores(self, records: Level, arrays: Arrays = NUMPY) -> Array:
        """`(outputs, records)`."""
        totals, outputs = [], self.outputs
        for (owners, codes, counts), table in zip(tallies_of(records, arrays), self._tables, strict=True):
            own = arrays.take(arrays.constant(table), arrays.where(codes < table.shape[1] - 1, codes, -1))
            often = arrays.log(arrays.row(counts)) + 1
            terms = arrays.cat([own[np.arange(outputs)], own[np.array([outputs])] * often]) * often
            totals.append(arrays.groups(owners, records.count).sums(terms))
        total: Array = sum(totals[1:], totals[0])
        squares = total[np.array([outputs])]
        return total[np.arange(outputs)] / arrays.sqrt(arrays.where(squares > 0, squares, 1)) + self.intercepts[:, None]


def load_libraries() -> None:
    """Import now what learning would import when it first needs it."""
    import sklearn.feature_extraction.text
    import sklearn.linear_model  # noqa: F401


def sparse_counts(tallies: Tallies, known: Sequence[int], records: int) -> Any:
    """A sparse `(records, labels)` matrix."""
    from scipy import sparse

    blocks = []
    for (owners, codes, counts), width in zip(tallies, known, strict=True):
        kept = (codes >= 0) & (codes < width)
        cells = owners[kept].astype(np.int32), codes[kept].astype(np.int32)
        blocks.append(sparse.csr_array((counts[kept].astype(np.float32), cells), shape=(records, width)))
    return sparse.hstack(blocks, format="csr")


def tf_idf(train: Any) -> Any:
    """What turns sparse counts into TF-IDF, with each label's rarity in `train`."""
    from sklearn.feature_extraction.text import TfidfTransformer

    return TfidfTransformer(sublinear_tf=True).fit(train)


class Learner:
    """Fits scikit-learn's linear models. Here an `Examples.matrix` is `(rows, inputs)`, and may be sparse."""

    def __init__(self, objective: str, choices: Sequence[float] = _LOOSENESS, iterations: int = 300) -> None:
        from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge

        self.objective, self.choices, self.looseness = objective, choices, choices[0]
        iterative = PoissonRegressor if objective == "poisson" else LogisticRegression
        self.model = Ridge() if objective == "regression" else iterative(max_iter=iterations, warm_start=True)

    def fit(self, examples: Examples) -> tuple[np.ndarray, np.ndarray]:
        """The `(outputs, labels)` weights and the `(outputs,)` intercepts."""
        from sklearn.exceptions import ConvergenceWarning

        weights = examples.weights
        if self.objective in ("binary", "multiclass"):
            self.model.set_params(C=self.looseness)
        else:
            # The Poisson regression's penalty is set against the mean of the losses, and the others' against their sum.
            rows = weights.sum() if self.objective == "poisson" and weights is not None else 1.0
            self.model.set_params(alpha=1 / self.looseness / rows)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            self.model.fit(examples.matrix, examples.answers, sample_weight=weights)
        return np.array(self.model.coef_, np.float32, ndmin=2), np.array(self.model.intercept_, np.float32, ndmin=1)

    def tune(
        self, train: Examples, validate: Examples, stop: Callable[[], bool] = lambda: False
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `fit`. The penalty is loosened for as long as that helps on `validate`, and then stays."""
        fits: list[tuple[float, float, tuple[np.ndarray, np.ndarray]]] = []
        for looseness in self.choices:
            self.looseness = looseness
            weights, intercepts = fitted = self.fit(train)
            scores = (validate.matrix @ weights.T + intercepts).T
            loss = float(np.average(losses(self.objective, scores, validate.answers), weights=validate.weights))
            if fits and loss >= fits[-1][0]:
                break
            fits.append((loss, self.looseness, fitted))
            if stop():
                break
        _, self.looseness, fitted = fits[-1]
        return fitted


def losses(objective: str, scores: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """Each row's loss, for `(outputs, rows)` scores."""
    if objective == "multiclass":
        return np.asarray(np.logaddexp.reduce(scores) - scores[answers.astype(np.int64), np.arange(len(answers))])
    if objective == "binary":
        return np.asarray(np.logaddexp(0, scores[0]) - answers * scores[0])
    return np.asarray(
        np.exp(scores[0]) - answers * scores[0] if objective == "poisson" else np.square(scores[0] - answers)
    )

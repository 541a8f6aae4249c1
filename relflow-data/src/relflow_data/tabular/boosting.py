"""Grows boosted trees: LightGBM's, or scikit-learn's where LightGBM cannot be used."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from relflow_data.tabular.forest import Forest

#: scikit-learn's trees tell at most so many values of a column apart.
_MAX_BINS = 255
#: The bits of a split's `decision_type` in LightGBM's model file.
_ON_LABELS, _MISSING_LEFT, _MET_MISSING = 1, 2, 8
#: Shared bins are chosen from so many values, from at least so many rows, and from at least this share of the rows.
#: Sorting all values took a quarter of the trees' time on the benchmark tasks, and gained nothing on validation.
_SAMPLE_VALUES, _SAMPLE_ROWS, _SAMPLE_SHARE = 1_500_000, 4_000, 0.2


@dataclass(frozen=True)
class Examples:
    """`matrix` is `(features, rows)`. An answer is a number, or a class's code."""

    matrix: np.ndarray
    answers: np.ndarray
    weights: np.ndarray | None = None


@dataclass(frozen=True)
class Settings:
    """How to grow trees. Their scores are a number, the log of a rate, the log odds of class 1, or each class's logit.

    Attributes:
        classes: How many there are, for "multiclass".
        labelled: The features that hold codes of labels, the commonest first.
        patience: With rows to validate on, the rounds to wait for an improvement.
        l2: The penalty on a leaf's score. Without one, a rare class's leaves overshoot.
        random_thresholds: Try one random threshold for each feature, as extremely randomised trees do.
        threads: 0 takes all cores.
    """

    objective: Literal["binary", "multiclass", "poisson", "regression"]
    classes: int = 0
    labelled: Sequence[int] = ()
    rate: float = 0.03
    rounds: int = 2_000
    patience: int = 50
    leaves: int = 15
    feature_share: float = 0.5
    row_share: float = 0.8
    bins: int = _MAX_BINS
    l2: float = 1.0
    random_thresholds: bool = False
    seed: int = 0
    threads: int = 0

    @property
    def outputs(self) -> int:
        return self.classes if self.objective == "multiclass" else 1


class _Tree(NamedTuple):
    """As in a Forest, but `subsets` has the bytes of the set itself, or None."""

    features: np.ndarray
    thresholds: np.ndarray
    missing_right: np.ndarray
    children: np.ndarray
    leaves: np.ndarray
    subsets: dict[int, bytes]


def boost(
    settings: Settings, train: Examples, validate: Examples | None = None, stop: Callable[[], bool] = lambda: False
) -> Forest:
    """With `validate`, the trees up to the round that did best on it. `stop` is asked after each round."""
    if (lightgbm := _lightgbm()) is None:
        return _with_scikit_learn(settings, train, validate, stop)

    def dataset(examples: Examples, **more: Any) -> Any:
        given = {"weight": examples.weights, "categorical_feature": list(settings.labelled), "params": options}
        return lightgbm.Dataset(examples.matrix.T, examples.answers, **given, **more)

    options = _lightgbm_options(settings)
    taught = dataset(train)
    held = None if validate is None else dataset(validate, reference=taught)
    return _with_lightgbm(lightgbm, settings, taught, held, stop)


class Binned:
    """A `(features, rows)` matrix that is sorted into bins once, for any number of fits.

    Of `settings`, what counts is `labelled`, `bins`, `seed` and `threads`. Each fit must have the same.
    """

    def __init__(self, matrix: np.ndarray, settings: Settings) -> None:
        self.matrix, self.settings = matrix, settings
        self._lightgbm = _lightgbm()
        self._whole: Any = None

    def boost(
        self,
        settings: Settings,
        answers: np.ndarray,
        weights: np.ndarray | None,
        train: np.ndarray,
        validate: np.ndarray | None,
        stop: Callable[[], bool],
    ) -> Forest:
        """As the function. `answers` and `weights` are for all rows, and `train` and `validate` ascending rows."""

        def part(rows: np.ndarray) -> Any:
            own = answers[rows], None if weights is None else weights[rows]
            return Examples(self.matrix[:, rows], *own) if self._lightgbm is None else self._subset(rows, *own)

        parts = part(train), None if validate is None else part(validate)
        if self._lightgbm is None:
            return _with_scikit_learn(settings, *parts, stop)
        return _with_lightgbm(self._lightgbm, settings, *parts, stop)

    def _subset(self, rows: np.ndarray, answers: np.ndarray, weights: np.ndarray | None) -> Any:
        if self._whole is None:
            self._whole = self._dataset()
        return self._whole.subset(rows.tolist()).construct().set_label(answers).set_weight(weights)

    def _dataset(self) -> Any:
        features, rows = self.matrix.shape
        sampled = max(_SAMPLE_VALUES // max(features, 1), _SAMPLE_ROWS, int(_SAMPLE_SHARE * rows))
        options = {
            "bin_construct_sample_cnt": sampled,
            "max_bin": self.settings.bins,
            # A tree reads few of the features, and would have to read all of a bundle.
            "enable_bundle": False,
            "is_enable_sparse": False,
        }
        options |= {name: _lightgbm_options(self.settings)[name] for name in ("seed", "num_threads", "verbosity")}
        given = {"categorical_feature": list(self.settings.labelled), "params": options}
        return self._lightgbm.Dataset(self.matrix.T, np.zeros(rows, np.float32), **given).construct()


def _lightgbm() -> Any:
    """The module, or None if it cannot be used."""
    # On macOS LightGBM needs Homebrew's libomp, which can crash beside the copy that torch brings.
    if sys.platform == "darwin":
        return None
    try:
        import lightgbm
    except (ImportError, OSError):
        return None
    return lightgbm


def _lightgbm_options(settings: Settings) -> dict[str, Any]:
    return {
        "objective": settings.objective,
        "num_class": settings.outputs,
        "learning_rate": settings.rate,
        "num_leaves": settings.leaves,
        "feature_fraction": settings.feature_share,
        "bagging_fraction": settings.row_share,
        "bagging_freq": 1,
        "max_bin": settings.bins,
        "lambda_l2": settings.l2,
        "extra_trees": settings.random_thresholds,
        "seed": settings.seed % 2**31,
        "num_threads": settings.threads,
        "deterministic": True,
        "force_col_wise": True,
        "verbosity": -1,
    }


def _with_lightgbm(lightgbm: Any, settings: Settings, train: Any, validate: Any, stop: Callable[[], bool]) -> Forest:
    """`train` and `validate`, which may be None, are LightGBM's Datasets."""
    booster = lightgbm.Booster(_lightgbm_options(settings), train)
    if validate is not None:
        booster.add_valid(validate, "validate")
    least, best = np.inf, 1
    for done in range(1, settings.rounds + 1):
        booster.update()
        loss = -done if validate is None else booster.eval_valid()[0][2]
        if loss < least:
            least, best = loss, done
        if done - best >= settings.patience or stop():
            break
    text = booster.model_to_string(num_iteration=best).partition("end of trees")[0]
    return _forest([_lightgbm_tree(each) for each in text.split("\nTree=")[1:]], settings.outputs)


def _lightgbm_tree(text: str) -> _Tree:
    lines = dict(line.split("=", 1) for line in text.splitlines()[1:] if line)

    def read(name: str, kind: type = int) -> np.ndarray:
        return np.array(lines.get(name, "").split(), kind)

    kinds, thresholds = read("decision_type"), read("threshold", float)
    ends, words = read("cat_boundaries"), read("cat_threshold").astype("<u4")
    subsets = {
        int(split): words[ends[int(thresholds[split])] : ends[int(thresholds[split]) + 1]].tobytes()
        for split in np.flatnonzero(kinds & _ON_LABELS)
    }
    # Where training had no missing value, LightGBM reads one as zero.
    missing_right = np.where(kinds & _MET_MISSING, ~kinds & _MISSING_LEFT > 0, thresholds < 0)
    children = np.stack([read("left_child"), read("right_child")])
    return _Tree(read("split_feature"), thresholds, missing_right, children, read("leaf_value", float), subsets)


def _with_scikit_learn(
    settings: Settings, train: Examples, validate: Examples | None, stop: Callable[[], bool]
) -> Forest:
    """It splits labels by how common they are, has no random thresholds, and asks `stop` only before it starts."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
    from threadpoolctl import threadpool_limits

    options: dict[str, Any] = {
        "learning_rate": settings.rate,
        "max_iter": 1 if stop() else settings.rounds,
        "max_leaf_nodes": settings.leaves,
        "max_features": settings.feature_share,
        "l2_regularization": settings.l2,
        "early_stopping": validate is not None,
        "n_iter_no_change": settings.patience,
        "random_state": settings.seed % 2**31,
    }
    if settings.objective in ("binary", "multiclass"):
        model = HistGradientBoostingClassifier(**options)
    else:
        loss = "poisson" if settings.objective == "poisson" else "squared_error"
        model = HistGradientBoostingRegressor(loss, **options)
    # Its own binning fails on a column of NaN, and is very slow with weights.
    edges = [_bin_edges(row, settings.bins) for row in train.matrix]

    def binned(examples: Examples) -> np.ndarray:
        rows = zip(edges, examples.matrix, strict=True)
        return np.array(
            [np.where(np.isnan(row) & (len(own) > 0), np.nan, own.searchsorted(row)) for own, row in rows]
        ).T

    held = {}
    if validate is not None:
        held = {"X_val": binned(validate), "y_val": validate.answers, "sample_weight_val": validate.weights}
    with threadpool_limits(settings.threads or None, "openmp"):
        model.fit(binned(train), train.answers, sample_weight=train.weights, **held)
    best = max(1, int(np.argmax(model.validation_score_))) if held else settings.rounds
    # scikit-learn has no public way to its trees.
    trees = [_scikit_learn_tree(each.nodes, edges) for round_ in model._predictors[:best] for each in round_]
    for tree, start in zip(trees, model._baseline_prediction.ravel(), strict=False):
        tree.leaves[:] += start
    return _forest(trees, settings.outputs)


def _bin_edges(row: np.ndarray, bins: int) -> np.ndarray:
    """The greatest value of each bin."""
    present = np.sort(row[~np.isnan(row)])
    distinct = np.unique(present)
    return distinct if len(distinct) < bins else np.unique(present[np.arange(1, bins) * len(present) // (bins - 1) - 1])


def _scikit_learn_tree(nodes: np.ndarray, edges: Sequence[np.ndarray]) -> _Tree:
    is_leaf = nodes["is_leaf"].astype(np.bool_)
    splits, numbers = nodes[~is_leaf], np.where(is_leaf, -np.cumsum(is_leaf, dtype=np.int64), np.cumsum(~is_leaf) - 1)
    limits = zip(splits["feature_idx"], splits["num_threshold"], strict=True)
    thresholds = np.array([np.inf if limit == np.inf else edges[feature][int(limit)] for feature, limit in limits])
    children = numbers[np.stack([splits["left"], splits["right"]])]
    return _Tree(
        splits["feature_idx"], thresholds, splits["missing_go_to_left"] == 0, children, nodes["value"][is_leaf], {}
    )


def _forest(trees: Sequence[_Tree], outputs: int) -> Forest:
    shape = max(1, *(len(tree.features) for tree in trees)), len(trees)
    features, subsets = np.zeros(shape, np.int32), np.full(shape, -1, np.int32)
    thresholds, missing_right = np.zeros(shape), np.zeros(shape, np.bool_)
    children = np.broadcast_to(np.arange(shape[0], dtype=np.int8)[:, None], (2, *shape)).copy()
    leaves, sets = np.zeros((shape[0] + 1, shape[1]), np.float32), dict[bytes, int]()
    for at, tree in enumerate(trees):
        splits = len(tree.features)
        features[:splits, at], thresholds[:splits, at] = tree.features, tree.thresholds
        missing_right[:splits, at], children[:, :splits, at] = tree.missing_right, tree.children
        leaves[: splits + 1, at] = tree.leaves
        for split, members in tree.subsets.items():
            subsets[split, at] = sets.setdefault(members, len(sets))
    width = max(map(len, sets), default=0)
    bits = np.frombuffer(b"".join(each.ljust(width, b"\0") for each in sets), np.uint8).reshape(len(sets), width)
    return Forest(outputs, features, _rounded_down(thresholds), missing_right, children, leaves, subsets, bits.copy())


def _rounded_down(thresholds: np.ndarray) -> np.ndarray:
    """Finite singles, which part all singles as the doubles do."""
    largest = float(np.finfo(np.float32).max)
    near = thresholds.clip(-largest, largest).astype(np.float32)
    return np.where((near > thresholds) & (near > -largest), np.nextafter(near, np.float32(-largest)), near)

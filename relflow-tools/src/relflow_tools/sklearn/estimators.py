"""The estimators, which infer a schema from `X` and fit a model."""

import logging
import threading
import warnings
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import assert_all_finite, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

import relflow as rf
from relflow_data.opener import open_table
from relflow_data.source import Source
from relflow_tools.infer import Proposal, infer
from relflow_tools.infer.columns import root_of
from relflow_tools.infer.proposal import SAMPLE_BYTES, SAMPLE_ROWS
from relflow_tools.infer.useless_columns import is_empty
from relflow_tools.models.outputs import options_to_rank, ranked_member
from relflow_tools.sklearn.features import Features

#: How `infer`'s reasons begin where leaving a column out loses nothing, or is what the user asked for.
_HARMLESS = ("empty", "a constant", "dropped on request", "everything in it")


class _Estimator(BaseEstimator):  # type: ignore[misc]
    model_: rf.Model

    def __init__(
        self,
        *,
        keep: Sequence[str] | bool = (),
        drop: Sequence[str] = (),
        trees: bool = True,
        d_model: int | None = None,
        n_layers: int | None = None,
        batch_size: int | None = None,
        dropout: float | None = None,
        learning_rate: float | None = None,
        weight_decay: float | None = None,
        max_epochs: int | None = None,
        patience: int | None = None,
        minutes: float | None = None,
        validate: "str | float | rf.Holdout | None" = "auto",
        fit_options: Mapping[str, Any] | None = None,
        random_state: "int | np.random.RandomState | None" = None,
        verbose: bool = False,
    ) -> None:
        """An option that is None is chosen as `relflow fit` chooses it.

        Args:
            keep: Columns to use although they look like identifiers or leaks, or True for all of them.
            drop: Columns to leave out.
            trees: Blend the network with trees, as `Model.fit_trees` does. False gives the network alone.
            d_model: As for `rf.Schema`; so are `n_layers`, `batch_size` and `dropout`.
            learning_rate: As for `Model.fit`; so are `weight_decay`, `max_epochs`, `patience` and `minutes`.
            validate: The fraction of the rows to stop early on, an `rf.Holdout`, or None to train on all.
            fit_options: Further arguments for `Model.fit`, such as `logger` and `callbacks`.
            random_state: Decides the first weights, the split and the order.
            verbose: Show the choices that are made, and the progress.
        """
        self.keep = keep
        self.drop = drop
        self.trees = trees
        self.d_model = d_model
        self.n_layers = n_layers
        self.batch_size = batch_size
        self.dropout = dropout
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.max_epochs = max_epochs
        self.patience = patience
        self.minutes = minutes
        self.validate = validate
        self.fit_options = fit_options
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:  # noqa: N803
        """Infer a schema, and train a new model. Rows of weight 0 take no part."""
        for name in [name for name in vars(self) if name.endswith("_") and not name.startswith("_")]:
            delattr(self, name)  # Or a fit that fails would leave the old model with the new classes.
        features = Features(X)
        answers, weights = self._answers(y, features.shape[0]), _weights(sample_weight, features.shape[0])
        names = features.names or [f"x{number}" for number in range(features.shape[1])]
        dropped = [self.drop] if isinstance(self.drop, str) else list(self.drop)
        holdout = self.validate.columns if isinstance(self.validate, rf.Holdout) else set()
        unread = set(names).intersection(dropped) - holdout
        numbers = features.spelled_numbers(names)
        table = features.table(names, set(names) - unread, numbers)
        if not table.num_columns:
            raise rf.DataError("drop= names every column of X. Leave one to predict from.")
        # A dropped column is no input, but it may say which rows are about one entity.
        spare = features.convertible(names, unread)
        if weights is not None and not weights.all():
            spare = {name: column.filter(pa.array(weights > 0)) for name, column in spare.items()}
            table, answers, weights = table.filter(weights > 0), answers[weights > 0], weights[weights > 0]
        if len(table) < 2:
            raise rf.DataError(f"X has {len(table)} sample(s) to learn from. Bring more rows.")
        title = getattr(y, "name", None)
        target, seed = _unused(title if isinstance(title, str) and title else "target", names), self._seed()
        keep: Any = self.keep or ()
        # Columns without names come from a transformer or a matrix, so somebody has chosen them already.
        if keep is True or features.names is None:
            held = root_of(open_table(table).sample(SAMPLE_ROWS, SAMPLE_BYTES)).children
            keep = [each.address for each in held if not is_empty(each) and each.title not in dropped]
        choices = {"keep": keep, "drop": [name for name in dropped if name not in unread]}
        with _quietly(not self.verbose):
            proposal, table, options = self._propose(table, target, answers, choices)
            _warn_of(proposal)
            declared = proposal.schema.model_dump() | self._given("d_model", "n_layers", "batch_size", "dropout")
            declared["fields"][target] |= options
            model = rf.Model(rf.Schema(**declared | {"seed": seed}))
            for name, column in spare.items():
                table = table.append_column(name, column)
            given = self._given("trees", "learning_rate", "weight_decay", "max_epochs", "patience", "minutes")
            if weights is not None:
                given["sample_weight"] = _unused("sample_weight", table.column_names)
                table = table.append_column(given["sample_weight"], pa.array(weights))
            given = {"enable_progress_bar": bool(self.verbose), **given, **(self.fit_options or {})}
            model.fit(_with_roles(table, title), self._validation(), **given)
        if features.names is not None:
            self.feature_names_in_ = np.array(names, dtype=object)
        self.n_features_in_, self._names, self._target = len(names), names, target
        self._titles, self._numbers = features.titles, numbers
        self.proposal_, self.model_ = proposal, model
        return self

    def _answers(self, y: Any, rows: int) -> NDArray[Any]:
        if y is None:
            raise rf.DataError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        try:
            if isinstance(y, list | tuple):
                pa.array(y)  # It refuses text beside numbers, all of which NumPy would turn into text.
            # NumPy keeps pandas' nullable integers and booleans as such, where scikit-learn makes floats of them.
            answers = column_or_1d(np.asarray(y), warn=True)
            assert_all_finite(answers, input_name="y")
            answers = self._coded(answers)
        except (TypeError, ValueError, pa.ArrowException) as error:
            raise rf.DataError(f"y must have one answer for each row, all of one type. {error}") from error
        if len(answers) != rows:
            raise rf.DataError(f"X has {rows:,} rows and y has {len(answers):,}. Give one answer for each row.")
        return answers

    def _coded(self, answers: NDArray[Any]) -> NDArray[Any]:
        raise NotImplementedError

    def _propose(
        self, table: pa.Table, target: str, answers: NDArray[Any], choices: dict[str, Any]
    ) -> tuple[Proposal, pa.Table, dict[str, Any]]:
        """The proposal, the table with the answers as its column `target`, and options for that field."""
        raise NotImplementedError

    def _given(self, *names: str) -> dict[str, Any]:
        # A search's grid is often NumPy's.
        values = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        return {name: value.item() if isinstance(value, np.generic) else value for name, value in values.items()}

    def _seed(self) -> int:
        if isinstance(self.random_state, Integral):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(np.iinfo(np.int32).max))

    def _validation(self) -> Any:
        if isinstance(self.validate, Real):
            return rf.Holdout(fraction=float(self.validate)).fraction
        if isinstance(self.validate, rf.Holdout | None) or (isinstance(self.validate, str) and self.validate == "auto"):
            return self.validate
        raise rf.SchemaError(f"validate={self.validate!r:.60} is not 'auto', a fraction, an rf.Holdout or None.")

    def _predicted(self, data: Any) -> pa.StructArray:
        check_is_fitted(self)
        features, fitted = Features(data), type(self).__name__
        named = hasattr(self, "feature_names_in_")
        if not (named and features.names) and features.shape[1] != self.n_features_in_:
            raise rf.DataError(
                f"X has {features.shape[1]} features, but {fitted} is expecting {self.n_features_in_} features as "
                "input. Give it the columns that it was fitted on."
            )
        if named != bool(features.names):
            message = f"X has {'no ' * named}column names, unlike {fitted}'s training data, so their order decides."
            warnings.warn(message, rf.RelflowWarning, stacklevel=3)
        names = features.names if named and features.names else self._names
        if not named and self._titles is not None and features.titles not in (None, self._titles):
            names = self._matched(features.titles or [])
        read = self.model_.schema.columns - {self._target}
        if missing := sorted(read - set(names)):
            raise rf.DataError(f"X lacks the columns {missing!s:.200}, which {fitted} was fitted on. Add them.")
        with _quietly(not self.verbose):
            return self.model_.predict(features.table(names, read, self._numbers))[self._target].combine_chunks()

    def _matched(self, titles: list[Any]) -> list[str]:
        """The model's name for each column of a frame whose own names are not text, such as years."""
        known = dict(zip(self._titles or [], self._names, strict=True))
        if set(titles) == known.keys() and len(titles) == len(known):
            return [known[title] for title in titles]
        if list(range(len(titles))) in (titles, self._titles):  # pandas numbers the columns that nobody has named.
            return self._names
        raise rf.DataError(
            f"X has the columns {titles!s:.200}, but {type(self).__name__} was fitted on {self._titles!s:.200}. "
            "Give it those, or an array in their order."
        )


class RelflowClassifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """Predicts a class from a frame, whose columns may hold lists and dicts.

    Attributes:
        classes_: The labels of `y`, sorted.
        model_: The trained `rf.Model`.
        proposal_: What `infer` made of each column.
    """

    def predict(self, X: Any) -> NDArray[Any]:  # noqa: N803
        """The likeliest class of each row."""
        best = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[best])

    def predict_proba(self, X: Any) -> NDArray[np.float64]:  # noqa: N803
        """The chance of each class, in the order of `classes_`."""
        output = self._predicted(X)
        if (member := ranked_member(output.type)) is None:
            true = np.asarray(output.field("probability"), dtype=np.float64)
            return np.column_stack([1 - true, true])
        ranked = output.field(member)
        entries, chances = ranked.flatten(), np.zeros((len(output), len(self.classes_)))
        classes = pc.index_in(entries.field("value").cast(self._labels.type), self._labels)
        chances[np.asarray(pc.list_parent_indices(ranked)), np.asarray(classes)] = entries.field("probability")
        return np.asarray(chances / chances.sum(axis=1, keepdims=True))

    def _coded(self, answers: NDArray[Any]) -> NDArray[Any]:
        if answers.dtype == object:
            labels = pa.array(answers, from_pandas=True)
            if labels.null_count:
                raise ValueError(f"Row {np.asarray(labels.is_null()).argmax():,} has none. Leave such rows out.")
        check_classification_targets(answers)
        self.classes_, codes = np.unique(answers, return_inverse=True)
        return codes

    def _propose(
        self, table: pa.Table, target: str, answers: NDArray[Any], choices: dict[str, Any]
    ) -> tuple[Proposal, pa.Table, dict[str, Any]]:
        if answers.min() == answers.max():
            only = self.classes_[answers[0]]
            raise rf.DataError(f"y has only one class to learn from, {only}. Give examples of another.")
        # The model keeps the user's labels, unless they read as something else, as dates do.
        own = pa.array(self.classes_ if self.classes_.dtype.kind in "biu" else self.classes_.astype(str))
        for labels in (own, pa.array([f"class {each}" for each in self.classes_])):
            proposal = infer(table.append_column(target, labels.take(answers).dictionary_encode()), target, **choices)
            options = options_to_rank(proposal.schema.leaf(rf.Address(target)), len(labels))
            if options or labels.to_pylist() == [False, True]:
                self._labels = labels
                return proposal, table.append_column(target, labels.take(answers)), options or {}
        raise rf.PluginError("No installed datatype gives each class a probability. Install relflow-types-builtin.")


class RelflowRegressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """Predicts a number from a frame, whose columns may hold lists and dicts.

    Attributes:
        model_: The trained `rf.Model`.
        proposal_: What `infer` made of each column.
    """

    def predict(self, X: Any) -> NDArray[np.float64]:  # noqa: N803
        """The expected value for each row."""
        return np.array(self._predicted(X).field("value"), dtype=np.float64)

    def _coded(self, answers: NDArray[Any]) -> NDArray[Any]:
        if answers.dtype.kind in "mM":
            raise TypeError("Times have no unit here. Turn them into numbers, such as days.")
        numbers = answers.astype(np.float64)
        assert_all_finite(numbers, input_name="y")
        return numbers

    def _propose(
        self, table: pa.Table, target: str, answers: NDArray[Any], choices: dict[str, Any]
    ) -> tuple[Proposal, pa.Table, dict[str, Any]]:
        if answers.min() == answers.max():
            raise rf.DataError(f"y is always {answers[0]}. Give data in which it varies.")
        # `infer` may take whole numbers for classes, and the user has said that they are a quantity.
        shown = answers if (answers % 1).any() else answers - answers.min() + 0.5
        proposal = infer(table.append_column(target, pa.array(shown)), target, **choices)
        return proposal, table.append_column(target, pa.array(answers)), {}


def _with_roles(table: pa.Table, title: Any) -> Source:
    """The rows to fit on. `title` is the name of `y`, if it has one."""
    source = open_table(table)
    if (roles := source.roles) is None:
        return source
    # Unless its name says which, `y` may come from any of the records' targets. Only keep= makes one of them an input.
    origins = tuple(name for name in roles.targets if name == title) or roles.targets
    return replace(source, stated_roles=roles.model_copy(update={"derived_from": origins, "kept": roles.targets}))


def _weights(given: Any, rows: int) -> NDArray[np.float64] | None:
    if given is None:
        return None
    try:
        weights = np.asarray(given, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise rf.DataError(f"sample_weight is not numbers ({error}). Give one for each row.") from error
    weights = np.full(rows, weights) if weights.ndim == 0 else weights
    if weights.shape != (rows,):
        raise rf.DataError(f"sample_weight has the shape {weights.shape}. Give one for each of X's {rows:,} rows.")
    for row in np.flatnonzero(~np.isfinite(weights) | (weights < 0)):
        raise rf.DataError(f"sample_weight: row {row:,} has {weights[row]}. Give finite numbers from 0 up.")
    if not weights.any():
        raise rf.DataError("Every sample_weight is zero. Give some rows a weight above it.")
    return weights


def _unused(name: str, taken: Container[str]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name


def _warn_of(proposal: Proposal) -> None:
    for address, reason in proposal.left_out.items():
        if not reason.startswith(_HARMLESS):
            remedy = "Convert it" if reason.startswith("no installed") else "Name it in keep="
            message = f"{address} is left out ({reason}). {remedy} to use it, or name it in drop= to agree."
            warnings.warn(message, rf.RelflowWarning, stacklevel=3)
    for address, remark in proposal.remarks.items():
        warnings.warn(f"{address}: {remark}", rf.RelflowWarning, stacklevel=3)


@contextmanager
def _quietly(quiet: bool) -> Iterator[None]:
    """Without relflow's notes from this thread. A change of the logger's level would reach other threads too."""
    logger, thread = logging.getLogger("relflow"), threading.get_ident()

    def shown(record: logging.LogRecord) -> bool:
        return not quiet or record.thread != thread

    logger.addFilter(shown)
    try:
        yield
    finally:
        logger.removeFilter(shown)

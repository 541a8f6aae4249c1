"""The classifier and the regressor, as scikit-learn's users call them."""

import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import relflow as rf
from relflow_data.roles import Roles
from relflow_tools import RelflowClassifier, RelflowRegressor, infer

QUICK = {"d_model": 8, "max_epochs": 1, "random_state": 0, "trees": False}
LEARNING = QUICK | {"max_epochs": 4, "learning_rate": 0.03}


def customers(count=120):
    """The answer lies only in the nested orders."""
    random = np.random.default_rng(0)
    spent = random.normal(size=count)
    rows = [
        {
            "age": float(random.normal()),
            "town": "abc"[number % 3],
            "orders": [{"total": each + random.normal(0, 0.5), "shop": "uv"[n % 2]} for n in range(1 + number % 4)],
        }
        for number, each in enumerate(spent)
    ]
    return pd.DataFrame(rows, index=np.arange(count)[::-1] * 3), spent


X, SPENT = customers()


def test_cross_validation_learns_from_a_nested_column_and_not_without_it():
    y = np.where(SPENT > 0, "yes", "no")
    scores = [
        cross_val_score(RelflowClassifier(drop=drop, **LEARNING), X, y, cv=2, scoring="roc_auc").mean()
        for drop in ([], ["orders"])
    ]
    assert scores[0] > 0.85
    assert scores[1] < 0.65


def test_a_search_over_a_pipeline_reaches_the_model_and_picks_the_rate_that_learns():
    scale = make_column_transformer((StandardScaler(), ["age"]), remainder="passthrough")
    pipeline = make_pipeline(scale.set_output(transform="pandas"), RelflowRegressor(**LEARNING))
    grid = {"relflowregressor__learning_rate": np.array([1e-6, 0.03]), "relflowregressor__d_model": np.array([12])}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(X, SPENT)
    assert search.best_params_["relflowregressor__learning_rate"] == 0.03
    assert search.best_estimator_[-1].model_.schema.d_model == 12
    assert search.best_score_ > 0.5


def test_every_kind_of_frame_gives_the_same_model_with_the_schema_that_infer_proposes():
    table = pa.Table.from_pandas(X, preserve_index=False)
    forms = [X, table, pl.from_arrow(table), pa.table(pl.from_arrow(table)), table.to_pylist()]
    fitted = [RelflowClassifier(max_epochs=1, random_state=0).fit(each, SPENT > 0) for each in forms]
    for estimator, form in zip(fitted, forms, strict=True):
        np.testing.assert_array_equal(estimator.predict_proba(form), fitted[0].predict_proba(X))
    proposed = infer(table.append_column("target", pa.array(SPENT > 0)), "target").schema
    assert fitted[0].model_.schema.model_dump() == proposed.model_dump()


def test_a_fit_prints_and_writes_nothing_and_only_the_seed_changes_it(tmp_path, monkeypatch, capfd, caplog):
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        first = RelflowRegressor(**QUICK).fit(X, SPENT)
        expected = first.predict(X)
    assert (tuple(capfd.readouterr()), caplog.messages, list(tmp_path.iterdir())) == (("", ""), [], [])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(first)).predict(X), expected)
    np.testing.assert_array_equal(clone(first).fit(X, SPENT).predict(X), expected)
    assert not np.allclose(clone(first).set_params(random_state=1, verbose=True).fit(X, SPENT).predict(X), expected)
    assert any("validation" in each for each in caplog.messages)


@pytest.mark.parametrize(
    "labels",
    [
        np.array([False, True]),
        np.array([0, 1]),
        np.array([-1.0, 1.0]),
        np.array(["no", "yes"], dtype=object),
        np.array(["2024-01-01", "2024-02-01", "2024-03-01"]),
        np.arange(12, dtype=np.int16) * 7,
    ],
    ids=str,
)
def test_each_class_keeps_its_type_and_its_own_column(labels):
    codes = np.arange(120) % len(labels)
    frame = pd.DataFrame({"clue": [f"c{code}" for code in codes]})
    estimator = RelflowClassifier(keep=True, **LEARNING | {"d_model": 16})
    chances = estimator.fit(frame, labels[codes]).predict_proba(frame)
    assert estimator.classes_.dtype == estimator.predict(frame).dtype == labels.dtype
    assert estimator.classes_.tolist() == labels.tolist()
    assert (chances.argmax(axis=1) == codes).all()
    assert chances.shape == (120, len(labels))
    assert len(labels) == 2 or (chances > 0).all()  # More than the five likeliest have a chance.
    np.testing.assert_allclose(chances.sum(axis=1), 1)


@pytest.mark.parametrize(("dtype", "kind"), [("Int64", int), ("boolean", bool), ("category", int), ("string", str)])
def test_pandas_own_types_of_label_come_back_as_they_were(dtype, kind):
    estimator = RelflowClassifier(**QUICK).fit(X[["age"]], pd.Series((SPENT > 0) * 1).astype(dtype))
    assert [type(each) for each in estimator.classes_.tolist()] == [kind, kind]


def test_the_bins_of_pandas_cut_are_labels():
    bins = pd.cut(X["age"], [-9, 0, 9])
    fitted = [RelflowRegressor(**QUICK).fit(each.to_frame(), SPENT) for each in (bins, bins.astype(str))]
    np.testing.assert_array_equal(*(each.predict(bins.to_frame()) for each in fitted))


def test_a_class_of_one_row_is_never_held_out():
    y = np.concatenate([np.arange(1, 11), np.zeros(110, dtype=int)])
    assert (RelflowClassifier(validate=0.5, **QUICK).fit(X, y).predict_proba(X) > 0).all()


def test_a_regressor_takes_a_few_whole_numbers_as_a_quantity():
    predicted = RelflowRegressor(**LEARNING).fit(X, (SPENT > 0) + 10).predict(X)
    assert abs(predicted.mean() - 10.5) < 0.2
    assert len(set(predicted)) > 100


@pytest.mark.parametrize("labels", [np.array([0, 1]), np.array(["a", "b"])], ids=str)
def test_weights_move_the_chances_to_the_weighted_rate(labels):
    codes = np.arange(120) // 3 % 2
    estimator = RelflowClassifier(validate=None, **LEARNING).fit(X[["town"]], labels[codes], 1 + 3 * codes)
    assert estimator.predict_proba(X)[:, 1].mean() == pytest.approx(0.8, abs=0.08)


def test_a_row_of_weight_zero_is_as_if_it_were_not_there():
    used = np.arange(120) % 5 > 0
    weighted = RelflowRegressor(**QUICK).fit(X, np.where(used, SPENT, 1e6), used * 1.0)
    without = RelflowRegressor(**QUICK).fit(X[used], SPENT[used], np.ones(used.sum()))
    np.testing.assert_array_equal(weighted.predict(X), without.predict(X))


def test_a_leak_or_an_identifier_is_left_out_with_a_warning_and_can_be_kept():
    frame = X[["age"]].assign(customer_id=np.arange(120), copy=2 * SPENT, blank=None)

    def columns(data=frame, **options):
        return RelflowRegressor(**QUICK, **options).fit(data, SPENT).model_.schema.columns - {"target"}

    with pytest.warns(rf.RelflowWarning, match="keep=") as caught:
        assert columns() == {"age"}
    assert [str(each.message).split()[0] for each in caught] == ["/customer_id", "/copy"]
    with warnings.catch_warnings():
        warnings.simplefilter("error", rf.RelflowWarning)
        assert columns(keep=["copy"], drop=["customer_id"]) == {"age", "copy"}
        assert columns(keep=True) == {"age", "copy", "customer_id"}
        assert columns(frame.to_numpy()) == {"x0", "x1", "x2"}


def test_columns_go_by_name_and_one_that_is_not_read_may_hold_anything():
    frame = X.assign(target=X["age"] ** 2, junk=[object()] * 120)
    estimator = RelflowRegressor(drop=["junk"], **QUICK).fit(frame, SPENT)
    assert "target" in estimator.model_.input_schema().names
    np.testing.assert_array_equal(estimator.predict(frame.iloc[:, ::-1]), estimator.predict(frame))
    assert np.isfinite(estimator.predict(frame[:2].assign(orders=[[], None], town=None))).all()
    with pytest.raises(rf.DataError, match=r"lacks the columns \['town'\]"):
        estimator.predict(frame.drop(columns="town"))
    with pytest.warns(rf.RelflowWarning, match="order decides"):
        np.testing.assert_array_equal(estimator.predict(frame.to_numpy()), estimator.predict(frame))


def test_records_from_nest_keep_their_keys_out_and_are_held_out_by_them(caplog):
    table = pa.table({"who": np.arange(120) // 4, "age": X["age"].to_numpy()})
    table = table.replace_schema_metadata(Roles(keys=("who",), targets=("y",)).attached(table.schema).metadata)
    with pytest.warns(rf.RelflowWarning, match="/who is left out"):
        RelflowClassifier(verbose=True, **QUICK).fit(table, SPENT > 0)
    assert any("values of 'who'" in each for each in caplog.messages)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"y": ["a", None] * 60}, "Row 1 has none"),
        ({"y": pd.Series(["a", None] * 60, dtype="string")}, "one answer for each row"),
        ({"y": pl.Series(["a", None] * 60)}, "Row 1 has none"),
        ({"y": ["a", 1] * 60}, "all of one type"),
        ({"y": [0, 1]}, "120 rows and y has 2"),
        ({"y": [1] * 120}, "only one class"),
        ({"sample_weight": [1, -1] * 60}, "row 1 has -1"),
        ({"X": X[["age", "age"]]}, "several columns called 'age'"),
        ({"X": X.assign(age=[1, "a"] * 60)}, "'age' of X does not convert"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_model(given, message):
    estimator = RelflowClassifier(**QUICK)
    with pytest.raises(rf.DataError, match=message):
        estimator.fit(**{"X": X, "y": SPENT > 0} | given)
    with pytest.raises(NotFittedError):
        estimator.predict(X)


def test_columns_that_are_named_by_numbers_are_found_by_name():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)), columns=[2021, 2022, 2023])
    regressor = RelflowRegressor(d_model=8, max_epochs=1).fit(frame, frame[2021])
    assert np.array_equal(regressor.predict(frame[[2023, 2021, 2022]]), regressor.predict(frame.to_numpy()))
    with pytest.raises(rf.DataError, match="was fitted on"):
        regressor.predict(frame.rename(columns={2021: 2024}))


def test_numbers_in_an_array_of_text_are_numbers_and_codes_are_text():
    size = np.random.default_rng(0).normal(size=40)
    array = np.column_stack([np.where(size > 1, np.nan, size), ["007", "012"] * 20])
    regressor = RelflowRegressor(d_model=8, max_epochs=1).fit(array, size)
    assert regressor.model_.input_schema().types == [pa.float64(), pa.string()]
    assert np.isfinite(regressor.predict(array)).all()


def test_a_dropped_id_still_keeps_its_rows_together(caplog):
    random = np.random.default_rng(0)
    who = np.arange(60).repeat(4)
    frame = pd.DataFrame({"who": who, "x": random.normal(size=240)})
    with caplog.at_level("INFO", "relflow"):
        RelflowRegressor(drop=["who"], d_model=8, max_epochs=1, verbose=True).fit(frame, random.normal(size=60)[who])
    assert "the rows of each 'who'" in caplog.text

"""Validation that shares no entity with training, or comes after it; and weights that reach the loss."""

import datetime

import numpy as np
import pyarrow as pa
import pytest

import relflow as rf
from tests.runtime.records import fitted

RANDOM = np.random.default_rng(0)
DAYS = RANDOM.integers(0, 20, 400)
TABLE = pa.table({"who": [f"c{n}" for n in RANDOM.integers(0, 60, 400)], "day": DAYS, "y": RANDOM.random(400) < 0.5})


def declared():
    return rf.Model.xs(d_model=16, who=rf.Category, y=rf.Boolean(mask=True))


def sides(table, holdout, **options):
    data = rf.ArrowDataModule(declared(), table, holdout, **options)
    loaders = data.train_dataloader(), data.val_dataloader()
    train, validate = (np.concatenate([batch.rows for batch in loader]) for loader in loaders)
    assert sorted([*train, *validate]) == list(range(len(table)))
    return table.take(train), table.take(validate)


def test_held_entities_are_disjoint_and_follow_the_seed_not_the_order():
    def held(table, seed):
        train, validate = sides(table, rf.Holdout(by="who", fraction=0.25), seed=seed)
        assert not set(train["who"].to_pylist()) & set(validate["who"].to_pylist())
        assert 90 <= len(validate) <= 110
        return set(validate["who"].to_pylist())

    assert held(TABLE, 0) == held(TABLE.sort_by("day"), 0) != held(TABLE, 1)


DATES = [datetime.date(2011, 1, 25) + datetime.timedelta(int(day)) for day in DAYS]
TIMES = {
    "number": DAYS,
    "date": DATES,
    "text": [str(date) for date in DATES],
    "zoned text": [f"{date}T00:00:00+02:00" for date in DATES],
    "dictionary": pa.array(DATES).dictionary_encode(),
}


@pytest.mark.parametrize("kind", TIMES)
def test_held_rows_are_all_later_than_training_rows(kind):
    train, validate = sides(TABLE.append_column("at", [TIMES[kind]]), rf.Holdout(time="at"))
    assert max(train["day"].to_pylist()) == 17
    assert set(validate["day"].to_pylist()) == {18, 19}


def test_held_entities_teach_no_labels():
    model = fitted(declared(), TABLE, rf.Holdout(by="who"), max_epochs=1)
    assert set(rf.Category.vocabulary(model, "/who")) == set(sides(TABLE, rf.Holdout(by="who"))[0]["who"].to_pylist())


@pytest.mark.parametrize(
    ("options", "column", "message"),
    [
        ({"by": "whom"}, DAYS, "no column 'whom'. The closest name is 'who'"),
        ({"by": "c"}, [1] * 400, "every row has the same 'c'"),
        ({"time": "c"}, [1.0, 2.0, float("nan"), None] * 100, "row 2 has no 'c'"),
        ({"time": "c"}, ["31/01/2011", "01/02/2011"] * 200, "does not sort as time"),
        ({"by": "c"}, [[1], [2]] * 200, "single values"),
        ({"by": "c", "time": "c"}, DAYS, "not both"),
        ({"fraction": 1}, DAYS, "fraction=1 is not valid"),
    ],
)
def test_a_holdout_that_cannot_be_made_says_why(options, column, message):
    with pytest.raises(rf.RelflowError, match=message):
        sides(TABLE.append_column("c", [column]), rf.Holdout(**options))


def test_sample_weights_move_the_prediction_to_the_weighted_rate():
    data = pa.table({"who": ["a"] * 400, "y": [True, False] * 200, "w": [3000, 1000] * 200})
    model = fitted(declared(), data, None, sample_weight="w", max_epochs=20)
    assert model.predict(data[:1])["y"][0]["probability"].as_py() == pytest.approx(0.75, abs=0.03)
    assert model.evaluate(data, sample_weight="w")["/y"]["base_rate"] == pytest.approx(0.75)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1.0] * 399 + [-1.0], "Row 399 has -1.0 in 'w'"),
        ([1.0, None] * 200, "Row 1 has None"),
        ([1.0, float("inf")] * 200, "Row 1 has inf"),
        (["1"] * 400, "Cast them to numbers"),
        ([0] * 400, "Every training row has 0"),
    ],
)
def test_unusable_weights_are_refused_before_the_first_step(weights, message):
    model = declared()
    with pytest.raises(rf.DataError, match=message):
        fitted(model, TABLE.append_column("w", [weights]), None, sample_weight="w")
    assert not rf.Category.vocabulary(model, "/who")

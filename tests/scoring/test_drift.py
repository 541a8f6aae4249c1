"""The scorer warns of the drift that the model warns of, in the same words."""

import warnings

import numpy as np
import pyarrow as pa
import pytest

import relflow as rf
from relflow_scoring import DriftWarning, Scorer
from tests.scoring.agreement import taught


def shoppers(count, price=lambda price: price, age=lambda age: age, **same):
    random = np.random.default_rng(count)
    return [
        {
            "age": age(int(random.integers(20, 60))),
            "town": "ab"[at % 2],
            "lines": [{"price": price(random.lognormal(2)), "hide": hide} for hide in (False, False, True)],
            "stays": at % 3 == 0,
        }
        | same
        for at in range(count)
    ]


@pytest.fixture(scope="module")
def pair():
    lines = rf.Branch(length=3, price=rf.Number(mask=rf.Mask(query="hide")))
    model = rf.Model.xs(d_model=8, age=rf.Number, town=rf.Category, lines=lines, stays=rf.Boolean(mask=True))
    model.fit(shoppers(100), None, max_epochs=1, enable_progress_bar=False)
    return model, Scorer.load(model.to_onnx())


def warned(predict, data, category, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        predict(data, **options)
    return sorted(str(each.message) for each in caught if each.category is category)


CASES = {
    "as in training": (shoppers(60), []),
    "cents": (shoppers(60, price=lambda price: 100 * price), ["/lines/price"]),
    "too few to tell": (shoppers(19, price=lambda price: 100 * price), []),
    "out of range": (shoppers(60, age=lambda age: age + 35), ["/age"]),
    "lost in a join": (shoppers(60, town=None, lines=None, age=lambda age: np.nan), ["/age", "/lines", "/town"]),
    "new towns": (shoppers(60, town="c"), ["/town"]),
    "no answers": (shoppers(60, stays=None), []),
}


@pytest.mark.parametrize(("rows", "fields"), CASES.values(), ids=CASES)
def test_the_scorer_warns_as_the_model_does(pair, rows, fields):
    model, scorer = pair
    expected = warned(model.predict, rows, rf.RelflowWarning)
    assert [message.split(":")[0] for message in expected] == fields
    assert warned(scorer.predict, rows, DriftWarning) == expected
    assert warned(scorer.predict, pa.Table.from_pylist(rows), DriftWarning) == expected
    assert warned(scorer.predict, rows, DriftWarning, warn=False) == []


def test_a_long_table_is_sampled_from_end_to_end(pair):
    usual, cents = (pa.Table.from_pylist(shoppers(500, age=lambda age, by=by: age * by)) for by in (1, 100))
    with pytest.warns(DriftWarning, match="/age: its typical size") as caught:
        pair[1].predict(pa.concat_tables([usual] * 9 + [cents] * 31))
    assert caught[0].filename == __file__


def test_a_few_numbers_of_a_long_table_prove_nothing():
    rows = [{"returns": [{"sum": 5.0 + n % 9}], "y": n % 2 == 0} for n in range(200)]
    model = taught(rows, returns=rf.Branch(length=2, sum=rf.Number), y=rf.Boolean(mask=True))
    scorer = Scorer.load(model.to_onnx())
    # The sample has one of these 24 numbers.
    rare = pa.Table.from_pylist([{"returns": [{"sum": 900.0}]}] * 24 + [{"returns": []}] * 100_000)
    assert warned(scorer.predict, rare, DriftWarning) == []

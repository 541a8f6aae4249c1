"""How often the bootstrap calls a model ahead or behind, on simulated scores."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from relflow_tools.rivals import results
from relflow_tools.rivals.questions import Quantity, YesOrNo
from relflow_tools.rivals.results import Entities, Scorecard

TRIALS = 150


@pytest.fixture(autouse=True)
def fewer_draws(monkeypatch):
    monkeypatch.setattr(results, "_BOOTSTRAP_DRAWS", 400)


def outcomes(question, sizes, *, noise=(1, 1), named=True):
    """Each contestant sees the truth through its own noise, most of which an entity's rows share."""
    who, found = np.repeat(np.arange(len(sizes)), sizes), Counter()
    entities = Entities.of(pa.table({"who": who}), ["who"] if named else [])
    for trial in range(TRIALS):
        random = np.random.default_rng(trial)
        hidden, *errors = random.normal(size=(3, len(sizes)))[:, who] + 0.3 * random.normal(size=(3, len(who)))
        guesses = [hidden + size * error for size, error in zip(noise, errors, strict=True)]
        truth = hidden
        if isinstance(question, YesOrNo):
            truth, guesses = hidden > 0, [1 / (1 + np.exp(-each)) for each in guesses]
        model, rival = (question.scores(pa.array(truth), each) for each in guesses)
        card = Scorecard("/y", question.metric, np.arange(len(who)), model, {"rival": rival})
        found[card.contest(np.ones(len(who), bool), entities, trial).standings[0].outcome] += 1
    return found


@pytest.mark.parametrize("question", [YesOrNo(), Quantity()], ids=["log loss", "rmse"])
@pytest.mark.parametrize(
    "sizes",
    [[1] * 200, [10] * 60, [10] * 12, [300, 100, *[3] * 40], [5] * 3],
    ids=["records", "entities", "few entities", "one huge entity", "three entities"],
)
def test_equal_model_is_called_ahead_or_behind_in_at_most_a_tenth_of_trials(question, sizes):
    assert outcomes(question, sizes)["level"] >= 0.9 * TRIALS


def test_drawing_records_of_the_same_entities_would_call_it_far_more_often():
    assert outcomes(YesOrNo(), [10] * 30, named=False)["level"] < 0.7 * TRIALS


@pytest.mark.parametrize(("noise", "outcome"), [((0.5, 1.5), "ahead"), ((1.5, 0.5), "behind")])
def test_clearly_better_model_is_ahead_and_a_worse_one_behind(noise, outcome):
    assert outcomes(YesOrNo(), [3] * 200, noise=noise)[outcome] >= 0.9 * TRIALS


def test_entities_are_named_by_as_few_keys_as_give_enough():
    rows = np.arange(200)
    table = pa.table({"customer": rows // 4, "product": rows % 4, "region": rows % 2})
    assert Entities.of(table, ["customer", "product"]).columns == ("customer",)
    both = Entities.of(table, ["region", "customer"])
    assert (both.columns, len(set(both.codes))) == (("region", "customer"), 100)

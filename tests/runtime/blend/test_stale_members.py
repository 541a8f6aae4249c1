"""A model never predicts with members that no longer suit it, and keeps those that do."""

import copy

import pytest

import relflow as rf
from tests.core.masking.models import close
from tests.runtime.blend.shoppers import TEST, TRAIN, of_three_targets, written
from tests.runtime.records import fitted, predicted


@pytest.fixture
def model():
    return copy.deepcopy(of_three_targets())


HARMFUL = {
    "fit": lambda model: fitted(model, TRAIN, max_steps=1),
    "own loop": lambda model: model.encode(TRAIN[:4], "train"),
    "reset input": lambda model: model.reset("/town"),
    "reset target": lambda model: model.reset("/tier"),
    "delete": lambda model: model.delete("/orders/sku"),
    "deactivate": lambda model: model.update("/age", active=False),
    "hide": lambda model: model.update("/age", mask=True),
    "shorten": lambda model: model.update("/orders", length=2),
}
HARMLESS = {
    "freeze": lambda model: model.freeze(),
    "describe": lambda model: model.update("/age", description="In years."),
    "batch": lambda model: model.update("/", batch_size=7),
    "rank": lambda model: model.update("/tier", topk=2),
    "embed": lambda model: model.update("/", embed=True),
    "extend": lambda model: model.extend("/orders", late=rf.Boolean),
}


@pytest.mark.parametrize("change", HARMFUL)
def test_a_change_to_what_the_members_rest_on_drops_them(model, change):
    HARMFUL[change](model)
    assert model.members == {}
    assert "is a blend" not in str(model)


@pytest.mark.parametrize("change", HARMLESS)
def test_a_harmless_change_keeps_them_and_every_prediction(model, change, tmp_path):
    expected = close(predicted(model, TEST).tolist())
    HARMLESS[change](model)
    rows = [row | {"orders": [each | {"late": True} for each in row["orders"]]} for row in TEST]
    model.save(tmp_path / "m")
    assert model.members == of_three_targets().members
    assert predicted(model, rows).tolist() == expected
    assert predicted(rf.Model.load(tmp_path / "m"), rows).tolist() == expected


def test_an_override_gives_them_back_unless_the_network_trained_in_it(model):
    with model.override("/age", active=False):
        assert model.members == {}
    assert written(model) == written(of_three_targets())
    with model.override("/age", active=False):
        fitted(model, TRAIN, max_steps=1)
    assert model.members == {}

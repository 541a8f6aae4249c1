"""No field shows what another must predict."""

import pytest

import relflow as rf

ROWS = [
    {"y": n % 2 == 0, "held": n % 3 == 0, "s": {"v": n}, "tags": ["a"] * (n % 3), "items": [{"v": n, "held": True}]}
    for n in range(20)
]
Y, HELD = rf.Boolean(mask=True), rf.Mask(query="held", reconstruct=True)
DRAWN = rf.Mask(rate=0.5, reconstruct=True)
LEAKS = {
    "query": {"y": Y, "other": rf.Boolean(query="y")},
    "sometimes hidden": {"y": Y, "other": rf.Boolean(query="y", mask=0.5)},
    "other draws": {"y": rf.Boolean(mask=DRAWN), "other": rf.Boolean(query="y", mask=DRAWN)},
    "group": {"y": Y, "other": rf.Branch(query=(), y=rf.Boolean)},
    "struct": {"s": rf.Branch(mask=True, v=rf.Number), "other": rf.Number(query=("s", "v"))},
    "plain values": {"tags": rf.Set(mask=True), "other": rf.Branch(query="tags", length=3, t=rf.Category(query=()))},
    "list's length": {
        "tags": rf.Set(mask=True),
        "other": rf.Branch(query="tags", length=3, t=rf.Category(query=(), mask=True)),
    },
    "second list": {
        "items": rf.Branch(length=2, v=rf.Number(mask=True)),
        "other": rf.Branch(query="items", length=2, v=rf.Number),
    },
    "mask's query": {"y": Y, "other": rf.Boolean(query="held", mask=rf.Mask(query="y"))},
}
SOUND = {
    "two targets": {"held": rf.Boolean, "y": Y, "other": rf.Category(query="y", mask=True)},
    "one query": {"y": rf.Boolean(mask=HELD), "other": rf.Category(query="y", mask=rf.Mask(query="held"))},
    "one item": {"items": rf.Branch(length=2, mask=DRAWN, v=rf.Number, other=rf.Category(query="v"))},
    "inactive": {"held": rf.Boolean, "y": Y, "other": rf.Boolean(query="y", active=False)},
}


@pytest.mark.parametrize("way", LEAKS)
def test_a_second_way_to_the_target_is_refused(way):
    with pytest.raises(rf.SchemaError, match=r"^/other.* the target /"):
        rf.Model.xs(d_model=8, **LEAKS[way]).fit(ROWS)


@pytest.mark.parametrize("way", SOUND)
def test_a_second_field_that_is_hidden_too_may_train(way):
    assert len(rf.ArrowDataModule(rf.Model.xs(d_model=8, **SOUND[way]), ROWS).train_dataloader()) == 1


@pytest.mark.filterwarnings("ignore:.*never fitted")
def test_a_model_that_was_saved_with_a_leak_still_predicts(tmp_path):
    model = rf.Model.xs(d_model=8, **LEAKS["query"])
    model.save(tmp_path / "m")
    assert rf.Model.load(tmp_path / "m").predict(ROWS).equals(model.predict(ROWS))

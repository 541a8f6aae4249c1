"""Which positions each kind of mask selects, in each stage."""

import pyarrow as pa
import pytest
import torch

import relflow as rf

VALUED, NULL, MASKED = rf.Tokens.valued, rf.Tokens.null, rf.Tokens.masked
MANY = pa.table({"x": [1.0] * 4000, "y": [2.0] * 4000, "even": [True, False] * 2000})


def share(flags):
    return flags.float().mean().item()


@pytest.mark.parametrize(
    ("mask", "strata", "hidden", "trainable"),
    [
        (0.3, "train", 0.3, 0),
        (0.3, "validate", 0, 0),
        (0.3, "test", 0, 0),
        (0.3, "predict", 0, 0),
        (rf.Mask(rate=0.3, reconstruct=True), "train", 0.3, 0.3),
        (rf.Mask(rate=0.3, reconstruct=True), "validate", 0.3, 0.3),
        (rf.Mask(rate=0.3, reconstruct=True), "test", 0.3, 0.3),
        (rf.Mask(rate=0.3, reconstruct=True), "predict", 0, 0),
        (True, "validate", 1, 1),
        (True, "predict", 1, 0),
        *[(rf.Mask(query="even"), strata, 0.5, 0) for strata in rf.Strata],
        (rf.Mask(query="even", rate=0.5), "train", 0.25, 0),
        ([0.5, 0.5], "train", 0.75, 0),
        ([0.5, rf.Mask(query="even", reconstruct=True)], "train", 0.75, 0.5),
    ],
)
def test_a_mask_selects_its_share_in_each_stage(mask, strata, hidden, trainable):
    field = rf.Model.xs(x=rf.Number(mask=mask)).encode(MANY, strata=strata)["/x"]
    assert share(field.inferred) == pytest.approx(hidden, rel=0.1)
    assert share(field.trainable) == pytest.approx(trainable, rel=0.1)
    assert torch.equal(field.state == MASKED, field.inferred)


def test_a_draw_is_fixed_in_validation_and_fresh_in_training():
    model = rf.Model.xs(x=rf.Number(mask=rf.Mask(rate=0.5, reconstruct=True)))
    draws = [model.encode(MANY, strata=strata)["/x"].inferred for strata in ("validate", "train") * 2]
    assert torch.equal(draws[0], draws[2])
    assert share(draws[1] == draws[3]) == pytest.approx(0.5, abs=0.05)


def test_leaves_draw_apart_and_a_branch_draws_once_for_all_in_an_item():
    inner = rf.Branch(length=2, z=rf.Number(query=()))
    items = rf.Branch(length=4, mask=0.5, x=rf.Number, y=rf.Number, inner=inner)
    model = rf.Model.xs(x=rf.Number(mask=0.5), y=rf.Number(mask=0.5), items=items)
    batch = model.encode([{"x": 1, "y": 2, "items": [{"x": 1, "y": 2, "inner": [3, 4]}] * 2}] * 1000, strata="train")
    assert share(batch["/x"].inferred == batch["/y"].inferred) == pytest.approx(0.5, abs=0.06)
    chosen = batch["/items/x"].inferred
    assert share(chosen[::2] == chosen[1::2]) == pytest.approx(0.5, abs=0.06)
    assert torch.equal(batch["/items/y"].inferred, chosen)
    assert torch.equal(batch["/items/inner/z"].inferred, chosen.repeat_interleave(2))


def test_input_and_target_are_separate_projections():
    model = rf.Model.xs(x=rf.Number(mask=[rf.Mask(query="ask", reconstruct=True), rf.Mask(query="drop", skip=True)]))
    columns = {"x": [1, None, 3, None, 5], "ask": [False, None, True, True, False], "drop": [False] * 4 + [True]}
    field = model.encode(pa.table(columns), strata="test")["/x"]
    assert field.state.tolist() == [VALUED, NULL, MASKED, MASKED, MASKED]
    assert field.content.tolist() == [1, 0, 0, 0, 0]
    assert field.targets["state"][2:4].tolist() == [VALUED, NULL]
    assert field.targets["content"].tolist() == [0, 0, 3, 0, 0]
    assert field.present.tolist() == [True, True, True, True, False]
    assert field.trainable.tolist() == [False, False, True, True, False]
    assert field.inferred.tolist() == [False, False, True, True, True]


def test_targets_at_any_depth_may_be_absent_at_prediction_only():
    model = rf.Model.xs(
        y=rf.Boolean(mask=True),
        outcome=rf.Branch(mask=True, spend=rf.Number),
        items=rf.Branch(length=2, x=rf.Number, y=rf.Number(mask=True)),
    )
    bare = [{"items": [{"x": 1}]}]
    full = [{"y": True, "outcome": {"spend": 3}, "items": [{"x": 1, "y": 2}]}]
    assert model.predict(bare).equals(model.predict(full))
    with pytest.raises(rf.DataError, match="/y: the data has no column 'y'"):
        model.evaluate([{**bare[0], "outcome": {"spend": 3}}])
    with pytest.raises(rf.DataError, match="/outcome: the data has no column 'outcome'"):
        model.evaluate([{**bare[0], "y": True}])


def test_a_target_that_a_query_hides_everywhere_may_be_absent_beside_an_empty_batch():
    model = rf.Model.xs(batch_size=1, items=rf.Branch(length=2, y=rf.Number(mask=rf.Mask(query="q", reconstruct=True))))
    output = model.predict([{"items": [{"q": True}]}, {"items": []}])["items"].to_pylist()
    assert [len(items) for items in output] == [1, 0]
    with pytest.raises(rf.DataError, match="/items/y: the data has no key 'y'"):
        model.predict([{"items": [{"q": False}]}])


@pytest.mark.parametrize(
    ("query", "message"), [("evn", "no column 'evn'.*'even'"), ("y", "'y' has the type double"), ((), "Cast it")]
)
def test_a_query_that_names_no_boolean_is_refused(query, message):
    with pytest.raises(rf.DataError, match=f"/x: .*{message}"):
        rf.Model.xs(x=rf.Number(mask=rf.Mask(query=query))).encode(MANY)


def test_a_removed_item_is_no_target_and_teaches_nothing():
    items = rf.Branch(length=4, mask=rf.Mask(query="void", skip=True), x=rf.Number, y=rf.Category(mask=True))
    model = rf.Model.xs(items=items)
    rows = [{"items": [{"x": 1.0, "y": "real", "void": False}, {"x": float("inf"), "y": "junk", "void": True}]}] * 5
    model.encode(rows, strata="train")
    assert rf.Category.counts(model, "/items/y") == {"real": 5}
    assert model.evaluate(rows)["/items/y"]["count"] == 5


def test_a_hidden_item_hides_how_long_its_lists_are():
    model = rf.Model.xs(future=rf.Branch(mask=True, spend=rf.Number, lines=rf.Branch(length=9, x=rf.Number(query=()))))
    short, long = model.predict([{"future": {"lines": [1] * size}} for size in (1, 3)])["future"].to_pylist()
    assert short["spend"]["value"] == pytest.approx(long["spend"]["value"], abs=1e-7)

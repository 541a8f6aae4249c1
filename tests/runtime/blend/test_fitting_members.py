"""What the members learn from, and when a target goes without them."""

import copy
import logging

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import relflow as rf
from relflow_runtime.blend import examples
from relflow_runtime.training import weighing
from tests.core.masking.models import close
from tests.runtime.blend.shoppers import (
    TEST,
    TRAIN,
    VALIDATE,
    blended,
    declared,
    few_rounds,
    of_three_targets,
    written,
)
from tests.runtime.records import differing, fitted, predicted, snapshot


@pytest.fixture(autouse=True)
def _notes(caplog):
    caplog.set_level(logging.INFO, "relflow")


def test_targets_of_each_task_with_null_answers_beat_their_network():
    model = of_three_targets()
    alone = copy.deepcopy(model)
    alone.blend.members = None
    scores, own, held_out = model.evaluate(TEST), alone.evaluate(TEST), alone.evaluate(VALIDATE)
    assert set(model.members) == {"/churns", "/tier", "/next/spend"}
    for address, members in model.members.items():
        assert scores[address]["loss"] < 0.8 * own[address]["loss"]
        assert members["network"]["loss"] == close(held_out[address]["loss"])
        assert sum(members["weights"].values()) == close(1.0)
        assert f"{address} is a blend" in str(model)
    assert model.baseline(TEST) == alone.baseline(TEST)


def test_the_validation_that_is_kept_is_from_before_the_members_learned_its_rows():
    model = of_three_targets()
    seen = model.evaluate(VALIDATE)
    assert all(own["refitted"] and seen[at]["loss"] < own["blend"]["loss"] for at, own in model.members.items())


def test_a_prediction_depends_on_neither_the_other_rows_nor_its_own_answer():
    model, rows = of_three_targets(), TEST[:6]
    expected = close(written(model, rows))
    assert [written(model, [row])[0] for row in rows] == expected
    assert written(model, [row | {"churns": True, "tier": "top", "next": {"spend": 9.0}} for row in rows]) == expected
    assert written(model, [{name: row[name] for name in ("age", "town", "orders")} for row in rows]) == expected


def test_values_that_a_mask_hides_do_not_reach_the_members():
    hidden = rf.Mask(query="secret")
    orders = rf.Branch(length=4, price=rf.Number(mask=hidden), sku=rf.Category(mask=hidden), tags=rf.Set(mask=hidden))

    def shown(rows, **changed):
        def item(at, each):
            return each | {"secret": at == 0} | (changed if at == 0 else {})

        return [row | {"orders": [item(at, each) for at, each in enumerate(row["orders"])]} for row in rows]

    model = declared(orders=orders, next=rf.Branch(spend=rf.Number(mask=True)))
    blended(model, shown(TRAIN), shown(VALIDATE))
    assert list(model.members) == ["/next/spend"]
    assert written(model, shown(TEST, price=50.0, sku="s1", tags=["b"])) == close(written(model, shown(TEST)))


def test_fit_trees_after_fit_is_a_fit_with_trees_and_workers_change_nothing():
    model = fitted(declared(), TRAIN, VALIDATE)
    summary = model.training_summary["/churns/probability"]
    with few_rounds():
        model.fit_trees(TRAIN, VALIDATE)
    together = blended(num_workers=1)
    assert model.members
    assert differing(snapshot(model), snapshot(together)) == []
    assert summary != model.training_summary["/churns/probability"] == together.training_summary["/churns/probability"]


def test_ranks_hand_back_a_network_that_gets_members_and_never_keeps_the_old_ones():
    model = blended(devices=2)
    assert model.evaluate(TEST)["/churns"]["auc"] > 0.9
    assert model.members
    with model.override("/", dropout=0.1):
        fitted(model, TRAIN, devices=2)
    assert model.members == {}


def test_sample_weights_decide_what_the_members_learn_and_their_scale_does_not():
    def chances(scale, true):
        # Each record comes with both answers, so only the weights say which is right.
        train, validate = (
            [
                row | {"churns": yes, "w": scale * (9.0 if (yes == (row["age"] > 0)) == true else 1.0)}
                for row in rows
                for yes in (False, True)
            ]
            for rows in (TRAIN[:128], VALIDATE)
        )
        model = blended(None, train, validate, sample_weight="w")
        assert model.members["/churns"]["weights"]["network"] < 0.5
        return predicted(model, TEST)

    older, plain = np.array([row["age"] > 0 for row in TEST]), chances(1, True)
    assert plain[older].mean() > 0.75 > 0.25 > chances(1, False)[older].mean()
    np.testing.assert_allclose(chances(2.0**-20, True), plain, atol=1e-5)


def test_the_members_read_rows_as_the_steps_leave_them():
    @rf.preprocess
    def aged(table):
        return table.append_column("age", pc.negate(table["youth"]))

    def raw(rows):
        return [{"youth": -row["age"]} | {name: row[name] for name in row if name != "age"} for row in rows]

    model = blended(None, raw(TRAIN), raw(VALIDATE), preprocess=aged)
    assert model.members
    assert written(model, raw(TEST), preprocess=aged) == close(written(blended()))


def test_streamed_rows_past_the_budget_are_sampled_from_end_to_end(tmp_path, monkeypatch, caplog):
    ages = np.linspace(-2, 2, 3_000)
    pq.write_table(pa.table({"age": ages, "y": np.abs(ages)}), tmp_path / "sorted.parquet", row_group_size=500)
    monkeypatch.setattr(examples, "MEMORY_BUDGET", 50_000)
    validate = pa.table({"age": ages[::100], "y": np.abs(ages[::100])})
    model = rf.Model.xs(d_model=8, age=rf.Number, y=rf.Number(mask=True))
    blended(model, tmp_path / "sorted.parquet", validate, buffer_mb=0.01, max_steps=1)
    assert "of the 3,000 rows to train on" in caplog.text
    assert model.members["/y"]["blend"]["rmse"] < 0.1


@pytest.mark.parametrize("options", [{}, {"features": "numbers"}], ids=["unread", "read"])
def test_a_plugins_input_that_is_not_packed_is_read_if_it_offers_features(options, scalar):
    request = scalar(**options).components["Request"]
    model = blended(declared(age=request, orders=rf.Branch(length=4, price=request), churns=rf.Boolean(mask=True)))
    assert (model.members.get("/churns", {"blend": {"auc": 0}})["blend"]["auc"] > 0.9) == bool(options)


def test_a_wide_table_with_deep_lists_is_learned():
    def rows(count, seed):
        random = np.random.default_rng(seed)
        for columns, deep in zip(random.normal(size=(count, 100)).tolist(), random.normal(size=count), strict=True):
            nested = [{"b": {"c": [{"d": [{"x": deep}]}, {"d": []}]}}, {"b": None}]
            yield {f"n{at}": each for at, each in enumerate(columns)} | {"a": nested, "y": deep + columns[-1]}

    lists = rf.Branch(length=2, b=rf.Branch(c=rf.Branch(length=2, d=rf.Branch(length=2, x=rf.Number))))
    model = rf.Model.xs(d_model=8, **{f"n{at}": rf.Number for at in range(100)}, a=lists, y=rf.Number(mask=True))
    blended(model, list(rows(300, 0)), list(rows(60, 1)), max_steps=1)
    assert model.members["/y"]["blend"]["rmse"] < 0.9  # Either input alone leaves 1.


@pytest.mark.parametrize(
    ("fields", "options", "reason"),
    [
        ({"y": rf.Set(mask=True)}, {}, "trees have no way to learn this set"),
        ({"label": rf.Category(mask=True)}, {}, "it has over 50 classes"),
        ({"orders": rf.Branch(length=4, price=rf.Number(mask=True))}, {}, "it is in a list"),
        ({}, {"train": TRAIN[:60]}, "trees need 100 answers"),
        ({}, {"train": TRAIN[:101]}, "trees need 100 answers"),
        ({}, {"validate": None}, "trees need rows to validate on"),
        ({}, {"minutes": 1e-4}, "no time is left"),
    ],
)
def test_a_fit_says_why_a_target_keeps_the_network_alone(fields, options, reason, caplog):
    train = [row | {"y": ["a"], "label": f"c{at % 60}"} for at, row in enumerate(TRAIN)]
    model = blended(declared(**fields), **{"train": train, "validate": train[:30], "max_steps": 1} | options)
    assert model.members == {}
    assert f"alone, since {reason}" in caplog.text


def test_a_network_that_wins_all_the_weight_keeps_no_members(monkeypatch, caplog):
    monkeypatch.setattr(weighing, "best_weights", lambda task, scores, *_: np.eye(len(scores))[0])
    assert not any(name.startswith("blend.") for name in blended().state_dict())
    assert "it won all the weight" in caplog.text


def test_a_decoder_with_an_unknown_task_is_a_fault_of_its_plugin(monkeypatch):
    model = declared()
    monkeypatch.setattr(model.decoder("/churns"), "task", "yes or no")
    with pytest.raises(rf.PluginError, match=r"/churns.*task='yes or no'"):
        blended(model, max_steps=1)


def test_fit_trees_refuses_what_it_cannot_use():
    with pytest.raises(rf.TrainingError, match="Call fit first"):
        declared().fit_trees(TRAIN)
    for options in ({"validate": None}, {"minutes": -1}, {"minutes": "1"}):
        with pytest.raises(rf.SchemaError, match=next(iter(options))):
            of_three_targets().fit_trees(TRAIN, **options)

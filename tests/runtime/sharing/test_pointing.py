"""A target's probabilities, losses and metrics where its records hold labels, known or not."""

import math

import numpy as np
import pyarrow as pa
import pytest
import torch

import relflow as rf
from relflow_types_builtin.labels.scores import Best
from tests.core.masking.models import awake
from tests.runtime.records import fitted
from tests.runtime.sharing.baskets import SKU, baskets, declared, held, knowing, met

ROWS = baskets()
#: A third of the labels of these rows are known.
MIXED = baskets(72)[48:]
KNOWN = met(ROWS)
EVERY = {"mask": True, "topk": 500, **SKU}


def chances(entries):
    assert len({entry["value"] for entry in entries}) == len(entries)
    return {entry["value"]: entry["probability"] for entry in entries}


def nameable(row, excluded):
    return KNOWN - held(row) if excluded else KNOWN | held(row)


@pytest.mark.parametrize("excluded", [False, True])
@pytest.mark.parametrize("datatype", [rf.Category, rf.Cluster])
def test_one_label_has_proper_probabilities_and_the_metrics_that_follow_from_them(datatype, excluded):
    model = knowing(next=datatype(exclude_seen=excluded, **EVERY))
    written = [chances(each["topk"]) for each in model.predict(MIXED)["next"].to_pylist()]
    assert [set(each) for each in written] == [nameable(row, excluded) for row in MIXED]
    assert [sum(each.values()) for each in written] == pytest.approx([1] * len(MIXED), abs=1e-5)

    kinds = {(row["next"] in KNOWN, row["next"] in held(row)) for row in MIXED}
    assert len(kinds) == 4
    covered = [(each, row["next"]) for each, row in zip(written, MIXED, strict=True) if row["next"] in each]
    gains = [1 / math.log2(list(each).index(answer) + 2) for each, answer in covered]
    expected = {
        "coverage": len(covered) / len(MIXED),
        "log_loss": -np.mean([math.log(each[answer]) for each, answer in covered]),
        "ndcg_at_500": np.mean(gains),
        "all_ndcg_at_500": sum(gains) / len(MIXED),
        "all_accuracy": gains.count(1) / len(MIXED),
    }
    scores = model.evaluate(MIXED)["/next"]
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("excluded", [False, True])
def test_a_set_has_the_metrics_that_follow_from_its_probabilities(excluded):
    model = knowing(basket=rf.Set(exclude_seen=excluded, **EVERY))
    written = [chances(each["members"]) for each in model.predict(MIXED)["basket"].to_pylist()]
    assert [set(each) for each in written] == [nameable(row, excluded) for row in MIXED]

    answers = [set(row["basket"]) - (held(row) if excluded else set()) for row in MIXED]
    pairs = list(zip(written, answers, strict=True))
    losses = [-sum(math.log(p if label in own else 1 - p) for label, p in each.items()) for each, own in pairs]
    expected = {
        "coverage": sum(len(own & each.keys()) for each, own in pairs) / sum(map(len, answers)),
        "log_loss": np.mean(losses),
        "all_recall_at_500": np.mean([len(own & each.keys()) / len(own) for each, own in pairs if own]),
    }
    scores = model.evaluate(MIXED)["/basket"]
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_a_target_in_a_list_points_at_all_that_its_record_holds_within_the_length():
    lines = rf.Branch(length=2, sku=rf.Category(**SKU), then=rf.Category(**EVERY))
    model = rf.Model.xs(d_model=16, orders=rf.Branch(length=2, lines=lines, best=rf.Set(**EVERY)))

    def row(*orders):
        return {"orders": [{"lines": [{"sku": sku, "then": "a"} for sku in own], "best": ["a"]} for own in orders]}

    output = awake(model, [row("a")]).predict([row("b", "cde", "f"), row("g", "")])["orders"].to_pylist()
    for orders, labels in zip(output, ["adef", "ag"], strict=True):
        orders = [order for order in orders if order]  # noqa: PLW2901
        lists = [order["best"]["members"] for order in orders]
        lists += [line["then"]["topk"] for order in orders for line in order["lines"] if line]
        assert {"".join(sorted(chances(each))) for each in lists} == {labels}


def test_a_tie_among_new_labels_is_not_broken_by_the_answer():
    model = rf.Model.xs(d_model=16, next=rf.Category(mask=True, topk=3, **SKU), owned=rf.Set(**SKU))
    awake(model, [{"next": "a", "owned": ["a"]}])
    rows = [{"next": answer, "owned": list("wxyz")} for answer in "wxyz"]
    outputs = [model.predict([row]).to_pylist()[0] for row in rows]
    assert outputs == outputs[:1] * 4
    assert sum(output["next"]["value"] == row["next"] for output, row in zip(outputs, rows, strict=True)) <= 1


@pytest.mark.parametrize("padding", [0, 3, 300])
def test_held_labels_that_tie_keep_their_order_whatever_the_padding(padding):
    best, logits = Best(torch.zeros(1, 1), k=3), torch.tensor([[0.0] * 5 + [-math.inf] * padding])
    best.update(torch.arange(5 + padding)[None], logits)
    assert best.slots.tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("excluded", [False, True])
@pytest.mark.parametrize(("name", "datatype"), [("next", rf.Category), ("basket", rf.Set)])
def test_sampled_loss_averages_to_the_exact_loss(name, datatype, excluded):
    def losses(**options):
        model = knowing(baskets(120), **{name: datatype(mask=True, exclude_seen=excluded, **options, **SKU)})
        batch = model.delete("/basket" if name == "next" else "/next").eval().encode(ROWS, "train")
        with torch.no_grad():
            return torch.stack([model.training_step(batch.changed(seed=seed)) for seed in range(40)])

    sampled, exact = losses(sample_above=9, negatives=64), losses(sample_above=None)
    assert sampled.std() > exact.std()
    assert sampled.mean().item() == pytest.approx(exact.mean().item(), rel=0.015)


def test_a_sampled_target_trains_before_it_has_had_any_member():
    model = declared(basket=rf.Set(mask=True, sample_above=4, negatives=8, **SKU))
    assert model.training_step(model.encode([{**row, "basket": []} for row in ROWS], "train")).isfinite()


@pytest.mark.parametrize("excluded", [False, True])
def test_a_weight_equals_copies_of_the_row(excluded):
    options = {"mask": True, "exclude_seen": excluded, **SKU}
    model = knowing(next=rf.Category(**options), basket=rf.Set(**options))
    rows = [{**row, "weight": number % 3} for number, row in enumerate(MIXED)]
    weighted = model.evaluate(rows, sample_weight="weight")
    for address, scores in model.evaluate([row for row in rows for _ in range(row["weight"])]).items():
        expected = {name: value for name, value in scores.items() if "count" not in name}
        assert {name: weighted[address][name] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("excluded", [False, True])
def test_records_that_hold_nothing_or_everything_and_no_records_work_before_and_after_training(excluded):
    options = {"mask": True, "exclude_seen": excluded, **SKU}
    model = declared(next=rf.Category(**options), basket=rf.Set(threshold=0.0, **options))
    nothing = [{"ask": None, "owned": [], "orders": [], "next": "a", "basket": []}]
    everything = [{**nothing[0], "owned": ["a"], "basket": ["a"]}]
    assert [each["topk"] for each in model.predict(ROWS[:2] + nothing)["next"].to_pylist()] == [[]] * 3
    assert model.evaluate(ROWS)["/next"]["coverage"] == 0
    fitted(fitted(model, nothing), everything)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    for rows, value in ((nothing, "a"), (everything, None if excluded else "a")):
        (output,) = model.predict(rows).to_pylist()
        assert output["next"]["value"] == value
        assert list(chances(output["basket"]["members"])) == [value] * bool(value)
        assert math.isfinite(model.evaluate(rows)["/basket"]["loss"])
    assert len(model.predict(pa.Table.from_pylist(ROWS).slice(0, 0))) == 0


def test_a_shared_input_can_write_its_embedding():
    assert len(knowing(ask=rf.Category(embed=True, **SKU)).predict(MIXED)["ask"][0]["embedding"]) == 16


def test_excluding_needs_a_vocabulary():
    with pytest.raises(rf.SchemaError, match=r"exclude_seen=True needs .* vocabulary="):
        rf.Set(mask=True, exclude_seen=True)


def test_too_many_pairs_are_an_error_that_names_the_target(monkeypatch):
    model = knowing()
    monkeypatch.setattr("relflow_runtime.batching.label_matches.MAX_PAIRS", 3)
    with pytest.raises(rf.DataError, match=r"/next: .* the limit is 3\. Lower"):
        model.predict(ROWS)


def test_a_new_label_that_does_not_fit_the_learned_type_is_an_error_with_the_remedy():
    model = rf.Model.xs(a=rf.Category(**SKU), b=rf.Category(mask=True, **SKU))
    model.encode(pa.table({"a": pa.array([1], pa.int8()), "b": pa.array([2], pa.int8())}), "train")
    assert set(chances(model.predict([{"a": 100}])["b"][0].as_py()["topk"])) == {1, 2, 100}
    with pytest.raises(rf.DataError, match=r"/b: .*int8.*wider type"):
        model.predict([{"a": 1000}])

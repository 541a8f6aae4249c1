"""What Category, Set and Cluster have in common: a vocabulary that training grows."""

import datetime
from collections import Counter
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import torch
from lightning import Callback

import relflow as rf
from tests.runtime.records import differing, fitted, snapshot, trainer

pytestmark = pytest.mark.parametrize("kind", [rf.Category, rf.Set, rf.Cluster], ids=["category", "set", "cluster"])


def value(kind, label):
    return [label] if kind is rf.Set and label is not None else label


def rows(kind, xs, ys=None):
    return [{"x": value(kind, x), "y": value(kind, y)} for x, y in zip(xs, xs if ys is None else ys, strict=True)]


def declared(kind, **options):
    fields = {"x": kind(p_unavailable=0.0), "y": kind(mask=True, topk=50)}
    return rf.Model.xs(**{"d_model": 16, "batch_size": 8, "embed": True, **fields, **options})


def knowing(kind, xs, ys=None, **options):
    model = declared(kind, **options)
    model.encode(rows(kind, xs, ys), strata="train")
    return model


def written(kind, model, xs):
    """The probability of each label that is named for the first row."""
    answer = model.predict(rows(kind, xs))["y"][0].as_py()
    return {entry["value"]: entry["probability"] for entry in answer["members" if kind is rf.Set else "topk"]}


def slots(kind, field):
    """The slots of a field's visible inputs, and of its answers."""
    if kind is rf.Set:
        return field.members, field.answers
    return field.content[~field.inferred], field.targets["content"][field.trainable]


def warnings(caplog, words):
    found = [record for record in caplog.records if words in record.getMessage()]
    assert {(record.name, record.levelname) for record in found} <= {("relflow", "WARNING")}
    return [record.getMessage() for record in found]


def test_only_training_admits_and_counts(kind):
    model = knowing(kind, "aba")
    before, data = snapshot(model), rows(kind, "acd")
    for strata in ("validate", "test", "predict"):
        model.encode(data, strata=strata)
    model.evaluate(data)
    model.predict(data)
    for loop in ("validate", "test", "predict"):
        getattr(trainer(), loop)(model, rf.ArrowDataModule(model, **{loop: data}))
    assert differing(before, snapshot(model)) == []
    model.encode(data, strata="train")
    assert kind.counts(model, "/x") == kind.counts(model, "/y") == Counter("abaacd")


def test_a_new_model_predicts_with_empty_vocabularies(kind):
    model = declared(kind)
    assert written(kind, model, "a") == {}
    assert model.evaluate(rows(kind, "ab"))["/y"]["coverage"] == 0
    assert kind.vocabulary(model, "/x") == ()


def test_a_loaded_model_keeps_its_slots_and_every_epoch_counts_again(kind, tmp_path):
    knowing(kind, [7, 3, 7]).save(tmp_path / "model")
    model = fitted(rf.Model.load(tmp_path / "model"), rows(kind, range(20)), shuffle=False, max_epochs=2)
    assert list(kind.counts(model, "/x").items()) == list(Counter([7, 3, 7, *range(20), *range(20)]).items())
    assert model.schema.to_json() == declared(kind).schema.to_json()


def test_frozen_parameters_still_admit_labels(kind):
    model = knowing(kind, "ab").requires_grad_(False)
    before = model.embedder("/x").table.rows().clone()
    fitted(model, rows(kind, "abcdefghijklmnopqrst"), shuffle=False)
    assert kind.vocabulary(model, "/x") == tuple("abcdefghijklmnopqrst")
    assert model.embedder("/x").table.rows()[:2].equal(before)


def test_each_field_has_its_own_labels_in_encounter_order_and_null_is_none(kind):
    model = knowing(kind, ["z", None, "a", "z", "m"], ["m", "q", None, "z", "m"])
    assert kind.vocabulary(model, "/x") == ("z", "a", "m")
    assert kind.vocabulary(model, rf.Address("y")) == ("m", "q", "z")


@pytest.mark.parametrize(("overflow", "kept"), [("head", "abb"), ("tail", "bcb")])
def test_items_share_a_vocabulary_that_learns_the_masked_and_not_the_overflowed(kind, overflow, kept):
    leaf = kind(mask=rf.Mask(rate=0.9, reconstruct=True), p_unavailable=1.0)
    model = rf.Model.xs(d_model=16, items=rf.Branch(length=2, overflow=overflow, x=leaf))
    model.encode([{"items": rows(kind, "abc")}, {"items": rows(kind, "b")}], strata="train")
    assert list(kind.counts(model, rf.Address("items", "x")).items()) == list(Counter(kept).items())


@pytest.mark.parametrize("option", ["size", "capacity"])
def test_storage_is_no_option(kind, option):
    with pytest.raises(rf.SchemaError, match=option):
        rf.Model.xs(x=kind(**{option: 10}), embed=True)


@pytest.mark.parametrize(
    "labels",
    [
        ("b", ""),
        (10**12, -3),
        (b"\xff", b"\x00"),
        (True, False),
        (datetime.date(2024, 2, 29), datetime.date(1900, 1, 1)),
        (Decimal("1.25"), Decimal("-7.50")),
    ],
    ids=lambda labels: type(labels[0]).__name__,
)
def test_labels_of_every_type_come_back_as_they_were_given(kind, labels, tmp_path):
    knowing(kind, labels).save(tmp_path / "model")
    model = rf.Model.load(tmp_path / "model")
    assert kind.vocabulary(model, "/x") == labels
    assert {(type(label), label) for label in written(kind, model, labels)} == {(type(each), each) for each in labels}


def test_labels_of_another_type_are_refused(kind):
    with pytest.raises(rf.DataError, match=r"/x: .*string.*integer"):
        knowing(kind, [3, 7]).predict(rows(kind, "37"))


def test_spare_rows_are_never_classes(kind):
    tight, roomy = knowing(kind, "abca"), knowing(kind, "abca")
    roomy.embedder("/y").vocabulary.reserve(500)
    for table in (module for module in roomy.modules() if isinstance(module, rf.Table)):
        table.weight.data[3:] = torch.nan
    data, probabilities = rows(kind, "abcd"), written(kind, roomy, "a")
    assert probabilities == written(kind, tight, "a")
    assert set(probabilities) == set("abc")
    assert kind is rf.Set or sum(probabilities.values()) == pytest.approx(1)
    assert roomy.evaluate(data) == tight.evaluate(data)
    assert roomy.training_step(roomy.encode(data, "train")) == tight.training_step(tight.encode(data, "train"))


def test_unknown_labels_are_valued_and_alike(kind):
    model, data = knowing(kind, "a"), rows(kind, ["a", "b", "c", None])
    known, unknown, other, null = model.predict(data)["embedding"].to_pylist()
    assert unknown == pytest.approx(other, abs=1e-6)
    assert unknown != pytest.approx(known, abs=1e-4)
    assert unknown != pytest.approx(null, abs=1e-4)
    assert model.encode(data)["/x"].state.tolist() == [rf.Tokens.valued] * 3 + [rf.Tokens.null]


def test_unknown_targets_lower_coverage(kind):
    assert knowing(kind, "ab").evaluate(rows(kind, "aaaa", "abbc"))["/y"]["coverage"] == 0.75


def test_p_unavailable_hides_training_inputs_and_neither_answers_nor_counts(kind):
    assert kind().p_unavailable == 0.01
    model = declared(kind, x=kind(p_unavailable=0.3), y=kind(mask=True, p_unavailable=1.0))
    batch = model.encode(rows(kind, "ab" * 1000), strata="train")
    assert (slots(kind, batch["/x"])[0] < 0).float().mean() == pytest.approx(0.3, abs=0.04)
    assert (batch["/x"].state == rf.Tokens.valued).all()
    assert slots(kind, batch["/y"])[1].tolist() == [0, 1] * 1000
    assert kind.counts(model, "/x") == {"a": 1000, "b": 1000}
    assert slots(kind, model.encode(rows(kind, "ab" * 50), strata="validate")["/x"])[0].tolist() == [0, 1] * 50


def test_accessors_give_snapshots_that_cannot_be_changed(kind):
    model = knowing(kind, "aab")
    labels, counts = kind.vocabulary(model, "/x"), kind.counts(model, "/x")
    with pytest.raises(TypeError):
        counts["a"] = 0
    model.encode(rows(kind, "ac"), strata="train")
    assert (labels, counts) == (("a", "b"), {"a": 2, "b": 1})


RARE = "/x: 2 of 3 labels have fewer than 10 training observations (the lowest count is 1)."


def with_rare_labels(kind):
    return knowing(kind, ["ten"] * 10 + ["nine"] * 9 + ["one"], ["ten", "also ten"] * 10)


@pytest.mark.parametrize("loop", ["validate", "test", "predict"])
def test_each_loop_warns_once_of_a_field_with_rare_labels_and_names_none(kind, loop, caplog):
    model = with_rare_labels(kind)
    getattr(trainer(), loop)(model, rf.ArrowDataModule(model, **{loop: rows(kind, ["one"] * 20)}))
    assert warnings(caplog, "observations") == [RARE]


def test_a_fit_warns_once_with_its_last_counts(kind, caplog):
    data = rows(kind, ["nine", "one"], ["ten", "ten"])
    fitted(with_rare_labels(kind), data, data, num_sanity_val_steps=1)
    later = "/x: 1 of 3 labels have fewer than 10 training observations (the lowest count is 2)."
    assert warnings(caplog, "observations") == [later]


def test_direct_prediction_and_empty_vocabularies_do_not_warn(kind, caplog):
    with_rare_labels(kind).predict(rows(kind, "a"))
    empty = declared(kind)
    trainer().test(empty, rf.ArrowDataModule(empty, test=rows(kind, "a")))
    assert warnings(caplog, "observations") == []


def test_labels_that_never_repeat_get_one_warning_that_suggests_hash(kind, caplog):
    model = declared(kind)
    for start in range(0, 16_000, 4000):
        numbers = np.arange(start, start + 4000)
        model.encode(pa.Table.from_pylist(rows(kind, numbers.tolist(), (numbers % 50).tolist())), strata="train")
    (message,) = warnings(caplog, "Hash")
    assert message.startswith("/x: ")
    assert model.embedder("/x").vocabulary.capacity < 2 * 16_000


def test_known_and_unseen_groups_score_as_their_rows_do_alone(kind):
    model = declared(kind, items=rf.Branch(length=2, overflow="head", x=kind))
    cases = [("a", "a", "a"), ("b", "", "z"), (None, "ab", "b"), ("a", "abz", "a")]  # z: an answer, and overflow
    cases += [("z", "a", "a"), ("a", "bz", "b"), ("y", "", "b")]
    data = [{**rows(kind, [x], [y])[0], "items": rows(kind, items)} for x, items, y in cases]
    model.encode([{**row, "items": rows(kind, "ab")} for row in rows(kind, "aab")], strata="train")
    known, unseen = data[:4], data[4:]
    scores = model.evaluate([*unseen, *known, *unseen, *known])["/y"]
    for group, part in {"known_": known, "unseen_": unseen}.items():
        alone = {k: v for k, v in model.evaluate(part * 2)["/y"].items() if not k.startswith(("known_", "unseen_"))}
        assert {k.removeprefix(group): v for k, v in scores.items() if k.startswith(group)} == pytest.approx(alone)
    assert (scores["count"], scores["known_count"], scores["unseen_count"]) == (14, 8, 6)
    assert "known_count" not in model.evaluate(known)["/y"]


def scheduled(optimizer, **settings):
    def factory(parameters):
        made = optimizer(parameters, lr=0.01, **settings)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(made, 0.8)
        return {"optimizer": made, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    return factory


OPTIMIZERS = {
    "lazy": None,
    "adam": scheduled(torch.optim.Adam),
    "adamw": scheduled(torch.optim.AdamW, weight_decay=0.1),
    "sgd": scheduled(torch.optim.SGD, momentum=0.9),
}


class AroundAdmission(Callback):
    """Compares a table, its gradient and its history just before and just after each batch is bound."""

    def __init__(self):
        self.grown_with = set()

    def state(self, trainer, model):
        table = model.embedder("/x").table
        parts = {"grad": table.weight.grad, "rows": table.rows(), **trainer.optimizers[0].state.get(table.weight, {})}
        return {name: part.detach().to_dense().clone() for name, part in parts.items() if part is not None}

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.before = self.state(trainer, pl_module)

    def on_before_backward(self, trainer, pl_module, loss):
        for name, new in self.state(trainer, pl_module).items():
            old = self.before[name]
            assert (new[: len(old)] if old.ndim else new).equal(old)
            if old.shape != new.shape:
                self.grown_with.add(name)
                assert name == "rows" or not new[len(old) :].any()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_growth_keeps_all_state_and_matches_a_fit_with_reserved_storage(kind, optimizer):
    growing, reserved, watcher = declared(kind), declared(kind), AroundAdmission()
    for address in ("/x", "/y"):
        reserved.embedder(address).vocabulary.reserve(200)
    data = rows(kind, range(72), [number * 5 % 37 for number in range(72)])
    options = {"optimizer": OPTIMIZERS[optimizer], "accumulate_grad_batches": 3, "shuffle": False}
    fitted(growing, data, callbacks=watcher, **options)
    fitted(reserved, data, **options)
    assert watcher.grown_with >= {"rows", "grad", "momentum_buffer" if optimizer == "sgd" else "exp_avg_sq"}
    assert list(kind.counts(growing, "/x").items()) == [(number, 1) for number in range(72)]
    for small, large in zip(growing.parameters(), reserved.parameters(), strict=True):
        torch.testing.assert_close(small, large[: len(small)] if small.ndim else large, atol=1e-6, rtol=0)

import logging
import sys

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import relflow as rf
from tests.runtime.mutation.shoppers import ROWS, changed, declare, fit, reloaded, shoppers, state, trained, weights


def test_an_update_keeps_every_weight():
    model = trained()
    before = state(model)
    model.update(rf.Category, mask=0.2, topk=2).update("/orders", length=2, overflow="head").update("/", batch_size=8)
    assert changed(before, state(model)) == set()
    assert (model.schema.requests["/city"].topk, model.schema.branches["/orders"].length) == (2, 2)
    assert model.schema.batch_size == 8


def test_modules_hold_the_requests_of_the_new_schema():
    model = trained().update("/age", weight=2.0)
    for leaf in model.schema.leaves:
        assert model.embedder(leaf.address).request is model.network.leaves[leaf.address].leaf is leaf
    assert model.decoder("/buys").request is model.schema.requests["/buys"]


def test_a_new_target_can_name_every_known_label():
    model = trained().update("/city", mask=True)
    assert {each["value"] for each in model.predict(ROWS)["city"][0].as_py()["topk"]} == {row["city"] for row in ROWS}


def test_a_former_target_gets_its_decoder_back_after_a_save(tmp_path):
    model = fit(trained().update("/city", mask=True))
    before, predictions = state(model), model.predict(ROWS)
    model = reloaded(model.update("/city", mask=False), tmp_path)
    assert model.predict(ROWS).column_names == ["buys"]
    assert changed(before, state(model.update("/city", mask=True))) == set()
    assert model.predict(ROWS) == predictions


def test_a_returning_decoder_gains_rows_for_the_labels_that_it_missed():
    model = fit(trained().update("/orders/sku", mask=True))
    rows = model.decoder("/orders/sku").table.rows().clone()
    cities = [{**row, "orders": [{"sku": f"new{number}", "price": 1.0}]} for number, row in enumerate(ROWS)]
    fit(model.update("/orders/sku", mask=False), cities).update("/orders/sku", mask=True)
    grown = model.decoder("/orders/sku").table.rows()
    assert len(grown) == 6 + len(ROWS)
    assert torch.equal(grown[:6], rows)
    assert grown.any(1).all()


def test_an_inactive_field_keeps_its_state_through_a_fit_and_a_save(tmp_path):
    model = declare(fields={"a.b/c": rf.Category(query="note")})
    address = rf.Address("a.b/c")
    rows = fit(model).embedder(address).table.rows().clone()
    fit(model.update(address, active=False), validate=0.25)
    model = reloaded(model, tmp_path).update(address, active=True)
    assert torch.equal(model.embedder(address).table.rows(), rows)
    assert set(rf.Category.vocabulary(model, address)) == {"n0", "n1", "n2"}


def test_unused_weights_of_another_version_are_discarded_aloud(tmp_path, caplog):
    model = reloaded(trained().update("/city", active=False), tmp_path)
    model.load_state_dict({**model.state_dict(), "shelf./city.version": torch.tensor(99)})
    with caplog.at_level(logging.WARNING, "relflow"):
        model.update("/city", active=True)
    assert "/city: its unused weights are discarded" in caplog.text
    assert rf.Category.vocabulary(model, "/city") == ()


@pytest.mark.parametrize("active", [True, False])
@pytest.mark.parametrize("labels", [["L", "S"], ["S", "M", "L"]])
def test_an_option_that_learned_state_was_built_from_needs_a_reset(labels, active):
    model = trained().update("/size", active=active)
    before = state(model)
    with pytest.raises(rf.SchemaError, match=r"/size: labels= decides .* reset=True"):
        model.update("/size", labels=labels)
    assert changed(before, state(model.update("/size", labels=labels, reset=True))) == {"/size"}


def test_state_can_be_kept_under_such_an_option_if_it_fits():
    model = trained()
    before = state(model)
    with pytest.raises(rf.SchemaError, match=r"/size: .* does not fit .* reset=True"):
        model.update("/size", labels=["S", "M", "L"], reset=False)
    assert changed(before, state(model.update("/size", labels=["small", "large"], reset=False))) == set()


def test_a_field_that_has_learned_nothing_takes_any_option():
    model = declare().update("/size", labels=["S", "M", "L"])
    assert len(model.embedder("/size").rows.weight) == 3


@pytest.mark.parametrize(
    "fields",
    [
        {"note": rf.Category},
        {"years": rf.Number(query="age", mask=True)},
        {"again": rf.Branch(query="orders", length=4, sku=rf.Category, lines=rf.Branch(length=2, tag=rf.Category))},
        {"fields": {"a group": rf.Branch(query=(), note=rf.Category(mask=True))}},
    ],
)
def test_added_fields_change_no_prediction(fields):
    model = trained()
    before, predictions = state(model), model.predict(ROWS)
    model.extend("/", **fields)
    assert model.predict(ROWS)["buys"] == predictions["buys"]
    assert changed(before, {name: state(model)[name] for name in before}) == set()


@pytest.mark.parametrize(
    ("address", "fields"),
    [
        ("/", {"size": rf.Category}),
        ("/orders", {"lines": rf.Branch(length=2, tag=rf.Category)}),
    ],
)
def test_an_added_field_is_learned(address, fields):
    rows = [{**row, "orders": row["orders"][:1]} for row in ROWS]
    model = fit(rf.Model(d_model=16, orders=rf.Branch(length=4, price=rf.Number), buys=rf.Boolean(mask=True)), rows)
    assert model.evaluate(rows)["/buys"]["log_loss"] > 0.69
    fit(model.extend(address, **fields), rows, epochs=60, average=None)
    assert model.evaluate(rows)["/buys"]["log_loss"] < 0.2


def test_a_fit_leaves_a_frozen_new_field_silent():
    model = fit(trained().extend("/", note=rf.Category).freeze("/note"))
    assert model.predict([{**row, "note": "n0"} for row in ROWS]) == model.predict(ROWS)


def test_a_deleted_field_leaves_nothing_behind():
    model = trained().update("/orders/sku", active=False)
    before = state(model)
    after = state(model.delete(["/orders", "/orders/price"]))
    assert changed(before, after) == {"/orders", "/orders/sku", "/orders/price"}
    assert not any("/orders" in name for name in after)
    assert len(model.predict([{"age": 3, "city": "c1", "size": "S"}])) == 1


def test_a_reset_field_takes_labels_of_another_type():
    model, rows = trained(), [{**row, "city": 7} for row in ROWS]
    before = state(model)
    with pytest.raises(rf.DataError, match=r"model\.reset\('/city'\)"):
        model.predict(rows)
    assert changed(before, state(model.reset("/city"))) == {"/city"}
    assert model.source_type("/city") is None
    assert rf.Category.vocabulary(fit(model, rows), "/city") == (7,)


def test_resetting_the_root_gives_a_new_model():
    assert changed(state(declare()), state(trained().reset("/"))) == set()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.update("/", d_model=32), "/: d_model cannot change"),
        (lambda model: model.update("/age", wieght=2.0), "/age: .*closest name is 'weight'"),
        (lambda model: model.update(["/city", "/size", "/age"], topk=1), "/age: .*'topk' is not an option"),
        (lambda model: model.update("/age"), "no option to set"),
        (lambda model: model.update("/age", type="category"), r"delete\(\) it first"),
        (lambda model: model.update("/orders", note=rf.Category), r"with extend\(\)"),
        (lambda model: model.update("/orders", length=None), "/orders: a list and a struct.*reset=True"),
        (lambda model: model.extend("/age", note=rf.Category), "/age is a leaf"),
        (lambda model: model.extend("/", age=rf.Number), "/age exists already"),
        (lambda model: model.extend("/orders", length=3), r"with update\(\)"),
        (lambda model: model.extend("/"), "no field to add"),
        (lambda model: model.extend("/", note=rf.Hash(mask=True)), "/note.*Decoder"),
        (lambda model: model.extend("/", note=rf.Category, text=rf.Text(model="none")), "/text.*Install"),
        (lambda model: model.delete("/"), "root cannot be deleted"),
        (lambda model: model.delete(rf.RequestBase), "no active leaf"),
    ],
)
def test_a_refused_change_leaves_the_model_as_it_was(change, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    model = trained()
    schema, before, modules = model.schema, state(model), list(model.modules())
    with pytest.raises(rf.RelflowError, match=message):
        change(model)
    assert model.schema is schema
    assert list(model.modules()) == modules
    assert changed(before, state(model)) == set()
    assert all(model.embedder(leaf.address).request is leaf for leaf in schema.leaves)


def test_a_field_that_another_refers_to_cannot_go():
    model = declare(now=rf.DateParts, then=rf.Elapsed(since="/now"))
    with pytest.raises(rf.SchemaError, match="/then: it cannot refer to '/now'"):
        model.delete("/now")


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.update("/age", weight=2.0),
        lambda model: model.extend("/", note=rf.Category),
        lambda model: model.delete("/age"),
        lambda model: model.reset("/age"),
        lambda model: model.override("/age", active=False).__enter__(),
        lambda model: model.freeze("/age"),
    ],
)
def test_a_change_during_a_fit_is_refused(change):
    model = trained()
    with pytest.raises(rf.TrainingError, match="while a Trainer runs"):
        fit(model, callbacks=LambdaCallback(on_train_batch_end=lambda *_: change(model)))
    change(model)


def test_new_parts_take_the_models_precision_and_mode():
    model = trained().double().eval().extend("/", note=rf.Category).update("/city", mask=True)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float64}
    assert not any(module.training for module in model.modules())


def test_a_changed_model_resumes_from_a_checkpoint(tmp_path):
    def changed_model():
        return trained().extend("/", note=rf.Category).update("/age", active=False).freeze("/orders")

    whole = fit(changed_model(), epochs=4)
    fit(changed_model(), checkpoint=tmp_path)
    assert changed(state(whole), state(fit(changed_model(), epochs=4, resume=tmp_path))) == set()
    loaded = rf.Model.load_from_checkpoint(tmp_path / "last.ckpt").update("/age", active=True)
    assert "/age" not in changed(state(trained()), state(loaded))


@pytest.mark.parametrize(
    ("selector", "options"),
    [
        ("/orders/sku", {"active": False}),
        ("/", {"embed": True}),
        ("/buys", {"mask": False}),
        ("/orders", {"mask": True}),
        ("/size", {"labels": ["S", "M", "L"], "reset": True}),
        ("/orders", {"length": None, "reset": True}),
    ],
)
def test_an_override_restores_everything_after_an_exception(selector, options):
    model = trained()
    schema, before, predictions = model.schema, state(model), model.predict(ROWS)
    with pytest.raises(KeyError) as raised, model.override(selector, **options):
        raise KeyError(model.schema.to_json())
    assert raised.value.args[0] != schema.to_json()
    assert model.schema is schema
    assert changed(before, state(model)) == set()
    assert model.predict(ROWS) == predictions


@pytest.mark.parametrize("options", [{"active": False}, {"mask": True}])
def test_an_override_copies_no_table(options):
    model = trained()
    memory, untouched = model.embedder("/orders/sku").table.weight.data_ptr(), model.embedder("/city")
    with model.override("/orders/sku", **options):
        assert model.embedder("/city") is untouched
    assert model.embedder("/orders/sku").table.weight.data_ptr() == memory


def test_training_within_an_override_is_kept():
    model, mask = trained(), rf.Mask(rate=0.5, reconstruct=True)
    with model.override("/orders/sku", mask=mask):
        learned = state(fit(model, shoppers(prefix="new")))
    assert model.schema.requests["/orders/sku"].mask == ()
    assert len(rf.Category.vocabulary(model, "/orders/sku")) == 12
    assert changed(learned, state(model.update("/orders/sku", mask=mask))) == set()


def test_a_decoder_does_not_outlive_the_override_that_gave_it_its_meaning():
    model = trained().extend("/", years=rf.Quantile(query="age"))
    with model.override("/age", active=False), model.override("/years", mask=True, quantiles=(0.2, 0.4, 0.6)):
        fit(model)
    assert not any(name.startswith("shelf.") for name in model.state_dict())


def test_overrides_nest_and_admit_no_lasting_change():
    model = trained()
    with model.override("/age", active=False):
        with model.override("/city", active=False), pytest.raises(rf.SchemaError, match="outside the `with` block"):
            model.delete("/size")
        assert [node.address for node in model.select(rf.RequestBase, where=lambda leaf: not leaf.active)] == ["/age"]
    assert model.delete("/size").schema.requests["/age"].active


@pytest.mark.parametrize("optimizer", [None, lambda parameters: torch.optim.AdamW(parameters, weight_decay=0.5)])
def test_only_what_is_not_frozen_trains(optimizer):
    model = trained().extend("/", note=rf.Category(mask=True)).freeze("/").unfreeze("/note")
    before = weights(model)
    assert changed(before, weights(fit(model, validate=0.25, optimizer=optimizer))) == {"/note"}


def test_a_frozen_field_still_admits_labels():
    model = trained().freeze("/orders")
    rows = model.embedder("/orders/sku").table.rows().clone()
    fit(model, shoppers(prefix="new"))
    assert len(rf.Category.vocabulary(model, "/orders/sku")) == 12
    assert torch.equal(model.embedder("/orders/sku").table.rows()[:6], rows)


def test_freezing_outlasts_changes_and_not_a_save(tmp_path):
    def frozen(model):
        return {name for name, parameter in model.named_parameters() if not parameter.requires_grad}

    model = trained().freeze("/city", "/buys")
    names = frozen(model)
    model.update("/buys", mask=False).update("/city", active=False)
    assert frozen(model.update("/buys", mask=True).update("/city", active=True, mask=True)) == names
    assert frozen(reloaded(model, tmp_path)) == set()
    assert frozen(model.update("/city", active=False).unfreeze().update("/city", active=True)) == set()


def test_with_no_selector_freezing_is_lightnings():
    model = trained().freeze()
    assert not model.training
    assert not any(parameter.requires_grad for parameter in model.parameters())
    assert model.unfreeze().training
    assert all(parameter.requires_grad for parameter in model.parameters())

import math

import numpy as np
import pyarrow as pa
import pytest
import torch
from lightning import Callback
from tensordict import TensorDict
from torchmetrics import CatMetric
from torchmetrics.classification import BinaryAUROC

import relflow as rf
from tests.runtime.records import DEVICES, customers, fitted, tiny, trainer

PRICE = "/orders/price"


def priced(extension, length=8, **options):
    price = rf.datatype(extension.name)(**{"mask": True, **options})
    return tiny(orders=rf.Branch(length=length, sku=rf.Category, price=price))


def prices(rows):
    return np.array([order["price"] for row in rows for order in row["orders"]], dtype=float)


def guesses(model, rows):
    orders = model.predict(rows)["orders"].to_pylist()
    return np.array([order["price"]["guess"] for each in orders for order in each or () if order])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mask", [True, rf.Mask(rate=0.5, reconstruct=True), [rf.Mask(query="late", skip=True), True]])
def test_a_padded_datatype_learns_and_predicts_what_a_packed_one_does(scalar, mask, device):
    rows = customers()
    rows[0]["orders"], rows[1]["orders"], rows[2]["orders"][0]["price"] = None, [], None
    padded, packed = (
        fitted(priced(scalar(packed=way), length=3, mask=mask), rows, accelerator=device).to(device)
        for way in (False, True)
    )
    assert guesses(padded, rows) == pytest.approx(guesses(packed, rows), abs=1e-4)
    assert padded.evaluate(rows)[PRICE] == pytest.approx(packed.evaluate(rows)[PRICE], abs=1e-4)


def test_a_padded_datatype_works_two_levels_down_and_without_its_column(scalar):
    def model(packed):
        lines = rf.Branch(length=3, sku=rf.Number, price=rf.datatype(scalar(packed=packed).name)(mask=True, embed=True))
        return rf.Model.xs(d_model=16, orders=rf.Branch(length=2, lines=lines))

    def written(table):
        items = table["orders"].combine_chunks().flatten().field("lines").flatten().field("price")
        return np.column_stack([items.field("guess"), items.field("embedding").to_pylist()])

    sizes = ([1, 3], [], [0, 2])
    rows = [{"orders": [{"lines": [{"sku": n + size} for n in range(size)]} for size in each]} for each in sizes]
    padded = model(packed=False)
    assert padded.encode(rows)["/orders/lines/price"].state.shape[-2:] == (2, 3)
    assert written(padded.predict(rows)).shape == (6, 17)
    assert written(padded.predict(rows)) == pytest.approx(written(model(packed=True).predict(rows)), abs=1e-6)
    assert padded.predict([]).schema == padded.predict(rows).schema


def test_padding_adds_nothing_to_the_loss_or_a_metric(scalar):
    model, rows = priced(scalar(), length=50), customers(37)
    errors = guesses(model, rows) - prices(rows)
    expected = {
        "mae": abs(errors).mean(),
        "truth": prices(rows).mean(),
        "loss": (errors**2).mean(),
        "count": len(errors),
    }
    for _ in range(2):
        scores = model.evaluate(rows)[PRICE]
        assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_one_metric_object_keeps_training_and_validation_apart(scalar):
    rows, held = customers(), customers(20, 1)
    far = [{**row, "orders": [{**order, "price": 1000.0} for order in row["orders"]]} for row in held]
    model = fitted(priced(scalar()), rows, far, max_epochs=2, val_check_interval=2, num_sanity_val_steps=1)
    for epoch in model.history:
        assert epoch["train"][PRICE]["mae"] < 3
        assert epoch["validate"][PRICE]["mae"] == pytest.approx(1000, abs=3)
        assert epoch["train"][PRICE]["truth"] == pytest.approx(prices(rows).mean(), abs=1e-5)


def test_embed_restores_the_geometry_with_zeros_where_nothing_is_present(scalar):
    model, rows = priced(scalar(), mask=()), customers(3)
    field, embedder = model.encode(rows)[PRICE], model.embedder(PRICE)
    parcel = embedder.embed(field)
    assert parcel.payload.shape == (*field.state.shape, 16)
    assert parcel.present.reshape(3, 8).sum(1).tolist() == [len(row["orders"]) for row in rows]
    assert (parcel.origin, parcel.destination) == (PRICE, "/orders")
    assert not parcel.payload[~parcel.present].any()
    torch.testing.assert_close(
        parcel.payload[parcel.present], embedder.linear(torch.tensor(prices(rows))[:, None].float())
    )


@pytest.mark.parametrize("conditioned", [True, False])
def test_only_a_conditioned_decoder_tells_the_items_of_one_parent_apart(scalar, conditioned):
    model = fitted(priced(scalar(conditioned=conditioned)), customers())
    row = {"age": 0.0, "orders": [{"sku": "s0"}, {"sku": "s1"}]}
    first, second = guesses(model, [row])
    assert (abs(first - second) > 1e-6) == conditioned


def test_an_unconditioned_decoder_at_the_root_still_sees_the_root(scalar):
    model = rf.Model.xs(
        d_model=16, age=rf.datatype(scalar().name), y=rf.datatype(scalar(conditioned=False).name)(mask=True)
    )
    first, second = model.predict([{"age": 0.0}, {"age": 1.0}]).flatten()["y.guess"].to_pylist()
    assert first != pytest.approx(second)


def test_a_query_of_zero_pools_as_the_mean_does(scalar):
    extension, rows = scalar(), customers(4)
    query, mean = priced(extension, pooling="query"), priced(extension, pooling="mean")
    assert mean.load_state_dict(query.state_dict(), strict=False).missing_keys == []
    assert guesses(query, rows) != pytest.approx(guesses(mean, rows), abs=1e-6)
    for parameter in query.decoder(PRICE).ancestor_pool.query.parameters():
        parameter.data.zero_()
    assert guesses(query, rows) == pytest.approx(guesses(mean, rows), abs=1e-6)


def test_learn_gets_the_pristine_training_values_once_an_epoch_and_no_others(scalar):
    model, rows = priced(scalar()), customers()
    fitted(model, rows, customers(8, 1), max_epochs=2, restore_best=False)
    model.evaluate(customers(8, 2)), model.predict(customers(8, 2))
    assert float(model.embedder(PRICE).total) == pytest.approx(2 * prices(rows).sum())


def test_the_salt_is_shared_by_fields_and_changes_only_with_the_training_step(scalar):
    extension, seen = scalar(), []

    @extension.register
    class Embedder(extension.components["Embedder"]):
        context = "resource"

    @extension.register
    class TensorField(extension.components["TensorField"]):
        @classmethod
        def new(cls, **given):
            seen.append((given["strata"], given["context"].salt, given["context"].state))
            return super().new(**given)

    request = rf.datatype(extension.name)
    model = fitted(tiny(age=request, id=request), customers(32), customers(4), max_epochs=2)
    model.predict(customers(4))
    training = [salt for strata, salt, _ in seen if strata == rf.Strata.train]
    assert training[::2] == training[1::2]
    assert len(set(training)) == 4
    assert len({salt for strata, salt, _ in seen if strata != rf.Strata.train}) == 1
    assert {state for *_, state in seen} == {"resource"}


def test_the_loss_weight_scales_a_fields_gradient(scalar):
    extension, gradients = scalar(), []
    for weight in (1.0, 3.0):
        model = priced(extension, weight=weight)
        model.training_step(model.encode(customers(8), "train")).backward()
        gradients.append((model.decoder(PRICE).linear.weight.grad, model.decoder("/churns").head.weight.grad))
    torch.testing.assert_close(gradients[1], (3 * gradients[0][0], gradients[0][1]))


@pytest.mark.filterwarnings("ignore:.*(LeafSpec|GPU available but not used|Total length of `list`)")
def test_a_datatypes_callbacks_run_once_for_each_run(scalar):
    extension, started = scalar(), []

    @extension.callback
    class Counter(Callback):
        def on_train_start(self, trainer, pl_module):
            started.append("fit")

        def on_test_start(self, trainer, pl_module):
            started.append("test")

    model = tiny(age=rf.datatype(extension.name), id=rf.datatype(extension.name))
    fitted(model, customers(8))
    run, data = trainer(), rf.ArrowDataModule(model, train=customers(8), test=customers(8))
    run.fit(model, data), run.test(model, data, verbose=False)
    assert started == ["fit", "fit", "test"]


def test_output_is_compiled_once_for_a_prediction_run(scalar):
    extension, compiled = scalar(), []

    @extension.register
    def output(module, address):
        compiled.append(address)
        return pa.struct([("guess", pa.float32())])

    priced(extension).predict(customers(40))
    assert compiled == [PRICE]


def test_a_saved_field_of_an_earlier_version_is_migrated(scalar, tmp_path):
    extension = scalar()
    model = fitted(priced(extension), customers(16))
    model.save(tmp_path / "model")
    extension.version = 2
    with pytest.raises(rf.PluginError, match=r"version 1 .* version 2"):
        rf.Model.load(tmp_path / "model")
    extension.migrate = lambda _, options, state: (
        options,
        {**state, "decoder.linear.bias": state["decoder.linear.bias"] + 1},
    )
    rows = customers(2)
    assert guesses(rf.Model.load(tmp_path / "model"), rows) == pytest.approx(guesses(model, rows) + 1, abs=1e-5)
    extension.migrate = lambda _, options, state: (options, state["absent"])
    with pytest.raises(rf.PluginError, match=f"{PRICE}: datatype 'scalar_0': migrate raised KeyError"):
        rf.Model.load(tmp_path / "model")


@pytest.mark.parametrize("change", [{"mask": False}, {"active": False}], ids=["decoder", "leaf"])
def test_migrate_sees_shelved_tensors_and_may_ask_where_the_field_is(scalar, change, tmp_path):
    def migrate(version, options, state, ancestors):
        assert [branch.get("length") for branch in ancestors] == [8, None]
        assert "embedder.linear.weight" in state
        return options, {**state, "decoder.linear.bias": state["decoder.linear.bias"] + 1}

    extension, rows = scalar(), customers(2)
    model = fitted(priced(extension), customers(16))
    before = guesses(model, rows)
    model.update(PRICE, **change).save(tmp_path / "model")
    extension.version, extension.migrate = 2, migrate
    loaded = rf.Model.load(tmp_path / "model").update(PRICE, mask=True, active=True)
    assert guesses(loaded, rows) == pytest.approx(before + 1, abs=1e-5)


def with_loss(extension, change):
    own = extension.components["loss"]

    @extension.register
    def loss(module: rf.Model, prediction: rf.Prediction, batch: rf.TensorFieldBase, strata: rf.Strata):
        return change(own(module, prediction, batch, strata), module, strata)

    return priced(extension)


@pytest.mark.parametrize("stage", [rf.Strata.train, rf.Strata.validate])
def test_a_loss_that_is_not_finite_stops_the_fit_and_names_the_field(scalar, stage):
    model = with_loss(scalar(), lambda loss, _, strata: loss + math.inf if strata == stage else loss)
    with pytest.raises(rf.TrainingError, match=f"{PRICE}: .* not finite"):
        fitted(model, customers(), customers(8))


def test_a_metric_may_keep_predictions_that_have_gradients(scalar):
    metric = BinaryAUROC()

    def tracking(loss, module, strata):
        metric.update(torch.stack([0 * loss + 0.2, 0 * loss + 0.8]), torch.tensor([0, 1]))
        module.track((PRICE, strata, "auc", "content"), value=metric)
        return loss

    (epoch,) = fitted(with_loss(scalar(), tracking), customers(), customers(8)).history
    assert epoch["train"][PRICE]["auc"] == epoch["validate"][PRICE]["auc"] == 1


def test_a_metric_with_several_values_names_the_field(scalar):
    def tracking(loss, module, strata):
        metric = CatMetric()
        metric.update(torch.ones(3))
        module.track((PRICE, strata, "all", "content"), value=metric)
        return loss

    with pytest.raises(rf.PluginError, match=f"{PRICE}: the metric 'all'"):
        with_loss(scalar(), tracking).evaluate(customers(4))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda loss, *_: loss[None], "scalar tensor"),
        (lambda *_: 1 / 0, "ZeroDivisionError"),
        (lambda loss, module, strata: module.track((PRICE, strata, "x", "content"), torch.ones(2)).sum(), "scalar"),
    ],
)
def test_a_broken_loss_names_the_datatype(scalar, change, message):
    with pytest.raises(rf.PluginError, match=f"{PRICE}: datatype 'scalar_0'.*{message}"):
        with_loss(scalar(), change).evaluate(customers(4))


GUESS = pa.struct([("guess", pa.float32())])


@pytest.mark.parametrize(
    ("component", "replacement", "message"),
    [
        ("output", lambda *_: pa.float32(), "Return a pyarrow.struct"),
        ("output", lambda *_: pa.struct([("state", pa.float32())]), "declares 'state'"),
        ("write", lambda *_: pa.array([{"guess": 1.0}]), "declared type"),
        ("write", lambda *_: pa.array([{"guess": 1.0}], GUESS), "one for each of the 32 positions"),
        ("TensorField.new", lambda **_: None, "Return the TensorField"),
        ("Embedder.forward", lambda self, inputs: inputs.content, "Return a Parcel"),
        ("Embedder.forward", lambda self, inputs: self.parcel(inputs.content), "d_model"),
        ("Decoder.decode", lambda self, pooled: TensorDict({"guess": pooled.flatten()}), "shape starts with"),
    ],
)
def test_a_component_that_breaks_the_contract_is_named(scalar, component, replacement, message):
    extension = scalar()
    name, _, method = component.partition(".")
    if method:
        setattr(extension.components[name], method, replacement)
    else:
        extension.components[name] = replacement
    with pytest.raises(rf.PluginError, match=f"{PRICE}: datatype 'scalar_0'.*{message}"):
        priced(extension).predict(customers(4))

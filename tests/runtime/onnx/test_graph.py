"""An exported model predicts what the model does, for every part of the network."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

import relflow as rf
from relflow_scoring import Scorer

SKUS = [f"sku{n}" for n in range(14)]


def shoppers(seed, count=24, strangers=0):
    random, skus = np.random.default_rng(seed), [*SKUS, *(f"new{n}" for n in range(strangers))]

    def maybe(value):
        return None if random.random() < 0.15 else value

    def sku():
        return str(random.choice(skus))

    def line():
        values = {"sku": sku(), "kind": str(random.choice(["kg", "m"])), "size": random.lognormal(2), "next": sku()}
        return {name: maybe(value) for name, value in values.items()} | {"hide": bool(random.random() < 0.3)}

    def order():
        lines = [line() for _ in range(random.choice([0, 1, 3, 20]))]
        values = {"day": int(random.integers(90)), "gift": bool(random.random() < 0.5), "lines": lines, "top": sku()}
        return {name: maybe(value) for name, value in values.items()} | {"hide": bool(random.random() < 0.3)}

    return [
        {
            "likes": maybe(sku()),
            "tags": maybe([sku() for _ in range(random.integers(3))]),
            "home": maybe({"rooms": maybe(float(random.integers(6))), "hide": bool(random.random() < 0.3)}),
            "orders": maybe([order() for _ in range(random.integers(5))]),
            "buys": [sku() for _ in range(2)],
            "stays": bool(random.random() < 0.5),
            "spend": random.lognormal(4),
            "plan": str(random.choice(["Yes", "No"])),
        }
        for _ in range(count)
    ]


def orders(line=None, /, **order):
    lines = rf.Branch(**{"length": 18, "sku": rf.Category, "size": rf.Number} | (line or {}))
    return rf.Branch(**{"length": 3, "day": rf.Number, "gift": rf.Boolean, "lines": lines} | order)


def shared(datatype=rf.Category, **options):
    return datatype(vocabulary="sku", **options)


HIDE, SKIP = rf.Mask(query="hide", reconstruct=True), rf.Mask(query="hide", skip=True)
TARGETS = {
    "stays": rf.Boolean(mask=True),
    "spend": rf.Number(mask=True),
    "plan": rf.Category(mask=True, positive="Yes"),
}
SCHEMAS = {
    "targets of the record": {"likes": rf.Category, "tags": rf.Set, "orders": orders(), **TARGETS},
    "long branches": {"orders": orders(length=5000), **TARGETS},
    "the first edition": {"edition": 1, "orders": orders(), **TARGETS},
    "attention": {"n_layers": 2, "orders": orders(order_by="day", descending=True), **TARGETS},
    "measurements": {"orders": orders({"kind": rf.Category, "size": rf.Number(by="kind")}), **TARGETS},
    "a kind from above": {"likes": rf.Category, "orders": orders({"size": rf.Number(by="/likes")}), **TARGETS},
    "nested targets and embeddings": {
        "embed": True,
        "orders": orders(
            {"next": rf.Category(mask=True, embed=True)}, embed=True, gift=rf.Boolean(mask=True, pooling="mean")
        ),
    },
    "masks by query": {
        "n_layers": 1,
        "home": rf.Branch(mask=SKIP, rooms=rf.Number),
        "orders": orders({"mask": SKIP, "sku": rf.Category(embed=True)}, mask=HIDE),
        "stays": rf.Boolean(mask=True),
    },
    "matching and pointing": {
        "likes": shared(),
        "tags": shared(rf.Set),
        "orders": orders({"sku": shared()}),
        "buys": shared(rf.Set, mask=True),
        "stays": rf.Boolean(mask=True),
    },
    "pointing within lists": {"orders": orders({"sku": shared(), "next": shared(mask=True)}, top=shared(mask=True))},
    "labels seen in items that are cut off": {
        "tags": shared(rf.Set),
        "orders": orders(
            {"length": 2, "mask": SKIP, "sku": shared(), "next": shared(mask=True, exclude_seen=True)},
            length=2,
            mask=HIDE,
        ),
    },
    "a threshold on unseen labels": {
        "orders": orders({"sku": shared()}),
        "buys": shared(rf.Set, mask=True, exclude_seen=True, threshold=0.1),
    },
}


def taught(model, rows):
    """With its labels and scales learned, and every weight moved from its start, which is often zero."""
    model.encode(rows, "train")
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator) * min(1, 16 / model.schema.d_model)
    return model


def near(expected):
    if isinstance(expected, dict):
        return {name: near(value) for name, value in expected.items()}
    if isinstance(expected, list):
        return list(map(near, expected))
    return pytest.approx(expected, rel=1e-4, abs=2e-5) if isinstance(expected, float) else expected


@pytest.mark.parametrize("declared", SCHEMAS.values(), ids=SCHEMAS)
def test_an_exported_model_predicts_as_the_model_does(declared):
    model = taught(rf.Model.xs(d_model=16, **declared), shoppers(0, 40))
    scorer, rows = Scorer.load(model.to_onnx()), shoppers(1, strangers=4)
    expected = model.predict(rows, warn=False)
    assert scorer.predict(pa.Table.from_pylist(rows), warn=False).schema == expected.schema
    assert scorer.predict(rows, warn=False) == near(expected.to_pylist())
    for row in (rows[0] | {"orders": []}, rows[0] | {"orders": [{"day": 1, "gift": None, "lines": [], "hide": False}]}):
        assert scorer.predict_one(row) == near(model.predict([row, *rows], warn=False)[:1].to_pylist()[0])


@pytest.mark.parametrize("preset", ["xs", "sm", "md", "lg", "xl"])
def test_every_preset_is_exported(preset):
    model, rows = taught(getattr(rf.Model, preset)(orders=orders(), **TARGETS), shoppers(0, 8)), shoppers(1, 4)
    assert Scorer.load(model.to_onnx()).predict(rows) == near(model.predict(rows).to_pylist())


@pytest.mark.parametrize(
    "folder", sorted((Path(__file__).parents[2] / "stored").glob("format-*")), ids=lambda f: f.name
)
def test_a_model_of_an_earlier_release_is_exported(folder):
    rows, expected = (json.loads((folder / f"{name}.json").read_text()) for name in ("rows", "predicted"))
    assert Scorer.load(rf.Model.load(folder / "model.relflow").to_onnx()).predict(rows[:3]) == near(expected)


def test_several_threads_lose_no_term_of_a_sum():
    model = taught(rf.Model.xs(d_model=16, **SCHEMAS["matching and pointing"]), shoppers(0))
    file, rows = model.to_onnx(), shoppers(1, 200)
    assert Scorer.load(file, threads=4).predict(rows, warn=False) == near(Scorer.load(file).predict(rows, warn=False))


def test_a_preprocess_step_is_refused_by_name():
    def tidy(table):
        return table

    model = rf.Model.xs(likes=rf.Category, stays=rf.Boolean(mask=True))
    model.fit(shoppers(0), None, preprocess=tidy, max_epochs=1, enable_progress_bar=False)
    with pytest.raises(rf.SchemaError, match="step 'tidy'"):
        model.to_onnx()


def test_a_datatype_without_the_component_is_refused_by_name(monkeypatch):
    model = taught(rf.Model.xs(orders=orders(), **TARGETS), shoppers(0))
    monkeypatch.delitem(rf.Boolean.extension.components, "Export")
    with pytest.raises(rf.SchemaError, match=r"/orders/gift \(boolean has no Export.*/stays"):
        model.to_onnx()

"""Number(by=) puts each value on the scale of the label beside it."""

from datetime import timedelta
from typing import ClassVar

import numpy as np
import pytest
from hypothesis import strategies as st

import relflow as rf
from relflow.testing import Conformance
from tests.core.masking.models import awake, close
from tests.runtime.records import fitted
from tests.runtime.stays import LEVELS, stays, ward


def declared(kind=None, **options):
    return rf.Model.xs(d_model=16, embed=True, kind=kind or rf.Category(), value=rf.Number(by="kind", **options))


def taught(rows, model=None):
    model = model or declared()
    for start in range(0, len(rows), 8):
        model.encode(rows[start : start + 8], "train")
    return model


def readings(kind, values):
    return [{"kind": kind, "value": value} for value in values]


def standard(model, kind, values):
    return model.encode(readings(kind, values))["/value"].measures[1][:, 0]


def test_each_label_has_its_own_scale_as_the_vocabulary_grows():
    noise = np.random.default_rng(0).normal(size=96)
    levels = {f"kind {power}": 2.0**power for power in range(3, 40, 2)}
    model = taught([row for kind, level in levels.items() for row in readings(kind, level * (1 + noise / 20))])
    for kind, level in levels.items():
        assert standard(model, kind, [0.95 * level, level, 1.05 * level]) == pytest.approx([-1, 0, 1], abs=0.25)


def test_outliers_barely_move_a_scale_and_are_drawn_in():
    values = np.random.default_rng(0).normal(80, 5, 96)
    clean = taught(readings("pulse", values))
    values[[0, 40, 80]] = 1e12, -1e12, 0
    dirty = taught(readings("pulse", values))
    assert standard(dirty, "pulse", [75.0, 85.0]) == pytest.approx(standard(clean, "pulse", [75.0, 85.0]), abs=0.15)
    assert standard(dirty, "pulse", [-1e90, 1e90]).tolist() == [-5, 5]


def test_a_full_sample_is_not_kept():
    model = taught(readings("pulse", np.arange(200.0)))
    assert not model.embedder("/value").measurements.scales.rows()[:, 3:].any()


@pytest.mark.parametrize(
    ("label", "counts"), [({"kind": "pulse"}, True), ({"kind": "new"}, False), ({}, False), ({"hide": True}, False)]
)
def test_a_value_counts_only_beside_a_known_and_visible_label(label, counts):
    rows = [{"kind": "pulse", "value": float(value), "hide": False} for value in range(60, 100)]
    model = awake(declared(rf.Category(mask=rf.Mask(query="hide"))), rows)
    row = {"kind": "pulse" if "hide" in label else None, "hide": False, **label}
    low, high = model.predict([{**row, "value": 60.0}, {**row, "value": 99.0}]).to_pylist()
    assert (low != close(high)) == counts


def test_a_duration_is_read_in_seconds():
    seconds, lengths = range(40), [timedelta(seconds=each) for each in range(40)]
    expected = standard(taught(readings("wait", seconds)), "wait", seconds)
    assert standard(taught(readings("wait", lengths)), "wait", lengths) == pytest.approx(expected)


@pytest.mark.parametrize("kind", [rf.Cluster(), rf.Enum(labels=list(LEVELS))], ids=["cluster", "enum"])
def test_any_field_with_one_label_gives_the_kind(kind):
    model = taught(readings("ph", [7.0, 7.2, 7.4]), declared(kind))
    assert standard(model, "ph", [7.2]) == pytest.approx([0], abs=1e-4)


def test_the_label_may_be_in_an_enclosing_branch():
    values = rf.Branch(length=3, value=rf.Number(query=(), by="/kind"))
    rows = [{"kind": "a", "values": [1, 2, 3], "y": True}, {"kind": "b", "values": [100, 200, 300], "y": False}]
    model = fitted(rf.Model.xs(kind=rf.Category, values=values, y=rf.Boolean(mask=True)), rows)
    assert model.encode(rows)["/values/value"].measures[1][[1, 4], 0] == pytest.approx([0, 0], abs=1e-4)


@pytest.mark.parametrize(
    ("by", "message"),
    [
        ("knid", "cannot refer to '/knid'.*'/kind'"),
        ("value", "cannot refer to '/value'.*another active leaf"),
        ("size", "by='size' is a number field.*Category"),
        ("tags", "by='tags' is a set field.*Category"),
    ],
)
def test_by_must_name_another_field_with_one_label(by, message):
    with pytest.raises(rf.SchemaError, match=f"/value: .*{message}"):
        rf.Model.xs(kind=rf.Category, size=rf.Number, tags=rf.Set, value=rf.Number(by=by))


@pytest.mark.parametrize("mask", [True, rf.Mask(rate=0.5, reconstruct=True)], ids=["target", "rate"])
def test_it_can_be_predicted(mask):
    rows = stays()
    model = fitted(ward(rf.Number(by="kind", mask=mask)), rows)
    assert np.isfinite(model.evaluate(rows)["/readings/value"]["rmse"])


class TestNumberByLabel(Conformance):
    datatype = "number"
    values = st.floats(-1e9, 1e9)
    options: ClassVar = {"by": "/kind"}
    companions: ClassVar = {"kind": ("category", {}, st.sampled_from(["a", "b"]))}
    devices = ("cpu", "cuda")

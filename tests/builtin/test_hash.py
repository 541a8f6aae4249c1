import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import relflow as rf
from relflow.testing import Conformance

MODEL = rf.Model.xs(id=rf.Hash)


def hashes(values, model=MODEL, strata="predict"):
    return model.encode(pa.table({"id": values}), strata)["/id"].content.tolist()


@given(st.lists(st.text("ab\0é", max_size=3), min_size=1))
def test_hashes_are_equal_exactly_where_ids_are(ids):
    hashed = np.array(hashes(ids))
    assert (hashed[:, None] == hashed).tolist() == [[one == other for other in ids] for one in ids]


@pytest.mark.parametrize("datatype", [pa.int8(), pa.uint16(), pa.uint64(), pa.float64(), pa.string()], ids=str)
def test_an_integer_hashes_alike_in_any_width_and_as_digits(datatype):
    assert hashes(pa.array([0, 7, 127]).cast(datatype)) == hashes([0, 7, 127])


def test_a_negative_integer_differs_from_the_unsigned_one_with_its_bits():
    assert hashes([-1]) != hashes(pa.array([2**64 - 1], pa.uint64()))


@pytest.mark.parametrize(
    "layout",
    [pa.large_string(), pa.string_view(), pa.binary(), pa.binary(2), pa.dictionary(pa.int8(), pa.string())],
    ids=str,
)
def test_text_hashes_alike_in_any_layout_and_any_batch(layout):
    assert hashes(pa.array(["zz", "ab", "é"]).cast(layout)[1:]) == hashes(["ab"]) + hashes(["é"])


def test_consecutive_ids_have_distinct_hashes_with_fair_bits():
    hashed = np.array(hashes(np.arange(20_000)))
    assert len(set(hashed)) == 20_000
    assert ((hashed[:, None] >> np.arange(64)) & 1).mean(0) == pytest.approx(0.5, abs=0.02)


def test_another_process_gives_the_same_hash():
    code = "import relflow as rf; print(rf.Model.xs(id=rf.Hash).encode([{'id': 'a'}])['/id'].content.item())"
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "1"})
    assert [int(printed)] == hashes(["a"])


def test_the_salt_changes_with_each_training_batch_and_the_seed_and_not_otherwise():
    model = rf.Model.xs(id=rf.Hash)
    assert hashes(["a"], model, "train") != hashes(["a"], model, "train")
    assert hashes(["a"], model, "validate") == hashes(["a"]) != hashes(["a"], rf.Model.xs(id=rf.Hash, seed=1))


def test_an_id_has_one_vector_in_every_field():
    model = rf.Model.xs(a=rf.Hash, items=rf.Branch(length=2, b=rf.Hash))
    batch = model.encode([{"a": 5, "items": [{"b": 5}, {"b": 6}]}], "train")
    (root,), (same, other) = (model.embedder(at).embed(batch[at]).payload.tolist() for at in ("/a", "/items/b"))
    assert root == same != other


@pytest.mark.parametrize("bad", [1.5, 2.0**60])
def test_a_float_that_is_no_exact_integer_is_refused_with_its_row(bad):
    with pytest.raises(rf.DataError, match=r"/id: row 1 has .* exact integer"):
        hashes([1.0, bad])


def test_it_cannot_be_a_target():
    with pytest.raises(rf.PluginError, match=r"/id: datatype 'hash': it has no Decoder"):
        rf.Model.xs(id=rf.Hash(mask=True))


class TestConformance(Conformance):
    datatype = "hash"
    values = st.text(max_size=8)

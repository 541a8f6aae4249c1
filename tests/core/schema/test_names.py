"""Any string can name a column."""

import pickle

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import relflow as rf
from tests.core.masking.models import awake, quick

ODD = ["unit price", "a.b", "größe", "length", "type", "training", "a/b", "a~1b", "a~2b", ".x", "[0]"]


def test_an_address_prints_as_a_json_pointer():
    assert str(rf.Address()) == "/"
    assert str(rf.Address("orders", "merchant")) == "/orders/merchant"
    assert str(rf.Address("a/b", "m~n")) == "/a~1b/m~0n"
    assert {rf.Address("a", "b"): 1}["/a/b"] == 1
    with pytest.raises(rf.SchemaError, match="'/orders'"):
        rf.Address.parse("orders")


@quick(50)
@given(st.lists(st.text("a/~01.", min_size=1, max_size=4), max_size=3))
def test_an_address_gives_back_its_names(names):
    address = rf.Address(*names)
    assert rf.Address.parse(str(address)).names == pickle.loads(pickle.dumps(address)).names == tuple(names)


@pytest.fixture(scope="module")
def data():
    flat = {name: float(number) for number, name in enumerate(ODD)}
    return pa.Table.from_pylist([{**flat, "a": {"b": -1.0}, "odd.items": [flat]}])


def test_a_query_is_a_literal_key_in_tables_and_files(data, tmp_path):
    pq.write_table(data, tmp_path / "odd.parquet")
    fields = {f"f{number}": rf.Number(query=name) for number, name in enumerate(ODD)}
    model = rf.Model.xs(**fields, through=rf.Number(query=("a", "b")))
    for form in (data, data.to_pandas(), tmp_path / "odd.parquet"):
        batch = model.encode(form)
        assert [batch[address].content.item() for address in batch] == [*range(len(ODD)), -1]


def test_a_dataset_column_is_named_literally():
    dataset = ds.dataset(pa.table({"a.b": [1], "a": [{"b": 2}], ".a": [3]}))
    batch = rf.Model.xs(x=rf.Number(query="a.b"), y=rf.Number(query=".a")).encode(dataset)
    assert (batch["/x"].content.item(), batch["/y"].content.item()) == (1, 3)


def test_odd_names_work_in_output_and_saved_models(data, tmp_path):
    fields = dict.fromkeys(ODD, rf.Number(mask=rf.Mask(rate=0.5, reconstruct=True)))
    model = awake(rf.Model.xs(d_model=4, fields={**fields, "odd.items": rf.Branch(length=1, fields=fields)}), data)
    output = model.predict(data)
    assert output.column_names == [*ODD, "odd.items"]
    assert list(output["odd.items"].to_pylist()[0][0]) == ODD
    model.save(tmp_path / "odd.relflow")
    assert rf.Model.load(tmp_path / "odd.relflow").predict(data).equals(output)

"""Branches keep the items that a loop over Python lists would keep."""

import logging

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import relflow as rf
from relflow.arrow.levels import Level
from relflow_runtime.splits.in_memory import Rows
from tests.core.masking.models import awake, close, quick


def lists_of(items):
    return st.none() | st.lists(st.none() | items, max_size=5)


LINES = st.fixed_dictionaries({"n": st.none() | st.integers(0, 99)})
RECORDS = st.fixed_dictionaries({"orders": lists_of(st.fixed_dictionaries({"lines": lists_of(LINES)}))})


def kept(items, length, overflow):
    numbered = list(enumerate(items or []))
    return numbered[-length:] if overflow == "tail" else numbered[:length]


@quick(100)
@given(
    rows=st.lists(RECORDS, min_size=1, max_size=5),
    lengths=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    overflow=st.sampled_from(["tail", "head"]),
    kind=st.sampled_from([pa.list_, pa.large_list, pa.list_view]),
    cut=st.integers(0, 5),
)
def test_packed_levels_hold_what_a_loop_finds(rows, lengths, overflow, kind, cut):
    chosen = list(reversed(range(len(rows))))
    expected, dense = [], np.full((len(rows), *lengths), rf.Tokens.padded)
    for i, row in enumerate(chosen):
        for j, (_, order) in enumerate(kept(rows[row]["orders"], lengths[0], overflow)):
            for k, (origin, line) in enumerate(kept(order and order["lines"], lengths[1], overflow)):
                value = line and line["n"]
                expected.append((row, origin, value))
                dense[i, j, k] = rf.Tokens.null if value is None else rf.Tokens.valued

    table = pa.Table.from_pylist(
        rows, pa.schema({"orders": kind(pa.struct({"lines": kind(pa.struct({"n": "int8"}))}))})
    )
    level = Level.root(Rows.read(pa.concat_tables([table[:cut], table[cut:]]), {"orders"}).records, np.array(chosen))
    for name, length in zip(("orders", "lines"), lengths, strict=True):
        level = level.lists((name,), level.address.child(name), length).fitted(overflow)
    column = level.column(("n",), level.address)
    assert list(zip(level.rows, level.origin, column.to_pylist(), strict=True)) == expected
    field = rf.RaggedField.packed(column, level.address, level.rows).spread(level.slots, level.shape)
    assert field.dense.tolist() == dense.tolist()
    placed = field.place(field.values.to_numpy(), fill=-1)
    assert placed[placed >= 0].tolist() == [value for *_, value in expected if value is not None]
    assert ((placed >= 0) == (dense == rf.Tokens.valued)).all()


def shop(**options):
    orders = rf.Branch(**{"length": 32, "embed": True, **options}, price=rf.Number)
    return rf.Model.xs(d_model=8, batch_size=3, embed=True, orders=orders, again=rf.Boolean(mask=True))


def customer(count, again=True):
    return {"orders": [{"price": float(n)} for n in range(count)], "again": again}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"Orders ": [], "id": 1}], "/orders: the data has no column 'orders'. The closest name is 'Orders '"),
        ([{"orders": [{"prize": 1, "id": 1}]}], "/orders/price: .*'price' in the items of /orders.* is 'prize'"),
        ([{"orders": {"price": 1}}], "/orders: .*Leave out `length`"),
        ([{"orders": "many"}], "/orders: .*needs a list or a map"),
        ([{"orders": [1.5]}], r"/orders/price: .*query=\(\)"),
        ([{"orders": [{"price": [1.5]}]}], "/orders/price: row 0 .*Branch"),
        ([{"orders": [{"price": "1,5"}]}], "/orders/price: .*'1,5'.*Cast the column"),
    ],
)
def test_data_of_another_shape_is_refused_with_the_address_and_a_remedy(rows, message):
    with pytest.raises(rf.DataError, match=message):
        shop().predict(rows)


def test_a_list_under_a_branch_without_a_length_asks_for_one():
    with pytest.raises(rf.DataError, match=r"/orders: .*Branch\(length="):
        shop(length=None).predict([customer(1)])


def test_null_and_empty_branches_keep_their_rows_and_give_finite_answers():
    model = awake(shop(), [customer(3)])
    rows = [{"orders": orders} for orders in (None, [], [None], [], None, [], [{"price": 2.0}])]
    output = model.predict(rows).to_pylist()
    assert [row["orders"] and len(row["orders"]) for row in output] == [None, [], 1, [], None, [], 1]
    assert np.isfinite([[*row["embedding"], row["again"]["probability"]] for row in output]).all()
    assert output == close([model.predict([row]).to_pylist()[0] for row in rows])
    assert output[1]["embedding"] != close(output[2]["embedding"])


@pytest.mark.parametrize(("overflow", "expected"), [("tail", range(68, 100)), ("head", range(32))])
def test_overflow_keeps_one_end_and_predicts_null_for_the_rest(overflow, expected):
    model = shop(overflow=overflow)
    assert model.encode([customer(100)])["/orders/price"].content.tolist() == list(expected)
    (orders,) = model.predict([customer(100)])["orders"].to_pylist()
    assert [order is not None for order in orders] == [n in expected for n in range(100)]


def test_overflow_error_names_the_row_and_the_size():
    with pytest.raises(rf.DataError, match="/orders: row 4 has 33 items, but length is 32"):
        shop(overflow="error").predict([customer(32)] * 4 + [customer(33)])


def test_a_fit_reports_once_what_share_overflow_drops(caplog):
    rows = [customer(100), customer(20, False), customer(32), customer(8, False)]
    with caplog.at_level(logging.INFO, logger="relflow"):
        shop().fit(rows, rows, max_epochs=2, enable_progress_bar=False)
    (report,) = [record for record in caplog.records if "dropped" in record.getMessage()]
    assert report.name == "relflow"
    assert report.getMessage().startswith(f"/orders: {68 / 160:.1%}")

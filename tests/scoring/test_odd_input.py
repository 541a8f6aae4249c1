"""For any input, the scorer answers as the model does, or refuses in the model's words."""

import enum
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import relflow as rf
from relflow_scoring import DataError
from tests.scoring.agreement import Pair, close

NAN, INF, YORK = float("nan"), float("inf"), "America/New_York"
NOON = datetime(2024, 3, 9, 12)
Grade = enum.StrEnum("Grade", "a")

NUMBERS = [0, 1, 2, -7, 2**53 + 1, 2**63 - 1, 2**63, 10**400, 1.0, 2.5, -0.0, 1e39, 1e300, INF, -INF, True]
NUMBERS += [Decimal("1.50"), Decimal(2), np.float32(2), np.int8(1), np.bool_(True)]
TEXTS = ["a", "unseen", "", "1", "é\0", "\ud800", b"a", Grade.a, np.str_("b")]
TIMES = [NOON, NOON.date(), NOON.replace(tzinfo=UTC), datetime(2024, 11, 3, 1, 30, fold=1, tzinfo=ZoneInfo(YORK))]
TIMES += [datetime.min, date.max, pd.Timestamp(NOON), np.datetime64(NOON), time(3), timedelta(hours=5)]
TIMES += ["2024-03-09", "2024-03-10 02:30", "2024-11-03T01:30:00.123456789", "2024-03-09T14:30+05", "2024-02-30"]
TIMES += [
    "2024-03-09T23:59:60Z",
    "2024-03-09T24:00",
    "0000-01-01",
    "2024-03-09\n",
    "9/3/2024",
    "2024-03-09T10:00+05:99",
]
NESTED = [[], [None], ["a", "a", None, "new"], [1, 2], [1.0, NAN], [1.0, INF], [1, 2, 3], (1.5, 2), np.ones(2), [["a"]]]
NESTED += [[True, False], ["a", 1], {"a"}, {"k": 1}, [{"k": 1}], object()]
ODD = [None, NAN, pd.NA, pd.NaT, *NUMBERS, *TEXTS, *TIMES, *NESTED]

FIELDS = {
    "number": (rf.Number, [1.5, 4.0]),
    "duration": (rf.Number, [timedelta(1), timedelta(3)]),
    "boolean": (rf.Boolean, [True, False]),
    "text labels": (rf.Category, ["a", "b"]),
    "integer labels": (rf.Category, [1, 2]),
    "date labels": (rf.Category, [NOON.date(), date.min]),
    "set": (rf.Set, [["a"], ["a", "b"]]),
    "enum": (rf.Enum(labels=["a", "b"]), ["a", "b"]),
    "hash": (rf.Hash, ["a", "b"]),
    "vector": (rf.Vector(width=2), [[1.0, 2.0], [0.0, 5.0]]),
    "clock": (rf.DateParts(parts=("weekday", "hour")), [NOON, NOON + timedelta(1.3)]),
    "clock of a zone": (rf.DateParts(parts=("weekday", "hour"), timezone=YORK), [NOON, NOON + timedelta(1.3)]),
    "list": (rf.Branch(length=2, k=rf.Number), [[{"k": 1}], [{"k": 3}]]),
    "list of values": (rf.Branch(length=2, k=rf.Number(query=())), [[1], [3]]),
    "struct": (rf.Branch(k=rf.Number), [{"k": 1}, {"k": 3}]),
}


@pytest.mark.parametrize(("declared", "usual"), FIELDS.values(), ids=FIELDS)
def test_a_field_takes_and_refuses_the_values_that_the_model_does(declared, usual):
    pair = Pair([{"x": value} for value in usual * 4], x=declared)
    cases = [[{"x": None}, {"x": value}] for value in ODD]
    pair.assert_agree(cases + [[{"x": usual[0]}, {"x": value}] for value in (usual[1], NAN, 2**53 + 1, "a", [1])])
    assert min(pair.answered, pair.refused) > 3


@pytest.mark.parametrize(("timezone", "now"), [(None, "2024-03-10"), (None, "2024-03-10T07:00Z"), (YORK, "2024-03-10")])
def test_two_times_are_compared_as_the_model_compares_them(timezone, now):
    at = rf.Branch(length=2, at=rf.Elapsed(since="/now", timezone=timezone))
    rows = [{"now": now, "seen": [{"at": now.replace("-10", f"-0{day}")}]} for day in range(1, 9)]
    pair = Pair(rows, now=rf.DateParts(parts=("hour",), timezone=timezone), seen=at)
    pair.assert_agree([{"now": now, "seen": [{"at": at}]}] for at in TIMES)


def lines(*keys):
    return [{"lines": [{"key": key, "n": n, "hide": n == 1} for n, key in enumerate(keys)]}]


@pytest.mark.parametrize(
    "options",
    [
        {"overflow": "error"},
        {"overflow": "error", "mask": rf.Mask(query="hide", skip=True)},
        {"overflow": "tail", "order_by": "key"},
        {"overflow": "head", "order_by": "key", "descending": True, "mask": rf.Mask(query="hide", skip=True)},
    ],
    ids=lambda options: "-".join([options["overflow"], *list(options)[1:]]),
)
def test_a_list_keeps_the_items_that_the_model_keeps(options):
    pair = Pair(lines(1, 2) * 4, lines=rf.Branch(length=3, embed=True, n=rf.Number, **options))
    keys = [(), (3, 1, 2), (4, 3, None, 1), (2, 2, 1, 2, 2), (NAN, INF, -INF, 0.5), ("b", "a", "é", "B"), (True, False)]
    keys += [("10", "9"), ("Mar 3", "Apr 1"), ("2024-03", "2023-11"), ("2024-03-09T10:00Z", "2024-03-09T11:00+05")]
    keys += [("2024-03-09T10:00Z", "2024-03-09"), ("a", "2024-03-09"), (2**63 - 1, -(2**63), 0)]
    cases = [lines(*each) for each in keys] + [lines(None, value, value) for value in (*TIMES, *NESTED[:4], b"a")]
    cases += [
        lines(1) + lines(5, 4, 3, 2, 1) + [{"lines": None}, {"lines": [None, None]}],
        [{"lines": [{"n": 1, "hide": False}]}],
    ]
    cases += [[{"lines": [{"key": 1, "n": 1, "hide": hide}]}] for hide in (None, 1, "yes", [True])]
    pair.assert_agree(cases)


@pytest.fixture(scope="module")
def shop():
    sku = {"vocabulary": "sku"}
    line = rf.Branch(length=3, overflow="head", sku=rf.Category(**sku), price=rf.Number, next=rf.Category(mask=True))
    order = {"day": 1, "lines": [{"sku": sku, "price": 2.0 + ord(sku), "next": sku} for sku in "abc"]}
    return Pair(
        [{"tags": ["a", "b"], "orders": [order], "buys": ["a"]}] * 8,
        tags=rf.Set(**sku),
        orders=rf.Branch(length=2, overflow="tail", order_by="day", day=rf.Number, lines=line),
        buys=rf.Set(mask=True, topk=1, **sku),
    )


GOOD = {"tags": ["a"], "orders": [{"day": 1, "lines": [{"sku": "b", "price": 3.5}]}]}


def test_missing_keys_and_odd_records_are_met_as_the_model_meets_them(shop):
    orders = [[], None, [None], [{}], [{"day": 1}], [{"day": 1, "line": []}], [{"day": 1, "lines": [{"sku": "a"}]}]]
    cases = [[GOOD | {"orders": each}] for each in orders] + [[GOOD, GOOD | {"orders": each}] for each in orders]
    cases += [[], [{}], [GOOD, {}], [{"tag": [], "orders": []}], [GOOD, None], [[GOOD]], ["text"], (GOOD,), [{1: 2}]]
    shop.assert_agree(cases)


def test_tables_and_frames_are_read_as_the_model_reads_them(shop):
    table = pa.Table.from_pylist([GOOD, GOOD | {"tags": None}, GOOD | {"orders": []}])
    types = [pa.large_list(pa.large_string()), pa.list_(pa.dictionary(pa.int8(), pa.string()))]
    types += [pa.list_view(pa.string()), pa.list_(pa.string_view())]
    cases = [table.set_column(0, "tags", pa.array([["a"], None, ["new", "b"]], each)) for each in types]
    cases += [table[:0], table[1:], pa.concat_tables([table, table[2:]]), table.to_batches()[0], pa.table({})]
    cases += [table.drop("tags"), table.drop("tags")[:0], table.append_column("tags", table["tags"])]
    cases += [pl.from_arrow(table), table.to_pandas().assign(unread=[1, "a", object()])]
    cases += [table.to_pandas().assign(tags=[1, "a", None]), table.to_pandas().rename(columns={"tags": "tag"})]
    shop.assert_agree(cases)


def test_an_error_counts_rows_from_the_start_of_the_data(shop):
    rows = [GOOD | {"orders": []}] * 9_000 + [GOOD | {"orders": [{"day": INF, "lines": []}]}]
    for data in (rows, pa.Table.from_pylist(rows)):
        with pytest.raises(DataError, match="/orders/day: row 9,000 has inf"):
            shop.scorer.predict(data)


def test_values_that_no_column_holds_are_refused_with_both_rows(shop):
    with pytest.raises(DataError, match=r"/orders: row 2 has 'x', which does not go with 1\..* in row 0"):
        shop.scorer.predict([GOOD, GOOD, GOOD | {"orders": [{"day": "x", "lines": []}]}])


def test_a_record_of_over_a_million_items_is_refused_by_its_row():
    rows = [{"a": [{"n": n}], "b": [{"n": n}], "y": n > 3} for n in range(8)]
    lists = {name: rf.Branch(length=600_000, n=rf.Number) for name in "ab"}
    scorer = Pair(rows, **lists, y=rf.Boolean(mask=True)).scorer
    with pytest.raises(DataError, match="Row 1 keeps 1,000,001 items"):
        scorer.predict([rows[0], {"a": [{"n": 1}] * 500_000, "b": [{"n": 1}] * 500_001}])


def test_endless_nesting_is_refused(shop):
    deep, loop = ["a"], []
    loop.append(loop)
    for _ in range(5_000):
        deep = [deep]
    for value in (deep, loop):
        for record in (GOOD | {"tags": value}, GOOD | {"orders": value}, GOOD | {"orders": [{"day": value}]}):
            with pytest.raises(DataError):
                shop.scorer.predict_one(record)


def maybe(strategy):
    return st.none() | strategy


SKU = maybe(st.sampled_from("abcxyz"))
LINE = st.fixed_dictionaries({"sku": SKU, "price": maybe(st.floats(-1e6, 1e6) | st.integers(-9, 9) | st.just(NAN))})
ORDER = st.fixed_dictionaries({"day": maybe(st.integers(0, 3)), "lines": maybe(st.lists(maybe(LINE), max_size=5))})
RECORD = st.fixed_dictionaries({"tags": maybe(st.lists(SKU, max_size=4)), "orders": maybe(st.lists(ORDER, max_size=4))})


@given(st.lists(RECORD, min_size=1, max_size=4))
def test_any_records_get_the_models_predictions(shop, rows):
    shop.assert_agree([rows])
    assert close(shop.scorer.predict_one(rows[0]), shop.model.predict(rows[:1], warn=False).to_pylist()[0])

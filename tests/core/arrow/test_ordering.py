"""`Branch(order_by=)` against Python's own stable sort."""

import datetime
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relflow as rf
from relflow.arrow.levels import Level
from relflow.masking.selection import select


def kept(lists, datatype=None, length=99, **options):
    """For each list of keys, the places in it of the items that are kept, in their new order."""
    keys = lists if isinstance(lists, pa.Array) else pa.array(lists, datatype and pa.list_(datatype))
    branch = rf.Branch(length=length, order_by=(), x=rf.Number, **options)
    root = Level.root(pa.StructArray.from_arrays([keys], ["items"]), np.arange(len(keys)))
    _, (_, level, _) = select(rf.Schema(items=branch).root, root, rf.Strata.predict, 0)
    return [level.origin[level.owner == row].tolist() for row in range(len(keys))]


def tiny(**fields):
    return rf.Model(d_model=8, n_heads=2, embed=True, **fields)


@settings(max_examples=100, deadline=None)
@given(
    lists=st.lists(st.none() | st.lists(st.sampled_from([None, np.nan, -np.inf, 0.0, 1.0, 2.5]), max_size=6)),
    length=st.integers(1, 6),
    overflow=st.sampled_from(["tail", "head"]),
    descending=st.booleans(),
)
def test_sorting_is_stable_and_overflow_drops_missing_keys_first(lists, length, overflow, descending):
    expected = []
    for keys in lists:
        missing = [place for place, key in enumerate(keys or ()) if key is None or np.isnan(key)]
        known = [place for place in range(len(keys or ())) if place not in missing]
        known.sort(key=lambda place: keys[place], reverse=descending)
        expected.append((missing + known)[-length:] if overflow == "tail" else (known + missing)[:length])
    assert kept(lists, pa.float64(), length, overflow=overflow, descending=descending) == expected


@pytest.mark.parametrize(
    ("low", "high", "datatype"),
    [
        (False, True, None),
        (2**64 - 2, 2**64 - 1, pa.uint64()),
        (np.float16(9), np.float16(10), pa.float16()),
        (Decimal("9.5"), Decimal("10.5"), pa.decimal32(4, 1)),
        (Decimal("9.5"), Decimal("10.5"), pa.decimal256(50, 1)),
        (datetime.date(2023, 12, 1), datetime.date(2024, 1, 1), None),
        (2**62, 2**62 + 1, pa.timestamp("ns", "UTC")),
        (datetime.time(9), datetime.time(10), None),
        (datetime.timedelta(-1), datetime.timedelta(1), None),
        (b"a", b"b", None),
        ("INV-0009", "INV-0010", pa.large_string()),
        ("a", "b", pa.dictionary(pa.int8(), pa.string())),
        ("2023-12", "2024-01", None),
        ("09:30:00", "10:00:00", None),
        ("2024-03-09T09:00", "2024-03-09 10:00:00.123456789", None),
        ("2024-03-09T12:00:00+05:00", "2024-03-09T08:00:00Z", None),
    ],
)
def test_any_type_with_an_order_is_a_key(low, high, datatype):
    assert kept([[high, None, low], [low, high]], datatype) == [[1, 2, 0], [0, 1]]
    assert kept([[low, high]], datatype, descending=True) == [[1, 0]]


@pytest.mark.parametrize(
    "text", ["10", "-1.5e3", "$1,200", "3/9/2024", "09.03.2024", "9 March 2024", "09MAR2024", "Sat, 9 Mar 9:30 EST"]
)
def test_a_number_or_a_date_in_text_is_refused_with_its_row(text):
    with pytest.raises(rf.DataError, match=r"/items: order_by=\(\) is .* in row 1, .*Cast it"):
        kept([[], [text]])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["2024-03-09", "unknown"], "no order with 'unknown'"),
        (["2024-03-09T10:00Z", None, "2024-03-09T11:00"], "with a zone or all without"),
        (["2024-02-28", "2024-02-30", "2024-03-01"], "'2024-02-30' in row 0, but the calendar"),
        ([[2], [1]], "list<item: int64>, which has no order"),
        ([{"a": 1}], "struct<a: int64>, which has no order"),
    ],
)
def test_keys_without_an_order_are_refused(keys, message):
    with pytest.raises(rf.DataError, match=message):
        kept([keys])


def test_a_missing_key_is_named_with_the_nearest():
    model = tiny(items=rf.Branch(length=2, order_by="tme", x=rf.Number))
    with pytest.raises(rf.DataError, match=r"/items: the data has no key 'tme'.*time.*order_by="):
        model.predict([{"items": [{"time": 1, "x": 1}]}])


def test_shuffled_items_get_the_same_predictions_in_their_new_places():
    lines = rf.Branch(length=3, order_by="at", descending=True, embed=True, x=rf.Number)
    model = tiny(orders=rf.Branch(length=3, order_by=("when", "at"), embed=True, lines=lines))
    shuffle = random.Random(0).sample

    def by_key(size, arrange):
        orders = [
            {"when": {"at": at}, "lines": arrange([{"at": n, "x": n * at} for n in range(size)], size)}
            for at in range(size)
        ]
        orders = arrange(orders, size)
        (output,) = model.predict([{"orders": orders}]).to_pylist()
        found = {"root": output["embedding"]}
        for order, written in zip(orders, output["orders"], strict=True):
            found[order["when"]["at"]] = written and written["embedding"]
            for line, each in zip(order["lines"], written["lines"], strict=True) if written else ():
                found[order["when"]["at"], line["at"]] = each
        return found

    for size in (3, 5):
        expected = by_key(size, lambda items, _: items)
        assert by_key(size, shuffle) == by_key(size, lambda items, _: items[::-1]) == expected
    assert [at for at in range(5) if expected[at]] == [2, 3, 4]
    assert [at for at in range(5) if expected[4, at]] == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"order_by": "t", "length": None}, "Give it length="),
        ({"descending": True}, "Name a key with order_by="),
        ({"order_by": "t", "t": rf.Number(mask=True)}, "/items: order_by='t' reads the source of /items/t"),
        ({"order_by": "t", "age": rf.Number(query="t", mask=0.1)}, "source of /items/age"),
        ({"order_by": "t", "t": rf.Number, "mask": rf.Mask(query="hide")}, "the mask on /items hides"),
        ({"order_by": ("a", "t"), "a": rf.Branch(mask=0.1, t=rf.Number)}, "the mask on /items/a hides"),
    ],
)
def test_an_order_that_cannot_work_or_would_leak_is_refused(options, message):
    with pytest.raises(rf.SchemaError, match=message):
        rf.Schema(items=rf.Branch(**{"length": 4, "x": rf.Number, **options}))


@pytest.mark.parametrize("whole_list", [False, True])
def test_a_hidden_key_changes_no_output(whole_list):
    own, above = ([], rf.Mask(query="hide")) if whole_list else (rf.Mask(query="hide", skip=True), [])
    items = rf.Branch(length=2, order_by="t", mask=own, embed=True, t=rf.Number)
    model = tiny(group=rf.Branch(mask=above, items=items))

    def output(*secrets):
        items = [{"t": 5, "hide": False}, *({"t": secret, "hide": True} for secret in secrets)]
        return model.predict([{"group": {"hide": True, "items": items}}])

    assert output(1, 2) == output(9, 1) == output(7, 8)


def test_the_order_is_saved_with_the_schema():
    schema = rf.Schema(items=rf.Branch(length=2, order_by=("a", "b"), descending=True, x=rf.Number))
    restored = rf.Schema.from_json(schema.to_json()).branches["/items"]
    assert (restored.order_by, restored.descending) == (("a", "b"), True)

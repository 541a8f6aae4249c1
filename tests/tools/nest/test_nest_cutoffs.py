"""Nested records against plain loops over Python lists, and against changes to the future."""

import tempfile
from datetime import datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relflow_tools.nest import nest

START, HOUR = datetime(2024, 1, 1, 0, 30), timedelta(hours=1)
SCHEMA = pa.schema({"who": pa.int64(), "cart": pa.int64(), "t": pa.timestamp("us"), "x": pa.int64()})
few = settings(max_examples=15, deadline=None, derandomize=True, database=None)

GRID = """
tables: {sales: {file: sales.parquet, time: t}, refunds: {file: refunds.parquet, time: t}}
cutoffs: {from: 2024-01-01T02:30:00, to: 2024-01-01T06:30:00, every: 2 hours}
records:
  table: sales
  group: who
  fields: [x, n: count(*)]
  latest: {refunded: {table: refunds, value: x}}
  lists:
    carts:
      group: cart
      last: 2
      fields: [hours_ago, total: sum(x)]
      lists:
        lines: {fields: [x]}
        refunds: {table: refunds, by: [who, cart], fields: [hours_ago]}
targets:
  next: {window: 2 hours, value: count(*)}
"""
EVENTS = """
tables: {sales: {file: sales.parquet, time: t, derive: {early: t - interval 3 hour}}}
cutoffs: {each: event}
records:
  fields: [who, x]
  lists:
    same_who: {by: who, last: 2, fields: [x, hours_ago]}
    same_cart: {by: cart, time: early, last: 2, fields: [x]}
targets:
  others: {by: who, window: 2 hours, value: count(*)}
"""
LISTS = """
tables: {sales: {file: sales.parquet, time: t}}
cutoffs: {from: 2024-01-01T02:30:00, to: 2024-01-01T06:30:00, every: 2 hours}
records: {group: who, fields: [past: list(distinct cart)]}
targets:
  next: {window: 2 hours, value: list(distinct x), default: []}
  large: {window: 2 hours, value: list(DISTINCT x::VARCHAR) FILTER (x > 2), default: []}
  ordered: {window: 2 hours, value: list(DISTINCT cart ORDER BY cart DESC)}
"""
PAIRS = """
tables: {sales: {file: sales.parquet, time: t}}
cutoffs: {from: 2024-01-01T02:30:00, to: 2024-01-01T06:30:00, every: 2 hours}
records:
  group: who
  candidates: {group: cart, fields: [n: count(*), hours_ago]}
  lists:
    mine: {fields: [cart]}
    both: {by: [who, cart], fields: [x]}
    anyones: {by: cart, last: 2, fields: [x]}
targets:
  next: {window: 2 hours, value: count(*)}
"""


def rows(first=0, last=7, least=8):
    row = {
        "who": st.integers(0, 1),
        "cart": st.integers(0, 2),
        "t": st.sampled_from([START + n * HOUR for n in range(first, last + 1)]),
        "x": st.sampled_from([1, 2, 3, 5, 8, None]),
    }
    return st.lists(st.fixed_dictionaries(row), min_size=least, max_size=25)


def run(spec, **tables):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "spec.yaml").write_text(spec)
        for table, values in tables.items():
            pq.write_table(pa.Table.from_pylist(values, SCHEMA), folder / f"{table}.parquet")
        nest(folder / "spec.yaml", folder / "out.parquet")
        return pq.read_table(folder / "out.parquet").to_pylist()


def before(values, cutoff, **same):
    return sorted((r for r in values if r["t"] < cutoff and same.items() <= r.items()), key=lambda r: r["t"])


def known(values):
    return [r["x"] for r in values if r["x"] is not None]


def window(sales, cutoff, who):
    count = sum(r["who"] == who and cutoff <= r["t"] < cutoff + 2 * HOUR for r in sales)
    return count if cutoff + 2 * HOUR <= max(r["t"] for r in sales) else None


@few
@given(rows(), rows())
def test_a_grid_gives_what_a_loop_gives(sales, refunds):
    expected = []
    for cutoff in (START + n * HOUR for n in (2, 4, 6)):
        for who in dict.fromkeys(r["who"] for r in before(sales, cutoff)):
            mine, carts = before(sales, cutoff, who=who), []
            for cart in list(dict.fromkeys(r["cart"] for r in mine))[-2:]:
                lines, back = (before(each, cutoff, who=who, cart=cart) for each in (sales, refunds))
                carts.append(
                    {
                        "hours_ago": (cutoff - lines[0]["t"]) / HOUR,
                        "total": sum(known(lines)) or None,
                        "lines": [{"x": r["x"]} for r in lines],
                        "refunds": [{"hours_ago": (cutoff - r["t"]) / HOUR} for r in back],
                    }
                )
            x, refunded = [None, *known(mine)][-1], [{"x": None}, *before(refunds, cutoff, who=who)][-1]["x"]
            record = {"who": who, "cutoff": cutoff, "x": x, "n": len(mine), "refunded": refunded, "carts": carts}
            expected.append(record | {"next": window(sales, cutoff, who)})
    assert run(GRID, sales=sales, refunds=refunds) == expected


@few
@given(rows(0, 3), rows(0, 3), rows(4, 7), rows(4, 7), st.randoms())
def test_nothing_at_or_after_a_cutoff_changes_a_records_inputs(sales, refunds, later_sales, later_refunds, random):
    def mixed(past, future):
        result = list(past)
        for row in future:
            result.insert(random.randint(0, len(result)), row)
        return result

    def inputs(**tables):
        return [r | {"next": None} for r in run(GRID, **tables) if r["cutoff"] <= START + 4 * HOUR]

    alone = inputs(sales=sales, refunds=refunds)
    assert alone
    assert inputs(sales=mixed(sales, later_sales), refunds=mixed(refunds, later_refunds)) == alone


@few
@given(rows(), st.sampled_from([1, 0]))
def test_an_event_is_in_neither_its_own_history_nor_its_own_window(sales, lead):
    expected = []
    for event in sorted(sales, key=lambda r: r["t"]):
        others, t = [r for r in sales if r is not event], event["t"]
        same_who = before(others, t - lead * HOUR, who=event["who"])[-2:]
        same_cart = before(others, t + (3 - lead) * HOUR, cart=event["cart"])[-2:]
        count = window(sales, t, event["who"])
        expected.append(
            {
                "cutoff": t,
                "who": event["who"],
                "x": event["x"],
                "same_who": [{"x": r["x"], "hours_ago": (t - r["t"]) / HOUR} for r in same_who],
                "same_cart": [{"x": r["x"]} for r in same_cart],
                "others": count and count - 1,
            }
        )
    spec = EVENTS.replace("each: event", "each: event, lead: 1 hour") if lead else EVENTS
    assert run(spec, sales=sales) == expected


@few
@given(rows())
def test_a_list_target_has_the_windows_distinct_values_in_order(sales):
    expected = []
    for cutoff in (START + n * HOUR for n in (2, 4, 6)):
        for who in dict.fromkeys(r["who"] for r in before(sales, cutoff)):
            coming = [r for r in before(sales, cutoff + 2 * HOUR, who=who) if r["t"] >= cutoff]
            targets = {
                "next": sorted({r["x"] for r in coming}, key=lambda x: x or 99),
                "large": sorted({str(x) for x in known(coming) if x > 2}),
                "ordered": sorted({r["cart"] for r in coming}, reverse=True),
            }
            past = sorted({r["cart"] for r in before(sales, cutoff, who=who)})
            unknown = dict.fromkeys(targets) if window(sales, cutoff, who) is None else {}
            expected.append({"who": who, "cutoff": cutoff, "past": past} | targets | unknown)
    assert run(LISTS, sales=sales) == expected


@pytest.mark.parametrize("own", [False, True])
@settings(few, max_examples=8)
@given(rows())
def test_pairs_are_made_of_what_was_known_before_the_cutoff(own, sales):
    expected = []
    for cutoff in (START + n * HOUR for n in (2, 4, 6)):
        past = before(sales, cutoff)
        for who in dict.fromkeys(r["who"] for r in past):
            mine = before(sales, cutoff, who=who)
            for cart in dict.fromkeys(r["cart"] for r in (mine if own else past)):
                sold = before(mine if own else past, cutoff, cart=cart)
                coming = [r for r in before(sales, cutoff + 2 * HOUR, who=who, cart=cart) if r["t"] >= cutoff]
                expected.append(
                    {
                        "who": who,
                        "cutoff": cutoff,
                        "cart": cart,
                        "n": len(sold),
                        "hours_ago": (cutoff - sold[0]["t"]) / HOUR,
                        "mine": [{"cart": r["cart"]} for r in mine],
                        "both": [{"x": r["x"]} for r in before(mine, cutoff, cart=cart)],
                        "anyones": [{"x": r["x"]} for r in before(past, cutoff, cart=cart)[-2:]],
                        "next": None if window(sales, cutoff, who) is None else len(coming),
                    }
                )
    assert run(PAIRS.replace("{group: cart", "{by: who, group: cart") if own else PAIRS, sales=sales) == expected

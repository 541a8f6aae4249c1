"""`nest --at` narrows tables to what new events can reach, and still writes the records that a full run gives them.

For a longer search, set RELFLOW_NARROWING_EXAMPLES=200.
"""

import json
import os
import random
import re
from datetime import datetime, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relflow as rf
from relflow_data.roles import roles_of
from relflow_tools import nest
from relflow_tools.nest import narrowing
from relflow_tools.nest.workspace import Workspace
from tests.tools.nest.drawn_shops import draw_shop
from tests.tools.nest.drawn_specs import Specs
from tests.tools.nest.test_nest_leakage import refused

SEEDS = range(int(os.environ.get("RELFLOW_NARROWING_EXAMPLES", "4")))
START, COUNT = datetime(2024, 1, 1), 1_000


def assert_as_in_full_run(spec, folder, at, since, **tables):
    """Returns the notes of `--at`, and how many records it wrote."""
    nest(spec, folder / "all.parquet", tables=tables)
    summary = nest(spec, folder / "new.parquet", at=at, tables=tables)
    expected = pq.read_table(folder / "all.parquet", filters=[("cutoff", ">=", since)])
    found = pq.read_table(folder / "new.parquet")
    assert found.schema.equals(expected.schema)
    assert found.to_pylist() == expected.to_pylist()
    assert set(roles_of(folder / "new.parquet").facts) == set(roles_of(folder / "all.parquet").facts)
    return {note.kind: note.count for note in summary.notes}, len(found)


@pytest.mark.parametrize("seed", SEEDS)
def test_new_events_of_a_drawn_spec_have_the_records_of_a_full_run(tmp_path, monkeypatch, seed):
    rng = random.Random(f"narrowing {seed}")
    shop = draw_shop(rng)
    specs = Specs(rng, shop)
    specs.root, specs.paired = "events", False
    shop.write(tmp_path)
    (spec := tmp_path / "spec.yaml").write_text(json.dumps(specs.draw(inputs=4, targets=0), indent=2))
    # A shop is small, so its lists would otherwise never run out of spare rows or of pairs.
    monkeypatch.setattr(narrowing, "_SPARE", rng.choice([1, 2]))
    monkeypatch.setattr(narrowing, "MAX_PAIRS", rng.choice([0, 10**6, 10**6, 10**6]))
    day = rng.randrange(52, 72) / 2
    since = day if specs.plain else datetime.fromisoformat(shop.moment(day))
    try:
        assert_as_in_full_run(spec, tmp_path, shop.moment(day), since)
    except rf.SchemaError as error:
        refused(error)
        # What a full run refuses, `--at` does too.
        assert not (tmp_path / "all.parquet").exists()
        with pytest.raises(rf.SchemaError, match=re.escape(str(error))):
            nest(spec, tmp_path / "new.parquet", at=shop.moment(day))


def hour(number):
    return START + timedelta(hours=number)


def orders():
    """One an hour, of which the last is at midnight. In state 0, only the earliest are ever delivered."""
    numbers = range(1 - COUNT, 1)
    delivered = [hour(each + 5) if each % 2 or each < 20 - COUNT else None for each in numbers]
    placed, states = list(map(hour, numbers)), [each % 2 for each in numbers]
    return pa.table({"id": numbers, "placed": placed, "delivered": delivered, "state": states})


def events(lists, **tables):
    tables = {"orders": {"key": "id", "time": "placed"}, **tables}
    return {"tables": tables, "cutoffs": {"each": "event"}, "records": {"table": "orders", "lists": lists}}


@pytest.mark.parametrize(
    ("limit", "most"),
    [
        ({"last": 3}, 10),
        ({"window": "1 day"}, 30),
        ({"last": 3, "where": "hours_ago > 4"}, 70),
        ({"last": 3, "where": "delivered IS NOT NULL"}, COUNT // 2 + 40),
    ],
    ids=["last", "window", "filter", "filter_that_one_key_seldom_passes"],
)
def test_only_the_rows_that_a_list_can_need_are_sorted(tmp_path, monkeypatch, limit, most):
    counts, numbered = [], Workspace.numbered

    def counting(self, query, keys):
        counts.append(self.value(f"SELECT count(*) FROM ({query})"))
        return numbered(self, query, keys)

    monkeypatch.setattr(Workspace, "numbered", counting)
    spec = events({"near": {"by": "state", "fields": ["id"], **limit}})
    assert assert_as_in_full_run(spec, tmp_path, hour(-1), hour(-1), orders=orders())[1] == 2
    assert counts[:3] == [COUNT, COUNT, 2]
    assert counts[3] <= most


def test_what_holds_of_whole_tables_is_not_taken_from_the_new_rows(tmp_path):
    """One order is too few to show that lines come with their order, and its midnight would pass for a date."""
    lines = orders().select(["id", "placed", "state"])
    lists = {"lines": {"table": "lines", "fields": ["state"]}, "near": {"by": "state", "last": 1, "fields": ["id"]}}
    spec = events(lists, lines={"time": "placed"})
    assert_as_in_full_run(spec, tmp_path, hour(0), hour(0), orders=orders(), lines=lines)
    [record] = pq.read_table(tmp_path / "new.parquet").to_pylist()
    assert (record["lines"], record["near"]) == ([{"state": 0}], [{"id": -2}])


def test_a_key_reaches_the_rows_of_its_value_at_the_cutoff(tmp_path):
    """The order is open at its cutoff, though not in the end."""
    spec = events({"advice": {"table": "advice", "by": "open", "fields": ["text"]}}, advice={})
    spec["tables"]["orders"]["derive"] = {"open": "delivered IS NULL"}
    advice = pa.table({"open": [True, False], "text": ["wait", "rate"]})
    assert_as_in_full_run(spec, tmp_path, hour(-1), hour(-1), orders=orders().slice(0, COUNT - 1), advice=advice)
    assert pq.read_table(tmp_path / "new.parquet")["advice"].to_pylist() == [[{"text": "wait"}]]


def test_lookups_that_find_nothing_are_counted_among_the_rows_reached(tmp_path):
    spec = events({}, states={})
    spec["tables"]["orders"]["lookup"] = {"states": "state"}
    given = {"orders": orders(), "states": pa.table({"state": [1]})}
    assert assert_as_in_full_run(spec, tmp_path, hour(-3), hour(-3), **given) == ({"orphan_rows": 2}, 4)
    assert assert_as_in_full_run(spec, tmp_path, hour(1), hour(1), **given) == ({"no_records": 0}, 0)

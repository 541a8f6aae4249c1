"""`draft` finds what was planted in a database, and nothing that came later reaches a record."""

import re
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml

from relflow_tools.draft import draft
from relflow_tools.nest import nest
from tests.tools.draft.planted import KEYS, flat, league, mistakes, shop, when

CASES = [
    (shop, "dense", True),
    (shop, "long", False),
    (flat, "text", False),
    (flat, "dense", True),
    (league, "text", False),
    (league, "long", True),
]


@pytest.mark.parametrize(("make", "kind", "meaningless"), CASES)
def test_planted_structure_is_found_and_only_overwritten_columns_are_left_out(make, kind, meaningless, tmp_path):
    planted = make(KEYS.index(kind), kind, meaningless)
    assert mistakes(planted, draft(tmp_path, **planted.write(tmp_path))) == []


@pytest.fixture(scope="module")
def drafted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    return folder, draft(folder, folder / "spec.yaml", **shop(7, meaningless=True).write(folder))


def records(spec, folder):
    (folder / "whole.yaml").write_text(yaml.safe_dump({k: v for k, v in spec.items() if k != "splits"}))
    nest(folder / "whole.yaml", folder / "_records.parquet")
    return pq.read_table(folder / "_records.parquet")


def inputs(planted, spec, folder):
    """As text in which sums are rounded, as their last digits differ between runs."""
    planted.write(folder)
    found = records(spec, folder).drop_columns(planted.column("questions.y"))
    return sorted(
        re.sub(r"\d+\.\d{7,}", lambda number: f"{float(number[0]):.5f}", str(row)) for row in found.to_pylist()
    )


def test_inputs_stay_the_same_when_the_future_and_the_overwritten_columns_change(drafted, tmp_path):
    planted, spec, until = shop(7, meaningless=True), drafted[1].spec, when([420])[0]
    tables = planted.tables
    tables["questions"] = tables["questions"][tables["questions"].asked == until].copy()
    before = inputs(planted, spec, tmp_path)
    assert len(before) > 500
    for name in [*planted.overwritten, "questions.y"]:
        table, column = name.split(".")
        tables[table][column] = tables[table][column].sample(frac=1, random_state=0).set_axis(tables[table].index)
    tables["orders"] = tables["orders"][tables["orders"].placed <= until]
    tables["tickets"] = tables["tickets"][tables["tickets"].raised <= until]
    tables["returns"] = tables["returns"][:5]
    assert inputs(planted, spec, tmp_path) == before
    # The control: the past does reach them.
    tables["orders"] = tables["orders"].assign(placed=tables["orders"].placed - np.timedelta64(1, "D"))
    assert inputs(planted, spec, tmp_path) != before


def test_one_edit_brings_back_a_field_that_was_left_out(drafted):
    folder, found = drafted
    lines = found.text.splitlines()
    comments = [at for at, line in enumerate(lines) if re.match(r" +# .*,  # ", line)]
    assert len(comments) >= 10

    def fields(level):
        return len(level.get("fields", ())) + sum(map(fields, level.get("lists", {}).values()))

    def edited(places):
        return yaml.safe_load("\n".join(s.replace("# ", "", 1) if at in places else s for at, s in enumerate(lines)))

    assert edited([]) == found.spec
    assert {fields(edited([at])["records"]) for at in comments} == {fields(found.spec["records"]) + 1}
    planted = shop(7, meaningless=True)
    assert planted.column("customers.spent") in records(edited(comments), folder).column_names


def test_summaries_are_left_out_wherever_they_are_kept(tmp_path):
    """In a table of their own, copied onto events, or as a list of those who left. Customers have no time here."""
    planted = shop(11, meaningless=True)
    tables = planted.tables
    people, orders = tables["customers"].set_index("id"), tables["orders"]
    own = orders.groupby("buyer_customer_id")
    summaries = people[["gone"]].assign(
        quiet_days=(orders.placed.max() - own.placed.max()).dt.days,
        lifetime=(own.placed.max() - own.placed.min()).dt.days,
        sent_back=own.sent_back.sum(),
        favourite=own.channel.agg(lambda channels: channels.mode()[0]),
    )
    tables["summaries"] = summaries.reset_index()
    tables["leavers"] = people[people.gone][["region"]].reset_index()
    tables["customers"] = people[["plan", "credit", "age", "region", "seen"]].reset_index()
    orders["tier"] = orders.buyer_customer_id.map(people.tier)
    overwritten = [*(f"summaries.{each}" for each in summaries), "leavers.region", "customers.seen", "orders.tier"]
    planted = replace(planted, times=planted.times | {"customers": None}, overwritten=overwritten)
    assert mistakes(planted, draft(tmp_path, **planted.write(tmp_path))) == []

"""`nest` on drawn databases and specs: another future changes neither a record's inputs nor an ended split's answers.

For a longer search, set RELFLOW_LEAKAGE_EXAMPLES=500.
"""

import json
import os
import random
from collections import Counter

import pyarrow.parquet as pq
import pytest

import relflow as rf
from relflow_tools import nest
from tests.tools.nest.drawn_shops import draw_shop, with_another_future
from tests.tools.nest.drawn_specs import SPLIT_ENDS, Specs

SEEDS = range(int(os.environ.get("RELFLOW_LEAKAGE_EXAMPLES", "4")))


def records(folder, shop, spec):
    """The records by split. The folder keeps the spec and the tables, to look into after a failure."""
    folder.mkdir(parents=True)
    shop.write(folder)
    (folder / "spec.yaml").write_text(json.dumps(spec, indent=2))
    summary = nest(folder / "spec.yaml", folder / ("records" if "splits" in spec else "all.parquet"))
    return {file.path.stem: pq.read_table(file.path).to_pylist() for file in summary.files}


def refused(error):
    """Of all that is drawn, only a key that changes with time may be refused."""
    assert "changes with time" in str(error)


def differences(one, other, columns):
    """The columns in which two sets of records differ."""

    def counted(rows, *names):
        return Counter(
            repr([row.get(name) for name in ("order_id", "customer", "sku", "cutoff", *names)]) for row in rows
        )

    if counted(one) != counted(other):
        return ["which records exist"]
    return [name for name in columns if counted(one, name) != counted(other, name)]


def inputs_trial(folder, seed):
    """Returns the records that were compared, their input columns, and those that changed."""
    rng = random.Random(f"inputs {seed}")
    shop = draw_shop(rng)
    specs = Specs(rng, shop)
    spec = specs.draw(inputs=3, targets=rng.randrange(2))
    try:
        before = records(folder / "before", shop, spec)["all"]
    except rf.SchemaError as error:
        return refused(error)
    chosen = rng.choice([row for row in before if 8 < shop.day(row["cutoff"]) < 32] or [None])
    if chosen is None:
        return [], [], []
    cutoff, event = shop.day(chosen["cutoff"]), chosen["order_id"] if specs.root == "events" else None
    moment = cutoff - specs.lead
    after = records(folder / "after", with_another_future(rng, shop, moment, cutoff, event), spec)["all"]

    def settled(row):
        day = shop.day(row["cutoff"])
        return day <= cutoff if event is None else shop.known(day, moment) or (row["order_id"], day) == (event, cutoff)

    before, after = list(filter(settled, before)), list(filter(settled, after))
    columns = [name for part in ("fields", "latest", "lists") for name in spec["records"][part]]
    columns += [name for name in chosen if name not in (*columns, *spec["targets"], "order_id", "customer", "cutoff")]
    return before, columns, differences(before, after, columns)


def answers_trial(folder, seed):
    """Returns the records that were compared, their targets, and those that changed."""
    rng = random.Random(f"answers {seed}")
    shop = draw_shop(rng)
    specs = Specs(rng, shop)
    spec = specs.draw(inputs=0, targets=4) | {"splits": specs.splits()}
    split, end = rng.choice(list(SPLIT_ENDS.items()))
    try:
        before = records(folder / "before", shop, spec)[split]
    except rf.SchemaError as error:
        return refused(error)
    after = records(folder / "after", with_another_future(rng, shop, end, end), spec)[split]
    return before, list(spec["targets"]), differences(before, after, spec["targets"])


@pytest.mark.parametrize("trial", [inputs_trial, answers_trial], ids=["inputs", "answers"])
def test_another_future_changes_nothing(tmp_path, trial):
    results = {seed: trial(tmp_path / str(seed), seed) for seed in SEEDS}
    accepted = {seed: result for seed, result in results.items() if result is not None}
    leaks = {seed: changed for seed, (_, _, changed) in accepted.items() if changed}
    assert not leaks, f"these seeds leak, and have their files in {tmp_path}: {leaks}"

    # Refusing every spec, or writing only nulls, would leak nothing either.
    assert len(accepted) >= 0.75 * len(results)
    assert sum(len(rows) >= 3 for rows, _, _ in accepted.values()) >= 0.8 * len(accepted)
    filled = [
        any(row[name] not in (None, []) for row in rows) for rows, names, _ in accepted.values() for name in names
    ]
    assert sum(filled) >= 0.7 * len(filled)

"""What is hidden reaches no output, and what is skipped is not there."""

import functools

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import relflow as rf
from tests.core.masking.models import awake, close, quick

PATHS = [(), ("orders",), ("orders", "lines")]
NAMES = ["orders", "lines"]
MEMBERS = {
    "x": pa.float64(),
    "label": pa.string(),
    "tags": pa.list_(pa.string()),
    "truth": pa.bool_(),
    "hide": pa.bool_(),
    "steady": pa.float64(),
    "kind": pa.string(),
}
LABELS = st.sampled_from(["a", "b", "never seen", "nor this", "nor that"])
VALUES = {
    "x": st.none() | st.sampled_from([0.0, -3.5, 7.0, 1e9, float("nan")]),
    "label": st.none() | LABELS,
    "tags": st.none() | st.lists(LABELS, max_size=3),
    "truth": st.none() | st.booleans(),
}


def items(**more):
    kept = {"steady": VALUES["x"], "kind": VALUES["label"]}
    return st.fixed_dictionaries({**VALUES, **kept, "hide": st.sampled_from([True, False, None]), **more})


ROWS = st.lists(items(orders=st.lists(items(lines=st.lists(items(), max_size=4)), max_size=4)), min_size=1, max_size=2)
SCHEMA = pa.schema({**MEMBERS, "orders": pa.list_(pa.struct({**MEMBERS, "lines": pa.list_(pa.struct(MEMBERS))}))})


def table(rows):
    return pa.Table.from_pylist(rows, SCHEMA)


def example(label, x, hide=False):
    item = {"x": x, "label": label, "tags": [label], "truth": x > 1, "hide": hide, "steady": 3.0, "kind": "a"}
    return {**item, "orders": [{**item, "lines": [item]}]}


@functools.cache
def model_with(mask, depth, on, vocabulary=None):
    """A mask on the branch or the leaves at one depth. Every branch has room for two items."""

    def level(at):
        own = mask if (at, on) == (depth, "leaves") else ()
        label = rf.Category(mask=own, vocabulary=vocabulary)
        fields = {"x": rf.Number(mask=own, embed=True), "label": label, "truth": rf.Boolean(mask=own)}
        # A measurement may be hidden with its label, or either may be hidden alone.
        fields["measured"] = rf.Number(query="x", by="label", mask=own)
        fields["steady"] = rf.Number(by="label")
        fields["dose"] = rf.Number(query="x", by="kind", mask=own)
        fields["kind"] = rf.Category
        if not at:
            fields["outcome"] = rf.Boolean(query="truth", mask=True)
        if vocabulary:
            fields["tags"] = rf.Set(mask=own, vocabulary=vocabulary)
            fields["guess"] = rf.Category(mask=True, query="label", vocabulary=vocabulary)
        if at < 2:
            below = mask if (at + 1, on) == (depth, "branch") else ()
            fields[NAMES[at]] = rf.Branch(length=2, mask=below, embed=True, **level(at + 1))
        return fields

    return awake(rf.Model.sm(d_model=8, embed=True, **level(0)), table([example("a", 1.0), example("b", 5.0)]))


def rewritten(item, draw, hides, at=0, inherited=False):
    """The item with new values wherever `hides(at, item, inherited)` says that they are hidden."""
    hidden = hides(at, item, inherited)
    new = item | {name: draw(values) for name, values in VALUES.items() if hidden}
    if at < 2:
        new[NAMES[at]] = [rewritten(child, draw, hides, at + 1, hidden) for child in item[NAMES[at]]]
    return new


PLACES = [(0, "leaves"), (1, "leaves"), (2, "leaves"), (1, "branch"), (2, "branch")]
MASKS = [True, rf.Mask(query="hide", reconstruct=True), rf.Mask(query="hide", skip=True, reconstruct=True)]


@pytest.mark.parametrize(("depth", "on"), PLACES)
@pytest.mark.parametrize("mask", MASKS, ids=["always", "query", "skip"])
@pytest.mark.parametrize("vocabulary", [None, "shared"])
@quick(8)
@given(rows=ROWS, data=st.data())
def test_changing_a_hidden_value_changes_no_output(vocabulary, mask, depth, on, rows, data):
    def hides(at, item, inherited):
        return (inherited and on == "branch") or (at == depth and (mask is True or item["hide"]))

    model, rows = model_with(mask, depth, on, vocabulary), [*rows, example("a", 2.0, hide=True)]
    changed = [rewritten(row, data.draw, hides) for row in rows]
    assert model.predict(table(changed)).equals(model.predict(table(rows)))


@pytest.mark.parametrize(("depth", "on"), PLACES)
@pytest.mark.parametrize(("name", "value"), [("x", 7.0), ("label", "b"), ("truth", True)])
def test_changing_a_visible_value_changes_the_output(depth, on, name, value):
    model, row = model_with(MASKS[1], depth, on), example("a", 1.0)
    before = model.predict(table([row]))["embedding"].to_pylist()
    functools.reduce(lambda item, key: item[key][0], PATHS[depth], row)[name] = value
    assert model.predict(table([row]))["embedding"].to_pylist() != close(before)


def without_skipped(output, source, depth, at=0):
    """`output`, which nests as `source` does, less the items at `depth` that `source` flags."""
    if at == depth:
        return output
    pairs = zip(output[NAMES[at]], source[NAMES[at]], strict=True)
    kept = [(mine, theirs) for mine, theirs in pairs if not (at + 1 == depth and theirs["hide"])]
    return output | {NAMES[at]: [mine and without_skipped(mine, theirs, depth, at + 1) for mine, theirs in kept]}


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("vocabulary", [None, "shared"])
@quick(25)
@given(rows=ROWS)
def test_skipping_an_item_equals_deleting_it(vocabulary, depth, rows):
    model = model_with(rf.Mask(query="hide", skip=True), depth, "branch", vocabulary)
    skipping = model.predict(table(rows)).to_pylist()
    deleting = model.predict(table([without_skipped(row, row, depth) for row in rows])).to_pylist()
    assert [without_skipped(*pair, depth) for pair in zip(skipping, rows, strict=True)] == close(deleting)


def unranked(output):
    """Each label's probability without its rank, which rounding decides among the new labels of one Set."""
    if isinstance(output, dict):
        return {name: unranked(each) for name, each in output.items() if name != "value" or "topk" not in output}
    if isinstance(output, list) and output and isinstance(output[0], dict) and "value" in output[0]:
        return {entry["value"]: entry["probability"] for entry in output}
    return [unranked(each) for each in output] if isinstance(output, list) else output


@quick(15)
@given(rows=ROWS, other=ROWS)
def test_with_a_shared_vocabulary_a_row_alone_equals_the_row_in_a_batch(rows, other):
    model = model_with(MASKS[1], 2, "leaves", "shared")
    together, alone = (model.predict(table(each)).to_pylist()[-1] for each in ([*other, rows[0]], rows[:1]))
    assert unranked(together) == close(unranked(alone))


def test_nothing_in_a_skipped_item_counts_as_overflow():
    lines = rf.Branch(length=1, overflow="error", x=rf.Number(query=()))
    orders = rf.Branch(length=2, overflow="error", mask=rf.Mask(query="void", skip=True), lines=lines)
    rows = [{"orders": [{"void": True, "lines": [1, 2, 3]}, {"void": False, "lines": [4]}, {"void": True}]}]
    field = rf.Model.xs(orders=orders).encode(rows)["/orders/lines/x"]
    assert field.content[field.present].tolist() == [4]


def test_an_item_skipped_at_a_rate_leaves_its_room_to_another():
    model = rf.Model.xs(orders=rf.Branch(length=4, mask=rf.Mask(rate=0.5, skip=True), x=rf.Number(query=())))
    assert model.encode([{"orders": list(range(100))}] * 10, strata="train")["/orders/x"].present.sum() == 40

"""The items beyond a list's length still count, and `exclude_seen` still sees them."""

import pyarrow as pa
import pytest

import relflow as rf
from relflow_scoring import Scorer
from relflow_tools import explain
from tests.runtime.onnx.test_graph import near, shared, taught

SKUS = [*"abcdefgh"]
HIDE, SKIP = rf.Mask(query="hide"), rf.Mask(query="skip", skip=True)


def line(sku="a", **flags):
    return {"sku": sku, "also": [], "hide": False, "skip": False} | flags


def order(*lines, **flags):
    return {"lines": list(lines), "hide": False, "skip": False} | flags


def record(*orders):
    return {"orders": list(orders), "spend": 1.0, "next": ["a"]}


def shop(masks=(), **options):
    lines = rf.Branch(length=2, mask=masks, sku=shared(), also=shared(rf.Set))
    model = rf.Model.xs(
        d_model=16,
        orders=rf.Branch(length=2, mask=masks, lines=lines),
        spend=rf.Number(mask=True),
        next=shared(rf.Set, mask=True, exclude_seen=True),
        **options,
    )
    return taught(model, [record(order(line(sku, also=[sku]))) | {"spend": float(n)} for n, sku in enumerate(SKUS)])


def predicted(model, rows):
    """The model's predictions, which its exported file must give too."""
    expected, scorer = model.predict(rows, warn=False).to_pylist(), Scorer.load(model.to_onnx())
    assert scorer.predict(rows) == near(expected)
    assert scorer.predict(pa.Table.from_pylist(rows)).to_pylist() == near(expected)
    return expected


def spends(model, rows):
    return [each["spend"]["value"] for each in model.predict(rows, warn=False).to_pylist()]


def offered(prediction):
    return "".join(sorted(each["value"] for each in prediction["next"]["members"]))


FULL = order(line(), line())
FITS = record(FULL, FULL)
LONGER = [record(*[FULL] * 9), record(FULL, order(*[line()] * 9)), record(FULL, order(*[line()] * 5000))]
SEEN = record(order(line("b"), line("c", also=["d", "new"]), line(None)), order(line("e"), line(), line()), FULL)


def test_cut_items_count_and_are_seen_at_every_depth():
    fits, *longer, seen = predicted(shop(), [FITS, *LONGER, SEEN])
    assert all(abs(each["spend"]["value"] - fits["spend"]["value"]) > 1e-3 for each in longer)
    assert (offered(fits), offered(seen)) == ("bcdefgh", "fgh")


def test_the_second_edition_knows_nothing_of_cut_items():
    fits, *others = predicted(shop(edition=2), [FITS, *LONGER, SEEN])
    assert others == near([fits] * len(others))
    assert spends(shop(edition=3), [FITS, *LONGER])[0] == pytest.approx(fits["spend"]["value"], rel=1e-5)


def test_what_a_mask_keeps_from_the_model_is_neither_counted_nor_seen():
    hidden, skipped = order(line("b"), hide=True), order(line("c"), skip=True)
    rows = [
        record(FULL, hidden),
        record(skipped, skipped, order(line("d", skip=True), line(), line()), order(*[line("e")] * 9, hide=True)),
        record(hidden, order(line("d", hide=True), line("e"), line(), line()), FULL),
    ]
    short, long, seen = predicted(shop([HIDE, SKIP]), rows)
    assert long == near(short)
    assert offered(seen) == "bcdfgh"


def test_an_answer_that_is_in_a_cut_item_is_no_answer():
    model = shop()
    scores = model.evaluate([SEEN | {"next": ["b", "new", "f", "unmet"]}])["/next"]
    assert scores["coverage"] == 0.5


def test_training_learns_from_a_size_that_only_cut_items_tell():
    rows = [{"lines": [{"x": 1.0}] * (3 + 20 * (n % 2)), "long": n % 2 == 1} for n in range(64)]
    model = rf.Model.xs(d_model=16, batch_size=8, lines=rf.Branch(length=2, x=rf.Number), long=rf.Boolean(mask=True))
    model.fit(rows, None, max_epochs=8, enable_progress_bar=False)
    assert [each["probability"] > 0.5 for each in model.predict(rows[:2])["long"].to_pylist()] == [False, True]


def test_explain_follows_the_prediction_for_the_whole_record():
    model, rows = shop(), [SEEN, FITS]
    assert explain(model, rows, 0, target="spend").prediction == pytest.approx(spends(model, rows)[0], rel=1e-5)
    with pytest.raises(rf.DataError, match="does not rank 'b'"):
        explain(model, rows, 0, target="next", label="b")

"""The network learns what nesting is for, and learns nothing from the same answers once the relation is taken out."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from sklearn.metrics import roc_auc_score

import relflow as rf
from tests.proofs.controls import shuffle_within, swap_between

ROWS, HELD_OUT = 4000, 1000


def same_line(random):
    """Every record has product 0 and a high price somewhere. Only their meeting on one line matters."""
    orders = [
        [{"product": int(random.integers(1, 6)), "price": random.uniform(1, 100)} for _ in range(random.integers(2, 4))]
        for _ in range(random.integers(1, 4))
    ]
    lines = [line for order in orders for line in order]
    special, other = (lines[index] for index in random.choice(len(lines), 2, replace=False))
    answer = bool(random.random() < 0.5)
    high, low = random.uniform(55, 100), random.uniform(1, 45)
    special.update(product=0, price=high if answer else low)
    other.update(price=low if answer else high)
    return {"orders": [{"lines": order} for order in orders], "y": answer}


def count(random):
    size = int(random.integers(1, 23))
    return {"items": [{"x": x} for x in random.normal(size=size)], "y": size >= 12}


def order(random):
    kinds = [*random.choice(list("cdef"), random.integers(0, 7)), "a", "b"]
    random.shuffle(kinds)
    return {"items": [{"kind": str(kind)} for kind in kinds], "y": kinds.index("a") < kinds.index("b")}


def own_item_and_root(random):
    sign = bool(random.random() < 0.5)
    return {"sign": sign, "items": [{"x": x, "y": bool((x > 0) == sign)} for x in random.normal(size=3)]}


def sibling_branch(random):
    liked = [str(kind) for kind in random.choice(list("abcdef"), 3, replace=False)]
    offered = [str(kind) for kind in random.choice(list("abcdef"), 3)]
    return {"likes": [{"kind": kind} for kind in liked], "items": [{"kind": k, "y": k in liked} for k in offered]}


def root_id_among_items(random):
    ids = random.choice(20, 9, replace=False).tolist()
    answer = bool(random.random() < 0.5)
    return {"id": ids[random.integers(8)] if answer else ids[8], "items": [{"id": id} for id in ids[:8]], "y": answer}


TARGET = rf.Boolean(mask=True)
SIGNALS = {
    same_line: lambda: rf.Model.xs(
        orders=rf.Branch(length=4, lines=rf.Branch(length=4, product=rf.Category, price=rf.Number)), y=TARGET
    ),
    count: lambda: rf.Model.xs(items=rf.Branch(length=32, x=rf.Number), y=TARGET),
    order: lambda: rf.Model.sm(batch_size=64, items=rf.Branch(length=8, kind=rf.Category), y=TARGET),
    own_item_and_root: lambda: rf.Model.xs(sign=rf.Boolean, items=rf.Branch(length=4, x=rf.Number, y=TARGET)),
    sibling_branch: lambda: rf.Model.xs(
        likes=rf.Branch(length=4, kind=rf.Category), items=rf.Branch(length=4, kind=rf.Category, y=TARGET)
    ),
    root_id_among_items: lambda: rf.Model.xs(id=rf.Category, items=rf.Branch(length=8, id=rf.Category), y=TARGET),
}
EPOCHS = {sibling_branch: 10, root_id_among_items: 14}


def prices_on_other_lines(records, random):
    for record in records:
        shuffle_within([line for order in record["orders"] for line in order["lines"]], "price", random)


def one_item_each(records, random):
    for record in records:
        del record["items"][1:]


def items_in_any_order(records, random):
    for record in records:
        random.shuffle(record["items"])


CONTROLS = {
    same_line: prices_on_other_lines,
    count: one_item_each,
    order: items_in_any_order,
    own_item_and_root: lambda records, random: swap_between(records, "sign", random),
    sibling_branch: lambda records, random: swap_between(records, "likes", random),
    root_id_among_items: lambda records, random: swap_between(records, "id", random),
}


def answers(table):
    return table["y"] if "y" in table.column_names else pc.struct_field(pc.list_flatten(table["items"]), "y")


def held_out_auc(signal, control=None):
    random = np.random.default_rng(0)
    records = [signal(random) for _ in range(ROWS + HELD_OUT)]
    planted = answers(pa.Table.from_pylist(records))
    if control:
        control(records, random)
    table = pa.Table.from_pylist(records)
    assert answers(table) == planted
    model = SIGNALS[signal]().fit(table[:ROWS], max_epochs=EPOCHS.get(signal, 5), enable_progress_bar=False)
    predicted = pc.struct_field(answers(model.predict(table[ROWS:])), "probability")
    return roc_auc_score(answers(table[ROWS:]), predicted)


@pytest.mark.parametrize("signal", SIGNALS)
def test_planted_signal_is_learned(signal):
    assert held_out_auc(signal) >= 0.95


@pytest.mark.parametrize("signal", SIGNALS)
def test_without_the_relation_the_same_answers_are_not_learned(signal):
    assert held_out_auc(signal, CONTROLS[signal]) == pytest.approx(0.5, abs=0.06)

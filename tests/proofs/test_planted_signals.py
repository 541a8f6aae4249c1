"""The network learns what nesting is for, and learns nothing once the answers are shuffled."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from sklearn.metrics import roc_auc_score

import relflow as rf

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
    size = int(random.integers(0, 24))
    return {"items": [{"x": 1.0}] * size, "y": size >= 12}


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


def answers(table):
    return table["y"] if "y" in table.column_names else pc.struct_field(pc.list_flatten(table["items"]), "y")


def held_out_auc(signal, shuffled):
    random = np.random.default_rng(0)
    records = [signal(random) for _ in range(ROWS + HELD_OUT)]
    if shuffled:
        holders = [holder for record in records for holder in ([record] if "y" in record else record["items"])]
        for holder, answer in zip(holders, random.permutation([holder["y"] for holder in holders]), strict=True):
            holder["y"] = bool(answer)
    table = pa.Table.from_pylist(records)
    model = SIGNALS[signal]().fit(table[:ROWS], max_epochs=EPOCHS.get(signal, 5), enable_progress_bar=False)
    predicted = pc.struct_field(answers(model.predict(table[ROWS:])), "probability")
    return roc_auc_score(answers(table[ROWS:]), predicted)


@pytest.mark.parametrize("signal", SIGNALS)
def test_planted_signal_is_learned(signal):
    assert held_out_auc(signal, shuffled=False) >= 0.95


@pytest.mark.parametrize("signal", SIGNALS)
def test_shuffled_control_is_not_learned(signal):
    assert held_out_auc(signal, shuffled=True) == pytest.approx(0.5, abs=0.06)

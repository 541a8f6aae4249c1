"""Hash learns whether two ids are the same, where every id is new. Neither id alone gives the answer away."""

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

import relflow as rf
from tests.proofs.controls import swap_between

ROWS, HELD_OUT = 4000, 1000


def two_fields(ids, same, random):
    return {"payer": ids[0], "payee": ids[0] if same else ids[1]}


def root_and_item(ids, same, random):
    return {"id": ids[random.integers(4)] if same else ids[4], "items": [{"id": id} for id in ids[:4]]}


def sibling_branches(ids, same, random):
    left, right = ids[:2], ids[2:4]
    if same:
        right[random.integers(2)] = left[random.integers(2)]
    return {"left": [{"id": id} for id in left], "right": [{"id": id} for id in right]}


IDS = rf.Branch(length=4, id=rf.Hash)
SIGNALS = {
    two_fields: ({"payer": rf.Hash, "payee": rf.Hash}, 5),
    root_and_item: ({"id": rf.Hash, "items": IDS}, 6),
    sibling_branches: ({"left": IDS, "right": IDS, "batch_size": 256}, 28),
}


def held_out_auc(signal, matched):
    random = np.random.default_rng(0)
    answers = (random.random(ROWS + HELD_OUT) < 0.5).tolist()
    # No id is in two records, so training has met none of the held-out ones.
    ids = random.permutation(5 * len(answers)).reshape(-1, 5).tolist()
    records = [signal(own, same, random) | {"y": same} for own, same in zip(ids, answers, strict=True)]
    fields, epochs = SIGNALS[signal]
    if not matched:
        for part in (records[:ROWS], records[ROWS:]):
            swap_between(part, next(iter(fields)), random)
    table, model = pa.Table.from_pylist(records), rf.Model.xs(**fields, y=rf.Boolean(mask=True))
    model.fit(table[:ROWS], None, max_epochs=epochs, enable_progress_bar=False)
    return roc_auc_score(answers[ROWS:], model.predict(table[ROWS:]).flatten()["y.probability"])


@pytest.mark.parametrize("signal", SIGNALS)
def test_sameness_is_learned_on_ids_never_seen(signal):
    assert held_out_auc(signal, matched=True) >= 0.95


@pytest.mark.parametrize("signal", SIGNALS)
def test_without_the_match_the_same_answers_are_not_learned(signal):
    assert held_out_auc(signal, matched=False) == pytest.approx(0.5, abs=0.06)

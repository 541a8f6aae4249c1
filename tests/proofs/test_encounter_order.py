"""Every label is admitted and learned, wherever in the data it first comes."""

import numpy as np
import pytest

import relflow as rf

RARE = [{"word": f"rare {n}", "meaning": f"obscure {n}"} for n in range(300)]
COMMON = [{"word": f"common {n % 8}", "meaning": f"plain {n % 8}"} for n in range(800)]
ORDERS = {
    "rare first": RARE + COMMON,
    "common first": COMMON + RARE,
    "mixed": list(np.random.default_rng(0).permutation(RARE + COMMON)),
}


def fitted(rows):
    model = rf.Model.xs(word=rf.Category, meaning=rf.Category(mask=True))
    return model.fit(rows, None, shuffle=False, max_epochs=4, enable_progress_bar=False)


@pytest.mark.parametrize("order", ORDERS)
def test_common_labels_are_admitted_and_learned_in_any_order(order):
    rows = ORDERS[order]
    model = fitted(rows)
    for name in ("word", "meaning"):
        assert rf.Category.vocabulary(model, f"/{name}") == tuple(dict.fromkeys(row[name] for row in rows))
    scores = model.evaluate(COMMON)["/meaning"]
    assert scores["coverage"] == 1
    assert scores["all_accuracy"] == 1


@pytest.mark.parametrize(("order", "accuracy"), [("rare first", 1 / 8), ("common first", 1)])
def test_with_words_admitted_only_from_the_first_batch_the_order_decides(order, accuracy, monkeypatch):
    admit = rf.Vocabulary.admit

    def only_at_first(vocabulary, labels):
        closed = labels.address == "/word" and len(vocabulary)
        return vocabulary.find(labels) if closed else admit(vocabulary, labels)

    monkeypatch.setattr(rf.Vocabulary, "admit", only_at_first)
    scores = fitted(ORDERS[order]).evaluate(COMMON)["/meaning"]
    assert (scores["coverage"], scores["all_accuracy"]) == (1, accuracy)

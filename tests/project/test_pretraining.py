"""Pretraining, its evaluation and fine-tuning, on the example's shoppers."""

import numpy as np
import pyarrow as pa
import pytest
import torch

import relflow as rf
from examples import pretraining as demo

PRODUCTS = 240


@pytest.fixture(scope="module")
def pretrained():
    return demo.pretrain(demo.shoppers(4000, 0, PRODUCTS).drop_columns("subscribes"), epochs=6)


def test_pretraining_beats_scratch_on_few_labels_and_frozen_weights_stay(pretrained):
    labelled, test = demo.shoppers(60, 2, PRODUCTS), demo.shoppers(500, 1, PRODUCTS)
    tuned, scratch = demo.fine_tune(pretrained, labelled), demo.fit_target(demo.declare(), labelled)
    assert tuned.evaluate(test)["/subscribes"]["auc"] > scratch.evaluate(test)["/subscribes"]["auc"]
    torch.testing.assert_close(*(model.embedder("/lines/sku").table.rows() for model in (tuned, pretrained)))
    assert list(pretrained.evaluate(test)) == ["/lines/sku"]


def test_unseen_answers_lower_coverage_and_are_left_out_of_the_loss(pretrained):
    records = demo.shoppers(60, 1, 2 * PRODUCTS)["lines"].to_pylist()
    data = pa.table({"lines": [[{**line, "held": n == 0} for n, line in enumerate(lines)] for lines in records]})
    with pretrained.override("/lines/sku", mask=rf.Mask(query="held", reconstruct=True), topk=PRODUCTS):
        scores, output = pretrained.evaluate(data)["/lines/sku"], pretrained.predict(data)["lines"].to_pylist()
    pairs = [(lines[0]["sku"], written[0]["sku"]) for lines, written in zip(records, output, strict=True)]
    known = [entry["probability"] for truth, sku in pairs for entry in sku["topk"] if entry["value"] == truth]
    assert scores["count"] == 60
    assert scores["coverage"] == pytest.approx(len(known) / 60)
    assert 0 < scores["coverage"] < 1
    assert scores["log_loss"] == pytest.approx(-np.log(known).mean(), rel=1e-4)
    assert scores["all_accuracy"] == pytest.approx(np.mean([truth == sku["value"] for truth, sku in pairs]))
    assert len(rf.Category.vocabulary(pretrained, "/lines/sku")) == PRODUCTS


def test_answers_that_are_all_unseen_report_no_loss_of_zero(pretrained):
    scores = pretrained.evaluate([{"lines": [{"sku": -n} for n in range(1, 9)]}] * 5)["/lines/sku"]
    assert (scores["coverage"], scores["all_accuracy"]) == (0, 0)
    assert "log_loss" not in scores


def test_example_shows_coverage_both_fits_and_embeddings(monkeypatch, capsys):
    monkeypatch.setattr(demo, "LABELLED", 20)
    demo.main(unlabelled=100, epochs=1)
    shown = capsys.readouterr().out
    assert all(part in shown for part in ("are known", "from scratch", "pretrained", "1,000 shoppers and 8,000 lines"))

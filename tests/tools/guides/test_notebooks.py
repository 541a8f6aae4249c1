"""What a notebook shows, and predictions as a frame."""

import sys
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import relflow as rf
from relflow_tools import infer, predict_frame

NAME = "<img src=x> & co"
ROWS = [{NAME: n % 7 / 2, "<i>id": f"k{n}", "<s>": [{"<u>": n % 3 / 2}], "y": "abc"[n * n % 5 % 3]} for n in range(40)]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.fixture(scope="module")
def model():
    return rf.Model(infer(ROWS, "y", drop=["<i>id"]).schema).fit(ROWS, max_epochs=1, enable_progress_bar=False)


def test_a_model_shows_each_field_and_its_names_and_options_stay_text():
    model = rf.Model.xs(**{NAME: rf.Number, "<s>": rf.Branch(length=2, a=rf.Category(vocabulary="<u>"))})
    page = Page(model._repr_html_())
    assert page.tags == {"div", "p", "table", "thead", "tbody", "tr", "th", "td", "code"}
    assert {NAME, "<s>", "a", "Category(vocabulary='<u>')", repr(model).splitlines()[0]} <= set(page.texts)


def test_a_proposal_shows_every_reason_and_its_names_stay_text():
    proposal = infer(ROWS, "y")
    page = Page(proposal._repr_html_())
    assert page.tags == {"div", "table", "thead", "tbody", "tr", "th", "td"}
    assert "/<i>id" in proposal.left_out
    for reasons in (proposal.reasons, proposal.left_out, proposal.settings):
        assert {*reasons, *reasons.values()} <= set(page.texts)


def test_predictions_are_flat_and_have_the_index_of_the_frame(model):
    index = pd.MultiIndex.from_arrays([["b", "a"] * 20, np.arange(40)[::-1] // 4], names=["shop", "week"])
    frame = predict_frame(model, pd.DataFrame(ROWS, index=index), retain={"actual": "y"})
    expected = model.predict(ROWS)["y"].to_pylist()
    pd.testing.assert_index_equal(frame.index, index)
    assert frame["actual"].tolist() == [row["y"] for row in ROWS]
    assert frame["y.probability"].tolist() == [row["probability"] for row in expected]
    assert frame["y.state.null"].tolist() == [row["state"]["null"] for row in expected]


def test_a_saved_model_and_data_without_an_index_give_numbered_rows(model, tmp_path):
    model.save(tmp_path / "model.relflow")
    frame = predict_frame(tmp_path / "model.relflow", pa.Table.from_pylist(ROWS))
    pd.testing.assert_frame_equal(frame, predict_frame(model, pd.DataFrame(ROWS)))


def test_without_pandas_the_error_names_it(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(rf.RelflowError, match="needs pandas"):
        predict_frame(model, ROWS)

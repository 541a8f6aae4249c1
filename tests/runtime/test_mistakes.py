"""Mistakes that would otherwise pass in silence."""

from datetime import UTC, date, datetime

import pandas as pd
import pyarrow as pa
import pytest
from lightning import Callback

import relflow as rf

QUIET = {"enable_progress_bar": False}


def test_a_target_whose_query_selects_nothing_is_refused():
    model = rf.Model.xs(y=rf.Boolean(mask=rf.Mask(query="ask", reconstruct=True)))
    with pytest.raises(rf.DataError, match="/y: its masks select no value"):
        model.fit([{"y": True, "ask": False}] * 4, None)


def test_a_map_key_that_no_row_has_is_reported(caplog):
    table = pa.table({"size": pa.array([[("width", 1)]] * 4, pa.map_(pa.string(), pa.int64())), "y": [True] * 4})
    rf.ArrowDataModule(rf.Model.xs(w=rf.Number(query=("size", "widht")), y=rf.Boolean(mask=True)), train=table)
    assert "/w has no value in any training row" in caplog.text


def test_pandas_periods_are_not_read_as_their_ordinals():
    frame = pd.DataFrame({"month": pd.period_range("2020-01", periods=3, freq="M")})
    with pytest.raises(rf.DataError, match=r"/month: .*pandas\.period"):
        rf.Model.xs(month=rf.Number, embed=True).predict(frame)


def test_a_named_pandas_index_is_a_column():
    frame = pd.DataFrame({"x": [1.0, 2.0]}, index=pd.Index(["a", "b"], name="id"))
    assert rf.Model.xs(x=rf.Number, embed=True).predict(frame, retain="id")["id"].to_pylist() == ["a", "b"]


@pytest.mark.parametrize(
    "values",
    [
        (date(2020, 1, 1), datetime(2020, 1, 1, 12)),
        (datetime(2020, 1, 1), 5),
        (datetime(2020, 1, 1), datetime(2020, 1, 1, tzinfo=UTC)),
    ],
)
def test_python_times_of_different_kinds_are_not_coerced(values):
    model = rf.Model.xs(events=rf.Branch(length=2, day=rf.Category), embed=True)
    with pytest.raises(rf.DataError, match="'events': row 1 has"):
        model.predict([{"events": [{"day": value}]} for value in values])


def test_ctrl_c_leaves_the_best_model():
    class Interrupt(Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 5:
                raise KeyboardInterrupt

    train, opposite = ([{"x": n % 2, "y": n % 2 == odd} for n in range(20)] for odd in (0, 1))
    model = rf.Model.xs(x=rf.Number, y=rf.Boolean(mask=True))
    with pytest.raises(KeyboardInterrupt):
        model.fit(train, opposite, patience=10, callbacks=[Interrupt()], **QUIET)
    best, *_, last = (epoch["validate"]["/y"]["log_loss"] for epoch in model.history)
    assert model.evaluate(opposite)["/y"]["log_loss"] == pytest.approx(best)
    assert best < last

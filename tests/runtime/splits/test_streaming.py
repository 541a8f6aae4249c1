"""Files that are larger than the buffer, and records that are larger than a batch."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning import Callback

import relflow as rf
from relflow_runtime.batching import encoder
from relflow_runtime.splits import streamed as stream
from tests.core.masking.models import awake, close, quick
from tests.runtime.processes.conftest import deadline  # noqa: F401
from tests.runtime.processes.visits import learned, momentum
from tests.runtime.records import differing, fitted, snapshot

TINY = 0.002  # megabytes
TABLE = pa.Table.from_pylist(
    [
        {"id": n, "items": [{"sku": f"s{n * k % 50}", "q": k} for k in range(n % 7)], "y": n % 7 > 3, "w": n % 3}
        for n in range(150)
    ]
)


def declared(**options):
    items = rf.Branch(length=8, sku=rf.Category(p_unavailable=0), q=rf.Number(mask=rf.Mask(rate=0.3, reconstruct=True)))
    return rf.Model.xs(**{"d_model": 16, "batch_size": 16, "items": items, "y": rf.Boolean(mask=True), **options})


def written(folder, cuts=(40, 40, 100), group=10):
    for number, (start, stop) in enumerate(zip((0, *cuts), (*cuts, 150), strict=True)):
        pq.write_table(TABLE[start:stop], folder / f"{number}.parquet", row_group_size=group)
    return folder


@pytest.fixture(scope="module")
def model():
    return awake(declared(), TABLE[:20])


@quick(15)
@given(st.lists(st.integers(0, 150), max_size=4), st.integers(1, 150), st.integers(1, 40), st.integers(0, 9))
def test_a_stream_deals_each_row_once_in_full_batches(tmp_path_factory, cuts, group, size, seed):
    split = stream.open_split(written(tmp_path_factory.mktemp("parts"), sorted(cuts), group), {"id", "items"}, TINY)
    assert isinstance(split, stream.Stream)
    split = split.only(np.arange(150) % 5 > 0)
    orders = []
    for each in (seed, seed, seed + 1, None):
        batches = list(split.dealt(size, each))
        assert {len(rows) for rows in batches[:-1]} <= {size}
        assert all(rows.column("id").to_pylist() == rows.numbers.tolist() for rows in batches)
        orders.append(np.concatenate([rows.numbers for rows in batches]).tolist())
    assert orders[0] == orders[1] != orders[2]
    assert sorted(orders[0]) == orders[3] == [n for n in range(150) if n % 5]


FORMS = {
    "folder": lambda folder: folder,
    "dataset": ds.dataset,
    "filtered": lambda folder: ds.dataset(folder).filter(ds.field("id") >= 0),
    "in memory": lambda folder: ds.dataset(TABLE.to_batches(7)),
}


@pytest.mark.parametrize("form", FORMS)
def test_unshuffled_a_stream_trains_as_a_table_does(tmp_path, form):
    options = {"validate": rf.Holdout(by="id"), "shuffle": False, "max_epochs": 2, "sample_weight": "w"}
    streamed = fitted(declared(), FORMS[form](written(tmp_path)), buffer_mb=TINY, **options)
    assert differing(snapshot(streamed), snapshot(fitted(declared(), TABLE, **options))) == []


def test_a_stream_is_evaluated_and_predicted_as_a_table_is(model, tmp_path, monkeypatch):
    monkeypatch.setattr(stream.open_split, "__defaults__", (TINY,))
    (tmp_path / "in").mkdir()
    folder, expected = written(tmp_path / "in"), model.predict(TABLE, retain="id")
    assert "unseen_count" in model.evaluate(TABLE)["/y"]
    assert model.evaluate(folder) == model.evaluate(TABLE)
    batches = list(model.predict_batches(folder, retain="id"))
    assert [len(batch) for batch in batches] == [16] * 9 + [6]
    assert pa.concat_tables(batches).equals(expected)
    model.write_predictions(folder, tmp_path / "out.parquet", retain="id")
    assert pq.read_table(tmp_path / "out.parquet").equals(expected)
    model.write_predictions(folder, tmp_path / "out.jsonl", retain="id")
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())) == expected.to_pylist()


def test_a_reader_is_consumed_only_as_predictions_are(model):
    batches = iter(TABLE.to_batches(10))
    next(model.predict_batches(pa.RecordBatchReader.from_batches(TABLE.schema, batches)))
    assert len(list(batches)) == 13


@pytest.mark.parametrize(("stop", "workers"), [(3, 0), (13, 2)])
def test_a_stream_resumes_exactly(tmp_path, stop, workers):
    (tmp_path / "in").mkdir()
    options = {"train": written(tmp_path / "in"), "validate": None, "buffer_mb": TINY, "max_epochs": 2}
    fitted(declared(), max_steps=stop, checkpoint=tmp_path, num_workers=workers, **options)
    resumed = fitted(declared(), max_steps=20, resume=tmp_path, **options)
    assert differing(snapshot(resumed), snapshot(fitted(declared(), max_steps=20, **options))) == []


def test_an_epoch_that_began_in_memory_resumes_in_memory(tmp_path):
    (tmp_path / "in").mkdir()
    options = {"train": written(tmp_path / "in"), "validate": None}
    fitted(declared(), max_steps=3, checkpoint=tmp_path, **options)
    resumed = fitted(declared(), max_steps=10, resume=tmp_path, buffer_mb=TINY, **options)
    assert differing(snapshot(resumed), snapshot(fitted(declared(), max_steps=10, **options))) == []


class Ledger(Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        with (self.folder / f"{trainer.current_epoch}-{trainer.global_rank}.txt").open("a") as file:
            print(*batch.rows, file=file)


def test_one_row_group_gives_two_ranks_with_two_workers_each_row_once(tmp_path):
    pq.write_table(TABLE, tmp_path / "one.parquet")
    options = {"devices": 2, "accelerator": "cpu", "num_workers": 2, "max_epochs": 2, "callbacks": Ledger(tmp_path)}
    step = rf.preprocess(lambda table: table, name="same")
    model = fitted(declared(), tmp_path / "one.parquet", None, buffer_mb=TINY, preprocess=step, **options)
    for epoch in range(2):
        assert sorted(int(n) for f in tmp_path.glob(f"{epoch}-*") for n in f.read_text().split()) == list(range(150))
    with pytest.raises(rf.SchemaError, match="same"):
        model.predict(TABLE)


def zero_a_page(path):
    content = bytearray(path.read_bytes())
    start = pq.read_metadata(path).row_group(2).column(1).dictionary_page_offset
    content[start : start + 60] = bytes(60)
    path.write_bytes(content)


SPOILED = {
    "cut": (lambda path: path.write_bytes(path.read_bytes()[:-20]), r"2\.parquet cannot be read"),
    "empty": (lambda path: path.write_bytes(b""), r"2\.parquet cannot be read"),
    "page": (zero_a_page, r"2\.parquet cannot be read"),
    "type": (lambda path: pq.write_table(TABLE.set_column(2, "y", [["1"] * 150]), path), r"0\.parquet, but .*2\.parq"),
    "column": (lambda path: pq.write_table(TABLE.drop_columns("items"), path), r"2\.parquet has no column 'items'"),
}


@pytest.mark.parametrize("fault", SPOILED)
def test_a_spoiled_file_is_named_and_no_output_is_left(model, tmp_path, fault):
    spoil, message = SPOILED[fault]
    spoil(written(tmp_path) / "2.parquet")
    with pytest.raises(rf.DataError, match=message):
        fitted(declared(), tmp_path, None, buffer_mb=TINY, max_epochs=1)
    with pytest.raises(rf.DataError, match=message):
        model.write_predictions(tmp_path, tmp_path / "out.parquet")
    assert len(list(tmp_path.iterdir())) == 4


def test_files_may_differ_in_columns_that_are_not_read(model, tmp_path):
    pq.write_table(TABLE[40:100].set_column(0, "id", [["x"] * 60]).drop_columns("w"), written(tmp_path) / "2.parquet")
    assert model.predict(tmp_path).equals(model.predict(TABLE))


class Sizes(Callback):
    most = 0

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.most = max(self.most, *(len(part["/items/q"].state) for part in batch.parts))


@pytest.mark.parametrize("options", [{}, {"optimizer": momentum, "sample_weight": "w", "accumulate_grad_batches": 2}])
def test_a_batch_in_parts_trains_and_predicts_as_a_whole_one(options):
    options, sizes = {"max_epochs": 1, "validate": None, **options}, Sizes()
    whole = fitted(awake(declared(), TABLE), TABLE, **options)
    parted = fitted(awake(declared(batch_items=12), TABLE), TABLE, callbacks=sizes, **options)
    assert 6 < sizes.most <= 12
    assert parted.predict(TABLE).to_pylist() == close(whole.predict(TABLE).to_pylist())
    assert parted.evaluate(TABLE) == close(whole.evaluate(TABLE))


def test_ranks_with_unequal_parts_train_as_with_whole_batches():
    options = {"devices": 2, "accelerator": "cpu", "max_epochs": 1, "optimizer": momentum}
    whole, parted = (fitted(awake(declared(batch_items=n), TABLE), TABLE, None, **options) for n in (1000, 20))
    torch.testing.assert_close(learned(parted), learned(whole), rtol=1e-4, atol=1e-5)


def test_a_record_past_the_limit_is_refused_with_its_row(monkeypatch):
    monkeypatch.setattr(encoder, "MAX_RECORD_ITEMS", 5)
    with pytest.raises(rf.DataError, match=r"Row 6 keeps 6 items.*may keep 5"):
        declared(batch_items=3).predict(TABLE)


def test_predictions_never_replace_their_input(model, tmp_path):
    for data in (written(tmp_path), tmp_path / "2.parquet", ds.dataset(tmp_path)):
        with pytest.raises(rf.DataError, match="would be lost"):
            model.write_predictions(data, tmp_path / "2.parquet")


def test_a_column_may_be_a_dictionary_in_only_some_files(tmp_path):
    pq.write_table(pa.table({"c": pa.array(["a"]).dictionary_encode()}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"c": ["b"]}), tmp_path / "1.parquet")
    assert stream.open_split(tmp_path, {"c"}).column("c").to_pylist() == ["a", "b"]


def test_what_was_made_for_an_earlier_schema_is_refused():
    model = awake(declared(), TABLE)
    batches, data = model.predict_batches(TABLE), rf.ArrowDataModule(model, TABLE)
    model.extend("/", id=rf.Number)
    with pytest.raises(rf.SchemaError, match="has changed since"):
        next(batches)
    with pytest.raises(rf.SchemaError, match="now reads 'id'"):
        data.train_dataloader()


@pytest.mark.parametrize("group", [None, 1000])
def test_a_sorted_file_is_mixed_in_every_bufferful(tmp_path, group):
    pq.write_table(pa.table({"y": np.arange(20_000) // 1000}), tmp_path / "sorted.parquet", row_group_size=group)
    split = stream.open_split(tmp_path / "sorted.parquet", {"y"}, 0.1)
    batches = list(split.dealt(500, 0))
    assert sorted(np.concatenate([rows.numbers for rows in batches])) == list(range(20_000))
    assert all(np.array_equal(rows.column("y"), rows.numbers // 1000) for rows in batches)
    assert min(len(rows.column("y").unique()) for rows in batches[:30]) >= 17


def test_a_file_in_no_order_is_not_copied(tmp_path, monkeypatch):
    pq.write_table(pa.table({"y": np.random.default_rng(0).integers(0, 9, 5000)}), tmp_path / "mixed.parquet")
    monkeypatch.delattr(stream, "Spill")
    assert sum(map(len, stream.open_split(tmp_path / "mixed.parquet", {"y"}, 0.01).dealt(500, 0))) == 5000

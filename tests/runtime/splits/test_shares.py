"""Each rank reads only its own part of a stream."""

import io
import os
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem
from hypothesis import given
from hypothesis import strategies as st

import relflow as rf
from relflow_runtime.batching.loader import Loader
from relflow_runtime.splits import streamed
from tests.core.masking.models import quick
from tests.runtime.processes.conftest import deadline  # noqa: F401
from tests.runtime.records import fitted
from tests.runtime.splits.test_streaming import TINY, Ledger, declared, written


@quick(12)
@given(
    st.lists(st.integers(0, 150), max_size=4),
    st.integers(1, 150),
    st.integers(2, 7),
    st.sampled_from([1, 4, 17, 40]),
    st.sampled_from([None, 0, 1]),
    st.sampled_from([(), ("id",)]),
    st.sampled_from([3, 61, 150]),
)
def test_ranks_get_each_row_once_in_equal_steps(tmp_path_factory, cuts, group, world, size, seed, columns, rows):
    folder = written(tmp_path_factory.mktemp("parts"), sorted(cuts), group)
    kept = np.random.default_rng(0).permutation(150) < rows
    split = streamed.open_split(folder, {"items", *columns}, TINY).only(kept)
    ranks = [list(split.dealt_to(rank, world, size, seed)) for rank in range(world)]
    whole = [np.array_split(batch.numbers, world) for batch in split.dealt(size * world)]
    assert [list(map(len, step)) for step in zip(*ranks, strict=True)] == [list(map(len, step)) for step in whole]
    assert sorted(n for rank in ranks for batch in rank for n in batch.numbers) == np.flatnonzero(kept).tolist()
    assert len({batch.records.type for rank in ranks for batch in rank}) == 1


def counted(file, log):
    """The file as a dataset that notes which process reads how many bytes."""

    class File(io.FileIO):
        def read(self, size=-1):
            content = super().read(size)
            with log.open("a") as notes:
                print(os.getpid(), len(content), file=notes)
            return content

    class Files(LocalFileSystem):
        protocol, cachable = "counted", False

        def _open(self, path, *arguments, **options):
            return File(path)

    return ds.dataset(str(file), filesystem=pa.fs.PyFileSystem(pa.fs.FSSpecHandler(Files())))


def bytes_read(log):
    total = Counter()
    for process, size in map(str.split, log.read_text().splitlines()):
        total[int(process)] += int(size)
    return total


def uneven(file, ordered):
    """8,001 rows in about 80 row groups of all sizes."""
    random = np.random.default_rng(0)
    x = np.sort(random.normal(size=8001)) if ordered else random.normal(size=8001)
    table = pa.table({"x": x, "y": x + random.normal(size=len(x))})
    with pq.ParquetWriter(file, table.schema, use_dictionary=False) as writer:
        for rows in np.split(np.arange(len(x)), np.unique(random.integers(1, len(x), 80))):
            writer.write_table(table.take(rows))
    return file


def test_each_of_four_ranks_reads_its_quarter_validation_included(tmp_path):
    file, log = uneven(tmp_path / "rows.parquet", ordered=False), tmp_path / "log"
    model = rf.Model.xs(d_model=8, batch_size=700, x=rf.Number, y=rf.Number(mask=True))
    fitted(model, counted(file, log), 0.1, buffer_mb=0.02, devices=4, callbacks=Ledger(tmp_path))
    shares = [size / file.stat().st_size for pid, size in bytes_read(log).items() if pid != os.getpid()]
    assert len(shares) == 4
    assert 0.15 < min(shares) <= max(shares) <= 0.35
    steps = [ledger.read_text().splitlines() for ledger in tmp_path.glob("0-*")]
    assert list(map(len, steps)) == [3] * 4
    trained = [n for lines in steps for line in lines for n in line.split()]
    assert len(trained) == len(set(trained)) == 8001 - 800


def test_a_rank_reads_its_share_of_a_sorted_file_once_and_mixes_it(tmp_path):
    file, log = uneven(tmp_path / "rows.parquet", ordered=True), tmp_path / "log"
    split = streamed.open_split(counted(file, log), {"x", "y"}, 0.02)
    assert split.spills
    log.write_text("")
    first, second = ([batch.numbers for batch in split.dealt_to(3, 4, 100, seed)] for seed in range(2))
    assert bytes_read(log).total() <= 0.35 * file.stat().st_size
    assert not np.array_equal(first[0], second[0])
    assert min(map(np.std, first[:-1])) > 0.7 * np.concatenate(first).std()


def test_an_epoch_in_which_ranks_read_everything_ends_as_it_began(tmp_path):
    own = rf.ArrowDataModule(declared(), written(tmp_path), buffer_mb=TINY).train_dataloader()
    rest, run = [], SimpleNamespace(current_epoch=0, global_rank=1, world_size=2)
    loader = Loader(own.network, own.split, own.feed, own.strata, own.loading, run)
    plan = {name: value for name, value in loader.state_dict()["plan"].items() if name != "divided"}
    loader.load_state_dict({"epoch": 0, "consumed": 2, "steps": 5, "plan": plan})
    for batch in loader:
        rest.append(list(batch.rows))
        assert loader.state_dict()["plan"] == plan
    # One rank with twice the batch takes the steps that both took between them.
    both = rf.ArrowDataModule(declared(batch_size=32), tmp_path, buffer_mb=TINY).train_dataloader()
    assert rest == [np.array_split(batch.rows, 2)[1].tolist() for batch in both][2:]
    run.current_epoch = 1
    next(iter(loader))
    assert "divided" in loader.state_dict()["plan"]

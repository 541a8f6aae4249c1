"""Folders that Spark and its table formats write, in every place that opens a folder."""

from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relflow as rf
from relflow_data.duckdb_connection import connect
from relflow_data.opener import open_table, read_table, relation
from relflow_embed.corpus.tables import TableReader
from relflow_embed.engine.inputs import Input


def through_duckdb(path):
    with connect() as connection:
        return pa.table(relation(connection, path))["v"]


READERS = {
    "read_table": lambda path: read_table(path)["v"],
    "nest": through_duckdb,
    "infer": lambda path: open_table(path).sample(10, 10**6)["v"],
    "model": lambda path: pa.concat_tables(open_table(path, {"v"}).batches())["v"],
    "embed": lambda path: next(TableReader(path).read(["v"]))[0],
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_spark_times_keep_their_year(tmp_path, read):
    times = [datetime(9999, 12, 31), datetime(1500, 1, 1), datetime(2024, 1, 1, 1, 2, 3, 456789)]
    pq.write_table(pa.table({"v": times}), tmp_path / "0.parquet", use_deprecated_int96_timestamps=True)
    assert read(tmp_path).to_pylist() == read(tmp_path / "0.parquet").to_pylist() == times


@pytest.mark.parametrize("read", [*READERS.values(), lambda path: Input(path, {"v": "int64"})], ids=[*READERS, "pairs"])
@pytest.mark.parametrize(
    ("name", "log"), [("Delta", "_delta_log/0.json"), ("Iceberg", "metadata/v1.metadata.json"), ("Hudi", ".hoodie/a")]
)
def test_a_table_with_a_log_is_refused_whole_or_in_part(tmp_path, read, name, log):
    part = tmp_path / "orders/year=2024"
    part.mkdir(parents=True)
    pq.write_table(pa.table({"v": [1]}), part / "0.parquet")
    read(tmp_path)
    (part.parent / log).parent.mkdir()
    (part.parent / log).write_text("{}")
    for folder in (tmp_path, part.parent, part):
        with pytest.raises(rf.DataError, match=f"orders holds a table in the {name}"):
            read(folder)
    read(part / "0.parquet")

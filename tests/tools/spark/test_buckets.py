"""Records that are built in buckets are those that nest builds whole. None of this needs Java."""

import pickle
import random
import sqlite3
from collections import Counter
from contextlib import closing
from functools import partial

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from relflow_tools import nest
from relflow_tools.spark import buckets
from relflow_tools.spark.arrow_types import as_spark_types
from tests.tools.nest.drawn_shops import draw_shop
from tests.tools.nest.drawn_specs import Specs

SALES = {
    "tables": {"orders": {"key": "id", "time": "day"}, "sales": {"time": "day"}, "own": {"time": "day"}, "items": {}},
    "cutoffs": {"each": "event"},
    "records": {
        "table": "orders",
        "lists": {
            "earlier": {
                "table": "own",
                "by": "customer",
                "fields": "id",
                "lists": {
                    "others": {"table": "sales", "by": "seller", "last": 3, "fields": "id"},
                    "items": {"table": "items", "by": "id", "fields": "seller"},
                },
            }
        },
    },
}


def in_buckets(spec, out, count=3, **options):
    """The summary, and the buckets that were sent."""
    sent = []

    def run(bucket):
        sent.append(pickle.dumps(bucket))
        return buckets.build_bucket(pickle.loads(pickle.dumps(bucket)))

    (scratch := out.with_name(f"{out.stem}-scratch")).mkdir()
    folder = partial(buckets.BucketedFolder, run=run, slots=2, buckets=count, scratch=scratch)
    return nest(spec, out, folder=folder, **options), list(map(pickle.loads, sent))


def assert_same(one, other):
    assert one.columns == other.columns
    assert Counter(note.message for note in one.notes) == Counter(note.message for note in other.notes)
    for first, second in zip(one.files, other.files, strict=True):
        assert pq.read_table(first.path).equals(pq.read_table(second.path), check_metadata=True)


@pytest.mark.parametrize("seed", range(4))
def test_buckets_give_the_records_roles_and_notes_of_a_drawn_spec(tmp_path, monkeypatch, seed):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(buckets, "PAGE", 7)
    monkeypatch.setattr(buckets, "_MIN_KEYS", 1)
    rng = random.Random(f"buckets {seed}")
    (shop := draw_shop(rng)).write(tmp_path)
    specs = Specs(rng, shop)
    spec = specs.draw(inputs=3, targets=2) | {"splits": specs.splits()}
    at, suffix = (shop.moment(20), ".parquet") if seed % 4 == 3 else (None, "")
    whole = nest(spec, tmp_path / f"whole{suffix}", at=at)
    assert sum(file.records for file in whole.files) >= 3
    assert_same(whole, in_buckets(spec, tmp_path / f"parts{suffix}", at=at)[0])


def test_an_entitys_rows_go_to_one_bucket_and_shared_rows_to_all_that_reach_them(tmp_path):
    ids = range(600)
    rows = pa.table({"id": ids, "day": ids, "customer": [n % 100 for n in ids], "seller": [n % 3 for n in ids]})
    tables = {"orders": rows, "own": rows.slice(0, 500), "sales": rows.slice(0, 599)}
    tables["items"] = rows.slice(0, 100).drop_columns("day")
    summary, sent = in_buckets(SALES, tmp_path / "parts.parquet", tables=tables)
    assert_same(nest(SALES, tmp_path / "whole.parquet", tables=tables), summary)
    sizes = []
    for number, bucket in enumerate(sent):
        (file := tmp_path / f"{number}.duckdb").write_bytes(bucket.tables)
        with duckdb.connect(file) as connection:
            names = connection.sql("SELECT table_name FROM duckdb_columns() WHERE column_name = '_rf_row'").fetchall()
            sizes.append(sorted(len(connection.table(name)) for (name,) in names))
    items, own, shared = zip(*sizes, strict=True)
    assert (sum(items), sum(own), shared) == (100, 500, (599, 599, 599))


def test_a_bucket_says_nothing_of_where_its_tables_came_from(tmp_path):
    with closing(sqlite3.connect(file := tmp_path / "secret-shop.sqlite")) as connection:
        connection.executescript("CREATE TABLE t (who, day); INSERT INTO t VALUES (1, 1), (1, 2), (2, 1)")
    spec = {
        "tables": {"t": {"database": str(file), "table": "t"}},
        "records": {"group": "who", "lists": {"days": {"fields": "day"}}},
    }
    summary, sent = in_buckets(spec, tmp_path / "out.parquet", count=1)
    assert summary.files[0].records == 2
    assert [b"secret-shop" in pickle.dumps(bucket) for bucket in sent] == [False]


def test_a_type_that_spark_lacks_becomes_one_that_holds_its_values():
    columns = {
        "large": (pa.array([2**64 - 1], pa.uint64()), pa.decimal128(20, 0)),
        "vector": (pa.array([[255, 0]], pa.list_(pa.uint8(), 2)), pa.list_(pa.int16())),
        "label": (pa.array(["a"]).dictionary_encode(), pa.string()),
        "time": (pa.array([[1]], pa.list_(pa.timestamp("s", "Asia/Tokyo"))), pa.list_(pa.timestamp("us", "UTC"))),
    }
    table = pa.table({name: values for name, (values, _) in columns.items()})
    assert as_spark_types(table).schema.types == [kind for _, kind in columns.values()]
    assert as_spark_types(table).to_pylist() == table.to_pylist()

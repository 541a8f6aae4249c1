"""`nest`, with its buckets built by Spark's executors, and with DataFrames among its tables."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

import relflow as rf
from relflow_data.dialect import Dialect
from relflow_tools.nest import run
from relflow_tools.spark.arrow_types import as_spark_types, from_bytes, spark_schema, to_bytes
from relflow_tools.spark.buckets import Bucket, BucketedFolder, Built, build_bucket

if TYPE_CHECKING:
    from pyspark import Broadcast, SparkContext
    from pyspark.sql import DataFrame, SparkSession


def nest(
    spec: str | os.PathLike[str] | Mapping[str, Any],
    out: str | os.PathLike[str],
    session: "SparkSession",
    *,
    at: str | datetime | float | None = None,
    dialect: Dialect | None = None,
    tables: Mapping[str, Any] | None = None,
    memory: str | int | None = None,
    buckets: int | None = None,
) -> run.Summary:
    """Writes the records that `relflow_tools.nest` would. The driver plans them, and the executors build their lists.

    Args:
        spec: The YAML file that describes them, or the same as a dict.
        out: A Parquet file, or a folder if the spec has splits and `at` is not given. The driver writes it.
        session: A classic session. Spark Connect has no way to send the buckets.
        at: Builds records for scoring at this time, without targets.
        dialect: How text files are written.
        tables: What to read in place of what the spec names, by table. A Spark DataFrame may be among them.
        memory: About how much memory the driver and each task use, as bytes or such as "4GB". The default is 2GB.
        buckets: How many tasks share the records. By default there is one for each core, or for each 50,000 records.
    """
    if buckets is not None and (not isinstance(buckets, int) or buckets < 1):
        raise rf.SchemaError(f"buckets={buckets!r} is not a number of buckets. Give 1 or more.")
    if not hasattr(session, "sparkContext"):
        raise rf.SchemaError("nest needs a classic SparkSession, and not one of Spark Connect. Use spark-submit.")
    context = session.sparkContext
    with tempfile.TemporaryDirectory(prefix="relflow-") as scratch:
        # A frame that is given under two names is one file, since nest asks which tables have the same rows.
        frames = {id(each): each for each in (tables or {}).values() if hasattr(type(each), "mapInArrow")}
        files = {key: _fetched(frame, Path(scratch, f"{key}.parquet")) for key, frame in frames.items()}
        folder = partial(
            BucketedFolder,
            run=partial(_on_executor, context),
            slots=context.defaultParallelism,
            buckets=buckets,
            scratch=Path(scratch),
        )
        given = {name: files.get(id(each), each) for name, each in (tables or {}).items()}
        return run.nest(spec, out, at=at, dialect=dialect, tables=given, memory=memory, folder=folder)


def _on_executor(context: "SparkContext", bucket: Bucket) -> Built:
    """Each bucket is a job of its own, so that the driver holds only those that are running."""
    sent = context.broadcast(bucket)  # A task's own arguments may have only 128 MB.
    try:
        built: Built | rf.RelflowError = context.parallelize([0], 1).map(partial(_task, sent)).collect()[0]
    finally:
        sent.destroy()
    if isinstance(built, rf.RelflowError):
        raise built
    return built


def _task(sent: "Broadcast[Bucket]", _: int) -> Built | rf.RelflowError:
    try:
        return build_bucket(sent.value)
    except rf.RelflowError as error:
        return error  # Spark would try it again, and then bury it in a Java stack trace.


def _fetched(frame: "DataFrame", path: Path) -> Path:
    """A Parquet file of the frame's rows in order, which come to the driver a partition at a time."""
    from pyspark.sql.pandas.types import to_arrow_schema

    schema = spark_schema(to_arrow_schema(frame.schema, timezone="UTC"))
    with pq.ParquetWriter(path, schema) as writer:
        for (content,) in frame.mapInArrow(_packed, "content binary").toLocalIterator(prefetchPartitions=True):
            writer.write_table(from_bytes(content))
    return path


def _packed(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        yield pa.record_batch({"content": [to_bytes(as_spark_types(pa.table(batch)))]})

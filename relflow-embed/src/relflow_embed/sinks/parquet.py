"""A snapshot as one Parquet file, which a rename replaces."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import relflow as rf
from relflow_embed.errors import SinkError
from relflow_embed.sinks import output_kinds

VALUES_PER_GROUP = 1 << 22
#: In an update's metadata: the path of the snapshot that it started from, relative to its own folder.
START = b"start_from"


def check_writable(folder: Path) -> None:
    """Refuse a folder that neither takes a file nor could be made."""
    try:
        nearest = next(parent for parent in (folder, *folder.absolute().parents) if parent.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise SinkError(
            f"Cannot write in {folder}: {error.strerror}. Set the output's path to a place that you can write."
        ) from error


def check(path: Path) -> None:
    # A pipe or a device is written to, and not replaced within its folder.
    if path.is_file() or not path.exists():
        check_writable(path.resolve().parent)
    if path.is_dir():
        raise SinkError(f"{path} is a folder. Set the output's path to a file, such as {path / 'vectors.parquet'}.")
    output_kinds.check(path, output_kinds.SNAPSHOT)


def write(path: Path, uniq: str, run_id: str, ids: pa.Array, vectors: np.ndarray, start: Path | None = None) -> None:
    output_kinds.check(path, output_kinds.SNAPSHOT)
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    dim = vectors.shape[1]
    table = pa.Table.from_arrays(
        [pa.repeat(run_id, len(ids)), ids, pa.FixedSizeListArray.from_arrays(pa.array(vectors.reshape(-1)), dim)],
        names=["run_id", uniq, "vector"],
        metadata=None if start is None else {START: os.fsencode(_relative(start.resolve(), path.resolve().parent))},
    )
    with rf.replacing(path, SinkError) as partial:
        # Trained floats neither repeat nor compress.
        pq.write_table(
            table,
            partial,
            row_group_size=max(1, VALUES_PER_GROUP // dim),
            compression="none",
            use_dictionary=["run_id"],
            write_statistics=["run_id", uniq],
        )


def _relative(path: Path, folder: Path) -> str:
    return os.path.relpath(path, folder) if path.drive == folder.drive else str(path)


def started_from(path: Path) -> Path | None:
    """What a snapshot was updated from, if it records that."""
    start = (pq.read_schema(path).metadata or {}).get(START)
    return None if start is None else (path.resolve().parent / os.fsdecode(start)).resolve()


def read(path: Path, uniq: str | None) -> tuple[pa.Array, np.ndarray]:
    remedy = "Give the Parquet file that a training run wrote, or that run's manifest."
    try:
        with pq.ParquetFile(path) as file:
            table = file.read()
    except (OSError, pa.ArrowException) as error:
        raise SinkError(f"Cannot read the snapshot {path}: {error}. {remedy}") from error
    names = table.column_names
    keys = [name for name in names if name == uniq or (uniq is None and name not in ("run_id", "vector"))]
    if "vector" not in names or len(keys) != 1:
        raise SinkError(f"{path} has the columns {names}, not run_id, {uniq or 'an id'} and vector. {remedy}")
    try:
        lists = table["vector"].combine_chunks()
        lengths = lists.value_lengths().unique().to_pylist()
        values = np.array(lists.flatten().to_numpy(zero_copy_only=False), dtype=np.float32)
    except (AttributeError, TypeError, ValueError) as error:
        raise SinkError(f"The column vector of {path} does not hold lists of numbers. {remedy}") from error
    if len(lengths) != 1 or not lengths[0]:
        raise SinkError(f"The vectors of {path} are missing, or differ in length. {remedy}")
    return table[keys[0]].combine_chunks(), values.reshape(len(table), -1)

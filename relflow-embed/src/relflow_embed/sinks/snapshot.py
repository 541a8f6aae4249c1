"""Checking, writing and reading a snapshot, whichever sink holds it."""

import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa

import relflow as rf
from relflow_data.locations import local_only
from relflow_embed.errors import SinkError
from relflow_embed.manifest import compile_manifest
from relflow_embed.manifest.spec import EmbedTrainModeSpec, ParquetOutput, QdrantOutput
from relflow_embed.sinks import parquet, qdrant

Source = str | os.PathLike[str] | ParquetOutput | QdrantOutput


def check_sink(spec: EmbedTrainModeSpec) -> None:
    """Refuse, before any training, a sink that could not take the snapshot. Nothing is left behind."""
    if isinstance(spec.output, ParquetOutput):
        parquet.check(spec.output.path)
    else:
        qdrant.check(spec.output)


def write_snapshot(spec: EmbedTrainModeSpec, ids: pa.Array, vectors: np.ndarray) -> str:
    """Replace the snapshot in one step, and say where it is. If the sink fails, the vectors go to a rescue file."""
    output, run_id = spec.output, spec.runtime.run_id
    place = str(output.path) if isinstance(output, ParquetOutput) else qdrant.place(output)
    vectors = np.ascontiguousarray(vectors, dtype=np.float32)
    if vectors.ndim != 2 or len(ids) != len(vectors) or not vectors.size:
        raise SinkError(f"{place} needs one vector for each id, but got {len(ids)} ids and the shape {vectors.shape}.")
    # The extremes are finite only if everything is, and finding them needs no copy of the table.
    if not (np.isfinite(vectors.min()) and np.isfinite(vectors.max())):
        raise SinkError(
            f"Some vectors are not finite, so {place} is left as it was. Lower params.compute.embed_learning_rate."
        )
    try:
        if isinstance(output, ParquetOutput):
            parquet.write(output.path, output.uniq, run_id, ids, vectors, spec.start_from)
        else:
            qdrant.write(output, run_id, ids, vectors)
    except Exception as error:
        raise SinkError(f"Cannot write {place}: {_reason(error)}. {_rescue(spec, ids, vectors)}") from error
    return place


def read_snapshot(source: Source) -> tuple[pa.Array, np.ndarray]:
    """The ids and the float32 vectors of a Parquet file or a manifest's output, in the order they were written."""
    source = located(source)
    if isinstance(source, QdrantOutput):
        return qdrant.read(source)
    if isinstance(source, ParquetOutput):
        return parquet.read(source.path, source.uniq)
    return parquet.read(source, None)


def located(source: Source) -> Path | ParquetOutput | QdrantOutput:
    """A manifest stands for its output."""
    if isinstance(source, ParquetOutput | QdrantOutput):
        return source
    path = Path(source)
    return compile_manifest(path).output if path.suffix in (".drtml", ".yaml", ".yml") else path


def target_of(out: str | os.PathLike[str], snapshot: Source, *also_read: object) -> Path:
    """The file that something made from a snapshot goes to. It may be nothing that is read."""
    target = Path(out).absolute()
    for read in (snapshot, getattr(located(snapshot), "path", None), *also_read):
        if isinstance(read, str | os.PathLike) and target.resolve().is_relative_to(Path(read).resolve()):
            raise SinkError(f"{target}: the command would overwrite what it reads. Choose another file.")
    return target


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """`rf.replacing`, in a folder that is made if need be."""
    try:
        local_only(target, "this output").parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SinkError(f"{target}: cannot be written ({error.strerror}). Name a file in a writable folder.") from error
    with rf.replacing(target, SinkError) as partial:
        yield partial


def _reason(error: Exception) -> BaseException:
    """The system's own words, without a remedy that the rescue file makes needless."""
    return error.__cause__ if isinstance(error.__cause__, OSError) else error


def _rescue(spec: EmbedTrainModeSpec, ids: pa.Array, vectors: np.ndarray) -> str:
    """Save the vectors in the first folder that takes them, and say so in a sentence."""
    label = re.sub(r"[^A-Za-z0-9_-]", "_", spec.runtime.run_id)[:64]
    name = f"rescue-{label}-{uuid.uuid4().hex[:8]}.parquet"
    beside = [spec.output.path.parent] if spec.output.path else []
    failures = []
    for folder in (*beside, Path(), Path(tempfile.gettempdir())):
        try:
            parquet.write(folder / name, spec.output.uniq, spec.runtime.run_id, ids, vectors)
        except (OSError, SinkError, pa.ArrowException) as error:
            failures.append(f"{folder}: {_reason(error)}")
        else:
            return f"The trained vectors are saved in {(folder / name).absolute()}"
    return f"No rescue file could be written either ({'; '.join(failures)}). Free some space and train again."

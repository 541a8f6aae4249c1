"""The files that a run writes. A folder of splits holds those of one run."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import relflow as rf
from relflow_tools.outputs import check_writable
from relflow_tools.roles import Roles

_SPLITS = ("train", "validate", "test")


@contextlib.contextmanager
def destinations(out: Path, splits: list[str]) -> Iterator[dict[str, Path]]:
    is_file = out.suffix.lower() == ".parquet"
    if not splits:
        if not is_file:
            raise rf.SchemaError(f"{out}: these records go into one Parquet file. End its name with .parquet.")
        yield {"train": out}
        return
    if is_file or out.is_file() or not out.parent.is_dir():
        raise rf.SchemaError(f"{out}: splits go into a folder. Name one that exists or whose parent does.")
    new = not out.exists()
    try:
        out.mkdir(exist_ok=True)
        yield {name: out / f"{name}.parquet" for name in ("train", *splits)}
    finally:
        if new and out.is_dir() and not any(out.iterdir()):
            out.rmdir()


def stale_splits(folder: Path, written: Collection[str], columns: list[str], inputs: Collection[object]) -> list[Path]:
    """An earlier run's splits that this one will not replace. A split that is not nest's is refused."""
    stale = []
    for name in _SPLITS:
        path = folder / f"{name}.parquet"
        if not path.exists():
            continue
        check_writable(path, *inputs)
        try:
            schema = pq.read_schema(path)
        except pa.ArrowInvalid:
            schema = pa.schema([])
        # Earlier releases wrote no roles, so their files are known by their columns, and are replaced but not removed.
        if not (Roles.of(schema) or (name in written and (schema.names == columns or not path.stat().st_size))):
            raise rf.SchemaError(
                f"{path} is not marked as written by nest, and would be "
                f"{'replaced' if name in written else 'taken for one of the new splits'}. "
                "Move it away, or write to another folder."
            )
        if name not in written:
            stale.append(path)
    return stale

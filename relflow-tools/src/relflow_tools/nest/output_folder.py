"""The files that a run writes. A folder of splits holds those of one run."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path

import relflow as rf
from relflow_data.output_kinds import RECORDS
from relflow_data.outputs import check_writable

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


def stale_splits(folder: Path, written: Collection[str], inputs: Collection[object]) -> list[Path]:
    """An earlier run's splits that this one will not replace. Another's file would be taken for one, and is refused."""
    stale = [path for name in _SPLITS if name not in written and (path := folder / f"{name}.parquet").exists()]
    for path in stale:
        check_writable(path, RECORDS, *inputs)
    return stale

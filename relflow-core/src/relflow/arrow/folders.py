"""Tells a plain folder of Parquet files from a table that keeps a log of which files count."""

from collections.abc import Iterable
from pathlib import Path

from relflow.errors import DataError

#: What each format keeps at the top of a table's folder.
_LOGS = {"Delta Lake": "_delta_log", "Iceberg": "metadata/*.metadata.json*", "Hudi": ".hoodie"}


def check_plain_folder(files: Iterable[str | Path]) -> None:
    """Refuse files, found by listing a folder, that belong to a Delta Lake, Iceberg or Hudi table.

    Such a table leaves deleted and replaced rows in its folder, and only its log says which they are.
    """
    folders = {Path(file).parent for file in files}
    for folder in sorted({above for each in map(Path.resolve, folders) for above in (each, *each.parents)}):
        for name, log in _LOGS.items():
            if any(folder.glob(log)):
                raise DataError(
                    f"{folder} holds a table in the {name} format, whose files keep rows that were deleted or "
                    f"replaced. Read it with a library for {name}, and save its current rows as Parquet elsewhere."
                )

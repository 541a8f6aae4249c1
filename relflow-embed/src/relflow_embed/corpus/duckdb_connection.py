"""A DuckDB connection that downloads nothing, and spills to disk when memory is short."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

import relflow as rf

MEMORY = "512MB"
ROWS = 2**17


@contextmanager
def connected(scratch: Path | None = None) -> Iterator[Any]:
    """Spills go into `scratch`, or the system's temporary folder."""
    import duckdb

    with tempfile.TemporaryDirectory(prefix=".spill-", dir=scratch) as folder:
        config: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "memory_limit": MEMORY,
            "temp_directory": folder,
            "threads": 2,
        }
        try:
            with duckdb.connect(config=config) as connection:
                connection.execute("SET enable_progress_bar = false")
                yield connection
        except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
            raise rf.DataError(f"Sorting in {Path(folder).parent} failed ({error}). Free some room there.") from error


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def batches(connection: Any, query: str) -> Iterator[pa.RecordBatch]:
    """The rows as they come. A query with parameters would be run to its end first."""
    result = connection.sql(query)
    # DuckDB 1.5 renamed this method.
    yield from (getattr(result, "to_arrow_reader", None) or result.fetch_arrow_reader)(ROWS)

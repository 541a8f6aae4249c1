"""Which files hold the current version of a Delta Lake table, as the library `deltalake` reads its log."""

from typing import Any

import pyarrow as pa

from relflow.errors import DataError
from relflow_data import stores
from relflow_data.locations import Location, Url, below, is_within

_LOG = "_delta_log"


def is_delta(path: Location) -> bool:
    if isinstance(path, Url):
        return path.is_dir() and path / _LOG in path.iterdir()
    return (path / _LOG).is_dir()


def current_files(path: Location) -> tuple[pa.Schema, dict[Location, Any]]:
    """The table's schema, and for each file the expression that gives its partition's values."""
    problem = f"{path} holds a table in the Delta Lake format"
    try:
        import deltalake
    except ImportError:
        raise DataError(f"{problem}. To read it, install relflow-data[delta].") from None
    plain_http = isinstance(path, Url) and path.scheme == "s3" and (stores.s3_endpoint() or "").startswith("http:")
    try:
        table = deltalake.DeltaTable(
            str(path.resolve()), storage_options={"allow_http": "true"} if plain_http else None
        )
        # This refuses deletion vectors and renamed columns, with which the files alone give wrong rows.
        dataset = table.to_pyarrow_dataset()
    except OSError:
        with stores.reaching(path):
            raise
    except deltalake.exceptions.DeltaError as error:
        cause = " ".join(str(error).split()).partition(". ")[0][:300].rstrip(".")
        raise DataError(
            f"{problem}, which cannot be read ({cause}). Save its current rows as Parquet elsewhere."
        ) from None
    files = {below(path.resolve(), file.path): file.partition_expression for file in dataset.get_fragments()}
    if isinstance(path, Url) and not all(is_within(file, path) for file in files):
        raise DataError(f"{problem}, which borrows another table's files. Read that one, or copy its rows.")
    return dataset.schema, dict(sorted(files.items(), key=lambda each: str(each[0])))

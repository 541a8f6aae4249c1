"""Files as people save them, as DuckDB relations or Arrow tables."""

from relflow_data.column_names import check_names
from relflow_data.duckdb_connection import connect
from relflow_data.reading.tables import (
    arrow_dataset,
    dialect_of,
    first_rows,
    leaf_types,
    named_by,
    open_data,
    read_table,
    relation,
    retyped,
)

__all__ = [
    "arrow_dataset",
    "check_names",
    "connect",
    "dialect_of",
    "first_rows",
    "leaf_types",
    "named_by",
    "open_data",
    "read_table",
    "relation",
    "retyped",
]

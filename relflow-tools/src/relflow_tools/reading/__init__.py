"""Files as people save them, as DuckDB relations or Arrow tables."""

from relflow_tools.reading.engine import connect
from relflow_tools.reading.tables import first_rows, leaf_types, open_data, read_table, relation

__all__ = ["connect", "first_rows", "leaf_types", "open_data", "read_table", "relation"]

"""Names in the SQL of a spec, quoted only where they must be."""

import re
from functools import cache

import duckdb

from relflow_data.duckdb_connection import identifier


@cache
def _keywords() -> frozenset[str]:
    with duckdb.connect() as connection:
        found = connection.execute("SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category != 'unreserved'")
        return frozenset(name for (name,) in found.fetchall())


def quoted(name: str) -> str:
    return (
        name if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) and name.lower() not in _keywords() else identifier(name)
    )

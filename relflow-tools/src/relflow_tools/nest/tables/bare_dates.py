"""Finds a date without a time among the timestamps of a text file. Read as midnight, it would be known too early."""

import pyarrow as pa

from relflow_data.duckdb_connection import literal
from relflow_data.text.columns import DATE
from relflow_tools.nest.expressions import quote
from relflow_tools.nest.tables.origins import File
from relflow_tools.nest.workspace import Workspace


def bare_dates(workspace: Workspace, rows: str, file: File) -> dict[str, str]:
    """The first date without a time in each column of timestamps. Only the text tells it from midnight."""
    names = [
        name
        for name, kind in workspace.columns(rows).items()
        if kind == "TIMESTAMP" and workspace.value(f"SELECT bool_or({quote(name)}::TIME = TIME '00:00') FROM {rows}")
    ]
    if not names:
        return {}
    types = pa.schema(dict.fromkeys(names, pa.string()))
    file.read(workspace.connection, types).create_view("_rf_text")
    found = {}
    for name in names:
        for row, text in workspace.connection.execute(
            f"FROM (SELECT row_number() OVER () n, trim({quote(name)}) s FROM _rf_text) "
            f"WHERE NOT contains(s, ':') AND regexp_full_match(s, {literal(DATE)}) ORDER BY n LIMIT 1"
        ).fetchall():
            found[name] = f"{file.path}, row {row:,}, column {name!r}: {text!r}"
    return found

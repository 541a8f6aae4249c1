"""The tables of a database, and the keys that it declares."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from relflow_data.databases.connection_strings import database_file
from relflow_data.databases.file_reader import reading
from relflow_data.databases.relations import database_relation
from relflow_data.duckdb_connection import Connection, identifier

# Each query gives a row for every table, for each column of a primary key, and for each column of a foreign key:
# the schema, the table, the column, and the schema, table and column that it refers to. What does not apply is ''.
_SQLITE = """
WITH own AS (SELECT name FROM sqlite_master WHERE type = 'table' AND substr(name, 1, 7) != 'sqlite_')
SELECT '' a, name b, '' c, '' d, '' e, '' f FROM own
UNION ALL SELECT '', own.name, p.name, '', '', '' FROM own, pragma_table_info(own.name) p WHERE p.pk
UNION ALL SELECT '', own.name, k."from", '', k."table",
    coalesce(k."to", (SELECT name FROM pragma_table_info(k."table") WHERE pk = k.seq + 1), '')
FROM own, pragma_foreign_key_list(own.name) k
"""
_DUCKDB = """
WITH keys AS (FROM duckdb_constraints() WHERE database_name = current_database())
SELECT schema_name a, table_name b, '' c, '' d, '' e, '' f FROM duckdb_tables() WHERE database_name = current_database()
UNION ALL SELECT schema_name, table_name, unnest(constraint_column_names), '', '', ''
FROM keys WHERE constraint_type = 'PRIMARY KEY'
UNION ALL SELECT schema_name, table_name, unnest(constraint_column_names), schema_name, referenced_table,
    unnest(referenced_column_names)
FROM keys WHERE constraint_type = 'FOREIGN KEY'
"""
_POSTGRESQL = """
WITH own AS (
    SELECT c.oid, n.nspname::text AS home, c.relname::text AS name
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition AND n.nspname !~ '^(pg_|information_schema$)'
    AND has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT'))
SELECT home a, name b, '' c, '' d, '' e, '' f FROM own
UNION ALL SELECT own.home, own.name, mine.attname::text, coalesce(other.home, ''), coalesce(other.name, ''),
    coalesce(theirs.attname::text, '')
FROM pg_constraint k JOIN own ON own.oid = k.conrelid LEFT JOIN own other ON other.oid = k.confrelid
CROSS JOIN unnest(k.conkey, k.confkey) AS pair(here, there)
JOIN pg_attribute mine ON mine.attrelid = k.conrelid AND mine.attnum = pair.here
LEFT JOIN pg_attribute theirs ON theirs.attrelid = k.confrelid AND theirs.attnum = pair.there
WHERE k.contype = 'p' OR (k.contype = 'f' AND other.oid IS NOT NULL)
"""
_USUAL_SCHEMAS = ("", "main", "public")


@dataclass
class Declared:
    """One table. `links` has a column, and the table and column that it refers to."""

    key: list[str] = field(default_factory=list)
    links: list[tuple[str, str, str]] = field(default_factory=list)


def catalog(connection: Connection, database: str, folder: Path) -> dict[str, Declared]:
    """By the name that `database_relation` takes as `table`. Views are not among them."""
    query = _POSTGRESQL
    if (file := database_file(database, folder)) is not None:
        with reading(file) as source:
            query = _SQLITE if source.kind == "sqlite" else _DUCKDB

    def named(schema: str, table: str) -> str:
        parts = [table] if schema in _USUAL_SCHEMAS else [schema, table]
        return ".".join(identifier(part) if "." in part and query != _SQLITE else part for part in parts)

    found = defaultdict[str, Declared](Declared)
    rows = database_relation(connection, database, table=None, query=query, folder=folder).fetchall()
    for schema, table, column, other_schema, other, referred in sorted([str(v or "") for v in row] for row in rows):
        own = found[named(schema, table)]
        if other:
            own.links.append((column, named(other_schema, other), referred))
        elif column:
            own.key.append(column)
    return dict(found)

"""Tables and queries of PostgreSQL, SQLite and DuckDB."""

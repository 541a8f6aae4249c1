"""The spec's tables in DuckDB, and what was known of their rows at any moment."""

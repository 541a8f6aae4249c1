"""Rows from a DuckDB file."""

from relflow_data.databases.file_reader import FileReader
from relflow_data.databases.transfer import Transfer
from relflow_data.duckdb_connection import literal

#: Types that Arrow lacks, or that are only labels.
_AS_TEXT = ("UUID", "ENUM(", "UHUGEINT", "BIGNUM", "VARINT", "BIT", "TIME WITH TIME ZONE")


def read(transfer: Transfer, source: FileReader, rows: str) -> dict[str, str]:
    """Copies `rows`, and gives SQL for each column by its name."""
    names, kinds, *_ = zip(*source.rows(f"DESCRIBE {rows}"), strict=True)
    aliases = transfer.aliases(names)
    casts = ["::VARCHAR" * (kind.startswith(_AS_TEXT) and not kind.endswith("]")) for kind in kinds]
    chosen = ", ".join(alias + cast + f" AS {alias}" for alias, cast in zip(aliases, casts, strict=True))
    transfer.receive(*source.stream(f"SELECT {chosen} FROM {rows} q({', '.join(aliases)})"))
    return dict(zip(names, aliases, strict=True))


def with_catalog(source: FileReader, parts: list[str]) -> list[str]:
    """The parts of a table's name. DuckDB finds `shop.orders` ambiguous if both the file and a schema are `shop`."""
    if len(parts) != 2:
        return parts
    catalogs = source.rows(
        "SELECT catalog_name FROM information_schema.schemata "
        f"WHERE catalog_name = current_database() AND lower(schema_name) = lower({literal(parts[0])})"
    )
    return [*(name for (name,) in catalogs), *parts]

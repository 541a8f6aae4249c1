"""Rows from a DuckDB file."""

import pyarrow as pa

from relflow_tools.reading.engine import connect, literal
from relflow_tools.reading.interrupting import interruptible
from relflow_tools.reading.transfer import Transfer

#: Types that Arrow lacks, or that are only labels.
_AS_TEXT = ("UUID", "ENUM(", "UHUGEINT", "BIGNUM", "VARINT", "BIT", "TIME WITH TIME ZONE")


def read(transfer: Transfer, file: str, rows: str) -> dict[str, str]:
    """Copies `rows`, and gives SQL for each column by its name."""
    # A connection of its own, on which a query sees this file and no other.
    with connect() as source, interruptible(source):
        source.execute(f"ATTACH {literal(file)} AS source (READ_ONLY); USE source; SET enable_external_access = false")
        found = source.sql(rows)
        aliases, kinds = transfer.aliases(found.columns), [str(kind) for kind in found.types]
        casts = ["::VARCHAR" * (kind.startswith(_AS_TEXT) and not kind.endswith("]")) for kind in kinds]
        chosen = ", ".join(alias + cast + f" AS {alias}" for alias, cast in zip(aliases, casts, strict=True))
        batches = pa.RecordBatchReader.from_stream(source.sql(f"SELECT {chosen} FROM {rows} q({', '.join(aliases)})"))
        transfer.receive(batches.schema, batches)
        return dict(zip(found.columns, aliases, strict=True))

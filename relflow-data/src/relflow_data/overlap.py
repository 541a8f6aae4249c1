"""Refuses validation rows that are training rows too."""

import math
from collections.abc import Container, Sequence

import pyarrow as pa

import relflow as rf
from relflow_data.source import Source

#: Rows may be equal by chance. Past this share above training's own rate of repeats, they are the same rows.
_MARGIN = 0.1


def refuse_overlap(train: Source, validate: Source, read: Container[str]) -> None:
    """Records are the same if their keys and cutoffs are, or else if all their columns that are `read` are."""
    roles, others = train.roles, set(validate.names)
    shared = [name for name in train.names if name in others]
    identity = [*roles.keys, *filter(None, [roles.cutoff])] if roles and roles.keys else []
    known = bool(identity) and set(identity) <= set(shared)
    if not (names := identity if known else [name for name in shared if name in read]):
        return
    import duckdb  # Slow to import.

    try:
        met, rows, repeated = _overlap(train, validate, names)
    except duckdb.NotImplementedException:  # DuckDB lacks some of Arrow's types, such as float16.
        return
    chance = repeated + _MARGIN + 3 * math.sqrt(repeated * (1 - repeated) / max(rows, 1))
    if met and met / rows > (0 if known and not repeated else chance):
        raise rf.DataError(
            f"{met:,} of the {rows:,} validation rows are also training rows, so validation would flatter the model "
            "and stop it too late. Take them out of one side, or leave out --validate."
        )


def _overlap(train: Source, validate: Source, names: Sequence[str]) -> tuple[int, int, float]:
    """How many validation rows are training rows, of how many, and the share of training rows that have a twin."""
    from relflow_data.duckdb_connection import connect

    renamed = [f"c{number}" for number in range(len(names))]
    hashed = f"hash({', '.join(renamed)}) h"
    with connect() as connection:
        for name, source in {"train": train.select(set(names)), "validate": validate.select(set(names))}.items():
            connection.register(name, _reader(source, names, renamed))
        connection.execute(f"CREATE TEMP TABLE seen AS SELECT {hashed}, count(*) n FROM train GROUP BY h")
        [(repeated,)] = connection.execute("SELECT sum(n * (n > 1)::INT) / sum(n) FROM seen").fetchall()
        [(met, rows)] = connection.execute(
            f"SELECT count(n), count(*) FROM (SELECT {hashed} FROM validate) LEFT JOIN seen USING (h)"
        ).fetchall()
    return met, rows, repeated or 0.0


def _reader(source: Source, names: Sequence[str], renamed: Sequence[str]) -> pa.RecordBatchReader:
    schema = pa.schema(zip(renamed, (source.schema.field(name).type for name in names), strict=True))
    tables = (table.select(names).rename_columns(renamed).cast(schema) for table in source.batches())
    return pa.RecordBatchReader.from_batches(schema, (batch for table in tables for batch in table.to_batches()))

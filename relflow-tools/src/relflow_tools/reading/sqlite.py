"""Rows from a SQLite file, where each value has a type of its own, and dates are text."""

import re
import warnings
from pathlib import Path
from typing import Any

import relflow as rf
from relflow_tools.dialect import Dialect
from relflow_tools.reading import dates
from relflow_tools.reading.columns import DATE, Column
from relflow_tools.reading.engine import literal
from relflow_tools.reading.transfer import Transfer

#: DuckDB's row group, so that a batch is appended as one.
BATCH_ROWS = 122_880
_SAMPLES = {"integer": "0", "real": "0.0", "text": "''", "blob": "x'00'"}


def read(transfer: Transfer, file: str, rows: str) -> dict[str, str]:
    """Copies `rows`, and gives SQL for each column by its name."""
    with transfer.driver("sqlite").connect(f"{Path(file).as_uri()}?mode=ro") as source, source.cursor() as cursor:
        cursor.execute(f"SELECT * FROM {rows} LIMIT 0")
        names = [each[0] for each in cursor.description]
        # SQLite calls the second of two columns v:1.
        lowered = [name.lower() for name in names]
        bare = [re.sub(r":\d+$", "", name) for name in names]
        aliases = transfer.aliases(
            [one if one.lower() in lowered else name for one, name in zip(bare, names, strict=True)]
        )
        named = f"WITH _rf_rows({', '.join(aliases)}) AS {rows}"
        cursor.execute(f"{named} SELECT {', '.join(map(_census, aliases))} FROM _rf_rows")
        kinds = {
            alias: _kind(transfer, cursor, named, name, alias, set((found or "").split(",")))
            for name, alias, found in zip(names, aliases, cursor.fetchall()[0], strict=True)
        }
        # The driver takes its types from the first batch, in which a column may be null. A first row settles them.
        first = ", ".join(f"{_SAMPLES[kind]} AS {alias}" for alias, kind in kinds.items())
        rest = ", ".join(
            alias if kind == "text" else f"CAST(nullif({alias}, '') AS {kind})" for alias, kind in kinds.items()
        )
        cursor.adbc_statement.set_options(**{"adbc.sqlite.query.batch_rows": str(BATCH_ROWS)})
        cursor.execute(f"{named} SELECT {first} UNION ALL SELECT {rest} FROM _rf_rows")
        batches = cursor.fetch_record_batch()
        transfer.receive(batches.schema, (batch.slice(0 if number else 1) for number, batch in enumerate(batches)))
    return {
        name: _dated(transfer, name, alias) if kinds[alias] == "text" else alias
        for name, alias in zip(names, aliases, strict=True)
    }


def _census(alias: str) -> str:
    """SQL that lists a column's types. Empty text is what SQLite's own import makes of a missing number."""
    return (
        f"group_concat(DISTINCT CASE WHEN {alias} IS NULL OR {alias} = '' THEN NULL "
        f"WHEN typeof({alias}) = 'integer' AND {alias} NOT BETWEEN {-(2**53)} AND {2**53} THEN 'long' "
        f"ELSE typeof({alias}) END)"
    )


def _kind(transfer: Transfer, cursor: Any, named: str, name: str, alias: str, found: set[str]) -> str:
    """The one type that holds all of a column's values."""
    for kind, held in (("text", {"text", ""}), ("integer", {"integer", "long"}), ("real", {"integer", "real"})):
        if found <= held:
            return kind
    if found == {"blob"}:
        return "blob"
    cursor.execute(
        f"{named} SELECT substr(quote(max({alias})), 1, 40) FROM _rf_rows WHERE {alias} != '' GROUP BY typeof({alias})"
    )
    values = " and ".join(value for (value,) in cursor.fetchall())
    raise transfer.refusal(
        name, f"no one type holds {values}. In a query:, CAST it AS TEXT, or make the strays null with nullif."
    )


def _dated(transfer: Transfer, name: str, alias: str) -> str:
    """Text is read as dates where all of it is spelled as SQLite's own date functions expect."""
    given = f"nullif({alias}, '')"
    fits = rf"regexp_matches({given}, '^\d{{4}}-\d\d-\d\d') AND regexp_full_match({given}, {literal(DATE)})"
    dated, timed, day = transfer.measure(
        f"bool_and({fits}), bool_or(contains({given}, ':')), min({given}) FILTER (NOT contains({given}, ':'))"
    )
    if not dated:
        return alias
    if timed and day:
        warnings.warn(
            f"{transfer.place}, column {name!r}: {day!r} has no time of day, though others have, and is read as "
            "midnight. If it happened later that day, it may be on the wrong side of a cutoff.",
            rf.RelflowWarning,
            stacklevel=2,
        )
    query = f"SELECT {alias} v, row_number() OVER () r FROM {transfer.table}"
    return dates.moment(
        Column(transfer.connection, name, query, lambda row: f"{transfer.place}, row {row:,}", Dialect()), alias
    )

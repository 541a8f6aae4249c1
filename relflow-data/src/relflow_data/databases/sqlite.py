"""Rows from a SQLite file, where each value has a type of its own, and dates are text."""

import re
import warnings

import relflow as rf
from relflow_data.databases.file_reader import FileReader
from relflow_data.databases.transfer import Transfer
from relflow_data.dialect import Dialect
from relflow_data.duckdb_connection import literal
from relflow_data.text import dates
from relflow_data.text.columns import DATE, Column

_DECLARED = {
    "DATE$": "DATE",
    "DATETIME|TIMESTAMP": "TIMESTAMP",
    r"(TINY|SMALL|MEDIUM|BIG)?INT(EGER|\d)?\b": "BIGINT",
    "REAL|FLOAT|DOUBLE|NUMERIC|DECIMAL": "DOUBLE",
}
_SAMPLES = {"integer": "0", "real": "0.0", "text": "''", "blob": "x'00'"}


def read(transfer: Transfer, source: FileReader, rows: str) -> dict[str, str]:
    """Copies `rows`, and gives SQL for each column by its name."""
    transfer.driver("sqlite")  # Says how to install it, if it is missing.
    names = source.table(f"SELECT * FROM {rows} LIMIT 0").column_names
    # SQLite calls the second of two columns v:1.
    lowered = [name.lower() for name in names]
    bare = [re.sub(r":\d+$", "", name) for name in names]
    aliases = transfer.aliases([one if one.lower() in lowered else name for one, name in zip(bare, names, strict=True)])
    named = f"WITH _rf_rows({', '.join(aliases)}) AS {rows}"
    [census] = source.rows(f"{named} SELECT {', '.join(map(_census, aliases))} FROM _rf_rows")
    kinds = {
        alias: _kind(transfer, source, named, name, alias, set((found or "").split(",")))
        for name, alias, found in zip(names, aliases, census, strict=True)
    }
    # The driver takes its types from the first batch, in which a column may be null. A first row settles them.
    first = ", ".join(f"{_SAMPLES[kind]} AS {alias}" for alias, kind in kinds.items())
    rest = ", ".join(
        alias if kind == "text" else f"CAST(nullif({alias}, '') AS {kind})" for alias, kind in kinds.items()
    )
    schema, batches = source.stream(f"{named} SELECT {first} UNION ALL SELECT {rest} FROM _rf_rows")
    transfer.receive(schema, (batch.slice(0 if number else 1) for number, batch in enumerate(batches)))
    # Where no value shows a column's type, its declaration does.
    declared = _declared(source, named) if None in census else {}
    columns = {}
    for name, alias, found in zip(names, aliases, census, strict=True):
        if found is None and alias in declared:
            columns[name] = f"NULL::{declared[alias]}"
        else:
            columns[name] = _dated(transfer, name, alias) if kinds[alias] == "text" else alias
    return columns


def _declared(source: FileReader, named: str) -> dict[str, str]:
    """DuckDB's type for each column that is declared as a time or a number. The view is no part of the file."""
    source.table(f"CREATE TEMP VIEW _rf_declared AS {named} SELECT * FROM _rf_rows")
    return {
        alias: kind
        for alias, written in source.rows("SELECT name, upper(type) FROM pragma_table_info('_rf_declared')")
        for pattern, kind in _DECLARED.items()
        if re.match(pattern, written)
    }


def _census(alias: str) -> str:
    """SQL that lists a column's types. Empty text is what SQLite's own import makes of a missing number."""
    return (
        f"group_concat(DISTINCT CASE WHEN {alias} IS NULL OR {alias} = '' THEN NULL "
        f"WHEN typeof({alias}) = 'integer' AND {alias} NOT BETWEEN {-(2**53)} AND {2**53} THEN 'long' "
        f"ELSE typeof({alias}) END)"
    )


def _kind(transfer: Transfer, source: FileReader, named: str, name: str, alias: str, found: set[str]) -> str:
    """The one type that holds all of a column's values."""
    for kind, held in (("text", {"text", ""}), ("integer", {"integer", "long"}), ("real", {"integer", "real"})):
        if found <= held:
            return kind
    if found == {"blob"}:
        return "blob"
    examples = source.rows(
        f"{named} SELECT substr(quote(max({alias})), 1, 40) FROM _rf_rows WHERE {alias} != '' GROUP BY typeof({alias})"
    )
    values = " and ".join(value for (value,) in examples)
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

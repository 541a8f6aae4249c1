"""Sorting by a column of text that spells numbers, dates or times of day.

Dates are read as the rest of relflow reads them. A column that can be read in two ways is refused only if they give
different orders.
"""

import re
from dataclasses import replace

import duckdb

import relflow as rf
from relflow_data.duckdb_connection import literal, reason, stored
from relflow_data.text import dates
from relflow_data.text.census import Spelling
from relflow_data.text.columns import DATE, GROUPING, Column

_ADVICE = "Correct it, or give the dates' spelling with --date-format."


def _number(point: str, thousands: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}({thousands}\d{{3}})+|[1-9]\d{{0,2}}({GROUPING}\d{{3}})+)".replace("'", "''")
    digits = f"replace(regexp_replace(s, '[^-0-9{point}]', '', 'g'), ',', '.')"
    # A double would round long counters and times in nanoseconds.
    fits = rf"regexp_full_match(s, '[+-]?({whole}([{point}]\d{{0,18}})?|[{point}]\d{{1,18}})')"
    return f"CASE WHEN {fits} THEN try_cast({digits} AS DECIMAL(38, 18)) END"


# Each is SQL for what a value `s` means, or for null if it does not fit. Those that are quickest to try come first.
_PLAIN = (
    r"CASE WHEN regexp_full_match(s, '-?\d+') THEN try_cast(s AS HUGEINT) END",
    r"CASE WHEN regexp_full_match(s, '\d{4}-\d\d-\d\d([T ][\d:.]{8,})?') THEN try_cast(s AS TIMESTAMP) END",
)
_NUMBERS = {"numbers with a decimal point": _number(".", ","), "numbers with a decimal comma": _number(",", "[.]")}
_OTHERS = {
    "months": r"CASE WHEN regexp_full_match(s, '\d{4}[-/]\d\d?') THEN try_strptime(replace(s, '/', '-'), '%Y-%m') END",
    "times of day": r"""CASE
        WHEN regexp_full_match(s, '\d\d?:\d\d(:\d\d([.,]\d+)?)?') THEN try_cast(replace(s, ',', '.') AS TIME)
        ELSE try_strptime(replace(replace(s, ',', '.'), ' ', ''), ['%I:%M%p', '%I:%M:%S%p', '%I:%M:%S.%f%p'])::TIME
    END""",
    # Doubles round, so they are the last resort.
    "numbers with an exponent": "CASE WHEN regexp_full_match(s, '[-+0-9.E]+') THEN try_cast(s AS DOUBLE) END",
}


def ranked(column: Column, *, alone: bool) -> str:
    """The name of a table with each value `v` of the column and its `rank`. `alone` says that no other one orders."""
    distinct = f"SELECT v, upper(trim(v)) AS s, min(r) AS r FROM ({column.query}) GROUP BY v ORDER BY r"
    column = replace(column, query=f"FROM {stored(column.connection, distinct)}")
    try:
        return stored(column.connection, f"SELECT v, {_meaning(column, alone)} AS rank {column.query}")
    except duckdb.InvalidInputException as error:
        raise rf.DataError(
            f"{column.dialect.date_format!r} is no date format ({reason(error)}). Write, say, %d/%m/%Y."
        ) from error


def _first(column: Column, clause: str) -> Spelling | None:
    found = column.connection.execute(f"SELECT r, v {column.query} {clause} ORDER BY r LIMIT 1").fetchall()
    return Spelling(1, 1, *found[0]) if found else None


def _reordered(column: Column, one: str, other: str) -> Spelling | None:
    """The first value that has another place under the other reading."""
    return _first(column, f"QUALIFY dense_rank() OVER (ORDER BY {one}) != dense_rank() OVER (ORDER BY {other})")


def _meaning(column: Column, alone: bool) -> str:
    if given := column.dialect.date_format:
        # Another column of the order may be a counter, or the time of day.
        if _first(column, f"WHERE try_strptime(trim(v), {literal(given)}) IS NOT NULL") or alone:
            return _moment(column)
        column = replace(column, dialect=replace(column.dialect, date_format=None))
    if plain := next((each for each in _PLAIN if not _first(column, f"WHERE {each} IS NULL")), None):
        return plain
    readings = _NUMBERS | _OTHERS
    misfits = {name: found for name, each in readings.items() if (found := _first(column, f"WHERE {each} IS NULL"))}
    point, comma = _NUMBERS.values()
    if misfits.keys().isdisjoint(_NUMBERS) and (found := _reordered(column, point, comma)):
        raise column.refusal(found, f"sorts differently among {' and '.join(_NUMBERS)}. Write no thousands marks.")
    if fitting := next((each for name, each in readings.items() if name not in misfits), None):
        return fitting
    if _first(column, f"WHERE regexp_full_match(s, {literal(DATE)})"):
        return _moment(column)
    name, last = max(misfits.items(), key=lambda each: each[1].row)
    fits_none = all(each.row == last.row for each in misfits.values())
    problem = "is neither a number nor a date" if fits_none else f"does not fit {name}"
    raise column.refusal(last, f"{problem}. {_ADVICE}")


def _moment(column: Column) -> str:
    # Elsewhere, NA and its like are missing dates. Here every row needs one.
    if found := _first(column, r"WHERE NOT regexp_matches(s, '\d')"):
        raise column.refusal(found, f"is not a date. {_ADVICE}")
    try:
        return dates.moment(column, "v")
    except rf.DataError:
        if column.dialect.date_format or not (either := _day_or_month_first(column)):
            raise
        return either


def _day_or_month_first(column: Column) -> str | None:
    """SQL for the dates if both spellings fit them all, and put them in the same order."""
    if not (found := _first(column, r"WHERE regexp_matches(s, '^\d\d?[-/.]\d')")):
        return None
    mark = re.findall(r"\D", found.value.strip())[0]
    spelled = (replace(column.dialect, date_format=each.replace("/", mark)) for each in ("%d/%m/%Y", "%m/%d/%Y"))
    try:
        one, other = (dates.moment(replace(column, dialect=each), "v") for each in spelled)
    except rf.DataError:
        return None
    return None if _reordered(column, one, other) else one

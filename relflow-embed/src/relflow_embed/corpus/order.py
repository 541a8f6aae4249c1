"""Sorting by a column of text that spells numbers or dates.

Every way to read the column is tried. Those that fit all its values must agree on their order.
"""

from collections.abc import Callable
from typing import Any

import relflow as rf
from relflow_embed.corpus.duckdb_connection import literal

#: A year of two digits is one of the hundred from this on, as in `relflow fit`.
FIRST_YEAR = 1940

_CLOCK = r"(\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?) ?([AP]M)? ?(Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)?$"
_SPACE = "[ '\u2019\u00a0\u202f]"


def _number(point: str, thousands: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}({thousands}\d{{3}})+|[1-9]\d{{0,2}}({_SPACE}\d{{3}})+)".replace("'", "''")
    digits = f"replace(regexp_replace(s, '[^-0-9{point}]', '', 'g'), ',', '.')"
    # A double would round long counters and times in nanoseconds.
    fits = rf"regexp_full_match(s, '[+-]?({whole}([{point}]\d{{0,18}})?|[{point}]\d{{1,18}})')"
    return f"CASE WHEN {fits} THEN try_cast({digits} AS DECIMAL(38, 18)) END"


def _part(group: int) -> str:
    return f"regexp_extract(s, '{_CLOCK}', {group})"


def _time() -> str:
    clock = f"replace({_part(1)}, ',', '.')"
    halves = f"try_strptime({clock} || {_part(2)}, ['%I:%M%p', '%I:%M:%S%p', '%I:%M:%S.%f%p'])::TIME"
    given = f"CASE WHEN {_part(2)} = '' THEN try_cast({clock} AS TIME) ELSE {halves} END"
    return f"CASE WHEN {_part(1)} = '' THEN TIME '00:00:00' ELSE {given} END"


def _century(moment: str) -> str:
    return f"({moment} - to_years(CASE WHEN year({moment}) >= {FIRST_YEAR + 100} THEN 100 ELSE 0 END))"


def _date(shape: str, *formats: str) -> str:
    """`shape` is a pattern for the day, once its marks are all dashes."""
    day = rf"regexp_replace(regexp_replace(s, '(T|,? +){_CLOCK}', ''), '[-/., ]+', '-', 'g')"
    parsed = f"try_strptime({day}, {list(formats)})"
    parsed = _century(parsed) if "%y" in formats[0] else parsed
    offset = rf"rpad(regexp_replace({_part(3)}, '\D', '', 'g'), 4, '0')::INTEGER"
    minutes = f"({offset} // 100 * 60 + {offset} % 100) * CASE WHEN {_part(3)} LIKE '-%' THEN -1 ELSE 1 END"
    return f"CASE WHEN regexp_full_match({day}, '{shape}') THEN {parsed}::DATE + {_time()} - to_minutes({minutes}) END"


def _years(day_and_month: str, *formats: str) -> str:
    long = _date(day_and_month + r"-\d{4}", *(f"{each}-%Y" for each in formats))
    short = _date(day_and_month + r"-\d\d", *(f"{each}-%y" for each in formats))
    return f"coalesce({long}, {short})"


# Most columns are of one of these forms, which need no search.
_PLAIN = (
    r"CASE WHEN regexp_full_match(s, '-?\d+') THEN try_cast(s AS HUGEINT) END",
    r"CASE WHEN regexp_full_match(s, '\d{4}-\d\d-\d\d([T ][\d:.]{8,})?') THEN try_cast(s AS TIMESTAMP) END",
)
_ISO = _date(r"\d{4}-\d\d?(-\d\d?)?", "%Y-%m-%d", "%Y-%m")
_NUMBERS = {
    "numbers with a decimal point": _number(".", ","),
    "numbers with a decimal comma": _number(",", "[.]"),
}
_OTHERS = {
    "dates with the year first": f"CASE WHEN NOT regexp_full_match(s, '[0-9]+[.,][0-9]+') THEN {_ISO} END",
    "dates with the day first": _years(r"\d\d?-\d\d?", "%d-%m"),
    "dates with the month first": _years(r"\d\d?-\d\d?", "%m-%d"),
    "dates with a short year first": "CASE WHEN NOT regexp_matches(s, '^..[.]') THEN "
    + _date(r"\d\d-\d\d-\d\d", "%y-%m-%d")
    + " END",
    "dates with the month's name": _years(r"(\d\d?-[A-Z]+|[A-Z]+-\d\d?)", "%d-%b", "%d-%B", "%b-%d", "%B-%d"),
    "times of day": f"CASE WHEN regexp_full_match(s, '{_CLOCK}') AND {_part(3)} = '' THEN {_time()} END",
    "numbers with an exponent": "CASE WHEN regexp_full_match(s, '[-+0-9.E]+') THEN try_cast(s AS DOUBLE) END",
}


def rank(
    duck: Any, column: str, date_format: str | None, refusal: Callable[[str, str], rf.DataError], *, alone: bool
) -> None:
    """Make the table `{column}_ranks`, with each `value` of a column of `lines` and its `rank`.

    `refusal` makes an error of a value and of what is wrong with it. `alone` says that no other column orders.
    """
    duck.execute(
        f"CREATE OR REPLACE TABLE spelled AS SELECT {column} AS value, upper(trim({column})) AS s, min(line) AS line "
        f"FROM lines GROUP BY {column} ORDER BY line"
    )

    def first(condition: str) -> tuple[str, int] | None:
        found = duck.execute(f"SELECT value, line FROM spelled WHERE {condition} LIMIT 1").fetchall()
        return (found[0][0], found[0][1]) if found else None

    readings = _NUMBERS | _OTHERS
    if date_format:
        given = f"try_strptime(trim(value), {literal(date_format)})"
        given = _century(given) if "%y" in date_format else given
        # Another column of the order may be a counter, or the time of day.
        if alone or first(f"{given} IS NOT NULL"):
            readings = {f"dates spelled {date_format}": given}
    elif plain := next((each for each in _PLAIN if not first(f"{each} IS NULL")), None):
        readings = {"": plain}
    misfits = {name: first(f"({reading}) IS NULL") for name, reading in readings.items()}
    fitting = [name for name, misfit in misfits.items() if not misfit]
    # Doubles round, so they are the last resort.
    fitting = [name for name in fitting if name != "numbers with an exponent"] or fitting
    if not fitting:
        line, name, value = max((misfit[1], name, misfit[0]) for name, misfit in misfits.items() if misfit)
        unknown = len(readings) > 1 and all(misfit and misfit[1] == line for misfit in misfits.values())
        problem = "is neither a number nor a date" if unknown else f"does not fit {name}"
        raise refusal(value, f"{problem}. Correct it, or give the dates' spelling with --date-format.")
    if not date_format and first(f"{_part(3)} != ''") and (naive := first(f"{_part(3)} = ''")):
        raise refusal(naive[0], "has no time zone, and other values have. Give one to all or to none.")
    ranks = {name: f"dense_rank() OVER (ORDER BY {readings[name]})" for name in fitting}
    for other in fitting[1:]:
        differs = f"SELECT value FROM spelled QUALIFY {ranks[fitting[0]]} != {ranks[other]} ORDER BY line LIMIT 1"
        if found := duck.execute(differs).fetchall():
            fix = "Write no thousands marks" if other in _NUMBERS else "Say which, as in --date-format '%d/%m/%Y %H:%M'"
            raise refusal(found[0][0], f"sorts differently among {fitting[0]} and {other}. {fix}.")
    duck.execute(f"CREATE TABLE {column}_ranks AS SELECT value, {readings[fitting[0]]} AS rank FROM spelled")

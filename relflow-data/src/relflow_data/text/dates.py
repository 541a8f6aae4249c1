"""Dates and times, in whichever order of day, month and year all of a column's values allow."""

import itertools
import logging
import re
from datetime import UTC, datetime

import pyarrow as pa

from relflow_data.dialect import USUAL_FIRST_YEAR, Dialect
from relflow_data.duckdb_connection import literal
from relflow_data.text.columns import DATE, TIME, Column

_ISO = r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d(:?\d\d)?)?)?"
_NAMED = ["%d-%b-%y", "%d-%B-%y", "%d-%b-%Y", "%d-%B-%Y", "%b-%d-%Y", "%B-%d-%Y"]
_ORDERS = (["%d-%m-%y", "%d-%m-%Y"], ["%m-%d-%y", "%m-%d-%Y"])
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
#: The commonest spelling besides ISO's. It needs only its parts in another order, which is many times faster.
_PLAIN = r"(\d\d?)[-/.](\d\d?)[-/.]([1-9]\d{3})( (?:[01]?\d|2[0-3]):[0-5]\d(?::[0-5]\d)?)?"
_FLAG = "such as --date-format %d/%m/%Y or --date-format %m/%d/%Y"


def moment(column: Column, value: str, wanted: pa.DataType | None = None) -> str:
    """SQL for a column's dates, or its timestamps if any has a time."""
    dialect, given, value = column.dialect, column.dialect.date_format, column.present(value)
    order: list[str] | None = None
    if column.first(f"NOT regexp_full_match(s, '{_ISO}')"):
        order = [] if given else _order(column)

    def instant(text: str) -> str:
        return f"try_cast({_iso(text, order, dialect)} AS TIMESTAMPTZ)"

    if wrong := column.first(f"{instant('s')} IS NULL"):
        if given or any(each.isdigit() for each in wrong.value):
            how = f"spelled {given}" if given else "spelled as the column's others are"
            raise column.refusal(wrong, f"is not a date {how}.", "Correct it, or give its spelling with --date-format.")
        raise column.misfit(wrong, "a date")
    if order is not None or given:
        _check_century(column, instant("s"))
    has_zone = rf"regexp_matches({_iso('s', order, dialect)}, ':\d\d(\.\d+)?(Z|[+-][\d:]+)$')"
    zoned, zone = column.first(has_zone), getattr(wanted, "tz", None)
    if zone:
        text = _iso(value, order, dialect)
        local = f"try_cast({text} AS TIMESTAMP)"
        if zone[0] in "+-":
            local = f"CAST({local}::VARCHAR || {literal(zone)} AS TIMESTAMPTZ)"
        else:
            local = f"timezone({literal(zone)}, {local})"
        explicit = rf"regexp_matches({text}, ':\d\d(\.\d+)?(Z|[+-][\d:]+)$')"
        return f"CASE WHEN {explicit} THEN {instant(value)} ELSE {local} END"
    if zoned and wanted is None:
        if naive := column.first(f"NOT {has_zone}"):
            raise column.refusal(naive, f"has no time zone, but {zoned.value!r} has.", "Give one to all or to none.")
        return instant(value)
    if zoned and (shifted := column.first(rf"{has_zone} AND NOT regexp_matches(s, '(?i)(Z|UTC|GMT|\+00(:?00)?)$')")):
        raise column.refusal(shifted, "has a time zone, but the model learned times without one.", "Write local times.")
    timed = (wanted is not None and pa.types.is_timestamp(wanted)) or column.first(
        f"contains(s, ':') OR {instant('s')}::TIMESTAMP::TIME != TIME '00:00'"
    )
    return f"try_cast({_iso(value, order, dialect)} AS {'TIMESTAMP' if timed else 'DATE'})"


def spelling(column: Column) -> str | None:
    """The format of a column of dates that show whether the day or the month is first."""
    if column.spellings.keys() != {"date"} or not (found := column.first(r"regexp_matches(s, '^\d\d?[-/.]\d')")):
        return None
    mark, order = re.findall(r"\D", found.value)[0], _order(column)
    if not column.first(" OR ".join(f"{_iso('s', each, column.dialect)} IS NULL" for each in _ORDERS)):
        return None
    formats = (day.replace("-", mark) + clock for day, clock in itertools.product(order, _CLOCKS))
    return next((each for each in formats if not column.first(f"try_strptime(s, '{each}') IS NULL")), None)


def without_clock(date_format: str) -> str:
    """The part of a format that spells the day, if that comes first."""
    day = re.sub(r"[T, ]*%-?[HIT].*", "", date_format)
    return day if "%y" in day.lower() else date_format


def day_of(text: str) -> str:
    """SQL for a date without the time that follows it."""
    return f"regexp_replace({text}, '(?i){TIME}$', '')"


def _check_century(column: Column, instant: str) -> None:
    """Refuses years of two digits that would lie in the future, since they may as well be births long ago."""
    if column.dialect.first_year:
        return
    short = r"regexp_matches(s, '^\d\d?[-/. ]+(\d\d?|\pL+\.?)[-/., ]+\d\d($|[^\d:])')"
    if "%y" in (given := column.dialect.date_format or ""):
        short += f" OR try_strptime(s, {literal(given)}) IS NOT NULL"
    if not (found := column.first(short)):
        return
    year = datetime.now(UTC).year
    # Recent dates may run on into next year, as due dates do.
    last = year if column.first(f"CASE WHEN {short} THEN year({instant}) < 2000 END") else year + 1
    if future := column.first(f"CASE WHEN {short} THEN year({instant}) > {last} END"):
        raise column.refusal(
            future,
            "has a year of two digits, which may lie in the future or in the last century.",
            "Write four digits, or say "
            f"when the file's years begin: --first-year {year - 99} for the past, or one such as --first-year 1970.",
        )
    rule = f"has a year of two digits. Such years are read as {USUAL_FIRST_YEAR} to {last}."
    logging.getLogger("relflow.data").warning("%s Pass --first-year for others.", column.refusal(found, rule))


def _parsed(text: str, formats: list[str], dialect: Dialect) -> str:
    """SQL for the timestamp in the first of the formats that fits."""
    parts = []
    # %y comes first, since %Y takes 24 for the year 24.
    if short := ", ".join(literal(each) for each in formats if "%y" in each):
        found = f"try_strptime({text}, [{short}])"
        first = dialect.first_year or USUAL_FIRST_YEAR
        parts.append(f"{found} + to_years(({first} + (year({found}) + {-first % 100}) % 100 - year({found}))::INTEGER)")
    if full := ", ".join(literal(each) for each in formats if "%y" not in each):
        parts.append(f"try_strptime({text}, [{full}])")
    return f"coalesce({', '.join(parts)})"


def _as_given(text: str, date_format: str, dialect: Dialect) -> str:
    """SQL for the timestamp in the user's format, in which a year that stands apart may also have two digits."""
    short = re.sub(r"(?<=[-/. ])%Y(?!%)", "%y", date_format)
    return _parsed(text, list(dict.fromkeys((short, date_format))), dialect)


def _iso(text: str, order: list[str] | None, dialect: Dialect) -> str:
    """SQL that spells a date as ISO 8601 does. `order` is None where all are known to be so already."""
    given = dialect.date_format
    if order is None and not given:
        return text
    day = f"regexp_replace({day_of(text)}, '[-/., ]+', '-', 'g')"
    formats = f"CASE WHEN regexp_matches({text}, '^\\d{{4}}') THEN try_strptime({day}, '%Y-%m-%d') ELSE "
    formats += f"{_parsed(day, [*(order or ()), *_NAMED], dialect)} END"
    clock, half, zone = (f"upper(regexp_extract({text}, '(?i){TIME}$', {group}))" for group in (1, 2, 3))
    time = (
        f"CASE WHEN {clock} = '' THEN '00:00:00' WHEN {half} = '' THEN try_cast(replace({clock}, ',', '.') AS TIME) "
        f"ELSE try_strptime({clock} || {half}, ['%I:%M%p', '%I:%M:%S%p', '%I:%M:%S.%f%p'])::TIME END"
    )
    rest = f"' ' || ({time})::VARCHAR || regexp_replace({zone}, 'UTC|GMT', 'Z')"
    spelled = f"CASE WHEN regexp_full_match({text}, '{_ISO}') THEN {text} "
    if order:
        parts = r"\3-\2-\1\4" if order == _ORDERS[0] else r"\3-\1-\2\4"
        plain = f"try_cast(regexp_replace({text}, '{_PLAIN}', '{parts}') AS TIMESTAMP)::VARCHAR"
        spelled += f"WHEN regexp_full_match({text}, '{_PLAIN}') THEN {plain} "
    spelled += f"WHEN regexp_full_match({text}, {literal(DATE)}) THEN ({formats})::DATE::VARCHAR || {rest} END"
    if not given:
        return spelled
    # One format serves the columns with a time of day and those without.
    given_day = f"{_as_given(day_of(text), without_clock(given), dialect)}::DATE::VARCHAR || {rest}"
    given_day = f"CASE WHEN NOT regexp_full_match({text}, '{_ISO}') THEN {given_day} END"
    return f"coalesce({_as_given(text, given, dialect)}::VARCHAR, {given_day}, {spelled})"


def _order(column: Column) -> list[str]:
    if not column.first(r"regexp_matches(s, '^\d\d?[-/.]\d')"):
        return []
    days, months = (_iso("s", order, column.dialect) for order in _ORDERS)
    day_first = column.first(f"{days} IS NOT NULL AND {months} IS NULL")
    month_first = column.first(f"{months} IS NOT NULL AND {days} IS NULL")
    if day_first and month_first:
        raise column.refusal(
            month_first, f"has the month first, but {day_first.value!r} the day.", "Write them one way."
        )
    if not day_first and not month_first and (either := column.first(f"{days} != {months}")):
        raise column.refusal(either, "may have the day or the month first.", f"Give the spelling, {_FLAG}.")
    if day_first and not column.first(r"NOT regexp_matches(s, '^\d\d/\d\d/([0-2]\d|3[01])\b')"):
        raise column.refusal(
            day_first, "may have the day or the year first.", "Say which, as in --date-format %d/%m/%y."
        )
    return _ORDERS[bool(month_first)]

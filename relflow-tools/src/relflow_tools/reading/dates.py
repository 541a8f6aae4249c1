"""Dates and times, in whichever order of day, month and year all of a column's values allow."""

import itertools
import logging
import re

import pyarrow as pa

from relflow_tools.reading.columns import DATE, TIME, Column
from relflow_tools.reading.engine import literal

_ISO = r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d(:?\d\d)?)?)?"
_NAMED = ["%d-%b-%y", "%d-%B-%y", "%d-%b-%Y", "%d-%B-%Y", "%b-%d-%Y", "%B-%d-%Y"]
_ORDERS = (["%d-%m-%y", "%d-%m-%Y"], ["%m-%d-%y", "%m-%d-%Y"])
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
#: A year of two digits is one of the hundred from this on. It is fixed, so that a file reads the same in any year.
_FIRST_YEAR = 1940
_FLAG = "such as --date-format %d/%m/%Y or --date-format %m/%d/%Y"


def moment(column: Column, value: str, wanted: pa.DataType | None = None) -> str:
    """SQL for a column's dates, or its timestamps if any has a time."""
    given, value = column.dialect.date_format, column.present(value)
    order: list[str] | None = None
    if column.first(f"NOT regexp_full_match(s, '{_ISO}')"):
        order = [] if given else _order(column)

    def instant(text: str) -> str:
        return f"try_cast({_iso(text, order, given)} AS TIMESTAMPTZ)"

    if wrong := column.first(f"{instant('s')} IS NULL"):
        if given or any(each.isdigit() for each in wrong.value):
            how = f"spelled {given}" if given else "spelled as the column's others are"
            raise column.refusal(wrong, f"is not a date {how}. Correct it, or give its spelling with --date-format.")
        raise column.misfit(wrong, "a date")
    if order is not None or given:
        _note_century(column)
    has_zone = rf"regexp_matches({_iso('s', order, given)}, ':\d\d(\.\d+)?(Z|[+-][\d:]+)$')"
    zoned, zone = column.first(has_zone), getattr(wanted, "tz", None)
    if zone:
        text = _iso(value, order, given)
        local = f"try_cast({text} AS TIMESTAMP)"
        if zone[0] in "+-":
            local = f"CAST({local}::VARCHAR || {literal(zone)} AS TIMESTAMPTZ)"
        else:
            local = f"timezone({literal(zone)}, {local})"
        explicit = rf"regexp_matches({text}, ':\d\d(\.\d+)?(Z|[+-][\d:]+)$')"
        return f"CASE WHEN {explicit} THEN {instant(value)} ELSE {local} END"
    if zoned and wanted is None:
        if naive := column.first(f"NOT {has_zone}"):
            raise column.refusal(naive, f"has no time zone, but {zoned.value!r} has. Give one to all or to none.")
        return instant(value)
    if zoned and (shifted := column.first(rf"{has_zone} AND NOT regexp_matches(s, '(?i)(Z|UTC|GMT|\+00(:?00)?)$')")):
        raise column.refusal(shifted, "has a time zone, but the model learned times without one. Write local times.")
    timed = (wanted is not None and pa.types.is_timestamp(wanted)) or column.first(
        f"contains(s, ':') OR {instant('s')}::TIMESTAMP::TIME != TIME '00:00'"
    )
    return f"try_cast({_iso(value, order, given)} AS {'TIMESTAMP' if timed else 'DATE'})"


def spelling(column: Column) -> str | None:
    """The format of a column of dates that show whether the day or the month is first."""
    if column.spellings.keys() != {"date"} or not (found := column.first(r"regexp_matches(s, '^\d\d?[-/.]\d')")):
        return None
    mark, order = re.findall(r"\D", found.value)[0], _order(column)
    if not column.first(f"{_iso('s', _ORDERS[0])} IS NULL OR {_iso('s', _ORDERS[1])} IS NULL"):
        return None
    formats = (day.replace("-", mark) + clock for day, clock in itertools.product(order, _CLOCKS))
    return next((each for each in formats if not column.first(f"try_strptime(s, '{each}') IS NULL")), None)


def _note_century(column: Column) -> None:
    short = r"regexp_matches(s, '^\d\d?[-/. ]+(\d\d?|\pL+\.?)[-/., ]+\d\d($|[^\d:])')"
    if "%y" in (given := column.dialect.date_format or ""):
        short += f" OR try_strptime(s, {literal(given)}) IS NOT NULL"
    if found := column.first(short):
        rule = f"has a year of two digits. Such years are read as {_FIRST_YEAR} to {_FIRST_YEAR + 99}."
        logging.getLogger(__name__).warning("%s Write four digits for others.", column.refusal(found, rule))


def _parsed(text: str, formats: list[str]) -> str:
    """SQL for the timestamp in the first of the formats that fits."""
    parts = []
    # %y comes first, since %Y takes 24 for the year 24.
    if short := ", ".join(literal(each) for each in formats if "%y" in each):
        found = f"try_strptime({text}, [{short}])"
        parts.append(f"{found} - to_years(CASE WHEN year({found}) > {_FIRST_YEAR + 99} THEN 100 ELSE 0 END)")
    if full := ", ".join(literal(each) for each in formats if "%y" not in each):
        parts.append(f"try_strptime({text}, [{full}])")
    return f"coalesce({', '.join(parts)})"


def _iso(text: str, order: list[str] | None, given: str | None = None) -> str:
    """SQL that spells a date as ISO 8601 does. `order` is None where all are known to be so already."""
    if order is None and not given:
        return text
    day = f"regexp_replace(regexp_replace({text}, '(?i){TIME}$', ''), '[-/., ]+', '-', 'g')"
    formats = f"CASE WHEN regexp_matches({text}, '^\\d{{4}}') THEN try_strptime({day}, '%Y-%m-%d') ELSE "
    formats += f"{_parsed(day, [*(order or ()), *_NAMED])} END"
    clock, half, zone = (f"upper(regexp_extract({text}, '(?i){TIME}$', {group}))" for group in (1, 2, 3))
    time = (
        f"CASE WHEN {clock} = '' THEN '00:00:00' WHEN {half} = '' THEN try_cast(replace({clock}, ',', '.') AS TIME) "
        f"ELSE try_strptime({clock} || {half}, ['%I:%M%p', '%I:%M:%S%p', '%I:%M:%S.%f%p'])::TIME END"
    )
    spelled = (
        f"CASE WHEN regexp_full_match({text}, '{_ISO}') THEN {text} WHEN regexp_full_match({text}, {literal(DATE)}) "
        f"THEN ({formats})::DATE::VARCHAR || ' ' || ({time})::VARCHAR || regexp_replace({zone}, 'UTC|GMT', 'Z') END"
    )
    return f"coalesce({_parsed(text, [given])}::VARCHAR, {spelled})" if given else spelled


def _order(column: Column) -> list[str]:
    if not column.first(r"regexp_matches(s, '^\d\d?[-/.]\d')"):
        return []
    days, months = (_iso("s", order) for order in _ORDERS)
    day_first = column.first(f"{days} IS NOT NULL AND {months} IS NULL")
    month_first = column.first(f"{months} IS NOT NULL AND {days} IS NULL")
    if day_first and month_first:
        raise column.refusal(month_first, f"has the month first, but {day_first.value!r} the day. Write them one way.")
    if not day_first and not month_first and (either := column.first(f"{days} != {months}")):
        raise column.refusal(either, f"may have the day or the month first. Give the spelling, {_FLAG}.")
    if day_first and not column.first(r"NOT regexp_matches(s, '^\d\d/\d\d/([0-2]\d|3[01])\b')"):
        raise column.refusal(day_first, "may have the day or the year first. Say which, as in --date-format %d/%m/%y.")
    return _ORDERS[bool(month_first)]

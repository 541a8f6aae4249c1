"""Durations, as seconds, as ISO 8601 or as a clock shows them."""

from relflow_data.text.columns import Column

_PART = r"(?:(\d+(?:\.\d+)?){})?"
_ISO = f"[-+]?P{''.join(map(_PART.format, 'YMWD'))}(?:T{''.join(map(_PART.format, 'HMS'))})?"
#: The seconds in each part of `_ISO`. A year has 365 days and a month 30, as in the server.
_SECONDS = (365 * 86_400, 30 * 86_400, 7 * 86_400, 86_400, 3_600, 60, 1)


def microseconds(column: Column, value: str) -> str:
    """SQL for a column's durations as integers, since DuckDB's own intervals do not become Arrow's durations."""
    if wrong := column.first(f"{_parsed('s')} IS NULL"):
        raise column.misfit(wrong, "a duration, such as 90 (seconds) or PT1M30S")
    return _parsed(column.present(value))


def _parsed(text: str) -> str:
    parts = " + ".join(
        f"coalesce(try_cast(regexp_extract({text}, '^{_ISO}$', {group}) AS DOUBLE), 0) * {seconds}"
        for group, seconds in enumerate(_SECONDS, 1)
    )
    return (
        f"try_cast(1e6 * CASE WHEN regexp_full_match({text}, '{_ISO}') AND regexp_matches({text}, '\\d') "
        f"THEN ({parts}) * CASE WHEN starts_with({text}, '-') THEN -1 ELSE 1 END "
        f"ELSE coalesce(try_cast({text} AS DOUBLE), epoch(try_cast({text} AS INTERVAL))) END AS BIGINT)"
    )

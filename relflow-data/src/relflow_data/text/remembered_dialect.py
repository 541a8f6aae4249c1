"""How the dialect of a model's training file applies to a later file: only where that file does not contradict it."""

import codecs
from collections.abc import Collection
from dataclasses import replace

import relflow as rf
from relflow_data import file_kinds
from relflow_data.dialect import Dialect
from relflow_data.duckdb_connection import Connection, literal
from relflow_data.locations import Location
from relflow_data.text import dates
from relflow_data.text.columns import DATE, trimmed


def with_spellings(path: Location, kind: str, dialect: Dialect, remembered: Dialect | None) -> Dialect:
    """The dialect, with what can be settled before the file is read."""
    if remembered is None:
        return dialect
    dialect = replace(
        dialect,
        null=tuple(dict.fromkeys((*dialect.null, *remembered.null))),
        text=tuple(dict.fromkeys((*dialect.text, *remembered.text))),
        first_year=dialect.first_year or remembered.first_year,
    )
    if kind != "xlsx" and remembered.encoding and not dialect.encoding:
        _check_encoding(path, remembered.encoding)
        dialect = replace(dialect, encoding=remembered.encoding)
    if kind in ("json", "jsonl") and remembered.separator is None and remembered.sheet is None:
        # Values in quotes that do not fit these are refused.
        decimal, date_format = dialect.decimal or remembered.decimal, dialect.date_format or remembered.date_format
        dialect = replace(dialect, decimal=decimal, date_format=date_format)
    return dialect


def is_doubtful(remembered: Dialect | None) -> bool:
    """Whether it reads some values otherwise than a file without a dialect would be read."""
    return remembered is not None and (remembered.decimal == "," or remembered.date_format is not None)


def with_decimal(shown: Collection[str], dialect: Dialect, remembered: Dialect | None) -> Dialect:
    """`shown` are the decimal marks that the file's numbers prove."""
    if dialect.decimal or not remembered or not _alike(dialect, remembered) or {*shown} - {remembered.decimal}:
        return dialect
    return replace(dialect, decimal=remembered.decimal)


def with_dates(
    connection: Connection, counts: str, columns: Collection[int], dialect: Dialect, remembered: Dialect | None
) -> Dialect:
    """Takes the remembered date format, unless a date in the `columns` of a census's `counts` is spelled otherwise."""
    if dialect.date_format or not remembered or not remembered.date_format or not _alike(dialect, remembered):
        return dialect
    # %Y takes 24 for the year 24.
    day_format = literal(dates.without_clock(remembered.date_format))
    whole = f"try_strptime(s, {literal(remembered.date_format)})"
    fits = f"year(coalesce({whole}, try_strptime({dates.day_of('s')}, {day_format}))) >= 1000"
    unlike = connection.execute(
        f"FROM (SELECT {trimmed('v')} s FROM {counts} WHERE c IN (SELECT unnest(?::INTEGER[]))) "
        rf"WHERE CASE WHEN regexp_matches(s, '^\d\d?[-/.]\d\d?[-/.]') THEN regexp_full_match(s, {literal(DATE)}) "
        f"AND ({fits}) IS NOT TRUE END LIMIT 1",
        [sorted(columns)],
    ).fetchall()
    return dialect if unlike else replace(dialect, date_format=remembered.date_format)


def _alike(dialect: Dialect, remembered: Dialect) -> bool:
    """Another separator, or a workbook in place of text, tells of another program with habits of its own."""
    return dialect.separator == remembered.separator


def _check_encoding(path: Location, encoding: str) -> None:
    """An encoding such as cp1252 takes nearly any bytes, so it would garble a UTF-8 file without an error."""
    with file_kinds.opened(path, encoding) as text:
        if codecs.lookup(encoding).name.startswith("utf"):
            return
        line = next((line for line in text if not line.isascii()), "").encode(encoding)
    if not line.isascii() and line.decode("utf-8", "ignore").encode() == line:
        raise rf.DataError(
            f"{path} seems to be UTF-8, but the model's training file was {encoding}. "
            f"Say which this is: --encoding utf-8 or --encoding {encoding}."
        )

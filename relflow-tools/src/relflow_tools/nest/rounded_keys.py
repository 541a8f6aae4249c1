"""Finds keys that have lost digits, so that different ones would be taken for the same."""

import relflow as rf
from relflow_data.duckdb_connection import Connection
from relflow_tools.nest.expressions import quote

#: From here on, neighbouring whole numbers share a value.
_EXACT = {"FLOAT": 2**24, "DOUBLE": 2**53}
#: A spreadsheet saves a number of twelve digits or more as 1.23457E+11.
SHORTENED = 10**11
#: The query that says of a key that is not derived that it keeps the digits of its column.
KEPT = "SELECT 1"
_EXPONENT = r"-?(\d(?:[.,]\d+)?)[eE]\+(\d\d?)"


def lost_digits(place: str, key: str, value: str) -> rf.DataError:
    return rf.DataError(
        f"{place}: the key {key} has passed through a floating-point number and lost digits, as in {value}, so "
        "different keys would be taken for one. Save it again from its source, as integers or text. In pandas, read "
        'it with dtype="Int64" or dtype=str.'
    )


def long_numbers(rows: str, name: str) -> str:
    """The query for a row if any value has as many digits as the least number that a float can round."""
    return rf"SELECT 1 FROM {rows} WHERE regexp_matches({quote(name)}::VARCHAR, '\d{{8}}|\d[eE]\+') LIMIT 1"


def rounded(connection: Connection, rows: str, name: str, kind: str) -> str | None:
    """A value of the column that cannot stand for one key alone, if it has any."""
    query = rounded_values(rows, name, kind)
    found = connection.execute(f"{query} LIMIT 1").fetchall() if query else []
    return found[0][0] if found else None


def rounded_values(rows: str, name: str, kind: str) -> str | None:
    """The query for such values, if a column of its type can have any."""
    value = quote(name)
    if kind in _EXACT:
        lost = f"isfinite({value}) AND abs({value}) >= {_EXACT[kind]}"
    elif kind == "VARCHAR":
        digits, power = (f"regexp_extract({value}, '{_EXPONENT}', {group})" for group in (1, 2))
        size = f"abs(try_cast(replace({value}, ',', '.') AS DOUBLE))"
        lost = (
            f"CASE WHEN NOT (contains({value}, '+') OR suffix({value}, '.0') OR suffix({value}, ',0')) THEN false "
            f"WHEN regexp_full_match({value}, '{_EXPONENT}') THEN {size} >= {_EXACT['DOUBLE']} "
            f"OR ({size} >= {SHORTENED} AND length({digits}) < {power}::INTEGER + 2) "
            rf"WHEN regexp_full_match({value}, '-?\d{{16,}}[.,]0') THEN {size} >= {_EXACT['DOUBLE']} END"
        )
    else:
        return None
    return f"SELECT {value}::VARCHAR FROM {rows} WHERE {lost}"

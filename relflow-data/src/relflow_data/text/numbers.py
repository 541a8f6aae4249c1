"""Numbers, with either decimal mark."""

import logging
import re
from collections.abc import Collection

from relflow_data.duckdb_connection import literal
from relflow_data.text.census import Spelling
from relflow_data.text.columns import CURRENCY, NUMBER, Column, unsigned

SPELLINGS = {"integer", "amount", "long", ".", ",", ".?", ",?"}
_EXPONENT = r"regexp_matches(s, '\d[eE][-+]?\d')"
_FLAG = "Say which is the decimal mark: --decimal . or --decimal ,"


def number(column: Column, value: str, marks: Collection[str], rounded: bool = False) -> str:
    """SQL for a column's numbers. `marks` are the decimal marks that the rest of the file suggests.

    3.0 is an integer unless another value has a fraction. Long integers keep their digits, unless `rounded`.
    """
    found, value = column.spellings, column.present(value)
    if found.keys() <= {"integer"}:
        return f"CAST({value} AS BIGINT)"
    mark = _mark(column, marks)
    plain = r"-?\d+" + (r"(\.\d+)?" if mark == "." else "")

    def parsed(text: str, kind: str = "DOUBLE") -> str:
        digits = f"replace(regexp_replace({unsigned(text)}, '[^-+0-9A-Za-z{mark}]', '', 'g'), ',', '.')"
        sign = f"CASE WHEN regexp_matches({text}, '^([-\u2212(]|{CURRENCY}.?-)') THEN '-' ELSE '' END"
        percent = f"CASE WHEN contains({text}, '%') THEN 'e-2' ELSE '' END"
        return (
            f"try_cast(CASE WHEN regexp_full_match({text}, '{plain}') THEN {text} "
            f"WHEN regexp_full_match({unsigned(text)}, {literal(NUMBER[mark])}) "
            f"THEN {sign} || {digits} || {percent} END AS {kind})"
        )

    if not found.keys() <= {"integer", mark + "?"} and (wrong := column.first(f"{parsed('s')} IS NULL")):
        if re.fullmatch(r"-?[\d.,]*\d", wrong.value, re.ASCII):
            raise column.refusal(
                wrong, f"is not a number with the decimal mark {mark!r}.", "Correct it, or set --decimal."
            )
        raise column.misfit(wrong, "a number", f" If the column holds codes, {_as_codes(column)}")
    if not found.keys() <= {"integer", "long"}:
        _check_units(column)
    fraction = column.first(f"{parsed('s')} % 1 != 0")
    if not fraction and not column.first(f"NOT abs({parsed('s')}) < 2 ** 53"):
        return f"CAST({parsed(value)} AS BIGINT)"
    if rounded or not long_integer(column):
        return parsed(value)
    large = f"abs({parsed('s')}) >= 2 ** 53"
    if not fraction and not column.first(f"{parsed('s', 'BIGINT')} IS NULL OR ({large} AND {_EXPONENT})"):
        return parsed(value, "BIGINT")
    changed = f"({parsed('s', 'HUGEINT')} = try_cast({parsed('s')} AS HUGEINT)) IS NOT TRUE"
    if lost := column.first(f"CASE WHEN {large} AND NOT {_EXPONENT} AND strlen(s) > 15 THEN {changed} END"):
        raise column.refusal(
            lost,
            "would lose digits as a number of this column.",
            f"If it is a quantity, write it as in 1.5e20. If the column holds codes, {_as_codes(column)}",
        )
    return parsed(value)


def long_integer(column: Column) -> Spelling | None:
    """The values that are written out with more whole digits than a float is sure to keep."""
    return column.first(r"regexp_matches(s, '^\D*(\d{16}|\d{1,3}(\D\d{3}){5})')")


def _check_units(column: Column) -> None:
    if priced := column.first(f"regexp_matches(s, '{CURRENCY}')"):
        symbol = re.findall(CURRENCY, priced.value, re.ASCII)[0]
        if other := column.first(f"regexp_matches(s, '{CURRENCY}') AND NOT contains(s, '{symbol}')"):
            raise column.refusal(other, f"is in another currency than {priced.value!r}.", "Convert them to one.")
    # Zero is the same on both scales.
    percent = column.first("contains(s, '%')")
    if percent and (bare := column.first("NOT contains(s, '%') AND regexp_matches(s, '[1-9]')")):
        rare, usual = sorted((percent, bare), key=lambda each: (each.rows, -each.row))
        raise column.refusal(rare, f"is on another scale than {usual.value!r}.", "Write % after all or after none.")


def note_codes(column: Column) -> None:
    """Warns of 1.1 beside 1.10. Quantities are written with all their trailing zeros, or with none."""
    if "." not in column.spellings:
        return
    if found := column.first(r"ends_with(s, '0') AND regexp_full_match(s, '\d+\.\d*[1-9]0+')", beside="rtrim(s, '0')"):
        problem = f"is the same number as {found.value.rstrip('0')!r:.60}. If they are codes, {_as_codes(column)}"
        logging.getLogger("relflow.data.numbers").warning("%s", column.refusal(found, problem))


def note_quotes(column: Column) -> None:
    """Warns of JSON strings that all look like quantities."""
    if "." in column.spellings and column.spellings.keys() <= SPELLINGS:
        problem = "is in quotes, so it is text. If it is a number, remove them or give it that type in a schema."
        logging.getLogger("relflow.data.numbers").warning("%s", column.refusal(column.spellings["."], problem))


def _as_codes(column: Column) -> str:
    return f"fit the model with --text {column.name!r}."


def _mark(column: Column, marks: Collection[str]) -> str:
    found = column.spellings
    if column.dialect.decimal:
        return column.dialect.decimal
    if "." in found and "," in found:
        rare, usual = sorted((found["."], found[","]), key=lambda each: (each.rows, -each.row))
        raise column.refusal(rare, f"has another decimal mark than {usual.value!r}.", "Write them in one way.")
    if "." in found:
        return "."
    if ".?" in found and ("," in found or ",?" in found or "," in marks):
        raise column.refusal(found[".?"], "may have a decimal point or a thousands separator.", _FLAG)
    if ",?" in found and "," not in found and set(marks) != {","}:
        raise column.refusal(found[",?"], "may have a decimal comma or a thousands separator.", _FLAG)
    return "," if "," in found or ",?" in found else "."

"""Numbers, with either decimal mark."""

import logging
import re
from collections.abc import Collection

from relflow_tools.reading.columns import CURRENCY, NUMBER, Column, unsigned
from relflow_tools.reading.engine import literal

SPELLINGS = {"integer", "amount", "long", ".", ",", ".?", ",?"}
_FLAG = "Say which is the decimal mark: --decimal . or --decimal ,"


def number(column: Column, value: str, marks: Collection[str]) -> str:
    """SQL for a column's numbers. `marks` are the decimal marks that the rest of the file suggests.

    3.0 is an integer unless another value has a fraction.
    """
    found, value = column.spellings, column.present(value)
    if found.keys() <= {"integer"}:
        return f"CAST({value} AS BIGINT)"
    mark = _mark(column, marks)
    plain = r"-?\d+" + (r"(\.\d+)?" if mark == "." else "")

    def parsed(text: str) -> str:
        digits = f"replace(regexp_replace({unsigned(text)}, '[^-+0-9A-Za-z{mark}]', '', 'g'), ',', '.')"
        sign = f"CASE WHEN regexp_matches({text}, '^([-\u2212(]|{CURRENCY}.?-)') THEN '-' ELSE '' END"
        percent = f"CASE WHEN contains({text}, '%') THEN 'e-2' ELSE '' END"
        return (
            f"try_cast(CASE WHEN regexp_full_match({text}, '{plain}') THEN {text} "
            f"WHEN regexp_full_match({unsigned(text)}, {literal(NUMBER[mark])}) "
            f"THEN {sign} || {digits} || {percent} END AS DOUBLE)"
        )

    if not found.keys() <= {"integer", mark + "?"} and (wrong := column.first(f"{parsed('s')} IS NULL")):
        if re.fullmatch(r"-?[\d.,]*\d", wrong.value, re.ASCII):
            raise column.refusal(
                wrong, f"is not a number with the decimal mark {mark!r}. Correct it, or set --decimal."
            )
        raise column.misfit(wrong, "a number", f" If the column holds codes, {_as_codes(column)}")
    if priced := column.first(f"regexp_matches(s, '{CURRENCY}')"):
        symbol = next(each for each in priced.value if each in CURRENCY)
        if other := column.first(f"regexp_matches(s, '{CURRENCY}') AND NOT contains(s, '{symbol}')"):
            raise column.refusal(other, f"is in another currency than {priced.value!r}. Convert them to one.")
    if not column.first(f"{parsed('s')} % 1 != 0 OR NOT abs({parsed('s')}) < 2 ** 53"):
        return f"CAST({parsed(value)} AS BIGINT)"
    return parsed(value)


def note_codes(column: Column) -> None:
    """Warns of 1.1 beside 1.10. Quantities are written with all their trailing zeros, or with none."""
    if "." not in column.spellings:
        return
    fractions = rf"SELECT s FROM {column.values} WHERE regexp_full_match(s, '\d+\.\d*[1-9]')"
    if found := column.first(f"ends_with(s, '0') AND rtrim(s, '0') IN ({fractions})"):
        problem = f"is the same number as {found.value.rstrip('0')!r:.60}. If they are codes, {_as_codes(column)}"
        logging.getLogger(__name__).warning("%s", column.refusal(found, problem))


def _as_codes(column: Column) -> str:
    return f"fit the model with --text {column.name!r}."


def _mark(column: Column, marks: Collection[str]) -> str:
    found = column.spellings
    if column.dialect.decimal:
        return column.dialect.decimal
    if "." in found and "," in found:
        rare, usual = sorted((found["."], found[","]), key=lambda each: (each.rows, -each.row))
        raise column.refusal(rare, f"has another decimal mark than {usual.value!r}. Write them in one way.")
    if "." in found:
        return "."
    if ".?" in found and ("," in found or ",?" in found or "," in marks):
        raise column.refusal(found[".?"], f"may have a decimal point or a thousands separator. {_FLAG}")
    if ",?" in found and "," not in found and set(marks) != {","}:
        raise column.refusal(found[",?"], f"may have a decimal comma or a thousands separator. {_FLAG}")
    return "," if "," in found or ",?" in found else "."

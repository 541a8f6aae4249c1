"""Gives a column of text its type: the one that a model learned, or the one that all of its values show."""

from collections.abc import Collection

import pyarrow as pa

import relflow as rf
from relflow_data.column_names import is_text
from relflow_data.text import dates, durations, numbers
from relflow_data.text.columns import Column

_FEW_LABELS = 10


def typed(column: Column, value: str, wanted: pa.DataType, marks: Collection[str]) -> str:
    """SQL that converts `value`, once every value is known to fit. The null type stands for one that is not known."""
    if pa.types.is_dictionary(wanted):
        wanted = wanted.value_type
    if is_text(wanted) or (column.verbatim and pa.types.is_null(wanted)):
        return column.text(value)
    if column.verbatim and not pa.types.is_nested(wanted):
        raise rf.SchemaError(
            f"--text {column.name!r}: the model learned this column as {wanted}. Fit it again with that flag."
        )
    if pa.types.is_duration(wanted):
        return durations.microseconds(column, value)
    if wanted in (pa.binary(), pa.large_binary()):
        if found := column.first("try(from_base64(translate(s, '-_', '+/'))) IS NULL"):
            raise column.misfit(found, "Base64")
        return f"from_base64(translate({column.text(value)}, '-_', '+/'))"
    if pa.types.is_null(wanted):
        return _shown(column, value, marks)
    if pa.types.is_boolean(wanted):
        return _boolean(column, value)
    if pa.types.is_timestamp(wanted) or pa.types.is_date(wanted):
        return dates.moment(column, value, wanted)
    if wanted == pa.uint64() and not column.first(r"NOT regexp_full_match(s, '\d+') OR try_cast(s AS UBIGINT) IS NULL"):
        return f"CAST({column.present(value)} AS UBIGINT)"
    if pa.types.is_integer(wanted):
        return numbers.number(column, value, marks)
    if pa.types.is_floating(wanted) or pa.types.is_decimal(wanted):
        return f"CAST({numbers.number(column, value, marks, rounded=True)} AS DOUBLE)"
    if pa.types.is_nested(wanted):
        if found := column.first("true"):
            raise column.refusal(found, f"is one value, but the model reads {wanted}.", "Nest it, in JSON or Parquet.")
        return "NULL"
    [name] = column.connection.from_arrow(pa.table({"v": pa.nulls(0, wanted)})).types
    if found := column.first(f"try_cast(s AS {name}) IS NULL"):
        raise column.misfit(found, f"of the type {wanted}")
    return f"CAST({column.present(value)} AS {name})"


def _boolean(column: Column, value: str) -> str:
    if found := column.first("lower(s) NOT IN ('true', 'false', '1', '0')"):
        raise column.misfit(found, "true or false")
    return f"CAST({column.present(value)} AS BOOLEAN)"


def _shown(column: Column, value: str, marks: Collection[str]) -> str:
    found = column.spellings
    fractions = not found.keys().isdisjoint({".", ",", ".?", ",?"})
    if not found or "padded" in found or ("long" in found and not fractions):
        return column.text(value)
    if _mostly(column, {"date"}):
        return dates.moment(column, value)
    if _mostly(column, {"boolean"}):
        if len(found) > 1:
            raise column.misfit(next(found[kind] for kind in sorted(found) if kind != "boolean"), "true or false")
        return _boolean(column, value)
    # Whole numbers beside 85123A or 5+ are codes.
    if ("code" not in found or fractions) and _mostly(column, numbers.SPELLINGS):
        numbers.note_codes(column)
        return numbers.number(column, value, marks)
    return column.text(value)


def _mostly(column: Column, kinds: set[str]) -> bool:
    """Whether the values of other kinds, if any, are strays and not labels."""
    usual = [found for kind, found in column.spellings.items() if kind in kinds]
    other = [found for kind, found in column.spellings.items() if kind not in kinds]
    if not usual or not other:
        return bool(usual)
    rows, strays = sum(each.rows for each in usual), sum(each.rows for each in other)
    if strays == 1 or column.spellings.keys() - kinds == {"sign"}:
        return rows > 1
    few = sum(each.distinct for each in usual) <= _FEW_LABELS
    if few and column.spellings.keys() & kinds <= {"integer", "boolean"}:
        return False
    return rows >= 9 * strays or (sum(each.distinct for each in other) <= 3 and (rows > strays or not few))

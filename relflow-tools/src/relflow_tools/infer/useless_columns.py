"""Columns that teach nothing about a later record: empty ones, constants, identifiers and snapshot times."""

import re

import numpy as np
import pyarrow as pa

from relflow_tools.infer.columns import Column

_KEYS = {"id", "uuid", "guid", "key", "pk"}
_ENTITIES = {"customer", "user", "account", "client", "member", "patient", "card", "order", "invoice", "session"}
_SUFFIXES = ("", "id", "no", "nr", "num", "number")
_ROW_NUMBERS = {"", "unnamed", "index", "row", "rowid", "rownumber", "indexlevel"}
#: With no more values than this, a column is a set of labels whatever its name.
_FEW = 20
_MANY = 100
_DAY = 86_400


def is_empty(column: Column) -> bool:
    return column.values.null_count == len(column.values) or (column.listed and not column.sizes.any())


def objection(column: Column, sampled: float) -> str | None:
    """Why a leaf should be left out. `sampled` is the share of the data's rows that the sample has."""
    if column.nested:
        items = column.children[0] if column.listed and len(column.children) == 1 else column
        return None if items.nested or is_empty(items) else _identifier(items, sampled)
    if column.distinct == 1:
        # One value and nulls make a flag.
        return None if column.values.null_count else f"a constant: always {str(column.present[0])[:40]!r}"
    seconds = _seconds(column.present)
    return _identifier(column, sampled) if seconds is None else _snapshot(column, np.asarray(seconds))


def _seconds(values: pa.Array) -> pa.Array | None:
    """Dates, timestamps and ISO 8601 text as seconds on their own clock."""
    kind = values.type
    if pa.types.is_date(kind) or pa.types.is_timestamp(kind):
        return values.cast(pa.timestamp("s"), safe=False).cast(pa.int64())
    for zone in (None, "UTC") if pa.types.is_string(kind) or pa.types.is_large_string(kind) else ():
        try:
            values[:1].cast(pa.timestamp("us", zone))  # A cast that fails is slow, since it still tries every value.
            return _seconds(values.cast(pa.timestamp("us", zone)))
        except pa.ArrowInvalid:
            continue
    return None


def _snapshot(column: Column, seconds: np.ndarray) -> str | None:
    """Events fall on any day. Snapshots are a week or more apart, and many records share each."""
    times = np.unique(seconds)
    if len(column.owners) > 1 or len(seconds) < 3 * len(times) or np.diff(times).min(initial=7 * _DAY) < 6.9 * _DAY:
        return None
    return f"a snapshot time: records share {len(times):,} dates, and training never meets a later one"


def _identifier(column: Column, sampled: float) -> str | None:
    values, count, distinct = column.present, len(column.present), column.distinct
    kind, in_list = values.type, len(column.owners) > 1
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+", column.title)]
    joined = "".join(words)
    named = bool(_KEYS.intersection(words[-1:]) or words[:1] == ["id"]) or any(
        joined == entity + suffix for entity in _ENTITIES for suffix in _SUFFIXES
    )
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        numbers = np.asarray(values.cast(pa.float64(), safe=False))
        if not np.isfinite(numbers).all() or (numbers % 1).any():
            return None
        dense = np.ptp(numbers) < 1.1 * count / sampled
        if distinct == count and ((dense and count >= _FEW) or (joined in _ROW_NUMBERS and not column.title.isdigit())):
            return "an identifier: it numbers the rows"
    elif pa.types.is_temporal(kind) or pa.types.is_boolean(kind):
        return None
    elif count >= _FEW and distinct >= 0.95 * count:
        return f"an identifier or free text: {distinct:,} of {count:,} values differ"
    elif not in_list and distinct > _MANY and count < 3 * distinct and sampled == 1:
        return f"an identifier: {distinct:,} values in {count:,} rows are each too rare to learn from"
    if not named:
        return None
    # In a list, an id that recurs names a product or a place. Beside the target, it names the record's subject.
    rare = distinct > _FEW and count < (2 if in_list else 20) * distinct
    if distinct == count or rare or (not in_list and distinct > _MANY):
        return f"an identifier: named as one, with {distinct:,} different values among {count:,}"
    return None

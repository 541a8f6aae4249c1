"""Splits rows by one column's values, so that each part can be scored alone."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

import relflow as rf

logger = logging.getLogger("relflow")

#: Two years of monthly cutoffs, or the hours of a day, still fit on a screen. Nulls are one segment more.
MOST_SEGMENTS = 24
_RANGES = 10
EVERY_ROW, _NULL, _OTHERS = "(all)", "(null)", "(others)"


@dataclass(frozen=True)
class Segments:
    """`places` has, for each row, the place of its segment in `names`."""

    names: list[str]
    places: NDArray[np.int64]

    @classmethod
    def of(cls, column: pa.ChunkedArray, by: str, decimal: str | None = None) -> Self:
        """A segment for each value. Of too many, numbers and times become ranges, and rare labels are pooled."""
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if pa.types.is_string_view(column.type):
            column = column.cast(pa.large_string())
        if pa.types.is_nested(column.type):
            raise rf.SchemaError(f"--by {by!r} holds lists or records. Name a column with one value in each row.")
        present = np.asarray(pc.invert(column.is_null(nan_is_null=True)))
        names, places = _parts(column.filter(present), by, decimal) if present.any() else ([], 0)
        everywhere = np.full(len(column), len(names))
        everywhere[present] = places
        return cls([*names, *[_NULL] * (not present.all())], everywhere)

    def __iter__(self) -> Iterator[tuple[str, NDArray[np.bool_]]]:
        return ((name, self.places == place) for place, name in enumerate(self.names))


def scores_in(model: "rf.Model", name: str, rows: pa.Table, **options: Any) -> dict[str, dict[str, float]]:
    """Of one segment, once all rows have been evaluated. Steps or weights may leave nothing of it."""
    try:
        return model.evaluate(rows, warn=False, **options)
    except rf.DataError as error:
        logger.warning(f"The segment {name} is not scored: {error}")
        return {str(leaf.address): {"count": 0} for leaf in model.schema.targets}


def _parts(column: pa.ChunkedArray, by: str, decimal: str | None) -> tuple[list[str], NDArray[np.int64]]:
    values = column.unique()
    scale = _on_a_scale(values, decimal)
    values = values.take(pc.sort_indices(values if scale is None else scale))
    places = np.asarray(pc.index_in(column, values)).astype(np.int64)
    if len(values) <= MOST_SEGMENTS:
        return _spelled(values), places
    counts = np.bincount(places)
    if scale is not None:
        # By its middle row, so that a value which fills several tenths has a range of its own.
        tenths = (np.cumsum(counts) - counts / 2) * _RANGES // len(places)
        _, firsts, ranges = np.unique(tenths, return_index=True, return_inverse=True)
        ends = _spelled(values.take(np.concatenate([firsts, firsts[1:] - 1, [len(values) - 1]])))
        pairs = zip(ends[: len(firsts)], ends[len(firsts) :], strict=True)
        return [low if low == high else f"{low} to {high}" for low, high in pairs], ranges[places]
    common = np.argsort(-counts, kind="stable")[: MOST_SEGMENTS - 1]
    if 2 * counts[common].sum() < len(places):
        raise rf.SchemaError(
            f"--by {by!r} has {len(values):,} different labels, and at most {MOST_SEGMENTS} segments are shown, "
            "which would leave out most rows. Name a coarser column, or one of numbers or times."
        )
    kept = np.full(len(values), len(common))
    kept[common] = np.arange(len(common))
    return [*_spelled(values.take(common)), _OTHERS], kept[places]


def _on_a_scale(values: pa.Array, decimal: str | None) -> pa.Array | None:
    """The values as numbers or times, if they are. A text file's column that the model does not read is still text."""
    if pa.types.is_primitive(values.type) or pa.types.is_decimal(values.type):
        return values
    if pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
        plain = pc.replace_substring(pc.replace_substring(values, ".", ""), ",", ".") if decimal == "," else values
        for text, kind in (values, pa.timestamp("us")), (values, pa.timestamp("us", "UTC")), (plain, pa.float64()):
            with contextlib.suppress(pa.ArrowInvalid):
                return text.cast(kind)
    return None


def _spelled(values: pa.Array) -> list[str]:
    """As briefly as tells them apart. Text that could be taken for another segment's name is quoted."""
    items = values.to_pylist()
    full = brief = [str(item) for item in items]
    if pa.types.is_floating(values.type):
        brief = [f"{item:.0f}" if 1e5 <= abs(item) < 1e15 else f"{item:.5g}" for item in items]
    elif pa.types.is_timestamp(values.type) and all(each[11:19] == "00:00:00" for each in full):
        brief = [each[:10] for each in full]
    names = brief if len(set(brief)) == len(set(full)) else full
    return [
        name if name.isprintable() and name == name.strip() and name[:1] not in "('\"" else repr(name) for name in names
    ]

"""The frames and arrays that scikit-learn passes as `X`, as Arrow columns."""

import contextlib
import sys
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from sklearn.utils import check_array

import relflow as rf
from relflow_data.in_memory import without_views
from relflow_data.roles import roles_of


class Features:
    """scikit-learn's `X`. A column is converted only if it is asked for, so that one which nobody reads cannot fail.

    Attributes:
        names: None unless every column has a name that is text, as in scikit-learn.
        titles: The columns' names, of any type. An array has none.
    """

    def __init__(self, data: Any) -> None:
        names: list[Any] = []
        self._columns: list[Any]
        self._metadata = None
        if _is_pandas(data):
            names, self._columns = list(data.columns), [column for _, column in data.items()]
            self._metadata = roles.attached(pa.schema([])).metadata if (roles := roles_of(data)) else None
        elif hasattr(data, "__arrow_c_stream__") and (hasattr(data, "columns") or hasattr(data, "schema")):
            table = pa.table(data)
            names, self._columns, self._metadata = table.column_names, table.columns, table.schema.metadata
        elif isinstance(data, list) and data and all(isinstance(row, Mapping) for row in data):
            names = list(dict.fromkeys(name for row in data for name in row))
            self._columns = [[row.get(name) for row in data] for name in names]
        else:
            self._columns = list(_matrix(data).T)
        if not self._columns:
            raise rf.DataError("X has no columns. Give it at least one to predict from.")
        self.names = names if names and all(isinstance(name, str) for name in names) else None
        self.titles = names or None
        self.shape = len(self._columns[0]), len(self._columns)

    def spelled_numbers(self, names: Sequence[str]) -> set[str]:
        """The columns of an array of text that hold only numbers. NumPy spells them out if any text is beside them."""
        return {
            name
            for name, column in zip(names, self._columns, strict=True)
            if isinstance(column, np.ndarray) and column.dtype.kind in "US" and _spells_numbers(pa.array(column))
        }

    def convertible(self, names: Sequence[str], wanted: Container[str]) -> dict[str, pa.ChunkedArray]:
        """Those of the `wanted` columns that hold single values of one type."""
        columns = {}
        for name in (name for name in names if name in wanted):
            with contextlib.suppress(rf.DataError):
                columns[name] = self.table(names, {name})[0]
        return {name: column for name, column in columns.items() if not column.type.num_fields}

    def table(self, names: Sequence[str], wanted: Container[str], numbers: Container[str] = ()) -> pa.Table:
        """The `wanted` columns, where `names` has a name for each column in turn. Text in `numbers` is parsed."""
        columns = {}
        for name, column in zip(names, self._columns, strict=True):
            if name in columns:
                raise rf.DataError(f"X has several columns called {name!r}. Rename or drop all but one.")
            if name in wanted:
                columns[name] = _converted(name, column)
                if name in numbers and columns[name].type in (pa.string(), pa.large_string(), pa.binary()):
                    columns[name] = _parsed(name, columns[name])
        return pa.table(columns, metadata=self._metadata)


def _present(text: pa.Array) -> pa.Array:
    """With null for what NumPy makes of a missing value."""
    text = text.cast(pa.string())
    return pc.if_else(pc.is_in(text, pa.array(["", "nan", "None", "<NA>"])), None, text)


def _spells_numbers(text: pa.Array) -> bool:
    """Whether all are numbers as NumPy writes them. A code such as 007 is not, nor one too long for a double."""
    number = r"^-?((0|[1-9]\d{0,14})|(0|[1-9]\d*)\.\d+|\d(\.\d+)?e[+-]\d+|inf)$"
    try:
        return bool(pc.all(pc.match_substring_regex(_present(text), number)).as_py())
    except pa.ArrowInvalid:  # Bytes that are no text.
        return False


def _parsed(name: str, text: pa.Array) -> pa.Array:
    try:
        with contextlib.suppress(pa.ArrowInvalid):
            return _present(text).cast(pa.int64())
        return _present(text).cast(pa.float64())
    except pa.ArrowInvalid as error:
        raise rf.DataError(f"The column {name!r} of X held numbers in fit, but not here ({error}). Fix it.") from error


def _is_pandas(data: Any) -> bool:
    return "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame)


def _matrix(data: Any) -> Any:
    try:
        # Left to itself, NumPy turns the numbers of a list into text if any text stands beside them.
        given = np.array(data, dtype=object) if isinstance(data, list | tuple) else data
        return check_array(given, dtype=None, ensure_all_finite=False, input_name="X")
    except (TypeError, ValueError) as error:
        raise rf.DataError(f"X is neither a frame nor a dense array of rows and columns. {error}") from error


def _converted(name: str, column: Any) -> pa.Array | pa.ChunkedArray:
    try:
        if isinstance(column, pa.ChunkedArray):
            return column.cast(without_views(column.type))
        if hasattr(column, "cat") and hasattr(column.cat.categories, "left"):
            column = column.cat.rename_categories(str)  # The intervals of `pandas.cut` are labels.
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise rf.DataError(
            f"The column {name!r} of X does not convert to Arrow ({error}). Give it one type, or name it in drop=."
        ) from error

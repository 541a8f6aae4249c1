"""Vectors that were trained elsewhere: reading and checking them, and projecting them to a model's width."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

import relflow as rf
from relflow_types_builtin.labels.options import as_labels

Snapshot: TypeAlias = str | os.PathLike[str] | pa.Table | pa.RecordBatch | tuple[Any, Any]

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_ROWS_AT_ONCE = 8192


def read(snapshot: Snapshot, request: rf.RequestBase) -> tuple[rf.Labels, NDArray[Any]]:
    """Distinct labels without exposures, and their finite `(labels, width)` vectors."""
    address = request.address
    given, vectors = _columns(snapshot, address)
    field = _labels(given, request)
    matrix = _matrix(vectors, address)
    if len(matrix) != len(field.values):
        raise rf.DataError.at(address, f"{len(field.values):,} labels have {len(matrix):,} vectors. Give one for each.")
    field.require(np.isfinite(matrix).all(axis=1), "whose vector has a null, NaN or infinity. Leave the label out.")
    labels = rf.Labels.collect(field)
    field.require(labels.ids(field.values) == np.arange(len(matrix)), "as an earlier row does. Give each label once.")
    if (matrix == matrix[0]).all():
        raise rf.DataError.at(address, "no two vectors differ, so they tell no labels apart. Give trained vectors.")
    return labels, matrix


def project(matrix: NDArray[Any], width: int) -> NDArray[np.float32]:
    """`(labels, width)` rows with a mean of zero and a variance of one, as near as can be to similar distances."""
    largest = max(float(matrix.max()), -float(matrix.min()))

    def blocks() -> Iterator[NDArray[np.float64]]:
        for start in range(0, len(matrix), _ROWS_AT_ONCE):
            yield matrix[start : start + _ROWS_AT_ONCE].astype(np.float64) / largest

    # An unknown label gets zeros, which centring makes the average label.
    mean = sum(block.sum(axis=0) for block in blocks()) / len(matrix)
    scatter = np.zeros((matrix.shape[1],) * 2)
    for block in blocks():
        scatter += (block - mean).T @ (block - mean)
    squares, axes = np.linalg.eigh(scatter)
    squares, axes = squares[::-1][:width], axes[:, ::-1][:, :width]
    # The sign of an axis is up to the linear algebra library.
    axes = axes * np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(len(squares))])
    # A fixed rotation keeps the distances, and shares the variance among all columns, as in an ordinary table.
    rotation, triangle = np.linalg.qr(np.random.default_rng(0).standard_normal((width, len(squares))))
    mapping = axes @ (rotation * np.sign(triangle.diagonal())).T * np.sqrt(len(matrix) * width / squares.sum())
    return np.concatenate([((block - mean) @ mapping).astype(np.float32) for block in blocks()])


def _columns(snapshot: Snapshot, address: str) -> tuple[Any, Any]:
    if isinstance(snapshot, str | os.PathLike):
        try:
            with pq.ParquetFile(Path(snapshot).expanduser()) as file:
                snapshot = file.read()
        except (OSError, pa.ArrowException) as error:
            raise rf.DataError.at(
                address, f"cannot read {snapshot} ({error}). Give the Parquet file that embed_train wrote."
            ) from error
    if isinstance(snapshot, pa.Table | pa.RecordBatch):
        named = zip(snapshot.column_names, snapshot.columns, strict=True)
        columns = [column for name, column in named if name != "run_id" or snapshot.num_columns == 2]
        if sorted(isinstance(column.type, _LISTS) for column in columns) != [False, True]:
            raise rf.DataError.at(
                address,
                f"the snapshot has the columns {snapshot.column_names}. "
                "Select one column of labels and one of lists of numbers.",
            )
        snapshot = tuple(sorted(columns, key=lambda column: isinstance(column.type, _LISTS)))
    if not isinstance(snapshot, tuple) or len(snapshot) != 2:
        raise rf.DataError.at(
            address,
            f"this {type(snapshot).__name__} is not a snapshot. "
            "Give a Parquet path, an Arrow table, or a pair (labels, vectors).",
        )
    return snapshot[0], snapshot[1]


def _labels(given: Any, request: rf.RequestBase) -> rf.RaggedField:
    address = request.address
    try:
        column = given if isinstance(given, pa.Array | pa.ChunkedArray) else pa.array(given)
    except (pa.ArrowException, OverflowError, TypeError) as error:
        raise rf.DataError.at(address, f"the labels are not a column ({error}). Give them all in one type.") from error
    if not len(column):
        raise rf.DataError.at(address, "the snapshot is empty. Give one that has labels.")
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    column = request.extension.prepare(column, address)
    if column.null_count:
        row = pc.index(column.is_null(), True).as_py()
        raise rf.DataError.at(address, f"row {row:,} of the snapshot has no label. Leave it out.")
    return as_labels(rf.RaggedField.packed(column, address, np.arange(len(column))))


def _matrix(vectors: Any, address: str) -> NDArray[Any]:
    remedy = "Give each label the same number of floats."
    if isinstance(vectors, pa.Array | pa.ChunkedArray) and isinstance(vectors.type, _LISTS) and len(vectors):
        sizes = pc.list_value_length(vectors).fill_null(0).to_numpy()
        for row in np.flatnonzero(sizes != sizes[0])[:1]:
            raise rf.DataError.at(
                address, f"the vector in row {row:,} has {sizes[row]} numbers, and the first {sizes[0]}. {remedy}"
            )
        vectors = np.asarray(pc.list_flatten(vectors)).reshape(len(sizes), sizes[0])
    try:
        matrix = np.asarray(vectors)
    except (RuntimeError, TypeError, ValueError) as error:
        raise rf.DataError.at(address, f"the vectors are not a matrix ({error}). {remedy}") from error
    if matrix.ndim != 2 or not matrix.size or matrix.dtype.kind not in "fiu":
        raise rf.DataError.at(address, f"the vectors have the shape {matrix.shape} and type {matrix.dtype}. {remedy}")
    return matrix

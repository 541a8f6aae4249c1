"""The tokens nearest to one, or to each."""

import difflib
import itertools
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from os import PathLike
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

import relflow as rf
from relflow_embed.errors import SinkError
from relflow_embed.query.cosines import Space, nearest, unit
from relflow_embed.query.descriptions import Descriptions, describe
from relflow_embed.sinks import output_kinds
from relflow_embed.sinks.snapshot import Source, replacing, target_of

Tokens = str | int | Iterable[str | int]

# What a spreadsheet would run, and the numbers that start alike.
FORMULA, NUMBER = r"^[-=+@\t\r]", r"^[-+][0-9.]+$"
ROWS = 2**17  # in a group of a Parquet file


def _rows(space: Space, tokens: Tokens) -> list[int]:
    names, rows = space.texts.to_pylist(), []
    for token in [tokens] if isinstance(tokens, str) or not isinstance(tokens, Iterable) else tokens:
        name = str(token) if str(token) in names else unicodedata.normalize("NFC", str(token))
        if name not in names:
            close = difflib.get_close_matches(name, names)
            hint = f"Did you mean one of {close}?" if close else f"Its tokens look like {space.ids[:3].to_pylist()}."
            raise rf.DataError(f"The snapshot has no token {token!r}; it may be below the minimum count. {hint}")
        rows.append(names.index(name))
    return rows


def _opened(
    snapshot: Source, top: int, names: Descriptions | None, columns: Sequence[str] | None
) -> tuple[Space, pa.Array | None]:
    if top < 1:
        raise rf.DataError(f"top is {top}. Ask for at least 1.")
    if columns and names is None:
        raise rf.DataError("--name-columns are those of the file in --names. Give that too.")
    space = Space.of(snapshot)
    return space, None if names is None else describe(space, names, columns)


def neighbors(
    snapshot: Source,
    token: Tokens,
    top: int = 10,
    *,
    minus: Tokens = (),
    names: Descriptions | None = None,
    name_columns: Sequence[str] | None = None,
) -> list[dict[str, Any]]:
    """The `top` other tokens by cosine similarity, nearest first. `snapshot` may be the manifest that wrote it.

    Several tokens are added and those of `minus` are subtracted, each at unit length. `names` is a mapping, a table,
    or a CSV or Parquet file, of tokens and descriptions; `name_columns` names those two where there are more.
    """
    space, described = _opened(snapshot, top, names, name_columns)
    added, taken, vectors = _rows(space, token), _rows(space, minus), space.vectors
    if not added and not taken:
        raise rf.DataError("No token is given. Name one or more, or write every token's neighbours with --all.")
    query = unit(vectors[added]).sum(axis=0) - unit(vectors[taken]).sum(axis=0)
    if len(added) + len(taken) > 1:
        if np.linalg.norm(query) < 1e-5:
            raise rf.DataError("The tokens cancel out, so nothing is nearest. Subtract others than you add.")
        query = unit(query)
    scores = vectors @ query / np.maximum(np.linalg.norm(vectors, axis=1), 1e-12)
    order = np.argsort(-scores, kind="stable")
    order = order[~np.isin(order, added + taken)][:top]
    found = {"token": space.ids.take(order), "similarity": scores[order]}
    return list(pa.table(found if described is None else found | {"name": described.take(order)}).to_pylist())


def _neighborhoods(space: Space, top: int, described: pa.Array | None) -> Iterator[pa.Table]:
    done, tables = 0, []
    for others, scores in nearest(unit(space.vectors), np.arange(len(space.ids))[:, None], top):
        rows, done = np.repeat(np.arange(done, done + len(others)), top), done + len(others)
        columns = {
            "token": space.ids.take(rows),
            "rank": np.tile(np.arange(1, top + 1), len(others)),
            "neighbor": space.ids.take(others.ravel()),
            "similarity": scores.ravel(),
        }
        if described is not None:
            columns |= {"name": described.take(rows), "neighbor_name": described.take(others.ravel())}
        tables.append(pa.table(columns))
        if sum(map(len, tables)) >= ROWS or done == len(space.ids):
            yield pa.concat_tables(tables)
            tables = []


def _without_formulas(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if column.type not in (pa.string(), pa.large_string()):
        return column
    runs = pc.and_not(pc.match_substring_regex(column, FORMULA), pc.match_substring_regex(column, NUMBER))
    return pc.if_else(runs, pc.utf8_replace_slice(column, 0, 0, "'"), column)


def write_neighbors(
    snapshot: Source,
    out: str | PathLike[str],
    top: int = 10,
    *,
    names: Descriptions | None = None,
    name_columns: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Write a row for each of every token's `top` neighbours, as Parquet or CSV. Only the vectors stay in memory."""
    target = target_of(out, snapshot, names)
    if (suffix := target.suffix.lower()) not in (".parquet", ".csv"):
        raise SinkError(f"{target} does not say which format to write. End it in .parquet or .csv.")
    output_kinds.check(target, output_kinds.NEIGHBORS)
    space, described = _opened(snapshot, top, names, name_columns)
    if (top := min(top, len(space.ids) - 1)) < 1:
        raise rf.DataError("The snapshot has only one token, which has no neighbours. Train on more.")
    tables = _neighborhoods(space, top, described)
    with replacing(target) as partial:
        first = next(tables)
        with (pyarrow.csv.CSVWriter if suffix == ".csv" else pq.ParquetWriter)(str(partial), first.schema) as writer:
            for table in itertools.chain([first], tables):
                columns = map(_without_formulas, table.columns) if suffix == ".csv" else table.columns
                writer.write_table(pa.table(list(columns), schema=table.schema))
    return {"path": str(target), "tokens": len(space.ids), "rows": len(space.ids) * top}

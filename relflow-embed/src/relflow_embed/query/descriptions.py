"""What tokens are called, from a table of tokens and descriptions."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

import relflow as rf
from relflow_embed.corpus.passages import as_tokens
from relflow_embed.corpus.tables import TableReader, is_table
from relflow_embed.query.cosines import Space

#: A CSV or Parquet file, a table, a data frame, a mapping or a pandas series.
Descriptions = Any


def _description_counts(reader: TableReader, columns: Sequence[str] | None) -> pa.Table:
    # The Parquet file of a filtered data frame brings its index along.
    wanted = columns or [name for name in reader.names if name.strip() and not name.startswith("__index_level_")]
    if len(wanted) != 2:
        raise rf.DataError(
            f"{reader.name} has the columns {reader.names!r:.600}. Say which hold the token and its description, "
            "as in --name-columns StockCode Description."
        )
    # A file of two columns may have no header. If it has, its first cell is no token.
    first = [[name] if reader.is_delimited and not columns else [] for name in wanted]
    parts = [
        pa.table([*(pa.array(each, pa.string()) for each in first), [0] * len(first[0])], ["token", "name", "rows"])
    ]
    for values in reader.read(wanted):
        token, name = (
            as_tokens(each, f"{reader.name}: the column {title!r}").cast(pa.string())
            for each, title in zip(values, wanted, strict=True)
        )
        rows = pa.table({"token": token, "name": name}).drop_null()
        counted = rows.group_by(["token", "name"]).aggregate([([], "count_all")])
        parts.append(counted.select(["token", "name", "count_all"]).rename_columns(parts[0].column_names))
    whole = pa.concat_tables(parts, promote_options="default")
    return whole.group_by(["token", "name"]).aggregate([("rows", "sum")])


def describe(space: Space, names: Descriptions, columns: Sequence[str] | None = None) -> pa.Array:
    """A description or null for each row of `space`. Of a token's several descriptions, the commonest is taken."""
    if isinstance(names, str | PathLike):
        names = Path(names)
    elif not is_table(names):
        if not hasattr(names, "items"):
            raise rf.DataError(f"names is a {type(names).__name__}. Give a path, a table or a mapping.")
        texts = [{"token": str(token), "name": name} for token, name in names.items() if isinstance(name, str)]
        names = pa.Table.from_pylist(texts, pa.schema({"token": pa.string(), "name": pa.string()}))
    reader = TableReader(names, columns or ())
    table = _description_counts(reader, columns).sort_by([("rows_sum", "descending"), ("name", "ascending")])
    tokens, texts = table["token"].combine_chunks(), table["name"].combine_chunks()
    if not columns and (space.rows(texts) >= 0).any() and not (space.rows(tokens) >= 0).any():
        tokens, texts = texts, tokens
    found = texts.take(pc.index_in(space.texts, tokens))
    if found.null_count == len(found):
        raise rf.DataError(
            f"{reader.name} describes tokens such as {tokens[:3].to_pylist()}, and the snapshot's look like "
            f"{space.ids[:3].to_pylist()}. Check its rows, and name the tokens' column first in --name-columns."
        )
    return found

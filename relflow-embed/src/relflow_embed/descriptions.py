"""What tokens are called, from a table of tokens and descriptions."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

import relflow as rf
from relflow_embed.cosines import Space
from relflow_embed.flat import Flat
from relflow_embed.passages import as_tokens

Descriptions = str | PathLike[str] | Mapping[Any, str]


def _counted(path: Path, columns: Sequence[str] | None) -> pa.Table:
    flat = Flat(path, columns or ())
    wanted = columns or [name for name in flat.names if name.strip()]
    if len(wanted) != 2:
        raise rf.DataError(
            f"{path} has the columns {flat.names!r:.600}. Say which hold the token and its description, "
            "as in --name-columns StockCode Description."
        )
    # A file of two columns may have no header. If it has, its first cell is no token.
    first = [[name] if flat.text and not columns else [] for name in wanted]
    parts = [
        pa.table([*(pa.array(each, pa.string()) for each in first), [0] * len(first[0])], ["token", "name", "rows"])
    ]
    for values in flat.read(wanted):
        token, name = (
            as_tokens(each, f"{path}: the column {title!r}").cast(pa.string())
            for each, title in zip(values, wanted, strict=True)
        )
        rows = pa.table({"token": token, "name": name}).drop_null()
        counted = rows.group_by(["token", "name"]).aggregate([([], "count_all")])
        parts.append(counted.select(["token", "name", "count_all"]).rename_columns(parts[0].column_names))
    whole = pa.concat_tables(parts, promote_options="default")
    return whole.group_by(["token", "name"]).aggregate([("rows", "sum")])


def describe(space: Space, names: Descriptions, columns: Sequence[str] | None = None) -> pa.Array:
    """A description or null for each row of `space`. Of a token's several descriptions, the commonest is taken."""
    if isinstance(names, Mapping):
        where, table = "names", pa.table({"token": list(map(str, names)), "name": list(map(str, names.values()))})
    else:
        where, table = str(names), _counted(Path(names), columns)
        table = table.sort_by([("rows_sum", "descending"), ("name", "ascending")])
    tokens = table["token"].combine_chunks().cast(pa.string())
    found = table["name"].combine_chunks().take(pc.index_in(space.texts, tokens))
    if found.null_count == len(found):
        raise rf.DataError(
            f"{where} describes tokens such as {tokens[:3].to_pylist()}, and the snapshot's look like "
            f"{space.ids[:3].to_pylist()}. Name the tokens' column first in --name-columns."
        )
    return found

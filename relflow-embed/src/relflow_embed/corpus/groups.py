"""The rows of a flat table as passages: one for each group, wherever its rows are."""

import logging
from collections.abc import Sequence
from functools import reduce
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import relflow as rf
from relflow_data.duckdb_connection import Connection
from relflow_data.text.columns import Column
from relflow_embed.corpus import tables
from relflow_embed.corpus.order import ranked
from relflow_embed.corpus.passages import BREAK, Chunks, Lexicon, as_tokens
from relflow_embed.corpus.tables import TableReader, bounded_duckdb

#: The names of the items' column, of the groups' and of the order's.
Columns = tuple[str, Sequence[str], Sequence[str]]


def _key(values: pa.Array, where: str) -> pa.Array:
    if pa.types.is_temporal(values.type) or pa.types.is_decimal(values.type) or pa.types.is_boolean(values.type):
        return values.cast(pa.string())
    return as_tokens(values, where).cast(pa.string())


def _sortable(values: pa.Array, where: str) -> pa.Array:
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if pa.types.is_floating(values.type):
        return pc.if_else(pc.is_nan(values), None, values.cast(pa.float64()))
    if pa.types.is_temporal(values.type):
        # As a count of its unit, which needs no time zones and keeps nanoseconds.
        return values.view(pa.int64() if values.type.bit_width == 64 else pa.int32())
    return values if pa.types.is_decimal(values.type) else as_tokens(values, where)


def _load(duck: Connection, table: TableReader, names: Columns, lexicon: Lexicon, scratch: Path | None) -> None:
    """Fill the table `lines`."""
    column, group, order_by = names
    rows, kept = 0, 0
    for tokens, *others in table.read([column, *group, *order_by], scratch):
        where = {name: f"{table.name}: the column {name!r}" for name in (column, *group, *order_by)}
        keys = [_key(values, where[name]) for name, values in zip(group, others, strict=False)]
        items = as_tokens(tokens, where[column])
        usable = reduce(pc.and_, (values.is_valid() for values in (items, *keys)))
        lines = rows + np.flatnonzero(usable.to_numpy(zero_copy_only=False))
        rows += len(items)
        if not len(lines):
            continue
        chunk = {"line": lines, "number": lexicon.encode(items.filter(usable), where[column])}
        chunk |= {f"g{at}": values.filter(usable) for at, values in enumerate(keys)}
        for at, (name, values) in enumerate(zip(order_by, others[len(group) :], strict=True)):
            chunk[f"o{at}"] = order = _sortable(values, where[name]).filter(usable)
            if order.null_count:
                line = int(lines[order.is_null().index(True).as_py()])
                raise rf.DataError(f"{table.place(line)}: has no {name!r} to order by. Fill it in, or remove the row.")
        duck.register("chunk", pa.table(chunk))
        duck.execute("INSERT INTO lines FROM chunk" if kept else "CREATE TABLE lines AS FROM chunk")
        kept += len(lines)
    needed = " or ".join(map(repr, (*group, column)))
    if not kept:
        raise rf.DataError(f"{table.name} has no rows, or all lack {needed}. Check that it is the right source.")
    if kept < rows:
        logging.getLogger("relflow.embed").warning(
            "%s: %s of %s rows have no %s, and are left out.", table.name, f"{rows - kept:,}", f"{rows:,}", needed
        )


def groups(table: TableReader, lexicon: Lexicon, names: Columns, scratch: Path | None) -> Chunks:
    """Groups come in the order of their first rows. Rows that `order_by` does not tell apart keep their order."""
    _, group, order_by = names
    with bounded_duckdb(scratch) as duck:
        _load(duck, table, names, lexicon, scratch)
        order, joins = [], ""
        for at, name in enumerate(order_by):
            if duck.execute(f"SELECT typeof(o{at}) FROM lines LIMIT 1").fetchall() != [("VARCHAR",)]:
                order.append(f"o{at}")
                continue
            column = Column(duck, name, f"SELECT o{at} AS v, line AS r FROM lines", table.place, table.dialect)
            joins += f" JOIN {ranked(column, alone=len(order_by) == 1)} r{at} ON o{at} = r{at}.v"
            order.append(f"r{at}.rank")
        keys = ", ".join(f"g{at}" for at in range(len(group)))
        query = (
            f"SELECT owner, number FROM lines JOIN (SELECT {keys}, min(line) AS owner FROM lines GROUP BY ALL) "
            f"USING ({keys}){joins} ORDER BY {', '.join(['owner', *order, 'line'])}"
        )
        last = None
        for batch in duck.sql(query).to_arrow_reader(tables.ROWS):
            owners = batch["owner"].to_numpy()
            starts = np.flatnonzero(np.diff(owners, prepend=owners[0] if last is None else last))
            last = owners[-1]
            yield np.insert(batch["number"].to_numpy(), starts, BREAK)
        yield np.array([BREAK], np.int32)

"""The rows of a flat table as passages: one for each group, wherever its rows are."""

import logging
from collections.abc import Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import relflow as rf
from relflow_embed.corpus import duckdb_connection
from relflow_embed.corpus import order as ordering
from relflow_embed.corpus.flat import Flat
from relflow_embed.corpus.passages import BREAK, Chunks, Lexicon, as_tokens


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


def _load(
    duck: Any, flat: Flat, names: tuple[str, Sequence[str], Sequence[str]], lexicon: Lexicon, scratch: Path | None
) -> None:
    """Fill the table `lines`. `names` are those of the items' column, of the groups' and of the order's."""
    column, group, order_by = names
    rows, kept = 0, 0
    types: list[pa.DataType] = []
    for tokens, *others in flat.read([column, *group, *order_by], scratch):
        where = {name: f"{flat.name}: the column {name!r}" for name in (column, *group, *order_by)}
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
                raise rf.DataError(f"{flat.place(line)}: has no {name!r} to order by. Fill it in, or remove the row.")
            if kept and values.type != types[at]:
                raise rf.DataError(f"{where[name]} holds {values.type}, after {types[at]}. Give all files one type.")
        types = [values.type for values in others[len(group) :]]
        duck.register("chunk", pa.table(chunk))
        duck.execute("INSERT INTO lines FROM chunk" if kept else "CREATE TABLE lines AS FROM chunk")
        kept += len(lines)
    needed = " or ".join(map(repr, (*group, column)))
    if not kept:
        raise rf.DataError(f"{flat.name} has no rows, or all lack {needed}. Check that it is the right source.")
    if kept < rows:
        logging.getLogger(__name__).warning(
            "%s: %s of %s rows have no %s, and are left out.", flat.name, f"{rows - kept:,}", f"{rows:,}", needed
        )


def groups(
    source: Any,
    lexicon: Lexicon,
    *,
    column: str,
    group: Sequence[str],
    order_by: Sequence[str] = (),
    date_format: str | None = None,
    scratch: Path | None = None,
) -> Chunks:
    """Groups come in the order of their first rows. Rows that `order_by` does not tell apart keep their order."""
    import duckdb

    flat = Flat(source, [column, *group, *order_by])
    with duckdb_connection.connected(scratch) as duck:
        _load(duck, flat, (column, group, order_by), lexicon, scratch)

        def refusal(at: int, value: str, problem: str) -> rf.DataError:
            [(line,)] = duck.execute(f"SELECT min(line) FROM lines WHERE o{at} = ?", [value]).fetchall()
            return rf.DataError(f"{flat.place(line)}: {value!r:.80} in {order_by[at]!r} {problem}")

        order, joins = [], ""
        for at in range(len(order_by)):
            if duck.execute(f"SELECT typeof(o{at}) FROM lines LIMIT 1").fetchall() != [("VARCHAR",)]:
                order.append(f"o{at}")
                continue
            try:
                ordering.rank(duck, f"o{at}", date_format, partial(refusal, at), alone=len(order_by) == 1)
            except duckdb.InvalidInputException as error:
                raise rf.DataError(f"{date_format!r} is no date format ({error}). Write, say, %d/%m/%Y.") from error
            order.append(f"o{at}_ranks.rank")
            joins += f" JOIN o{at}_ranks ON o{at} = o{at}_ranks.value"
        keys = ", ".join(f"g{at}" for at in range(len(group)))
        query = (
            f"SELECT owner, number FROM lines JOIN (SELECT {keys}, min(line) AS owner FROM lines GROUP BY ALL) "
            f"USING ({keys}){joins} ORDER BY {', '.join(['owner', *order, 'line'])}"
        )
        last = None
        for batch in duckdb_connection.batches(duck, query):
            owners = batch["owner"].to_numpy()
            starts = np.flatnonzero(np.diff(owners, prepend=owners[0] if last is None else last))
            last = owners[-1]
            yield np.insert(batch["number"].to_numpy(), starts, BREAK)
        yield np.array([BREAK], np.int32)

"""How well a token's neighbours foretell its partners in data that training did not see."""

from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import relflow as rf
from relflow_data import Dialect
from relflow_embed.corpus import tables
from relflow_embed.corpus.passages import BREAK, as_tokens
from relflow_embed.corpus.sources import Names, Source
from relflow_embed.query import baselines
from relflow_embed.query.cosines import Space, Vectors, nearest, unit

MAX_K = 1000  # neighbours of a token
LOOKUPS = 2**21  # at a time


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Questions, each a token that is asked about and the set of its right answers."""

    tokens: NDArray[np.int32]  # (questions,) rows of the snapshot
    sets: NDArray[np.int64]  # (questions,)
    weights: NDArray[np.float64]  # (questions,) that of each right answer; over all answers they sum to 1
    answers: NDArray[np.int64]  # set * 2**31 + row, sorted
    sizes: dict[str, int]

    def score(self, asked: NDArray[np.int32], lists: NDArray[np.int64]) -> dict[str, float]:
        """`lists` has the neighbours of each of the sorted rows `asked`."""
        hits, step = np.zeros(lists.shape[1]), max(1, LOOKUPS // lists.shape[1])
        for start in range(0, len(self.tokens), step):
            part = slice(start, start + step)
            keys = self.sets[part, None] * 2**31 + lists[np.searchsorted(asked, self.tokens[part])]  # (step, top)
            hits += self.weights[part] @ (self.answers.take(np.searchsorted(self.answers, keys), mode="clip") == keys)
        return {"hit_rate": float(hits.sum()), "reciprocal_rank": float(hits @ (1 / np.arange(1, len(hits) + 1)))}


def _nothing_known(name: str, tokens: pa.Array, space: Space) -> rf.DataError:
    return rf.DataError(
        f"{name} has no pair of two tokens that the snapshot knows. Its tokens look like {tokens[:3].to_pylist()}, "
        f"and the snapshot's like {space.ids[:3].to_pylist()}. Check the columns that you named."
    )


def _baskets(source: Source, space: Space) -> HeldOut:
    lexicon, chunks = source.read()
    numbers = np.concatenate([np.empty(0, np.int32), *chunks])
    tokens = lexicon.tokens()
    owners, rows = np.cumsum(numbers == BREAK)[numbers != BREAK], space.rows(tokens)
    found = rows[numbers[numbers != BREAK]]
    whole = np.bincount(owners)
    known = np.bincount(owners[found >= 0], minlength=len(whole))
    if not (scored := int((known > 1).sum())):
        raise _nothing_known(source.name, tokens, space)
    sizes = {
        "baskets": len(whole),
        "scored_baskets": scored,
        "items": len(rows),
        "unknown_items": int((rows < 0).sum()),
        "pairs": int(whole @ (whole - 1)),
        "unknown_pairs": int(whole @ (whole - 1) - known @ (known - 1)),
    }
    kept = (found >= 0) & (known[owners] > 1)
    owners, found = owners[kept], found[kept]
    weights = 1 / (known[owners] * (known[owners] - 1.0) * scored)
    return HeldOut(found, owners, weights, np.sort(owners * 2**31 + found), sizes)


def _listed(table: tables.TableReader, wanted: list[str]) -> Iterator[pa.Table]:
    """`wanted` names the columns of a pair's two tokens, and maybe that of its weight."""
    weight, done = wanted[2] if len(wanted) > 2 else None, 0
    for values in table.read(wanted):
        a, b = (as_tokens(values[at], f"{table.name}: the column {wanted[at]!r}").cast(pa.string()) for at in (0, 1))
        try:
            weights = values[2].cast(pa.float64(), safe=False) if weight else pa.array(np.ones(len(a)))
        except pa.ArrowException as error:
            raise rf.DataError(f"{table.name}: {weight!r} is no column of numbers ({error}). Correct it.") from error
        plain = weights.to_numpy(zero_copy_only=False)
        paired = np.asarray(a.is_valid()) & np.asarray(b.is_valid())
        if len(bad := np.flatnonzero(paired & ~(np.isfinite(plain) & (plain >= 0)))):
            raise rf.DataError(f"{table.place(done + int(bad[0]))}: {weight!r} is {plain[bad[0]]}. Give 0 or more.")
        done += len(a)
        yield pa.table({"a": a, "b": b, "weight": weights}).filter(paired)


def _pairs(reader: tables.TableReader, wanted: list[str], space: Space) -> HeldOut:
    parts, seen = [(np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0))], []
    for table in _listed(reader, wanted):
        parts.append((space.rows(table["a"]), space.rows(table["b"]), table["weight"].to_numpy()))
        seen += [table["a"].unique(), table["b"].unique()]
    tokens = pa.chunked_array(seen, pa.string()).unique()
    a, b, weights = map(np.concatenate, zip(*parts, strict=True))
    known = (a >= 0) & (b >= 0)
    if not (kept := known & (a != b) & (weights > 0)).any():
        raise _nothing_known(reader.name, tokens, space)
    sizes = {
        "items": len(tokens),
        "unknown_items": int((space.rows(tokens) < 0).sum()),
        "pairs": len(a),
        "unknown_pairs": int((~known).sum()),
    }
    sets = np.arange(kept.sum())
    return HeldOut(a[kept], sets, weights[kept] / weights[kept].sum(), sets * 2**31 + b[kept], sizes)


def _read_held_out(
    data: Any, dialect: Dialect, space: Space, column: Names, group: Names, partner: str | None, weight: str | None
) -> HeldOut:
    data = Path(data) if isinstance(data, str | PathLike) else data
    unnamed = isinstance(data, Path) and not (column or group or partner) and tables.is_parquet(data)
    if unnamed and set(baselines.PAIR_COLUMNS) <= set(tables.TableReader(data).names):
        column, partner, weight = *baselines.PAIR_COLUMNS[:2], weight or baselines.PAIR_COLUMNS[2]
    if not (partner or weight):
        return _baskets(Source.of(data, column=column, group=group, dialect=dialect, baskets=True), space)
    if group or not partner or not isinstance(column, str) or not (isinstance(data, Path) or tables.is_table(data)):
        raise rf.DataError("Pairs are a table with a --column, a --partner and maybe a --weight, but no --group.")
    wanted = [column, partner, *([weight] if weight else [])]
    return _pairs(tables.TableReader(data, wanted, dialect), wanted, space)


def evaluate(
    snapshot: Vectors,
    data: Any,
    *,
    column: Names = None,
    group: Names = None,
    partner: str | None = None,
    weight: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    k: int = 10,
    trained_on: str | PathLike[str] | None = None,
) -> dict[str, Any]:
    """The hit rate and the reciprocal rank at `k` of the vectors, of popularity and of the raw counts' cosine.

    `data` holds baskets, in any form that `make_pairs` takes. Each weighs the same, spread over its ordered pairs of
    distinct known items. With `partner`, each row is one pair instead. The baselines read the pairs and the counts in
    `trained_on`, by default the snapshot's folder and those of the runs that it updated.
    """
    if not 1 <= k <= MAX_K:
        raise rf.DataError(f"k is {k!r}. Give a number from 1 to {MAX_K:,}.")
    space = Space.of(snapshot)
    held = _read_held_out(data, Dialect(separator, encoding=encoding), space, column, group, partner, weight)
    asked, top = np.unique(held.tokens), min(k, len(space.ids) - 1)
    lists = np.vstack([rows for rows, _ in nearest(unit(space.vectors), asked[:, None], top)])
    scores = {"vectors": held.score(asked, lists)}
    others = baselines.neighbors(snapshot, None if trained_on is None else Path(trained_on), space, asked, top)
    scores |= {name: held.score(asked, lists) for name, lists in others.items()}
    return {"k": k, **held.sizes, "scores": scores}

"""Neighbours that need no training, from the counts that the vectors were trained on."""

import logging
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import relflow as rf
from relflow_embed import database
from relflow_embed.cosines import Space
from relflow_embed.flat import Flat

PAIRS, COUNTS = "pairs.parquet", "counts.parquet"
PAIR_COLUMNS = ("center_token_id", "context_token_id", "count")


def token_counts(folder: Path, space: Space) -> NDArray[np.float64]:
    counts = np.zeros(len(space.ids))
    for tokens, found in Flat(folder / COUNTS).read(["token_id", "count"]):
        rows = space.rows(tokens)
        np.add.at(counts, rows[rows >= 0], found.fill_null(0).to_numpy()[rows >= 0])
    if not counts.any():
        raise rf.DataError(f"{folder / COUNTS} has none of the snapshot's tokens. Name its folder with --trained-on.")
    if absent := int((counts == 0).sum()):
        logging.getLogger(__name__).warning(
            "The baselines know only the counts in %s, which lack %s of the snapshot's %s tokens. After an update, "
            "run `pairs` on all the data, and name its folder with --trained-on.",
            *(folder, f"{absent:,}", f"{len(counts):,}"),
        )
    return counts


def popular(counts: NDArray[np.float64], asked: NDArray[np.int32], top: int) -> NDArray[np.int64]:
    """For each row that is asked about, the `top` commonest others."""
    best = np.argsort(-counts, kind="stable")[: top + 1]
    passed = np.cumsum(best[:top] == asked[:, None], axis=1)  # (asked, top)
    return np.asarray(best[np.arange(top) + passed])


def cooccurring(
    folder: Path, space: Space, counts: NDArray[np.float64], asked: NDArray[np.int32], top: int
) -> NDArray[np.int64]:
    """For each of the sorted rows `asked`, the `top` by n_ab / sqrt(n_a n_b). Of equals, the commoner is first."""
    wanted = np.isin(np.arange(len(counts) + 1), asked)  # The last place is for -1.
    usable = np.append(counts > 0, False)
    with database.connected() as duck:
        # A token with few partners gets the popular ones after them, so that its list is full.
        filler = popular(counts, asked, top).ravel()
        duck.register("chunk", pa.table({"a": np.repeat(asked, top), "b": filler, "n": np.zeros(len(filler))}))
        duck.execute("CREATE TABLE met AS FROM chunk")
        for centers, contexts, found in Flat(folder / PAIRS).read(PAIR_COLUMNS):
            a, b = space.rows(centers), space.rows(contexts)
            kept = wanted[a] & usable[b] & (a != b)
            duck.register("chunk", pa.table({"a": a, "b": b, "n": found.fill_null(0)}).filter(kept))
            duck.execute("INSERT INTO met FROM chunk")
        duck.register("tokens", pa.table({"b": np.arange(len(counts)), "total": counts}))
        query = f"""
            SELECT b FROM (
                SELECT a, b, row_number() OVER (
                    PARTITION BY a ORDER BY CASE WHEN n > 0 THEN n * n / total ELSE 0 END DESC, total DESC, b
                ) AS place
                FROM (SELECT a, b, sum(n) AS n FROM met GROUP BY a, b) JOIN tokens USING (b)
            ) WHERE place <= {int(top)} ORDER BY a, place
        """
        return np.asarray(duck.execute(query).fetchnumpy()["b"], np.int64).reshape(len(asked), top)

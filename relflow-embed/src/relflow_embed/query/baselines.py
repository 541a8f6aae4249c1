"""Neighbours that need no training, from the counts that the vectors were trained on."""

import logging
from contextlib import suppress
from itertools import chain
from os import PathLike
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import relflow as rf
from relflow_embed.corpus.tables import TableReader, bounded_duckdb
from relflow_embed.errors import ManifestError
from relflow_embed.manifest import compile_manifest
from relflow_embed.manifest.generated import FILES
from relflow_embed.query.cosines import Space, Vectors
from relflow_embed.sinks import parquet
from relflow_embed.sinks.snapshot import Source, located

PAIRS, COUNTS, MANIFEST = FILES
PAIR_COLUMNS = ("center_token_id", "context_token_id", "count")
_LEFT_OUT = (
    "The baselines are left out, since they need the pairs of all the data that the vectors were trained on. "
    "Run `pairs` on that data, and name its folder with --trained-on."
)

logger = logging.getLogger("relflow.embed")


def training_folders(snapshot: Vectors) -> list[Path]:
    """The folders with the pairs and counts of a run and of each that it updated, or none if any of them is gone."""
    folders: list[Path] = []
    start = None if isinstance(snapshot, tuple) else snapshot
    while start is not None and (folder := _counts_folder(start)) and folder not in folders:
        folders.append(folder)
        if (start := _started_from(start, folder)) is None:
            return folders
        if not start.exists():
            break
    logger.warning(_LEFT_OUT)
    return []


def _counts_folder(snapshot: Source) -> Path | None:
    """The folder of the manifest or the snapshot, if the counts are there."""
    for path in (snapshot, getattr(located(snapshot), "path", None)):
        if isinstance(path, str | PathLike):
            folder = Path(path).parent.resolve()
            if (folder / PAIRS).exists() and (folder / COUNTS).exists():
                return folder
    return None


def _started_from(snapshot: Source, folder: Path) -> Path | None:
    output = located(snapshot)
    path = output if isinstance(output, Path) else output.path
    if path is not None and path.is_file() and (start := parquet.started_from(path)):
        return start
    # Qdrant and the snapshots of earlier releases record no start, but their manifest may.
    with suppress(ManifestError):
        return compile_manifest(folder / MANIFEST).start_from
    return None


def token_counts(folders: list[Path], space: Space) -> NDArray[np.float64]:
    counts = np.zeros(len(space.ids))
    for folder in folders:
        for tokens, found in TableReader(folder / COUNTS).read(["token_id", "count"]):
            rows = space.rows(tokens)
            np.add.at(counts, rows[rows >= 0], found.fill_null(0).to_numpy()[rows >= 0])
    return counts


def neighbors(
    snapshot: Vectors, trained_on: Path | None, space: Space, asked: NDArray[np.int32], top: int
) -> dict[str, NDArray[np.int64]]:
    """Each baseline's lists. Counts that the user did not name serve only if they are all that the vectors saw."""
    if not (folders := training_folders(snapshot) if trained_on is None else [trained_on]):
        return {}
    counts = token_counts(folders, space)
    if not counts.any():
        raise rf.DataError(
            f"{folders[0] / COUNTS} has none of the snapshot's tokens. Name its folder with --trained-on."
        )
    if absent := int((counts == 0).sum()):
        logger.warning(f"The counts in {folders[0]} lack {absent:,} of the snapshot's {len(counts):,} tokens.")
        if trained_on is None:
            logger.warning(_LEFT_OUT)
            return {}
    return {"cooccurrence": cooccurring(folders, space, counts, asked, top), "popularity": popular(counts, asked, top)}


def popular(counts: NDArray[np.float64], asked: NDArray[np.int32], top: int) -> NDArray[np.int64]:
    """For each row that is asked about, the `top` commonest others."""
    best = np.argsort(-counts, kind="stable")[: top + 1]
    passed = np.cumsum(best[:top] == asked[:, None], axis=1)  # (asked, top)
    return np.asarray(best[np.arange(top) + passed])


def cooccurring(
    folders: list[Path], space: Space, counts: NDArray[np.float64], asked: NDArray[np.int32], top: int
) -> NDArray[np.int64]:
    """For each of the sorted rows `asked`, the `top` by n_ab / sqrt(n_a n_b). Of equals, the commoner is first."""
    wanted = np.isin(np.arange(len(counts) + 1), asked)  # The last place is for -1.
    usable = np.append(counts > 0, False)
    with bounded_duckdb() as duck:
        # A token with few partners gets the popular ones after them, so that its list is full.
        filler = popular(counts, asked, top).ravel()
        duck.register("chunk", pa.table({"a": np.repeat(asked, top), "b": filler, "n": np.zeros(len(filler))}))
        duck.execute("CREATE TABLE met AS FROM chunk")
        for centers, contexts, found in chain.from_iterable(
            TableReader(each / PAIRS).read(PAIR_COLUMNS) for each in folders
        ):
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

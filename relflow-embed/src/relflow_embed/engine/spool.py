"""Filters and sums the pairs into temporary files, each a part of the whole that fits in memory."""

import math
from collections import Counter, deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import relflow as rf
from relflow_embed.engine.draws import deal, merge
from relflow_embed.engine.inputs import Chunk, Input
from relflow_embed.engine.vocabulary import Vocabulary
from relflow_embed.manifest.spec import EmbedTrainModeSpec

#: The rows of a pair's tokens, and its updates in an epoch.
RECORD = np.dtype([("centre", "<u4"), ("context", "<u4"), ("weight", "<f8")])

_ROWS_IN_A_PART = 2**20
_MAX_HEAVY_PAIRS = 2**15  # A pair is heavy if it has more than one in so many of the updates.
_MAX_THREADS = 4
_TOKENS_IN_A_BAND = 2**11  # At 128 dimensions they fill a megabyte, which a core keeps in its own cache.


@dataclass
class Band:
    """The pairs whose context's row leaves one remainder, divided by the number of bands.

    A pair with a large share of the weight is kept apart in `heavy`, since in one part it would come in a burst.
    """

    heavy: Path
    parts: dict[Path, float] = field(default_factory=dict)  # each with its weight
    heavy_weight: float = 0.0


@dataclass
class Spool:
    bands: list[Band]
    weight: float = 0.0
    count: float = 0.0  # what `weight` was before subsampling
    rows_read: int = 0
    rows_selected: int = 0
    rows_unknown: int = 0
    distinct: int = 0
    sources: Counter[str] = field(default_factory=Counter)  # the summed counts that each source brought

    @property
    def files(self) -> list[Path]:
        return [file for band in self.bands for file in (*band.parts, band.heavy)]


class _Filters:
    """Selects rows, and remembers what it met in order to explain an empty result."""

    def __init__(self, spec: EmbedTrainModeSpec, kind: str) -> None:
        self.wanted = {spec.pairs.group_column: (kind, "params.compute.embed_kinds")}
        if spec.pairs.policy_column and spec.pairs.policy_version is not None:
            self.wanted[spec.pairs.policy_column] = (
                spec.pairs.policy_version,
                "embed_train.train_pairs.policy_version",
            )
        self.met: dict[str, set[Any]] = {column: set() for column in self.wanted}
        self.passed: Counter[str] = Counter()

    def select(self, chunk: Chunk) -> NDArray[np.bool_]:
        selected = np.ones(len(chunk.rows), dtype=np.bool_)
        for column, (value, _) in self.wanted.items():
            names, codes = chunk.labels(column)
            if not self.passed[column] and len(self.met[column]) < 20:
                self.met[column].update(names[code] for code in np.unique(codes[selected])[:20])
            selected &= np.array([name == value for name in names]).take(codes)
            self.passed[column] += int(np.count_nonzero(selected))
        return selected

    def refuse_if_empty(self, path: Path) -> None:
        for column, (value, key) in self.wanted.items():
            if not self.passed[column]:
                raise rf.DataError(
                    f"No pair in {path} is left by the filter {column} = {value!r}. The values there are "
                    f"{sorted(self.met[column], key=str)}. Set {key} to one of them."
                )


def write(spec: EmbedTrainModeSpec, kind: str, vocabulary: Vocabulary, folder: Path) -> Spool:
    """The order of the rows changes nothing: a pair's part follows from its tokens, and parts are sorted."""
    pairs, filters = spec.pairs, _Filters(spec, kind)
    source = Input(pairs.path, pairs.columns)
    parts = math.ceil(source.rows / _ROWS_IN_A_PART)
    # An even number would crowd a band's rows into a few of the cache's sets.
    bands = max(0, min(parts, len(vocabulary) // _TOKENS_IN_A_BAND) - 1) | 1
    slices, band_of = round(parts / bands), np.arange(len(vocabulary), dtype=np.int32) % bands
    spool = Spool([Band(folder / f"heavy-{number}") for number in range(bands)])
    files = [folder / str(number) for number in range(bands * slices)]
    columns = [*filters.wanted, pairs.center_column, pairs.context_column, pairs.count_column, pairs.source_column]
    survival = vocabulary.survival(spec.compute.subsample)

    def partitioned(chunk: Chunk, selected: NDArray[np.bool_]) -> tuple[Any, ...]:
        counts, sources = chunk.counts(pairs.count_column), {}
        centres, contexts = (
            vocabulary.rows(chunk.tokens(name, needed=selected)) for name in (pairs.center_column, pairs.context_column)
        )
        kept = selected & (centres >= 0) & (contexts >= 0)
        counts = counts * kept
        if pairs.source_column:
            names, codes = chunk.labels(pairs.source_column)
            sums = np.bincount(codes, counts, len(names)).tolist()
            sources = {str(name): weight for name, weight in zip(names, sums, strict=True) if weight}
        records, ends = np.empty(len(counts), RECORD), np.zeros(len(files), np.int64)
        deal(centres, contexts, counts, survival, band_of, slices, ends, records)
        return int(np.count_nonzero(selected != kept)), float(counts.sum()), sources, records[: ends[-1]], ends[:-1]

    def append(
        unknown: int, count: float, sources: dict[str, float], records: NDArray[Any], ends: NDArray[Any]
    ) -> None:
        spool.rows_unknown += int(unknown)
        spool.count += count
        spool.sources.update(sources)
        spool.weight += float(records["weight"].sum())
        for file, part in zip(files, np.split(records, ends), strict=True):
            with file.open("ab") as appended:
                appended.write(part.data)

    threads = min(spec.runtime.workers, _MAX_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        waiting: deque[Future[Any]] = deque()
        for chunk in source.chunks([name for name in dict.fromkeys(columns) if name], threads=threads > 1):
            selected = filters.select(chunk)
            spool.rows_read += len(selected)
            spool.rows_selected += int(np.count_nonzero(selected))
            waiting.append(pool.submit(partitioned, chunk, selected))
            if len(waiting) >= threads:
                append(*waiting.popleft().result())
        for each in waiting:
            append(*each.result())
    filters.refuse_if_empty(pairs.path)
    if spool.rows_unknown == spool.rows_selected:
        raise rf.DataError(
            f"Each of the {spool.rows_selected:,} selected pairs names a token that is not in {spec.counts.path} with "
            f"the minimum count of {spec.compute.min_token_count:,}, as {vocabulary.ids[0].as_py()!r} is. "
            "Lower params.compute.embed_min_token_count, or check that both inputs use the same ids."
        )
    _sum_parts(spool, files, len(vocabulary), threads)
    return spool


def _sum_parts(spool: Spool, files: list[Path], tokens: int, threads: int) -> None:
    def sum_part(file: Path) -> tuple[int, float, NDArray[Any]]:
        records = np.empty(0, RECORD)
        # In pieces, since one pair may fill any number of rows.
        with file.open("rb") as spilled:
            while len(more := np.fromfile(spilled, RECORD, count=2 * _ROWS_IN_A_PART)):
                records = np.concatenate([records, more]) if len(records) else more
                records = records[: merge(records, np.empty_like(records), *np.zeros((2, tokens), np.uint32))]
        heavy = records["weight"] > spool.weight / _MAX_HEAVY_PAIRS
        light = records.take(np.flatnonzero(~heavy))
        light.tofile(file)
        return len(records), float(light["weight"].sum()), records[heavy]

    slices = len(files) // len(spool.bands)
    with ThreadPoolExecutor(threads) as pool:
        for number, (distinct, weight, heavy) in enumerate(pool.map(sum_part, files)):
            band = spool.bands[number // slices]
            with band.heavy.open("ab") as apart:
                apart.write(heavy.data)
            band.parts[files[number]] = weight
            band.heavy_weight += float(heavy["weight"].sum())
            spool.distinct += distinct

"""Filters and sums the pairs into temporary files, each a random part of the whole that fits in memory."""

import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import relflow as rf
from relflow_embed.engine.draws import deal, merge
from relflow_embed.engine.inputs import Chunk, Input
from relflow_embed.engine.vocabulary import Vocabulary
from relflow_embed.spec import EmbedTrainModeSpec

#: A key is a centre's row and a context's, side by side. A weight is the pair's updates in an epoch.
RECORD = np.dtype([("key", "<u8"), ("weight", "<f8")])

_ROWS_IN_A_PART = 2**20
_MOST_HEAVY = 2**15


@dataclass
class Spool:
    """A pair with a large share of the weight is kept apart in `heavy`, since in one part it would come in a burst."""

    heavy: Path
    parts: dict[Path, float] = field(default_factory=dict)  # each with its weight
    weight: float = 0.0
    heavy_weight: float = 0.0
    rows_read: int = 0
    rows_selected: int = 0
    rows_unknown: int = 0
    distinct: int = 0
    sources: Counter[str] = field(default_factory=Counter)  # the summed counts that each source brought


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
            selected &= np.array([name == value for name in names])[codes]
            self.passed[column] += int(selected.sum())
        return selected

    def refuse_if_empty(self, path: Path) -> None:
        for column, (value, key) in self.wanted.items():
            if not self.passed[column]:
                raise rf.DataError(
                    f"No pair in {path} is left by the filter {column} = {value!r}. The values there are "
                    f"{sorted(self.met[column], key=str)}. Set {key} to one of them."
                )


def write(spec: EmbedTrainModeSpec, kind: str, vocabulary: Vocabulary, folder: Path) -> Spool:
    """The order of the rows changes nothing: a pair's part follows from its hash, and parts are sorted."""
    pairs, filters, spool = spec.pairs, _Filters(spec, kind), Spool(folder / "heavy")
    source = Input(pairs.path, pairs.columns)
    files = [folder / str(number) for number in range(math.ceil(source.rows / _ROWS_IN_A_PART))]
    columns = [*filters.wanted, pairs.center_column, pairs.context_column, pairs.count_column, pairs.source_column]
    survival = vocabulary.survival(spec.compute.subsample)
    for chunk in source.chunks([name for name in dict.fromkeys(columns) if name], threads=spec.runtime.workers > 1):
        counts, selected = chunk.counts(pairs.count_column), filters.select(chunk)
        centres, contexts = (
            vocabulary.rows(chunk.tokens(name, needed=selected)) for name in (pairs.center_column, pairs.context_column)
        )
        kept = selected & (centres >= 0) & (contexts >= 0)
        spool.rows_read += len(counts)
        spool.rows_selected += int(selected.sum())
        spool.rows_unknown += int(selected.sum() - kept.sum())
        counts = counts * kept
        if pairs.source_column:
            names, codes = chunk.labels(pairs.source_column)
            sums = np.bincount(codes, counts, len(names)).tolist()
            spool.sources.update({str(name): weight for name, weight in zip(names, sums, strict=True) if weight})
        records = np.empty(len(counts), RECORD)
        ends = deal(centres, contexts, counts, survival, len(files), records["key"], records["weight"])
        spool.weight += float(records["weight"][: ends[-1]].sum())
        for file, part in zip(files, np.split(records[: ends[-1]], ends[:-1]), strict=True):
            with file.open("ab") as appended:
                appended.write(part.data)
    filters.refuse_if_empty(pairs.path)
    if spool.rows_unknown == spool.rows_selected:
        raise rf.DataError(
            f"Each of the {spool.rows_selected:,} selected pairs names a token that is not in {spec.counts.path} with "
            f"the minimum count of {spec.compute.min_token_count:,}, as {vocabulary.ids[0].as_py()!r} is. "
            "Lower params.compute.embed_min_token_count, or check that both inputs use the same ids."
        )
    _sum_parts(spool, files, spec.runtime.workers)
    return spool


def _sum_parts(spool: Spool, files: list[Path], workers: int) -> None:
    def settle(file: Path) -> tuple[int, float, NDArray[Any]]:
        records = np.empty(0, RECORD)
        # In pieces, since one pair may fill any number of rows.
        with file.open("rb") as spilled:
            while len(more := np.fromfile(spilled, RECORD, count=2 * _ROWS_IN_A_PART)):
                records = np.concatenate([records, more]) if len(records) else more
                records = records[: merge(records, np.empty_like(records))]
        heavy = records["weight"] > spool.weight / _MOST_HEAVY
        light = records.take(np.flatnonzero(~heavy))
        light.tofile(file)
        return len(records), float(light["weight"].sum()), records[heavy]

    with ThreadPoolExecutor(min(workers, 4)) as pool, spool.heavy.open("wb") as apart:
        for file, (distinct, weight, heavy) in zip(files, pool.map(settle, files), strict=True):
            apart.write(heavy.data)
            spool.parts[file] = weight
            spool.distinct += distinct
            spool.heavy_weight += float(heavy["weight"].sum())

"""The one training loop. A backend only carries out `train_one_group`."""

import logging
import math
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

import relflow as rf
from relflow_embed.engine import blocks, budget, spool
from relflow_embed.engine.backend import Backend, Block, TableLostError
from relflow_embed.engine.checkpoint import Checkpoint, Position
from relflow_embed.engine.sgns import Table, Tally, initial_table
from relflow_embed.engine.stats import EmbedTrainStats
from relflow_embed.engine.vocabulary import Vocabulary
from relflow_embed.engine.warm_start import Start
from relflow_embed.errors import ManifestError
from relflow_embed.manifest.spec import Compute, EmbedTrainModeSpec, Runtime

_RECENT_REPORTS = 8
_MIN_UPDATES_PER_TOKEN = 100
_DIVERGED = "Training diverged: the vectors are no longer finite."

logger = logging.getLogger("relflow.embed")


def material_groups(spec: EmbedTrainModeSpec) -> list[str]:
    groups = sorted(set(spec.compute.kinds) - set(spec.pairs.exclude))
    if not groups:
        raise ManifestError("params.compute.embed_kinds: no kind is left to train. Name one that is not excluded.")
    return groups


def _advice_on_divergence(spec: EmbedTrainModeSpec) -> str:
    rate = "embed_learning_rate" if spec.start_from is None else "embed_update_learning_rate"
    return f"Lower params.compute.{rate} or embed_negative_samples."


def _untrained_loss(compute: Compute) -> float:
    """The loss of a pair while every dot product is zero."""
    return math.log1p(math.exp(compute.score_offset)) + compute.negatives * math.log1p(math.exp(-compute.score_offset))


class _LiveMetrics:
    """Keeps the live metrics as reports of work come in."""

    def __init__(self, stats: EmbedTrainStats, planned: float, publish: Callable[[], None], remedy: str) -> None:
        self.stats, self.metrics, self.planned, self.publish = stats, stats.metrics, planned, publish
        self.remedy = remedy
        self.recent: deque[Tally] = deque(maxlen=_RECENT_REPORTS)

    def __call__(self, tally: Tally) -> None:
        if not math.isfinite(tally.loss + tally.positive + tally.negative):
            raise rf.TrainingError(f"{_DIVERGED} {self.remedy}")
        self.recent.append(tally)
        self.metrics["pairs_trained"] += tally.pairs
        self._update()
        self.publish()

    def go_to(self, position: Position) -> None:
        self.recent = deque(position.recent, _RECENT_REPORTS)
        self.metrics["pairs_trained"] = position.pairs
        self._update()

    def _update(self) -> None:
        self.metrics["progress"] = min(1.0, self.metrics["pairs_trained"] / self.planned)
        if (sums := sum(self.recent, Tally())).scored:
            self.metrics["loss"] = sums.loss / sums.scored
            self.metrics["positive_score"] = sums.positive / sums.scored
            self.metrics["negative_score"] = sums.negative / sums.scored
            self.metrics["score_margin"] = (sums.positive - sums.negative) / sums.scored


class _Stretch:
    """The blocks that a backend takes within some seconds. Another try starts with the same ones."""

    def __init__(self, first: Block, rest: Iterator[Block], seconds: float) -> None:
        self.taken, self.rest, self.seconds = [first], rest, seconds or math.inf

    def __iter__(self) -> Iterator[Block]:
        deadline = time.monotonic() + self.seconds
        yield from self.taken
        while time.monotonic() < deadline and (block := next(self.rest, None)) is not None:
            self.taken.append(block)
            yield block


def run_train_over_groups(
    spec: EmbedTrainModeSpec,
    backend: Backend,
    stats: EmbedTrainStats,
    publish: Callable[[], None],
    checkpoint: Checkpoint,
) -> tuple[Vocabulary, Table]:
    """Train each kind, fill in `stats`, and return the tokens with their `(tokens, dim)` vectors."""
    compute = spec.compute
    start = None if spec.start_from is None else Start.read(spec.start_from, compute.dim)
    vocabulary = Vocabulary.read(spec.counts, compute.min_token_count, None if start is None else start.tokens)
    stats.tokens_read, stats.token_counts, stats.new_tokens = vocabulary.tokens_read, vocabulary.counts, len(vocabulary)
    stats.metrics |= {"vocabulary_size": len(vocabulary), "vocabulary_coverage": vocabulary.coverage}
    table = initial_table(len(vocabulary), compute.dim, compute.seed)
    if start is not None:
        start.fill(table, vocabulary)
        stats.new_tokens -= len(start.ids)
        compute = replace(compute, learning_rate=compute.update_learning_rate)
    checkpoint.pin("embed_train.start_from", [] if start is None else [start.ids, start.vectors])
    checkpoint.pin("embed_train.vocab_counts", [vocabulary.ids, vocabulary.counts])
    checkpoint.restore(table)
    stats.resumed_pairs = checkpoint.position.pairs
    for kind in stats.kinds:
        with tempfile.TemporaryDirectory(prefix="relflow-embed-") as folder:
            pairs = spool.write(spec, kind, vocabulary, Path(folder))
            # The files of any kind but the last are gone before the last checkpoint.
            checkpoint.pin(f"embed_train.train_pairs ({kind})", pairs.files, now=kind != stats.kinds[-1])
            _record(pairs, stats)
            # A run that began before counts were ever scaled up goes on as it began.
            boost = (
                budget.boost(pairs, compute, len(vocabulary) if start is None else 0) if checkpoint.format > 1 else 1
            )
            stats.count_scale = budget.scale(pairs, compute, boost)
            planned = pairs.weight * compute.epochs * stats.count_scale
            logger.info(
                f"Training {len(vocabulary):,} tokens of {kind!r} on about {planned:,.0f} pairs ({backend.label})."
            )
            plan = blocks.plan(
                pairs, vocabulary.for_negatives(compute.min_token_count), compute, scale=stats.count_scale
            )
            meter = _LiveMetrics(stats, planned, publish, _advice_on_divergence(spec))
            table = _in_stretches(spec.runtime, backend, table, kind, plan, meter, checkpoint)
    if not np.isfinite(table).all():
        raise rf.TrainingError(f"{_DIVERGED} {_advice_on_divergence(spec)}")
    stats.metrics["progress"] = 1.0
    vectors = np.ascontiguousarray(table[:, : compute.dim])
    if start is not None:
        stats.start_cosine = start.compare(vectors, vocabulary)
    elif (each := stats.metrics["pairs_trained"] / len(vocabulary)) < _MIN_UPDATES_PER_TOKEN:
        logger.warning(
            f"A token was trained on {each:.1f} pairs on average, so the vectors are still mostly random. "
            "Raise params.compute.embed_min_token_updates or embed_epochs."
        )
    elif stats.metrics["loss"] > _untrained_loss(compute):
        logger.warning(f"The loss ended above that of untrained vectors. {_advice_on_divergence(spec)}")
    return vocabulary, vectors


def _in_stretches(
    runtime: Runtime,
    backend: Backend,
    table: Table,
    kind: str,
    plan: Iterable[Block],
    meter: _LiveMetrics,
    checkpoint: Checkpoint,
) -> Table:
    """Train the blocks that the checkpoint lacks. Between two stretches no work is in flight, so it is saved there."""
    rest = islice(plan, checkpoint.position.blocks.get(kind, 0), None)
    first = next(rest, None)
    meter.go_to(checkpoint.position)
    while first is not None:
        stretch, before = _Stretch(first, rest, runtime.checkpoint_seconds), checkpoint.position
        for left in range(runtime.ray_max_restarts, -1, -1):
            try:
                table = backend.train_one_group(table, stretch, meter)
                break
            except TableLostError:
                if not left:
                    raise
                logger.warning(f"A Ray actor died or failed. New ones go on from pair {before.pairs:,}.")
                meter.stats.restarts += 1
                meter.go_to(before)
        done = before.blocks | {kind: before.blocks.get(kind, 0) + len(stretch.taken)}
        checkpoint.position = Position(done, int(meter.metrics["pairs_trained"]), tuple(meter.recent))
        if (first := next(rest, None)) is not None:
            checkpoint.save(table)
    return table


def _record(pairs: spool.Spool, stats: EmbedTrainStats) -> None:
    stats.pair_rows_read = pairs.rows_read
    stats.pair_rows_selected += pairs.rows_selected
    stats.unknown_pairs += pairs.rows_unknown
    stats.distinct_pairs += pairs.distinct
    stats.pair_sources |= dict(sorted(pairs.sources.items()))
    stats.metrics["unknown_pair_rate"] = stats.unknown_pairs / stats.pair_rows_selected

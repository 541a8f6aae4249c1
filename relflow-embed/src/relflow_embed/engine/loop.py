"""The one training loop. A backend only carries out `train_one_group`."""

import logging
import math
import tempfile
from collections import deque
from collections.abc import Callable
from pathlib import Path

import numpy as np

import relflow as rf
from relflow_embed.backends.base import Backend
from relflow_embed.engine import blocks, spool
from relflow_embed.engine.sgns import Table, Tally, initial_table
from relflow_embed.engine.vocabulary import Vocabulary
from relflow_embed.errors import ManifestError
from relflow_embed.spec import EmbedTrainModeSpec
from relflow_embed.stats import EmbedTrainStats

MOST_UPDATES = 10**13
_RECENT_REPORTS = 8
_FEW_UPDATES = 100
_CALMER = "Lower params.compute.embed_learning_rate or embed_negative_samples."
_DIVERGED = f"Training diverged: the vectors are no longer finite. {_CALMER}"

logger = logging.getLogger("relflow.embed")


def material_groups(spec: EmbedTrainModeSpec) -> list[str]:
    groups = sorted(set(spec.compute.kinds) - set(spec.pairs.exclude))
    if not groups:
        raise ManifestError("params.compute.embed_kinds: no kind is left to train. Name one that is not excluded.")
    return groups


class _Meter:
    """Keeps the live metrics as reports of work come in."""

    def __init__(self, stats: EmbedTrainStats, planned: float, publish: Callable[[], None]) -> None:
        self.metrics, self.planned, self.publish = stats.metrics, planned, publish
        self.recent: deque[Tally] = deque(maxlen=_RECENT_REPORTS)

    def __call__(self, tally: Tally) -> None:
        if not math.isfinite(tally.loss + tally.positive + tally.negative):
            raise rf.TrainingError(_DIVERGED)
        self.recent.append(tally)
        self.metrics["pairs_trained"] += tally.pairs
        self.metrics["progress"] = min(1.0, self.metrics["pairs_trained"] / self.planned)
        if (sums := sum(self.recent, Tally())).scored:
            self.metrics["loss"] = sums.loss / sums.scored
            self.metrics["positive_score"] = sums.positive / sums.scored
            self.metrics["negative_score"] = sums.negative / sums.scored
            self.metrics["score_margin"] = (sums.positive - sums.negative) / sums.scored
        self.publish()


def run_train_over_groups(
    spec: EmbedTrainModeSpec, backend: Backend, stats: EmbedTrainStats, publish: Callable[[], None]
) -> tuple[Vocabulary, Table]:
    """Train each kind, fill in `stats`, and return the tokens with their `(tokens, dim)` vectors."""
    compute = spec.compute
    vocabulary = Vocabulary.read(spec.counts, compute.min_token_count)
    stats.tokens_read, stats.token_counts = vocabulary.tokens_read, vocabulary.counts
    stats.metrics |= {
        "vocabulary_size": len(vocabulary),
        "vocabulary_coverage": vocabulary.coverage,
        "pairs_trained": 0,
    }
    table = initial_table(len(vocabulary), compute.dim, compute.seed)
    for kind in stats.kinds:
        with tempfile.TemporaryDirectory(prefix="relflow-embed-") as folder:
            pairs = spool.write(spec, kind, vocabulary, Path(folder))
            planned = _record(pairs, stats)
            logger.info(
                f"Training {len(vocabulary):,} tokens of {kind!r} on about {planned:,.0f} pairs ({backend.label})."
            )
            table = backend.train_one_group(
                table, blocks.plan(pairs, vocabulary, compute), _Meter(stats, planned, publish)
            )
    if not np.isfinite(table).all():
        raise rf.TrainingError(_DIVERGED)
    stats.metrics["progress"] = 1.0
    if (each := stats.metrics["pairs_trained"] / len(vocabulary)) < _FEW_UPDATES:
        logger.warning(
            f"A token was trained on {each:.1f} pairs on average, so the vectors are still mostly random. "
            "For a small input, set params.compute.embed_subsample to 0 and raise embed_epochs."
        )
    elif stats.metrics["loss"] > (1 + compute.negatives) * math.log(2):
        logger.warning(f"The loss ended above that of untrained vectors. {_CALMER}")
    return vocabulary, np.ascontiguousarray(table[:, : compute.dim])


def _record(pairs: spool.Spool, stats: EmbedTrainStats) -> float:
    """Note what was read, and return how many updates it makes."""
    stats.pair_rows_read = pairs.rows_read
    stats.pair_rows_selected += pairs.rows_selected
    stats.unknown_pairs += pairs.rows_unknown
    stats.distinct_pairs += pairs.distinct
    stats.pair_sources |= dict(sorted(pairs.sources.items()))
    stats.metrics["unknown_pair_rate"] = stats.unknown_pairs / stats.pair_rows_selected
    planned = pairs.weight * stats.epochs
    if not 1 <= planned <= MOST_UPDATES:
        raise rf.DataError(
            f"After subsampling, the pairs' counts make {planned:.3g} updates, and a run takes from 1 to "
            f"{MOST_UPDATES:.0e}. Scale the counts, or change params.compute.embed_subsample or embed_epochs."
        )
    return planned

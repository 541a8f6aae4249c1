"""From a manifest to a snapshot."""

import os
import time
from collections.abc import Callable
from typing import Any

from relflow_embed.backends import backend_for
from relflow_embed.engine import staging
from relflow_embed.engine.checkpoint import Checkpoint
from relflow_embed.engine.loop import material_groups, run_train_over_groups
from relflow_embed.engine.stats import EmbedTrainStats
from relflow_embed.manifest import compile_manifest
from relflow_embed.manifest.spec import EmbedTrainModeSpec, QdrantOutput
from relflow_embed.sinks import check_sink, write_snapshot
from relflow_embed.telemetry import Telemetry, geometry


def run_embed_train(
    manifest: str | os.PathLike[str] | dict[str, Any] | EmbedTrainModeSpec,
    *,
    progress: Callable[[float], None] | None = None,
    resume: bool = False,
) -> dict[str, Any]:
    """Train and write the vectors that a manifest describes.

    `progress` is told the fraction that is done. With `resume`, the run goes on from its checkpoint.
    """
    if isinstance(manifest, EmbedTrainModeSpec):
        spec = manifest
    elif resume and isinstance(manifest, str | os.PathLike):
        spec = staging.to_resume(manifest)
    else:
        spec = compile_manifest(manifest)
    with staging.tidying(spec):
        return _run(spec, progress, resume)


def _run(spec: EmbedTrainModeSpec, progress: Callable[[float], None] | None, resume: bool) -> dict[str, Any]:
    start = time.perf_counter()
    backend, compute, runtime = backend_for(spec), spec.compute, spec.runtime
    stats = EmbedTrainStats(
        runtime.run_id, spec.step, backend.label, runtime.workers, compute.epochs, compute.dim, material_groups(spec)
    )
    check_sink(spec)
    checkpoint = Checkpoint(spec, resume)
    with Telemetry(spec) as telemetry:

        def publish() -> None:
            telemetry.observe(dict(stats.metrics))
            if progress is not None:
                progress(stats.metrics["progress"])

        with checkpoint:
            with backend:
                vocabulary, vectors = run_train_over_groups(spec, backend, stats, publish, checkpoint)
            with staging.publishing(spec.stage):
                stats.snapshot = write_snapshot(spec, vocabulary.ids, vectors)
        if not isinstance(spec.output, QdrantOutput):
            stats.metrics |= geometry(vectors, compute.seed)
        telemetry.finish(stats.metrics)
        stats.seconds = time.perf_counter() - start  # The exit may wait for a scrape, which is no work.
    stats.observations = telemetry.report
    return stats.as_public_dict()

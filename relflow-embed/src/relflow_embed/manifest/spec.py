"""A compiled manifest: everything that a run needs, checked, with defaults filled in and paths absolute.

Each setting is declared here alone, with its key in a manifest, its default and its limits.
"""

# `setting` returns a `dataclasses.field`, which ruff cannot see.
# ruff: noqa: RUF009

import uuid
from dataclasses import MISSING, dataclass, field
from datetime import UTC, datetime
from os import PathLike, fspath
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


Integer = Annotated[int, BeforeValidator(_no_boolean)]
Real = Annotated[float, BeforeValidator(_no_boolean), Field(allow_inf_nan=False)]
Name = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
Location = Annotated[Name, BeforeValidator(lambda value: fspath(value) if isinstance(value, PathLike) else value)]


def setting(key: str, default: Any, *, written: Any = None, **limits: Any) -> Any:
    """A field that a manifest sets with a dotted `key`. `written` is the type there, if it is not the field's own.

    `default` may be a function that makes it. `limits` are those of pydantic's `Field`.
    """
    metadata = {"key": key, "written": written, "limits": limits}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


def _new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{uuid.uuid4().hex[:8]}"


@dataclass(frozen=True)
class PairsInput:
    path: Path  # a file, a folder or a glob
    columns: dict[str, str]  # the declared type of each
    group_column: str = "kind"
    center_column: str = "center_token_id"
    context_column: str = "context_token_id"
    count_column: str = "count"
    exclude: tuple[str, ...] = ()
    source_column: str | None = None
    policy_column: str | None = None
    policy_version: str | None = None


@dataclass(frozen=True)
class CountsInput:
    path: Path
    columns: dict[str, str]
    token_column: str = "token_id"
    count_column: str = "count"


@dataclass(frozen=True)
class ParquetOutput:
    uniq: str
    path: Path


@dataclass(frozen=True)
class QdrantOutput:
    uniq: str
    collection: str
    path: Path | None = None
    url: str | None = field(default=None, repr=False)  # It may hold a password.
    api_key_env: str | None = None


@dataclass(frozen=True)
class ObservationOutput:
    dsn_env: str
    table: str


@dataclass(frozen=True)
class Compute:
    """The keys under `params.compute`."""

    kinds: tuple[str, ...] = setting("embed_kinds", MISSING, written=list[Name])
    dim: Integer = setting("embed_dim", 128, ge=1, le=4096)
    epochs: Integer = setting("embed_epochs", 5, ge=1, le=10_000)
    negatives: Integer = setting("embed_negative_samples", 5, ge=1, le=100)
    seed: Integer = setting("embed_seed", 0, ge=0, le=2**63 - 1)
    subsample: Real = setting("embed_subsample", 1e-4, ge=0, le=1)  # 0 turns it off
    # Held-out analogies: .081, against .061 at 0.025 and .044 at 0.05.
    learning_rate: Real = setting("embed_learning_rate", 0.012, gt=0, le=1)
    min_token_count: int = setting("embed_min_token_count", 5, written=Integer | None, ge=1, le=2**63 - 1)
    ray_max_inflight: Integer = setting("embed_ray_max_inflight", 4, ge=1, le=1024)
    # In place of `learning_rate`, when a run starts from a snapshot.
    update_learning_rate: Real = setting("embed_update_learning_rate", 0.002, gt=0, le=1)
    # None for a budget that follows from the distinct pairs.
    max_updates: int | None = setting("embed_max_updates", None, written=Real | None, ge=1, le=1e15)
    # Subtracted from every score. Held-out analogies: .081, against .066 at 3.
    score_offset: Real = setting("embed_score_offset", 2.0, ge=0, le=10)
    # Held-out analogies: .081, against .071 at 0.5.
    negative_power: Real = setting("embed_negative_power", 0.25, ge=-1, le=1)
    # In an epoch, on average. None for a number that follows from `subsample`.
    min_token_updates: Real | None = setting("embed_min_token_updates", None, ge=0, le=1e6)


@dataclass(frozen=True)
class Runtime:
    """The keys under `params.runtime`."""

    run_id: str = setting("run_id", _new_run_id, written=Annotated[Name, Field(max_length=200)] | None)
    backend: Literal["inprocess", "processes", "ray"] = setting("parallelism.backend", "inprocess")
    workers: Integer = setting("parallelism.workers", 1, ge=1, le=256)
    ray_address: Name | None = setting("ray.address", None)
    prometheus_host: Name = setting("prometheus.host", "127.0.0.1")
    prometheus_port: Integer | None = setting("prometheus.port", None, ge=1, le=65_535)
    pending_per_worker: Integer = setting("streaming.pending_per_worker", 2, ge=1, le=1024)
    observation_q_max: Integer = setting("streaming.observation_q_max", 32, ge=1, le=30_000)
    worker_metrics_q_max: Integer = setting("streaming.worker_metrics_q_max", 64, ge=1, le=30_000)
    checkpoint_seconds: Real = setting("checkpoint.seconds", 300.0, ge=0)  # 0 turns checkpoints off
    checkpoint_path: Path | None = setting("checkpoint.path", None, written=Location | None)  # None: beside the output
    ray_max_restarts: Integer = setting("ray.max_restarts", 3, ge=0, le=100)
    # None to wait only if something has scraped.
    prometheus_wait_seconds: Real | None = setting("prometheus.wait_seconds", None, ge=0, le=3600)


@dataclass(frozen=True)
class EmbedTrainModeSpec:
    """A checked manifest with its defaults filled in. `compile_manifest` makes one, and `run_embed_train` runs it."""

    step: str
    pairs: PairsInput
    counts: CountsInput
    output: ParquetOutput | QdrantOutput
    compute: Compute
    runtime: Runtime = field(default_factory=lambda: Runtime("run"))
    observations: ObservationOutput | None = None
    start_from: Path | None = None  # a Parquet snapshot, or the manifest that wrote one
    stage: Path | None = None  # where `fit` keeps its new counts until the vectors are written

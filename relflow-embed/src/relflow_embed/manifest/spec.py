"""A compiled manifest: everything that a run needs, checked, with defaults filled in and paths absolute."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal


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
    kinds: tuple[str, ...]
    dim: int = 128
    epochs: int = 5
    negatives: int = 5
    seed: int = 0
    subsample: float = 1e-4  # 0 turns it off
    learning_rate: float = 0.012  # Held-out analogies: .081, against .061 at 0.025 and .044 at 0.05
    min_token_count: int = 5
    ray_max_inflight: int = 4
    update_learning_rate: float = 0.002  # in place of `learning_rate`, when a run starts from a snapshot
    max_updates: int | None = None  # None for a budget that follows from the distinct pairs
    score_offset: float = 2.0  # taken from every score. Held-out analogies: .081, against .066 at 3
    negative_power: float = 0.25  # Held-out analogies: .081, against .071 at 0.5
    min_token_updates: float | None = None  # in an epoch, on average. None for a number that follows from `subsample`


@dataclass(frozen=True)
class Runtime:
    run_id: str
    backend: Literal["inprocess", "processes", "ray"] = "inprocess"
    workers: int = 1
    ray_address: str | None = None
    prometheus_host: str = "127.0.0.1"
    prometheus_port: int | None = None
    pending_per_worker: int = 2
    observation_q_max: int = 32
    worker_metrics_q_max: int = 64
    checkpoint_seconds: float = 300.0  # 0 turns checkpoints off
    checkpoint_path: Path | None = None  # None for beside the output
    ray_max_restarts: int = 3
    prometheus_wait_seconds: float | None = None  # None to wait only if something has scraped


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

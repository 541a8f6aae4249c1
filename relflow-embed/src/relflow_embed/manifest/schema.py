"""The keys of a manifest, with the type and the limits of each."""

import difflib
from collections.abc import Mapping
from os import PathLike, fspath
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from relflow_embed.errors import ManifestError, without_passwords
from relflow_embed.manifest.spec import Compute, Runtime


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


Integer = Annotated[int, BeforeValidator(_no_boolean)]
Real = Annotated[float, BeforeValidator(_no_boolean), Field(allow_inf_nan=False)]
Name = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
Location = Annotated[Name, BeforeValidator(lambda value: fspath(value) if isinstance(value, PathLike) else value)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, value: Any) -> Any:
        if value is None:  # a heading with nothing under it
            return {}
        for key in value if isinstance(value, Mapping) else ():
            if key not in cls.model_fields:
                close = difflib.get_close_matches(str(key), cls.model_fields, 1)
                fix = f"Did you mean {close[0]}?" if close else f"Remove it, or use: {', '.join(cls.model_fields)}."
                raise UnknownKeyError(key, fix)
        return value


class UnknownKeyError(ValueError):
    """Its arguments are the key and the fix."""


class Execution(Section):
    entry: Literal["relflow_embed:run_embed_train", "drtoller.framework.processing.embed_train.run:run_embed_train"]


class ComputeKeys(Section):
    embedding_method: Literal["sgns_v1"]
    embed_kinds: list[Name]
    embed_dim: Integer = Field(default=Compute.dim, ge=1, le=4096)
    embed_epochs: Integer = Field(default=Compute.epochs, ge=1, le=10_000)
    embed_negative_samples: Integer = Field(default=Compute.negatives, ge=1, le=100)
    embed_seed: Integer = Field(default=Compute.seed, ge=0, le=2**63 - 1)
    embed_subsample: Real = Field(default=Compute.subsample, ge=0, le=1)
    embed_learning_rate: Real = Field(default=Compute.learning_rate, gt=0, le=1)
    embed_min_token_count: Integer | None = Field(default=None, ge=1, le=2**63 - 1)
    min_token_count: Integer | None = Field(default=None, ge=1, le=2**63 - 1)
    embed_ray_max_inflight: Integer = Field(default=Compute.ray_max_inflight, ge=1, le=1024)
    embed_update_learning_rate: Real = Field(default=Compute.update_learning_rate, gt=0, le=1)
    embed_max_updates: Real | None = Field(default=None, ge=1, le=1e15)
    embed_min_token_updates: Real | None = Field(default=None, ge=0, le=1e6)
    embed_score_offset: Real = Field(default=Compute.score_offset, ge=0, le=10)
    embed_negative_power: Real = Field(default=Compute.negative_power, ge=-1, le=1)


class Parallelism(Section):
    backend: Literal["inprocess", "processes", "ray"] = "inprocess"
    workers: Integer = Field(default=Runtime.workers, ge=1, le=256)


class Ray(Section):
    address: Name | None = None
    max_restarts: Integer = Field(default=Runtime.ray_max_restarts, ge=0, le=100)


class Checkpoint(Section):
    seconds: Real = Field(default=Runtime.checkpoint_seconds, ge=0)
    path: Location | None = None


class Prometheus(Section):
    host: Name = Runtime.prometheus_host
    port: Integer | None = Field(default=None, ge=1, le=65_535)
    wait_seconds: Real | None = Field(default=None, ge=0, le=3600)


class Streaming(Section):
    pending_per_worker: Integer = Field(default=Runtime.pending_per_worker, ge=1, le=1024)
    observation_q_max: Integer = Field(default=Runtime.observation_q_max, ge=1, le=30_000)
    worker_metrics_q_max: Integer = Field(default=Runtime.worker_metrics_q_max, ge=1, le=30_000)


class RuntimeKeys(Section):
    run_id: Annotated[Name, Field(max_length=200)] | None = None
    parallelism: Parallelism = Parallelism()
    ray: Ray = Ray()
    prometheus: Prometheus = Prometheus()
    streaming: Streaming = Streaming()
    checkpoint: Checkpoint = Checkpoint()


class Params(Section):
    compute: ComputeKeys
    runtime: RuntimeKeys = RuntimeKeys()


class Input(Section):
    path: Location
    columns: dict[Name, Name]
    group_by: list[Name]
    sum_columns: list[Name]


class Output(Section):
    kind: Literal["vector_vocab", "observation"]
    backend: Literal["parquet", "qdrant", "postgres"]
    uniq: Name | None = None
    path: Location | None = None
    collection: Name | None = None
    url: Name | None = None
    api_key_env: Name | None = None
    dsn_env: Name | None = None
    table: Name | None = None

    @model_validator(mode="after")
    def _backend_suits_kind(self) -> Self:
        if (self.kind == "observation") != (self.backend == "postgres"):
            fix = "postgres" if self.kind == "observation" else "parquet or qdrant"
            raise ValueError(f"The backend {self.backend} cannot hold kind: {self.kind}. Set backend to {fix}")
        return self


class TrainPairs(Section):
    dataset: Name
    group_column: Name
    group_exclude_values: list[str] = []
    center_column: Name
    context_column: Name
    count_column: Name
    pair_source_column: Name | None = None
    policy_version_column: Name | None = None
    policy_version: Name | None = None


class VocabCounts(Section):
    dataset: Name
    token_column: Name
    count_column: Name


class EmbedTrain(Section):
    train_pairs: TrainPairs
    vocab_counts: VocabCounts
    observation_dataset: Name | None = None
    start_from: Location | None = None


class Manifest(Section):
    drtml: Literal[4, "4"]
    step: Name
    execution: Execution
    params: Params
    inputs: dict[Name, Input]
    outputs: dict[Name, Output]
    embed_train: EmbedTrain


def _explain(problem: Mapping[str, Any]) -> str:
    path = [str(key) for key in problem["loc"]]
    cause, value = problem.get("ctx", {}).get("error"), problem["input"]
    if isinstance(cause, UnknownKeyError):
        return f"{'.'.join([*path, str(cause.args[0])])}: is not a known key. {cause.args[1]}"
    if problem["type"] == "missing":
        return f"{'.'.join(path)}: is missing. Add it."
    message = {
        "model_type": "Input should be a mapping of keys",
        "dict_type": "Input should be a mapping of keys",
        "list_type": "Input should be a list, such as [a, b]",
    }.get(problem["type"], str(cause or problem["msg"]))
    shown = "empty" if value is None else without_passwords(repr(value))[:80]
    found = "" if isinstance(value, Mapping | list) else f"is {shown}. "
    return f"{'.'.join(path)}: {found}{message.replace('Input should', 'It must')}."


def validate(tree: Mapping[str, Any]) -> Manifest:
    try:
        return Manifest.model_validate(tree)
    except ValidationError as error:
        raise ManifestError("\n".join(_explain(problem) for problem in error.errors()[:20])) from None

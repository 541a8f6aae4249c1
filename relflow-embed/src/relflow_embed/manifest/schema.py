"""The keys of a manifest, with the type and the limits of each."""

import difflib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import MISSING, fields
from operator import attrgetter
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, GetPydanticSchema, ValidationError, create_model, model_validator

from relflow_embed.errors import ManifestError, without_credentials
from relflow_embed.manifest.spec import Compute, Location, Name, Runtime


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


def _keys(settings: type[Compute | Runtime]) -> dict[str, Any]:
    """The type and the limits of each dotted key. One that is left out is None, and then gets the field's default."""
    keys = {}
    for each in fields(settings):
        required = each.default is MISSING and each.default_factory is MISSING
        limits = Field(... if required else None, **each.metadata["limits"])
        keys[each.metadata["key"]] = (each.metadata["written"] or each.type, limits)
    return keys


def _section(name: str, keys: Mapping[str, Any]) -> Any:
    members, nested = {}, defaultdict[str, dict[str, Any]](dict)
    for key, definition in keys.items():
        heading, dot, rest = key.partition(".")
        if dot:
            nested[heading][rest] = definition
        else:
            members[key] = definition
    for heading, inner in nested.items():
        members[heading] = (section := _section(heading, inner), section())
    return create_model(name, __base__=Section, **members)


def given(settings: type[Compute | Runtime], section: Section) -> dict[str, Any]:
    """The values that a manifest's section gives, by the names of their fields."""
    values = {each.name: attrgetter(each.metadata["key"])(section) for each in fields(settings)}
    return {name: value for name, value in values.items() if value is not None}


_COMPUTE = {"embedding_method": (Literal["sgns_v1"], ...), **_keys(Compute)}
_COMPUTE["min_token_count"] = _COMPUTE["embed_min_token_count"]
_RUNTIME = _section("runtime", _keys(Runtime))
_PARAMS = _section("params", {"compute": (_section("compute", _COMPUTE), ...), "runtime": (_RUNTIME, _RUNTIME())})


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
    params: Annotated[Any, GetPydanticSchema(lambda _, handler: handler(_PARAMS))]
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
    shown = "empty" if value is None else without_credentials(repr(value))[:80]
    found = "" if isinstance(value, Mapping | list) else f"is {shown}. "
    return f"{'.'.join(path)}: {found}{message.replace('Input should', 'It must')}."


def validate(tree: Mapping[str, Any]) -> Manifest:
    try:
        return Manifest.model_validate(tree)
    except ValidationError as error:
        raise ManifestError("\n".join(_explain(problem) for problem in error.errors()[:20])) from None

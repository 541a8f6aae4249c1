"""The rules that tie a manifest's keys together."""

import fnmatch
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from relflow_data.locations import local_only
from relflow_embed.errors import ManifestError
from relflow_embed.manifest import schema, spec

# For each backend, the keys that it needs and those that it may have.
OUTPUT_KEYS = {
    "parquet": (("uniq", "path"), ()),
    "qdrant": (("uniq", "collection"), ("path", "url", "api_key_env")),
    "postgres": (("dsn_env", "table"), ()),
}
EXAMPLES = {"integer": "int64", "text": "string", "real": "float64"}
ID, NUMBER = ("integer", "text"), ("integer", "real")
ROLES = {
    "group_column": ID,
    "center_column": ID,
    "context_column": ID,
    "token_column": ID,
    "pair_source_column": ID,
    "policy_version_column": ID,
    "count_column": NUMBER,
}


def _require(holds: object, key: str, message: str) -> None:
    if not holds:
        raise ManifestError(f"{key}: {message}")


def type_family(datatype: pa.DataType) -> str:
    """A file's column may have any type of the family that the manifest declares."""
    datatype = datatype.value_type if pa.types.is_dictionary(datatype) else datatype
    if datatype in (pa.string(), pa.large_string(), pa.string_view()):
        return "text"
    return "integer" if pa.types.is_integer(datatype) else "real" if pa.types.is_floating(datatype) else str(datatype)


def _family(alias: str, key: str) -> str:
    try:
        return type_family(pa.type_for_alias(alias))
    except ValueError:
        raise ManifestError(f"{key}: {alias!r} is not an Arrow type. Use, say, string, int64 or float64.") from None


def _input(manifest: schema.Manifest, section: str) -> schema.Input:
    use = getattr(manifest.embed_train, section)
    at, there = f"embed_train.{section}", f"inputs.{use.dataset}"
    known = list(manifest.inputs)
    _require(use.dataset in known, f"{at}.dataset", f"there is no {there}. Declare it, or name one of {known}.")
    table = manifest.inputs[use.dataset]
    families = {name: _family(alias, f"{there}.columns.{name}") for name, alias in table.columns.items()}
    for key in ("group_by", "sum_columns"):
        names = getattr(table, key)
        for name in names:
            _require(name in families, f"{there}.{key}", f"{name!r} is not declared. Add it to {there}.columns.")
            _require(names.count(name) == 1, f"{there}.{key}", f"{name!r} is repeated. Keep one.")
    taken: dict[str, str] = {}
    for role, allowed in ROLES.items():
        if (name := getattr(use, role, None)) is None:
            continue
        _require(name in families, f"{at}.{role}", f"{name!r} is not declared. Add it to {there}.columns.")
        _require(name not in taken, f"{at}.{role}", f"{name!r} is already the {taken.get(name)}. Name another column.")
        taken[name] = role
        types = " or ".join(EXAMPLES[family] for family in allowed)
        _require(
            families[name] in allowed,
            f"{there}.columns.{name}",
            f"the {role} cannot be {table.columns[name]}. Use a type such as {types}.",
        )
        if role != "count_column":
            _require(name in table.group_by, f"{there}.group_by", f"lacks {name!r}, the {role}. Add it.")
    count = use.count_column
    _require(count not in table.group_by, f"{there}.group_by", f"has {count!r}, which is summed. Remove it.")
    _require(table.sum_columns == [count], f"{there}.sum_columns", f"must be the count_column. Write [{count}].")
    return table


def _inputs(manifest: schema.Manifest, base: Path) -> tuple[spec.PairsInput, spec.CountsInput]:
    use, vocab = manifest.embed_train.train_pairs, manifest.embed_train.vocab_counts
    pairs, counts = _input(manifest, "train_pairs"), _input(manifest, "vocab_counts")
    for name in manifest.inputs:
        _require(name in (use.dataset, vocab.dataset), f"inputs.{name}", "embed_train does not use it. Remove it.")
    token = counts.columns[vocab.token_column]
    for name in (use.center_column, use.context_column):
        key = f"inputs.{use.dataset}.columns.{name}"
        _require(
            _family(pairs.columns[name], key) == _family(token, key),
            key,
            f"is {pairs.columns[name]}, but inputs.{vocab.dataset}.columns.{vocab.token_column} is {token}. "
            "Make all ids integers, or all strings.",
        )
    absent = "policy_version" if use.policy_version is None else "policy_version_column"
    _require(
        (use.policy_version is None) == (use.policy_version_column is None),
        f"embed_train.train_pairs.{absent}",
        "is missing. Give both policy_version and policy_version_column, or neither.",
    )
    return (
        spec.PairsInput(
            path=_path(base, pairs.path),
            columns=pairs.columns,
            group_column=use.group_column,
            center_column=use.center_column,
            context_column=use.context_column,
            count_column=use.count_column,
            exclude=tuple(use.group_exclude_values),
            source_column=use.pair_source_column,
            policy_column=use.policy_version_column,
            policy_version=use.policy_version,
        ),
        spec.CountsInput(_path(base, counts.path), counts.columns, vocab.token_column, vocab.count_column),
    )


def _path(base: Path, text: str) -> Path:
    return base / (Path(text).expanduser() if text.startswith("~/") else local_only(text, "a manifest's files"))


def _covers(source: Path, target: Path) -> bool:
    """Whether `target` is, or once written would be, a part of the input `source`."""
    source, target = Path(os.path.realpath(source)), Path(os.path.realpath(target))
    if target.is_relative_to(source):
        return True
    if source.exists():
        return False
    if "**" in source.parts:
        return fnmatch.fnmatchcase(str(target), str(source).replace("**" + os.sep, "*"))
    return any(len(path.parts) == len(source.parts) and path.match(str(source)) for path in (target, *target.parents))


def _output_keys(name: str, output: schema.Output) -> None:
    needed, allowed = OUTPUT_KEYS[output.backend]
    given = output.model_dump(exclude_none=True, exclude={"kind", "backend"})
    for key in needed:
        _require(key in given, f"outputs.{name}.{key}", f"is missing, and backend: {output.backend} needs it. Add it.")
    for key, value in given.items():
        at = f"outputs.{name}.{key}"
        _require(key in needed + allowed, at, f"means nothing to backend: {output.backend}. Remove it.")
        if key.endswith("_env"):  # The value is not quoted: it may be the secret itself.
            _require(
                re.fullmatch(r"[A-Za-z_]\w*", value),
                at,
                "is not the name of an environment variable. Put the secret in one, and write its name here.",
            )


def _vectors(manifest: schema.Manifest, base: Path, file: Path | None) -> spec.ParquetOutput | spec.QdrantOutput:
    names = [name for name, output in manifest.outputs.items() if output.kind == "vector_vocab"]
    _require(len(names) == 1, "outputs", f"{len(names)} have kind: vector_vocab {names}. Declare exactly one.")
    output, at = manifest.outputs[names[0]], f"outputs.{names[0]}"
    _output_keys(names[0], output)
    uniq = str(output.uniq)
    _require(uniq not in ("run_id", "vector"), f"{at}.uniq", f"a snapshot has its own {uniq!r}. Use, say, token_id.")
    path = None if output.path is None else _path(base, output.path)
    if path is not None:
        _require(not (file and _covers(file, path)), f"{at}.path", "would overwrite the manifest. Choose another.")
        for name, table in manifest.inputs.items():
            _require(
                not _covers(_path(base, table.path), path),
                f"{at}.path",
                f"would overwrite, or be read as part of, inputs.{name}.path. Choose a path outside it.",
            )
        if output.backend == "parquet":
            _require(not path.is_dir(), f"{at}.path", "is a folder. Name a file, such as vectors.parquet.")
            return spec.ParquetOutput(uniq, path)
    _require((path is None) != (output.url is None), at, "needs one of path (embedded) and url. Give exactly one.")
    _require(output.url or not output.api_key_env, f"{at}.api_key_env", "goes only with url. Remove it.")
    _require(
        output.url is None or re.match(r"https?://.", output.url), f"{at}.url", "must start with http:// or https://."
    )
    _require(
        re.fullmatch(r"\w[\w.-]{0,127}", str(output.collection)),
        f"{at}.collection",
        "is not a usable name. Use up to 128 letters, digits, dots, dashes and underscores.",
    )
    return spec.QdrantOutput(uniq, str(output.collection), path, output.url, output.api_key_env)


def _observations(manifest: schema.Manifest) -> spec.ObservationOutput | None:
    chosen, key = manifest.embed_train.observation_dataset, "embed_train.observation_dataset"
    names = [name for name, output in manifest.outputs.items() if output.kind == "observation"]
    _require(
        chosen is None or chosen in names,
        key,
        f"{chosen!r} is not an output with kind: observation and backend: postgres. Declare one, or remove this key.",
    )
    for name in names:
        _require(name == chosen, f"outputs.{name}", f"nothing writes to it. Name it in {key}, or remove it.")
    if chosen is None:
        return None
    output = manifest.outputs[chosen]
    _output_keys(chosen, output)
    table = str(output.table)
    _require(len(table.encode()) <= 63, f"outputs.{chosen}.table", "PostgreSQL cuts names at 63 bytes. Shorten it.")
    return spec.ObservationOutput(str(output.dsn_env), table)


def _compute(manifest: schema.Manifest) -> spec.Compute:
    keys, excluded = manifest.params.compute, manifest.embed_train.train_pairs.group_exclude_values
    kinds = tuple(sorted(set(keys.embed_kinds) - set(excluded)))
    _require(
        len(kinds) == 1,
        "params.compute.embed_kinds",
        f"includes {len(kinds)} kinds {list(kinds)} after embed_train.train_pairs.group_exclude_values {excluded}. "
        "List exactly one kind that is not excluded; train others in their own runs.",
    )
    minimums = {keys.embed_min_token_count, keys.min_token_count} - {None}
    _require(len(minimums) < 2, "params.compute.min_token_count", "contradicts embed_min_token_count. Keep one.")
    settings = schema.given(spec.Compute, keys)
    settings["kinds"] = kinds
    if minimums:
        settings["min_token_count"] = minimums.pop()
    if "max_updates" in settings:  # It may be written as 1e9.
        settings["max_updates"] = int(settings["max_updates"])
    return spec.Compute(**settings)


def _checkpoint(manifest: schema.Manifest, base: Path, file: Path | None) -> Path | None:
    """The path that is given. A server has no folder, so its checkpoint goes in the manifest's."""
    given, outputs = manifest.params.runtime.checkpoint.path, manifest.outputs.values()
    if given is None:
        return next((base / f"{output.collection}.checkpoint" for output in outputs if output.url), None)
    path, key = _path(base, given), "params.runtime.checkpoint.path"
    _require(not path.is_dir(), key, "is a folder. Name a file, such as vectors.checkpoint.")
    named = [manifest.embed_train.start_from, *(each.path for each in manifest.inputs.values())]
    named += [each.path for each in outputs]
    for other in filter(None, (file, *(_path(base, text) for text in named if text))):
        _require(not _covers(other, path), key, f"would overwrite, or be a part of, {other}. Choose another.")
    return path


def _runtime(keys: Any, checkpoint: Path | None) -> spec.Runtime:
    runtime = replace(spec.Runtime(**schema.given(spec.Runtime, keys)), checkpoint_path=checkpoint)
    _require(
        runtime.backend != "inprocess" or runtime.workers == 1,
        "params.runtime.parallelism.workers",
        "inprocess has one worker. Set it to 1, or set backend to processes or ray.",
    )
    _require(
        runtime.prometheus_port or not keys.prometheus.model_fields_set - {"port"},
        "params.runtime.prometheus.port",
        "is missing, so nothing would be served on the host. Add it.",
    )
    return runtime


def build(manifest: schema.Manifest, file: Path | None) -> spec.EmbedTrainModeSpec:
    base = Path.cwd() if file is None else file.parent
    pairs, counts = _inputs(manifest, base)
    start = manifest.embed_train.start_from
    return spec.EmbedTrainModeSpec(
        step=manifest.step,
        pairs=pairs,
        counts=counts,
        output=_vectors(manifest, base, file),
        compute=_compute(manifest),
        runtime=_runtime(manifest.params.runtime, _checkpoint(manifest, base, file)),
        observations=_observations(manifest),
        start_from=None if start is None else _path(base, start),
    )

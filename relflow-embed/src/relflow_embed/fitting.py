"""From data to vectors in one call."""

import json
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

import relflow as rf
from relflow_embed.cosines import Space
from relflow_embed.manifest import compile_manifest, document
from relflow_embed.manifest.generated import manifest_text
from relflow_embed.pairs import make_pairs
from relflow_embed.run import run_embed_train
from relflow_embed.spec import EmbedTrainModeSpec


def prepare(
    source: Any,
    out_dir: str | PathLike[str],
    *,
    dim: int | None = None,
    epochs: int | None = None,
    start_from: str | PathLike[str] | None = None,
    overrides: Sequence[str] | None = None,
    **counting: Any,
) -> EmbedTrainModeSpec:
    """Count the pairs, and put the settings into their manifest, so that `train` repeats or resumes the run."""
    if start_from is not None:
        old = Space.of(start_from)
        start_from, found = str(Path(start_from).absolute()), old.vectors.shape[1]
        if dim not in (None, found):
            raise rf.DataError(f"The vectors of {start_from} have {found} dimensions, not {dim}. Leave out dim.")
        dim = found
        # A CSV's tokens are text, whatever those of the first run were.
        counting.setdefault("id_type", old.ids.type)
    # JSON's quoting is also YAML's.
    start = None if start_from is None else json.dumps(start_from, ensure_ascii=False)
    given = {"compute.embed_dim": dim, "compute.embed_epochs": epochs, "embed_train.start_from": start}
    settings = [f"{key}={value}" for key, value in given.items() if value is not None]
    settings += overrides or ()
    # A wrong setting is refused before the counting, which may be long.
    compile_manifest(yaml.safe_load(manifest_text("word", "string", 1, 0, baskets=False)), settings)
    manifest = Path(make_pairs(source, out_dir, **counting)["manifest"])
    if settings:
        text = manifest.read_text(encoding="utf-8")
        tree = yaml.safe_load(text)
        for setting in settings:
            tree = document.overridden(tree, setting)
        with rf.replacing(manifest, rf.DataError) as partial:
            partial.write_text(text[: text.index("drtml:")] + yaml.safe_dump(tree, sort_keys=False), encoding="utf-8")
    return compile_manifest(manifest)


def fit(
    source: Any,
    out_dir: str | PathLike[str],
    *,
    dim: int | None = None,
    epochs: int | None = None,
    start_from: str | PathLike[str] | None = None,
    overrides: Sequence[str] = (),
    progress: Callable[[float], None] | None = None,
    **counting: Any,
) -> dict[str, Any]:
    """Count pairs in `source`, train on them, and return the result of `run_embed_train`.

    `source` and `counting` are as for `make_pairs`. `start_from` is a snapshot to update, and sets `dim`. Each of
    `overrides` is `dotted.key=value`, for any other key of the manifest.
    """
    spec = prepare(source, out_dir, dim=dim, epochs=epochs, start_from=start_from, overrides=overrides, **counting)
    return run_embed_train(spec, progress=progress)

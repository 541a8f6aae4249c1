"""`fit`: from data to vectors in one call."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

import relflow as rf
from relflow_data.locations import local_only
from relflow_embed.corpus.pairs import check_folder, make_pairs
from relflow_embed.engine import staging
from relflow_embed.manifest import compile_manifest, compile_tree, document
from relflow_embed.manifest.generated import FILES, manifest_text
from relflow_embed.manifest.spec import EmbedTrainModeSpec
from relflow_embed.query.cosines import Space
from relflow_embed.run import run_embed_train
from relflow_embed.sinks import check_sink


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
        found = old.vectors.shape[1]
        if dim not in (None, found):
            raise rf.DataError(f"The vectors of {start_from} have {found} dimensions, not {dim}. Leave out dim.")
        dim = found
        # A CSV's tokens are text, whatever those of the first run were.
        counting.setdefault("id_type", old.ids.type)
    given = {"compute.embed_dim": dim, "compute.embed_epochs": epochs}
    settings = [f"{key}={value}" for key, value in given.items() if value is not None]
    if start_from is not None:
        settings.append(document.start_override(start_from))
    settings += overrides or ()
    # A wrong setting, or a file in the way, is refused before the counting, which may be long.
    out = local_only(out_dir, "the folder of the pairs").absolute()
    check_folder(out, source)
    check_sink(
        compile_tree(yaml.safe_load(manifest_text("word", "string", 1, 0, baskets=False)), settings, out / FILES[2])
    )
    # An earlier run's files stay as they are until the new vectors are there too.
    staged = (out / FILES[2]).exists() or (out / "vectors.parquet").exists()
    try:
        manifest = Path(make_pairs(source, out / staging.STAGE if staged else out, **counting)["manifest"])
    except BaseException:
        with suppress(OSError):
            (out / staging.STAGE).rmdir()
        raise
    if settings:
        text = manifest.read_text(encoding="utf-8")
        tree = yaml.safe_load(text)
        for setting in settings:
            tree = document.overridden(tree, setting)
        with rf.replacing(manifest, rf.DataError) as partial:
            partial.write_text(text[: text.index("drtml:")] + yaml.safe_dump(tree, sort_keys=False), encoding="utf-8")
    return staging.staged_spec(manifest.parent) if staged else compile_manifest(manifest)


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

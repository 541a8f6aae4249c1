"""A `fit` into a folder that holds an earlier run. Its counts wait in a subfolder until its vectors are written."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path

import relflow as rf
from relflow_embed.engine.checkpoint import is_staged
from relflow_embed.errors import SinkError
from relflow_embed.manifest import compile_manifest, compile_tree, document
from relflow_embed.manifest.generated import FILES
from relflow_embed.manifest.spec import EmbedTrainModeSpec

STAGE = ".unfinished-fit"


def staged_spec(stage: Path, overrides: Sequence[str] = ()) -> EmbedTrainModeSpec:
    """The waiting manifest as it will read in its final folder, but with the pairs and counts that wait beside it."""
    spec = compile_tree(document.read(stage / FILES[2]), overrides, stage.parent / FILES[2])
    waiting = {stage.parent / name: stage / name for name in FILES}
    return replace(
        spec,
        pairs=replace(spec.pairs, path=waiting.get(spec.pairs.path, spec.pairs.path)),
        counts=replace(spec.counts, path=waiting.get(spec.counts.path, spec.counts.path)),
        stage=stage,
    )


def to_resume(manifest: str | PathLike[str], overrides: Sequence[str] = ()) -> EmbedTrainModeSpec:
    """The run that stopped in a manifest's folder: a waiting `fit` if the checkpoint is its own, or the manifest."""
    stage = Path(manifest).absolute().parent / STAGE
    if (stage / Path(manifest).name).is_file() and is_staged(spec := staged_spec(stage, overrides)):
        return spec
    return compile_manifest(manifest, overrides)


@contextmanager
def tidying(spec: EmbedTrainModeSpec) -> Iterator[None]:
    """However the run inside ends, keep its waiting files only if a checkpoint needs them."""
    try:
        yield
    finally:
        if spec.stage is not None and not is_staged(spec):
            shutil.rmtree(spec.stage, ignore_errors=True)


@contextmanager
def publishing(stage: Path | None) -> Iterator[None]:
    """Once the block has written the vectors, put the waiting files beside them. Ctrl-C and SIGTERM wait for both."""
    if stage is None:
        yield
        return
    with rf.signals.postponed(), ExitStack() as stack:
        # All that can run out of room comes before the vectors are replaced, and only renames come after.
        for name in FILES:
            shutil.copyfile(stage / name, stack.enter_context(rf.replacing(stage.parent / name, SinkError)))
        yield

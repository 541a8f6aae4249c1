"""A run's checkpoint. Blocks are seeded and independent, so the table and a count of blocks are all of its state."""

import hashlib
import itertools
import json
import logging
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

import relflow as rf
from relflow_embed.engine.sgns import Table, Tally
from relflow_embed.manifest.spec import EmbedTrainModeSpec, QdrantOutput
from relflow_embed.sinks import output_kinds

logger = logging.getLogger("relflow.embed")

Part: TypeAlias = Path | pa.Array | np.ndarray

#: Raised whenever the same inputs and settings would be cut into other blocks. Format 1 never scaled counts up.
FORMAT = 2

_RESTART = "leave out --resume to start anew."


@dataclass(frozen=True)
class Position:
    """How far a run has come."""

    blocks: dict[str, int] = field(default_factory=dict)  # those done, of each kind
    pairs: int = 0
    recent: tuple[Tally, ...] = ()  # what the live metrics are the means of


def place(spec: EmbedTrainModeSpec) -> Path:
    """The path that the manifest gives, or one beside the output, or for a pipe one in the working folder."""
    output = spec.output
    if spec.runtime.checkpoint_path is not None:
        return spec.runtime.checkpoint_path
    if isinstance(output, QdrantOutput):
        return Path(f"{f'{output.path.resolve()}.' if output.path else ''}{output.collection}.checkpoint").absolute()
    if output.path.exists() and not output.path.is_file():
        return Path.cwd() / f"{output.path.name}.checkpoint"
    return Path(f"{output.path.resolve()}.checkpoint")


def is_staged(spec: EmbedTrainModeSpec) -> bool:
    """Whether there is a checkpoint, from a `fit` whose counts still wait to replace those of an earlier run."""
    with suppress(rf.TrainingError), _opened(place(spec)) as saved:
        return bool(json.loads(saved["state"].tobytes()).get("staged"))
    return False


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as saved:
            yield saved
    except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise rf.TrainingError(f"{path} cannot be read as a checkpoint ({error}). Restore it, or {_RESTART}") from error


def _digest(parts: Iterable[Part]) -> str:
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, Path):
            with part.open("rb") as file:
                total.update(hashlib.file_digest(file, "sha256").digest())
        elif isinstance(part, np.ndarray):
            total.update(np.ascontiguousarray(part).data)
        else:
            total.update(json.dumps(part.to_pylist()).encode())
    return total.hexdigest()


class Checkpoint:
    """The file, and what it must agree with. As a context, it deletes the file once the work inside has finished."""

    def __init__(self, spec: EmbedTrainModeSpec, resume: bool) -> None:
        self.path, self.position, self.format = place(spec), Position(), FORMAT
        self._settings = {
            f"params.compute.{each.metadata['key']}": json.dumps(getattr(spec.compute, each.name))
            for each in fields(spec.compute)
            if each.name != "ray_max_inflight"
        }
        self._inputs: dict[str, str] = {}
        self._unread: dict[str, Iterable[Part]] = {}
        self._resumed, self._saved, self._warned = resume, False, False
        self._staged = spec.stage is not None
        if resume:
            self._read()
        elif self.path.is_file() and spec.runtime.checkpoint_seconds:
            output_kinds.check(self.path, output_kinds.CHECKPOINT)
            logger.warning(
                f"This run starts anew, although an earlier one left the checkpoint {self.path}. "
                "To go on from that, stop and run `relflow embed train` with --resume. Otherwise delete it."
            )

    def _read(self) -> None:
        if not self.path.exists():
            raise rf.TrainingError(
                f"There is no checkpoint at {self.path}: the run has finished, stopped before its first, or had "
                f"another output. Give the same output, or {_RESTART}"
            )
        with _opened(self.path) as saved:
            state = json.loads(saved["state"].tobytes())
            if state["format"] not in range(1, FORMAT + 1):
                raise ValueError(f"its format is {state['format']}, and this relflow-embed reads up to {FORMAT}")
            self.format = state["format"]
            settings, self._inputs = dict(state["settings"]), dict(state["inputs"])
            self.position = Position(state["blocks"], state["pairs"], tuple(Tally(**each) for each in state["recent"]))
        for name, value in settings.items():
            if (now := self._settings.get(name)) != value:
                raise rf.TrainingError(
                    f"Cannot resume from {self.path}: {name} was {value}, and is now {now}. Put it back, or {_RESTART}"
                )

    def pin(self, name: str, parts: Iterable[Part], now: bool = False) -> None:
        """Tie the checkpoint to an input, which in a resumed run must be as it was.

        Most runs end before their first checkpoint, so the parts are not read until then, unless `now` is set.
        """
        self._unread[name] = parts
        if now or self._resumed:
            self._fingerprint()

    def _fingerprint(self) -> None:
        while self._unread:
            name, parts = self._unread.popitem()
            if self._inputs.setdefault(name, fingerprint := _digest(parts)) != fingerprint:
                raise rf.TrainingError(
                    f"Cannot resume from {self.path}: {name} has changed since then. Put it back, or {_RESTART}"
                )

    def restore(self, table: Table) -> None:
        """In a resumed run, fill the table from the file."""
        if self._resumed:
            with _opened(self.path) as saved:
                table[:] = saved["table"]

    def save(self, table: Table) -> None:
        """Write the table, as it is at `position`. A checkpoint that cannot be written is no reason to lose the run."""
        self._fingerprint()
        state = {"format": self.format, "settings": self._settings, "inputs": self._inputs, **asdict(self.position)}
        state["staged"] = self._staged
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if self.path.is_file() and not (self._resumed or self._saved):
                names = (self.path.with_name(f"{self.path.name}.earlier-{number}") for number in itertools.count(1))
                aside = self.path.rename(next(name for name in names if not name.exists()))
                logger.warning(f"The earlier run's checkpoint is now {aside}. To --resume from it, rename it back.")
            with rf.replacing(self.path) as partial, partial.open("wb") as file:
                np.savez(file, table=table, state=np.frombuffer(json.dumps(state).encode(), np.uint8))
            self._saved = True
        except (OSError, rf.RelflowError) as error:
            if not self._warned:
                logger.warning(
                    f"The run goes on, but cannot write its checkpoint {self.path}: {error.__cause__ or error}. "
                    "params.runtime.checkpoint.path names another place."
                )
            self._warned = True

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None and (self._resumed or self._saved):
            with suppress(OSError):  # The snapshot is written, and a later run points the file out.
                self.path.unlink()
        elif self._saved:
            logger.warning(
                f"Stopped, with a checkpoint in {self.path}. To go on, run `relflow embed train` on this run's "
                "manifest, with the same settings and --resume."
            )

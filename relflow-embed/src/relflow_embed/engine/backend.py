"""What the one training loop asks of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Protocol, Self

import relflow as rf
from relflow_embed.engine.sgns import PairBatch, Table, Tally
from relflow_embed.manifest.spec import EmbedTrainModeSpec


class TableLostError(rf.TrainingError):
    """A backend lost its copy of the table. The caller's is as it was, so the same blocks may be given again."""


class Block(Protocol):
    """A small, picklable recipe for up to a million or so pairs. It reads files on this machine."""

    def batch(self) -> PairBatch: ...


class Backend(ABC):
    """It trains inside a `with` block. Making one checks its extras, and starts nothing."""

    label: str

    def __init__(self, spec: EmbedTrainModeSpec) -> None:
        self.spec = spec
        #: What would be slow to start for each stretch. It ends with the `with` block.
        self.kept = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kept.close()

    @abstractmethod
    def train_one_group(self, table: Table, blocks: Iterable[Block], report: Callable[[Tally], None]) -> Table:
        """Train on the blocks in about their order, report all work from this thread, and return the trained table.

        It is called once for each stretch between checkpoints, and leaves no work in flight.
        """

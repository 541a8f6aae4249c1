"""What the one training loop asks of a backend."""

from collections.abc import Callable, Iterable
from typing import Protocol

import relflow as rf
from relflow_embed.engine.sgns import PairBatch, Table, Tally


class TableLostError(rf.TrainingError):
    """A backend lost its copy of the table. The caller's is as it was, so the same blocks may be given again."""


class Block(Protocol):
    """A small, picklable recipe for up to a million or so pairs. It reads files on this machine."""

    def batch(self) -> PairBatch: ...


class Backend(Protocol):
    """Made from an `EmbedTrainModeSpec`. Making one checks its extras, and starts nothing."""

    label: str

    def train_one_group(self, table: Table, blocks: Iterable[Block], report: Callable[[Tally], None]) -> Table:
        """Train on the blocks in about their order, report all work from this thread, and return the trained table.

        It is called once for each stretch between checkpoints. Whatever it starts is gone when it ends.
        """
        ...

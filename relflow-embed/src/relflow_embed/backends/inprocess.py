"""Training in this process, which its seed makes repeatable."""

from collections.abc import Callable, Iterable

from relflow_embed.backends.base import Block
from relflow_embed.engine.sgns import Table, Tally, step
from relflow_embed.spec import EmbedTrainModeSpec


class InProcess:
    label = "inprocess"

    def __init__(self, spec: EmbedTrainModeSpec) -> None:
        self.spec = spec

    def train_one_group(self, table: Table, blocks: Iterable[Block], report: Callable[[Tally], None]) -> Table:
        for block in blocks:
            report(step(table, block.batch()))
        return table

"""Training in this process, which its seed makes repeatable."""

from collections.abc import Callable, Iterable

from relflow_embed.engine.backend import Backend, Block
from relflow_embed.engine.sgns import Table, Tally, step


class InProcess(Backend):
    label = "inprocess"

    def train_one_group(self, table: Table, blocks: Iterable[Block], report: Callable[[Tally], None]) -> Table:
        for block in blocks:
            report(step(table, block.batch()))
        return table

"""Training on Ray, by one actor that owns the whole table."""

from collections.abc import Callable, Iterable

from relflow_embed.backends.ray_cluster import actors, connected, ray, train_on
from relflow_embed.engine.backend import Backend, Block
from relflow_embed.engine.sgns import PairBatch, Table, Tally, aligned, step


class RayActor(Backend):
    label = "ray"

    def train_one_group(self, table: Table, blocks: Iterable[Block], report: Callable[[Tally], None]) -> Table:
        self.kept.enter_context(connected(self.spec.runtime.ray_address))
        with actors(TableOwner, [(table,)]) as (owner,):
            train_on([owner], (block.batch() for block in blocks), self.spec, report)
            table[:] = ray.get(owner.export.remote())
        return table


class TableOwner:
    def __init__(self, table: Table) -> None:
        self.table = aligned(*table.shape)  # Ray's arguments are read-only
        self.table[:] = table

    def train(self, batch: PairBatch) -> Tally:
        return step(self.table, batch)

    def export(self) -> Table:
        return self.table

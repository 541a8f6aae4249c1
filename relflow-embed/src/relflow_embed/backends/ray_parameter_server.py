"""Training on Ray through a parameter server: row `r` lives on shard `r % shards`, and every shard runs steps."""

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relflow_embed.backends.ray_cluster import actors, connected, ray, train_on
from relflow_embed.engine.backend import Backend, Block
from relflow_embed.engine.sgns import GROUP, SHARED, PairBatch, Rows, Table, Tally, aligned, step

#: A step moves each row that it touches twice, so it takes several pairs for each row of the table to pay for that.
_PAIRS_PER_ROW, _MIN_STEP_PAIRS, _MAX_STEP_PAIRS = 10, 1 << 13, 1 << 19

#: About how much of its way to its best place a row covers in one update, at a learning rate of one.
_CONVERGENCE_PER_UPDATE = 0.25


class RayParameterServer(Backend):
    label = "ray_ps"

    def train_one_group(self, table: Table, blocks: Iterable[Block], report: Callable[[Tally], None]) -> Table:
        runtime, count = self.spec.runtime, self.spec.runtime.workers
        pieces = ((np.ascontiguousarray(table[number::count]), number, len(table)) for number in range(count))
        # A step waits for other shards, so each has more threads than steps: the spare ones serve its rows.
        threads = runtime.pending_per_worker + 2
        self.kept.enter_context(connected(runtime.ray_address))
        with actors(Shard, pieces, threads) as shards:
            ray.get([shard.meet.remote(shards) for shard in shards])
            train_on(shards, _steps(blocks, len(table)), self.spec, report)
            # All are fetched first, so that a shard that dies now leaves the table as it was.
            for number, rows in enumerate(ray.get([shard.export.remote() for shard in shards])):
                table[number::count] = rows
        return table


def _steps(blocks: Iterable[Block], tokens: int) -> Iterator[PairBatch]:
    most = min(max(_PAIRS_PER_ROW * tokens, _MIN_STEP_PAIRS), _MAX_STEP_PAIRS)
    for block in blocks:
        batch = block.batch()
        if len(batch):
            parts = -(-len(batch) // most)
            size = -(-len(batch) // (parts * GROUP)) * GROUP
            yield from (batch.part(start, start + size) for start in range(0, len(batch), size))


class Shard:
    """Owns some rows, and trains on copies of any. Its `rows` arguments are positions within the shard."""

    def __init__(self, table: Table, number: int, tokens: int) -> None:
        self.table, self.number, self.tokens = table.copy(), number, tokens
        self.pushes = np.zeros(len(table), np.int32)
        self.lock = threading.Lock()
        self.shards: list[Any] = []

    def meet(self, shards: list[Any]) -> None:
        self.shards = shards

    def export(self) -> Table:
        return self.table

    def gather(self, rows: Rows) -> tuple[Table, Rows]:
        """The rows, and how many pushes each has had."""
        with self.lock:
            return self.table.take(rows, axis=0), self.pushes[rows]

    def push(self, rows: Rows, deltas: Table, seen: Rows, settled: NDArray[np.float32]) -> None:
        """Add deltas that were worked out when the rows had had `seen` pushes.

        Steps that overlap each take a frequent row all the way to its best place, so their sum would overshoot. As
        `settled` goes from 0 to 1, overlapping deltas go from being summed to being averaged.
        """
        with self.lock:
            missed = (self.pushes[rows] - seen).astype(np.float32)
            moved = deltas / (1 + missed * settled)[:, None]
            moved += self.table.take(rows, axis=0)
            self.table[rows] = moved
            self.pushes[rows] += 1

    def train(self, batch: PairBatch) -> Tally:
        count = len(self.shards)
        updates = np.bincount(batch.pairs.ravel(), minlength=self.tokens).astype(np.float32)
        # As a negative a row meets a whole group, but moves little for each pair.
        updates += np.bincount(batch.negatives.ravel(), minlength=self.tokens) * max(1, GROUP * batch.weight / SHARED)
        wanted = [np.flatnonzero(updates[number::count]).astype(np.int32) for number in range(count)]
        gathered = self._ask("gather", [(rows,) for rows in wanted])

        distinct = np.concatenate([rows * count + number for number, rows in enumerate(wanted)])
        place = np.empty(self.tokens, np.int32)
        place[distinct] = np.arange(len(distinct))
        local = aligned(len(distinct), self.table.shape[1])
        np.concatenate([before for before, _ in gathered], out=local)
        tally = step(local, replace(batch, pairs=place[batch.pairs], negatives=place[batch.negatives]))

        settled = -np.expm1(np.float32(-_CONVERGENCE_PER_UPDATE * sum(batch.rates) / 2) * updates[distinct])
        pushes, start = [], 0
        for rows, (before, seen) in zip(wanted, gathered, strict=True):
            span = slice(start, start + len(rows))
            local[span] -= before
            pushes.append((rows, local[span], seen, settled[span]))
            start = span.stop
        self._ask("push", pushes)
        return tally

    def _ask(self, method: str, arguments: list[tuple[Any, ...]]) -> list[Any]:
        """Call a method on every shard at once, and on this one without a transfer."""
        calls = [
            getattr(shard, method).remote(*arguments[number])
            for number, shard in enumerate(self.shards)
            if number != self.number
        ]
        own = getattr(self, method)(*arguments[self.number])
        answers = ray.get(calls)
        return [*answers[: self.number], own, *answers[self.number :]]

"""From Arrow rows to a Batch. It holds no module, so a data worker can run it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from relflow.arrow.layouts import Flags, ranks_within
from relflow.arrow.levels import Level
from relflow.arrow.ragged import RaggedField
from relflow.contracts import checks
from relflow.contracts.context import Context
from relflow.draws import derive
from relflow.errors import DataError
from relflow.masking.projection import Projection, aligned, project
from relflow.masking.selection import Selection, select
from relflow.runtime.batching.batch import Batch, Nesting
from relflow.runtime.network.network import Network
from relflow.schema.nodes import Branch, RequestBase
from relflow.schema.tree import Schema
from relflow.structs.geometry import Items, Positions
from relflow.tokens import Strata

MAX_RECORD_ITEMS = 1_000_000


@dataclass(frozen=True)
class Draw:
    """All the randomness of one batch."""

    masks: int  # with a row's number, decides what a rate selects
    salt: int
    rank: int = 0

    @classmethod
    def fixed(cls, schema: Schema) -> Self:
        """The draw of every stage but training. It follows from the model's seed, and so is saved with it."""
        return cls(derive(schema.seed, "masks"), derive(schema.seed, "salt"))

    @classmethod
    def training(cls, seed: int, epoch: int, step: int, rank: int = 0) -> Self:
        return cls(derive(seed, "masks", epoch), derive(seed, "salt", epoch, step), rank)


@dataclass(frozen=True, eq=False)
class Encoder:
    schema: Schema
    resources: Mapping[str, Any]
    sources: Mapping[str, pa.DataType | None]

    @classmethod
    def of(cls, network: Network) -> Self:
        resources = {address: leaf.embedder.context for address, leaf in network.leaves.items()}
        return cls(
            network.schema, resources, {address: leaf.source.datatype for address, leaf in network.leaves.items()}
        )

    def __call__(self, root: Level, strata: Strata, draw: Draw) -> Batch:
        return self._encode(list(select(self.schema.root, root, strata, draw.masks)), strata, draw)

    def bounded(self, root: Level, strata: Strata, draw: Draw) -> Batch:
        """A batch in as many parts as keep each within `batch_items`. A larger record is a part of its own."""
        selected = list(select(self.schema.root, root, strata, draw.masks))
        if sum(len(level) for _, level, _ in selected if level.length) <= self.schema.batch_items:
            return self._encode(selected, strata, draw)
        runs = _runs(root, [level for _, level, _ in selected], self.schema.batch_items)
        batch, *rest = (self(Level.root(root.source, root.index[run], root.rows[run]), strata, draw) for run in runs)
        batch.rest = rest
        for leaf in self.schema.targets:
            counts = [len(part.positions[leaf.address].selected) for part in batch.parts]
            for part, count in zip(batch.parts, counts, strict=True):
                part.shares[leaf.address] = count / max(sum(counts), 1)
        return batch

    def _encode(self, selected: list[tuple[Branch, Level, Selection]], strata: Strata, draw: Draw) -> Batch:
        batch = Batch(strata, derive(draw.salt, draw.rank))
        inputs: dict[str, tuple[RaggedField, Level]] = {}
        for branch, level, selection in selected:
            batch.items[branch.address] = _items(level, selection)
            batch.nesting[branch.address] = Nesting(level.rows, level.owner, level.origin, level.sizes)
            # Every leaf is projected first, since one may refer to a sibling that is declared after it.
            projections = []
            for leaf in branch.leaves:
                own = selection.masked(leaf, level, strata, draw.masks)
                projection = project(leaf, level, own, strata, self.sources[leaf.address])
                batch.positions[leaf.address] = _positions(leaf, level, projection, strata)
                inputs[leaf.address] = projection.input, level
                projections.append(projection)
            for leaf, projection in zip(branch.leaves, projections, strict=True):
                references = {address: aligned(*inputs[address], level) for address in leaf.references()}
                if leaf.extension.packed:
                    self._tensorize(leaf, projection, references, batch, draw)
                else:
                    padded = projection.padded(level)
                    spread = {address: field.spread(level.slots, level.shape) for address, field in references.items()}
                    self._tensorize(leaf, padded, spread, batch, draw)
        return batch

    def _tensorize(
        self, leaf: RequestBase, projection: Projection, references: Mapping[str, RaggedField], batch: Batch, draw: Draw
    ) -> None:
        address, components, resource = leaf.address, leaf.extension.components, self.resources[leaf.address]
        training = batch.strata == Strata.train
        if "observe" in components and batch.strata != Strata.predict:
            with checks.calling(leaf, "observe", reads_data=True):
                observation = components["observe"](
                    projection.pristine, address=address, schema=self.schema, state=resource, learn=training
                )
            if training and observation is not None:
                batch.observations[address] = observation
        if training and len(projection.pristine.values):
            batch.sources[address] = projection.pristine.values.type
        context = Context(
            state=resource,
            salt=draw.salt,
            pristine=projection.pristine if training else None,
            source_type=self.sources[address],
            seed=derive(batch.seed, address),
            references=references,
        )
        with checks.calling(leaf, "TensorField.new", reads_data=True):
            field = components["TensorField"].new(
                input=projection.input,
                target=projection.target,
                present=torch.from_numpy(projection.present),
                trainable=torch.from_numpy(projection.trainable),
                inferred=torch.from_numpy(projection.inferred),
                address=address,
                schema=self.schema,
                strata=batch.strata,
                context=context,
            )
        checks.tensorfield(leaf, field, projection.input.shape, "TensorField.new")
        batch.fields[address] = field


def _runs(root: Level, levels: list[Level], most: int) -> Iterator[slice]:
    """Consecutive records with at most `most` items together."""
    records, counts = {root.address: root.owner}, np.zeros(len(root), dtype=np.int64)
    for level in levels:
        if level.parent is not None:
            records[level.address] = records[level.parent.address][level.owner]
            counts += np.bincount(records[level.address], minlength=len(root)) * bool(level.length)
    if counts.max() > (limit := max(most, MAX_RECORD_ITEMS)):
        raise DataError(
            f"Row {root.rows[counts.argmax()]:,} keeps {counts.max():,} items in all its branches, and a record may "
            f"keep {limit:,}. Lower the branches' lengths, or raise batch_items if there is memory for it."
        )
    ends, start = np.cumsum(counts), 0
    while start < len(root):
        stop = max(start + 1, int(np.searchsorted(ends, ends[start] - counts[start] + most, side="right")))
        yield slice(start, stop)
        start = stop


def _index(chosen: Flags) -> Tensor:
    return torch.from_numpy(np.flatnonzero(chosen))


def _items(level: Level, selection: Selection) -> Items:
    unskipped = ~(selection.skipped | selection.enclosed)
    if not unskipped.all():
        counts = np.bincount(level.owner[unskipped], minlength=len(level.sizes))
        before = np.cumsum(unskipped) - unskipped - (np.cumsum(counts) - counts)[level.owner]
        after, index = counts[level.owner] - before - unskipped, _index(unskipped)
    else:
        counts, before, index = level.counts, ranks_within(level.counts), None
        after = counts[level.owner] - before - 1
    return Items(
        torch.from_numpy(level.owner),
        torch.from_numpy(counts),
        torch.from_numpy(before),
        torch.from_numpy(after),
        index,
    )


def _positions(leaf: RequestBase, level: Level, projection: Projection, strata: Strata) -> Positions:
    decoded = projection.trainable
    if strata == Strata.predict:
        decoded = np.full(len(level), leaf.reconstructed or leaf.embed)
    packed = leaf.extension.packed
    return Positions(
        shape=(len(level),) if packed else level.shape,
        present=None if projection.present.all() else _index(projection.present),
        selected=_index(decoded),
        slots=None if packed else torch.from_numpy(level.slots),
    )

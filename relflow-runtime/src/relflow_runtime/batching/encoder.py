"""From Arrow rows to encoded microbatches. It holds no module, so a data worker can run it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from relflow.address import Address
from relflow.arrow.layouts import Flags, filled
from relflow.arrow.levels import Level
from relflow.arrow.ragged import RaggedField
from relflow.datatype import checks
from relflow.datatype.tensorfield import Context, TensorFieldBase
from relflow.errors import DataError
from relflow.masking.projection import Projection, aligned, project
from relflow.masking.selection import Selection, select, uncut
from relflow.random_draws import derive
from relflow.schema.nodes import Branch, RequestBase
from relflow.schema.tree import Schema
from relflow.structs.geometry import Positions
from relflow.tokens import Strata
from relflow_runtime.batching.batch import Encoded, Nesting, Seen
from relflow_runtime.batching.grouped_fields import GroupCache, GroupColumns, encode_group
from relflow_runtime.network.network import Network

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
    resources: Mapping[Address, Any]
    sources: Mapping[str, pa.DataType | None]
    #: Leaves that a prediction gives their positions, and no field.
    blank: frozenset[str] = frozenset()

    @classmethod
    def of(cls, network: Network, *, without_blank: bool = False) -> Self:
        """`without_blank` suits a caller that only writes predictions, and so never asks for those fields."""
        ungrouped = (leaf.address for branch in network.schema.branches.values() for leaf in branch.ungrouped)
        resources = {address: network.leaves[address].embedder.context for address in ungrouped}
        sources = {address: source.datatype for address, source in network.sources.items()}
        return cls(network.schema, resources, sources, network.blank if without_blank else frozenset())

    def __call__(self, root: Level, strata: Strata, draw: Draw, kept: GroupCache | None = None) -> Encoded:
        """All the records as one microbatch. `kept` has the grouped fields of the records that they are among."""
        return self._encode(list(select(self.schema.root, root, strata, draw.masks)), strata, draw, kept)

    def bounded(self, root: Level, strata: Strata, draw: Draw, kept: GroupCache | None = None) -> list[Encoded]:
        """As many microbatches as keep each within `batch_items`. A larger record is one of its own."""
        selected = list(select(self.schema.root, root, strata, draw.masks))
        if sum(len(level) for _, level, _ in selected if level.length) <= self.schema.batch_items:
            return [self._encode(selected, strata, draw, kept)]
        runs = _runs(root, [level for _, level, _ in selected], self.schema.batch_items)
        parts = [self(Level.root(root.source, root.index[run], root.rows[run]), strata, draw, kept) for run in runs]
        counts = [
            {leaf.address: len(part.positions[leaf.address].selected) for leaf in self.schema.targets} for part in parts
        ]
        totals = {address: max(sum(each[address] for each in counts), 1) for address in counts[0]}
        return [
            replace(part, shares={address: count / totals[address] for address, count in own.items()})
            for part, own in zip(parts, counts, strict=True)
        ]

    def first(self, root: Level, strata: Strata, draw: Draw, most: int) -> Encoded:
        """As many of the first records as keep `most` items, as one microbatch."""
        levels = [level for _, level, _ in select(self.schema.root, root, strata, draw.masks)]
        run = next(_runs(root, levels, most)) if len(root) else slice(0)
        return self(Level.root(root.source, root.index[run], root.rows[run]), strata, draw)

    def _encode(
        self, selected: list[tuple[Branch, Level, Selection]], strata: Strata, draw: Draw, kept: GroupCache | None
    ) -> Encoded:
        seed, training = derive(draw.salt, draw.rank), strata == Strata.train
        inputs: dict[str, tuple[RaggedField, Level]] = {}
        fields: dict[str, TensorFieldBase] = {}
        positions: dict[str, Positions] = {}
        observations: dict[str, Any] = {}
        sources: dict[str, pa.DataType] = {}
        for branch, level, selection in selected:
            # Every leaf is projected first, since one may refer to a sibling that is declared after it.
            projections = []
            for leaf in branch.ungrouped:
                if strata == Strata.predict and leaf.address in self.blank:
                    selected_items = torch.from_numpy(np.arange(len(level) if leaf.reconstructed or leaf.embed else 0))
                    positions[leaf.address] = Positions((len(level),), None, selected_items, None)
                    continue
                own = selection.masked(leaf, level, strata, draw.masks)
                projection = project(leaf, level, own, strata, self.sources[leaf.address])
                positions[leaf.address] = _positions(leaf, level, projection, strata)
                inputs[leaf.address] = projection.input, level
                projections.append((leaf, projection))
            for leaf, packed in projections:
                projection, references = packed, {each: aligned(*inputs[each], level) for each in leaf.references()}
                if not leaf.extension.packed:
                    projection = packed.padded(level.slots, level.shape)
                    references = {each: field.spread(level.slots, level.shape) for each, field in references.items()}
                if (observation := self._observe(leaf, projection, strata)) is not None and training:
                    observations[leaf.address] = observation
                if training and len(projection.pristine.values):
                    sources[leaf.address] = projection.pristine.values.type
                fields[leaf.address] = self._tensorize(leaf, projection, references, strata, draw.salt, seed)
        groups = self._groups(selected, kept, derive(seed, "groups") if training else None)
        for group in groups if training else ():
            sources.update(group.sources())
        cut = {level.address for _, level, _ in selected if level.totals is not None}
        return Encoded(
            strata=strata,
            seed=seed,
            fields=fields,
            groups=groups,
            positions=positions,
            nesting={branch.address: _nesting(level, selection, self.schema) for branch, level, selection in selected},
            observations=observations,
            sources=sources,
            seen={
                address: seen
                for address, leaf in self.schema.read_uncut.items()
                if any(branch.address in cut for branch in leaf.ancestors)
                and (seen := self._seen(leaf, selected[0][1], strata, draw)) is not None
            },
        )

    def _seen(self, leaf: RequestBase, root: Level, strata: Strata, draw: Draw) -> Seen | None:
        """Only a datatype knows which labels its values hold, so it encodes all of them, as for a prediction."""
        level, selection = uncut(leaf.parent, root, strata, draw.masks)

        def projected(each: RequestBase) -> tuple[Projection, Level]:
            home, above = level, selection
            if each.parent.address != level.address:
                home, above = uncut(each.parent, root, strata, draw.masks)
            own = above.masked(each, home, strata, draw.masks)
            return project(each, home, own, Strata.predict, self.sources[each.address]), home

        projection, references = projected(leaf)[0], {}
        for address in leaf.references():
            other, home = projected(self.schema.leaf(address))
            references[address] = aligned(other.input, home, level)
        if not leaf.extension.packed:
            # The items fill as many rows of the usual geometry as they need.
            slots, lengths = np.arange(len(level)), level.shape[1:]
            shape = (len(level) // math.prod(lengths) + 1, *lengths)
            projection = projection.padded(slots, shape)
            references = {address: each.spread(slots, shape) for address, each in references.items()}
        field: Any = self._tensorize(leaf, projection, references, Strata.predict, draw.salt, draw.salt)
        if (held := field.held) is None:
            return None
        checks.held(leaf, field, held[0])
        return Seen(field.labels, held[1], level.records[held[0]])

    def _groups(
        self, selected: list[tuple[Branch, Level, Selection]], kept: GroupCache | None, seed: int | None
    ) -> tuple[GroupColumns, ...]:
        """With a `seed`, they are for training."""
        context, groups = None if seed is None else Context(seed=seed), []
        for branch, level, _ in selected:
            for leaves in branch.groups:
                whole = kept and kept.columns(leaves, self.sources)
                own = (
                    whole.take(kept.places(level), level.rows)
                    if kept and whole
                    else encode_group(leaves, level, self.sources)
                )
                groups.append(
                    own.in_batch(leaves, context, own.labels is not None and any(map(self.schema.holds, leaves)))
                )
        return tuple(groups)

    def _observe(self, leaf: RequestBase, projection: Projection, strata: Strata) -> Any:
        if "observe" not in leaf.extension.components or strata == Strata.predict:
            return None
        with checks.calling(leaf, "observe", reads_data=True):
            return leaf.extension.components["observe"](
                projection.pristine,
                address=leaf.address,
                schema=self.schema,
                state=self.resources[leaf.address],
                learn=strata == Strata.train,
            )

    def _tensorize(
        self,
        leaf: RequestBase,
        projection: Projection,
        references: Mapping[str, RaggedField],
        strata: Strata,
        salt: int,
        seed: int,
    ) -> TensorFieldBase:
        context = Context(
            state=self.resources.get(leaf.address),
            salt=salt,
            pristine=projection.pristine if strata == Strata.train else None,
            source_type=self.sources[leaf.address],
            seed=derive(seed, leaf.address),
            references=references,
        )
        with checks.calling(leaf, "TensorField.new", reads_data=True):
            field: TensorFieldBase = leaf.extension.components["TensorField"].new(
                input=projection.input,
                target=projection.target,
                present=torch.from_numpy(projection.present),
                trainable=torch.from_numpy(projection.trainable),
                inferred=torch.from_numpy(projection.inferred),
                address=leaf.address,
                schema=self.schema,
                strata=strata,
                context=context,
            )
        checks.tensorfield(leaf, field, projection.input.shape, "TensorField.new")
        return field


def _runs(root: Level, levels: list[Level], most: int) -> Iterator[slice]:
    """Consecutive records with at most `most` items together."""
    counts = np.zeros(len(root), dtype=np.int64)
    for level in levels:
        counts += np.bincount(level.records, minlength=len(root)) * bool(level.length)
    if counts.max() > (limit := max(most, MAX_RECORD_ITEMS)):
        raise DataError(
            f"Row {root.rows[counts.argmax()]:,} keeps {counts.max():,} items in all its branches, and a record may "
            f"keep {limit:,}. Lower the branches' lengths, or raise batch_items if there is memory for it.",
            row=root.rows[counts.argmax()],
        )
    ends, start = np.cumsum(counts), 0
    while start < len(root):
        stop = max(start + 1, int(np.searchsorted(ends, ends[start] - counts[start] + most, side="right")))
        yield slice(start, stop)
        start = stop


def _index(chosen: Flags) -> Tensor:
    return torch.from_numpy(chosen.ravel().nonzero()[0])


def _nesting(level: Level, selection: Selection, schema: Schema) -> Nesting:
    counts, unskipped = level.counts, None
    if np.count_nonzero(selection.hidden) and not (counted := selection.counted).all():
        counts, (unskipped,) = np.bincount(level.owner[counted], minlength=len(level.sizes)), counted.nonzero()
    totals = level.totals if schema.counts_cut_items else None
    return Nesting(level.rows, level.owner, level.origin, level.sizes, counts, unskipped, totals)


def _positions(leaf: RequestBase, level: Level, projection: Projection, strata: Strata) -> Positions:
    decoded = projection.trainable
    if strata == Strata.predict:
        decoded = filled(len(level), leaf.reconstructed or leaf.embed, np.bool_)
    packed = leaf.extension.packed
    return Positions(
        shape=(len(level),) if packed else level.shape,
        present=None if np.count_nonzero(projection.present) == projection.present.size else _index(projection.present),
        selected=_index(decoded),
        slots=None if packed else torch.from_numpy(level.slots),
    )

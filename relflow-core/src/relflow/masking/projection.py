"""One leaf's input and target, built so that a hidden value is absent from the input, not just flagged."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from relflow.arrow.layouts import Flags, Indices, filled
from relflow.arrow.levels import Level
from relflow.arrow.ragged import RaggedField
from relflow.errors import DataError
from relflow.masking.selection import Selection
from relflow.schema.nodes import RequestBase
from relflow.tokens import MASKED, Strata, Tokens

MAX_PADDED_POSITIONS = 2**26


@dataclass(frozen=True, eq=False)
class Projection:
    pristine: RaggedField
    input: RaggedField
    target: RaggedField
    present: Flags
    trainable: Flags
    inferred: Flags

    def padded(self, slots: Indices, shape: tuple[int, ...]) -> "Projection":
        """The same positions in schema geometry."""
        positions = math.prod(shape)
        if positions > MAX_PADDED_POSITIONS:
            raise DataError.at(
                self.input.address,
                f"this datatype is not packed, and its geometry {shape} has more than "
                f"{MAX_PADDED_POSITIONS:,} positions. Lower batch_size or the lengths of its branches.",
            )
        pristine, visible, target = (field.spread(slots, shape) for field in (self.pristine, self.input, self.target))
        bits = np.zeros((3, positions), dtype=np.bool_)
        bits[:, slots] = (self.present, self.trainable, self.inferred)
        return Projection(pristine, visible, target, *bits.reshape(3, *shape))


def aligned(field: RaggedField, home: Level, level: Level) -> RaggedField:
    """A packed field of the items of `home`, repeated for each item of `level`, which is `home` or lies beneath it."""
    if level is home:
        return field
    owner, above = np.arange(len(level)), level
    while above is not home:
        assert above.parent is not None
        owner, above = above.owner[owner], above.parent
    state = field.state[owner]
    placement = np.flatnonzero(state == Tokens.valued)
    values = field.values.take(np.searchsorted(field.placement, owner[placement]))
    return replace(
        field, values=values, state=state, placement=placement, shape=state.shape, rows=level.rows[placement]
    )


def _all_masked(field: RaggedField) -> RaggedField:
    state, none = filled(len(field.state), MASKED, np.int8), field.placement[:0]
    return RaggedField(field.values.slice(0, 0), state, none, field.shape, field.address, none)


def column_of(leaf: RequestBase, level: Level, learned: pa.DataType | None) -> pa.Array:
    """The leaf's prepared value in each item. `learned` is the type to give a column that has none of its own."""
    column = leaf.extension.prepare(level.column(leaf.source_keys, leaf.address), leaf.address)
    return pa.nulls(len(level), learned) if learned is not None and isinstance(column, pa.NullArray) else column


def project(
    leaf: RequestBase, level: Level, selection: Selection, strata: Strata, learned: pa.DataType | None = None
) -> Projection:
    """The packed projections of a leaf."""
    predicting = strata == Strata.predict
    queried = any(mask.query is not None for mask in leaf.reaching_masks)
    unread = predicting and (leaf.always_hidden or (queried and selection.hidden.all()))
    column = pa.nulls(len(level), learned) if unread else column_of(leaf, level, learned)
    pristine = RaggedField.packed(column, leaf.address, level.rows)
    if not leaf.reaching_masks:
        none = selection.hidden
        return Projection(pristine, pristine, _all_masked(pristine), ~none, none.copy(), none.copy())
    pristine = pristine.hide(selection.removed)
    trainable = np.zeros(len(level), np.bool_) if predicting else selection.reconstructed.copy()
    visible, target = pristine.hide(selection.hidden), pristine.hide(~trainable)
    return Projection(pristine, visible, target, ~selection.skipped, trainable, selection.hidden.copy())

"""One leaf's values in one batch: what a datatype is given to encode."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Self

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from relflow.address import Address
from relflow.arrow.layouts import Flags, Indices, filled, flags, is_list
from relflow.errors import DataError
from relflow.tokens import MASKED, NULL, VALUED, Tokens


@dataclass(frozen=True, eq=False)
class RaggedField:
    """The retained values, none of them null, and where each belongs in `shape`.

    `dataclasses.replace(field, values=...)` gives one with other values.

    Attributes:
        values: The Arrow values, none of them null or hidden. There may be none, and their type may then be null.
        state: A Tokens value for each flat position.
        placement: Each value's flat position, ascending.
        shape: The field's geometry.
        address: The field's address.
        rows: Each value's row in the user's data, or None.
    """

    values: pa.Array
    state: NDArray[np.int8]
    placement: Indices
    shape: tuple[int, ...]
    address: Address = field(default_factory=Address)
    rows: Indices | None = None

    @classmethod
    def packed(cls, column: pa.Array, address: Address, rows: Indices) -> Self:
        """A column with one entry per item, in the geometry `(items,)`."""
        state = filled(len(column), VALUED, np.int8)
        if not column.null_count and not isinstance(column, pa.UnionArray):
            return cls(column, state, np.arange(len(column)), state.shape, address, rows)
        valued = np.zeros(len(column), np.bool_) if column.null_count == len(column) else flags(column.is_valid())
        state[~valued] = NULL
        (placement,) = valued.nonzero()
        return cls(
            column.take(placement) if len(placement) else column.slice(0, 0),
            state,
            placement,
            state.shape,
            address,
            rows[placement],
        )

    @property
    def dense(self) -> NDArray[np.int8]:
        """The state of every position, in `shape`."""
        return self.state.reshape(self.shape)

    def place(self, rows: ArrayLike, fill: Any = 0) -> NDArray[Any]:
        """Scatter one encoded row per retained value into `shape`, with `fill` everywhere else."""
        encoded = np.asarray(rows)
        if encoded.shape[:1] != self.placement.shape:
            raise ValueError(f"place() takes one row for each of the {len(self.values)} values, not {encoded.shape}.")
        if len(encoded) == len(self.state):
            return encoded.reshape(*self.shape, *encoded.shape[1:]).copy()
        placed = np.full((len(self.state), *encoded.shape[1:]), fill, dtype=encoded.dtype)
        placed[self.placement] = encoded
        return placed.reshape(*self.shape, *encoded.shape[1:])

    def scalars(self) -> pa.Array:
        """`values`, for a datatype that takes one value at a position. Lists and mixed types are refused."""
        if not isinstance(self.values, pa.UnionArray) and not is_list(self.values.type):
            return self.values
        if len(self.values):
            remedy = "Wrap the field in a Branch, with query=()" if is_list(self.values.type) else "Cast it to one type"
            self.refuse(0, f"of type {self.values.type}, but this field takes single values of one type. {remedy}.")
        return pa.nulls(0)

    def require(self, valid: ArrayLike, reason: str) -> None:
        """Refuse the first value that is not `valid`. `reason` says what is wrong and what to do."""
        valid = np.asarray(valid, dtype=np.bool_)
        if np.count_nonzero(valid) < valid.size:
            self.refuse(int(valid.argmin()), reason)

    def refuse(self, index: int, reason: str) -> NoReturn:
        """Raise a DataError that gives the address, the row and `values[index]`, then `reason`."""
        row = None if self.rows is None else self.rows[index]
        place = "the data" if row is None else f"row {row:,}"
        raise DataError.at(self.address, f"{place} has {self.values[index].as_py()!r:.120}, {reason}", row=row)

    def hide(self, hidden: Flags) -> Self:
        """This field without the values at the `hidden` positions, which become masked."""
        if not np.count_nonzero(hidden):
            return self
        keep = (~hidden[self.placement]).nonzero()[0]
        values = self.values.take(keep) if len(keep) else self.values.slice(0, 0)
        state = np.where(hidden, np.int8(MASKED), self.state)
        rows = None if self.rows is None else self.rows[keep]
        return type(self)(values, state, self.placement[keep], self.shape, self.address, rows)

    def spread(self, slots: Indices, shape: tuple[int, ...]) -> Self:
        """This packed field in a padded geometry, with its positions at `slots`."""
        state = np.full(math.prod(shape), Tokens.padded, dtype=np.int8)
        state[slots] = self.state
        return replace(self, state=state, placement=slots[self.placement], shape=shape)

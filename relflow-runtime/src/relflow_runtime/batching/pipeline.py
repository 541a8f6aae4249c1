"""The one way from the user's rows to an encoded batch: preprocess steps, sample weights, encoding."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from relflow.arrow.layouts import Indices
from relflow.errors import DataError, SchemaError, closest
from relflow.growth import ranks
from relflow.growth.vocabulary import Vocabulary
from relflow.schema.tree import Schema
from relflow.tokens import Strata
from relflow_data.column_names import EVERYTHING
from relflow_data.steps import Step, Steps, steps_of
from relflow_runtime.batching.batch import Batch, Encoded, Origin
from relflow_runtime.batching.encoder import Draw, Encoder
from relflow_runtime.batching.grouped_fields import GroupCache
from relflow_runtime.network.network import Network
from relflow_runtime.preprocessing.row_origins import traced
from relflow_runtime.splits.in_memory import Rows

Known = Mapping[str, tuple[Any, ...]]


class _RecentCaches:
    """The encoding of the last records that batches were drawn from. It stays in its own process."""

    def __init__(self) -> None:
        self.schema: Schema | None = None
        self.kept: list[GroupCache] = []

    def __reduce__(self) -> Any:
        return _RecentCaches, ()

    def of(self, rows: Rows, schema: Schema) -> GroupCache | None:
        if len(rows) == len(rows.records):  # Nothing says that these will come again.
            return None
        if schema is not self.schema:
            self.schema, self.kept = schema, []
        if all(each.records is not rows.records for each in self.kept):
            self.kept = [*self.kept[-1:], GroupCache(rows.records)]  # A fit takes turns between two splits.
        return next(each for each in self.kept if each.records is rows.records)


@dataclass(frozen=True, eq=False)
class Feed:
    """Turns rows into an encoded batch. It holds no module, so a data worker can run it."""

    schema: Schema
    steps: tuple[Step, ...] = ()
    weight: str | None = None  # the column of sample weights
    also: frozenset[str] = frozenset()  # further columns that the caller needs
    mean_weight: float = 1.0
    known: Known = field(default_factory=dict)
    memory: _RecentCaches = field(default_factory=_RecentCaches)

    @classmethod
    def of(cls, schema: Schema, preprocess: Steps, weight: str | None = None, also: Any = ()) -> Self:
        if weight is not None and not isinstance(weight, str):
            raise SchemaError.of_option(
                "sample_weight", f"is the name of a column, not a {type(weight).__name__}. Add it as one."
            )
        return cls(schema, steps_of(preprocess, "preprocess"), weight, frozenset(also))

    @cached_property
    def _needs(self) -> frozenset[str]:
        return self.schema.columns.union(() if self.weight is None else (self.weight,))

    @cached_property
    def _shown(self) -> Container[str]:
        """What the first step is given."""
        if any(step.columns is None for step in self.steps):
            return EVERYTHING
        return self._needs.union(*(step.columns or () for step in self.steps))

    @cached_property
    def columns(self) -> Container[str]:
        """What to read of the user's data."""
        return self._shown | self.also if isinstance(self._shown, frozenset) else self._shown

    def knowing(self, network: Network, sizes: Mapping[str, int] | None = None) -> Self:
        """With the labels known now, or when there were `sizes` of them, if a step asks."""
        if not any("encoding_context" in step.asks for step in self.steps):
            return self
        return replace(self, known=known_labels(network, sizes))

    def prepared(self, rows: Rows, strata: Strata, trace: bool = False) -> Rows:
        """The rows after every step. Without `trace`, each step runs once, and numbers hold only if it keeps them."""
        if not self.steps:
            return rows
        if not len(rows):
            return Rows.none()
        offered = {"strata": strata, "encoding_context": MappingProxyType(self.known)}
        table = pa.table({name: rows.column(name) for name in rows.names if name in self._shown})
        numbers = rows.numbers
        for step in self.steps:
            if trace:
                table, places = traced(step, table, offered)
                numbers = numbers[places]
            else:
                table = step.run(table, offered)
            if strata == Strata.predict and len(np.unique(numbers)) < len(table):
                raise DataError(
                    f"The preprocess step {step.name!r} made several rows of one, but predictions have one row for "
                    "each row of the data. Gather them into a list, or run the step before predict."
                )
            if not len(table):
                return Rows.none()
        return replace(Rows.read(table, self._needs | self.also), numbers=np.resize(numbers, len(table)))

    def weights(self, rows: Rows) -> NDArray[np.float64] | None:
        """The sample weight of each prepared row."""
        if self.weight is None or not len(rows):
            return None if self.weight is None else np.zeros(0)
        if self.weight not in rows.names:
            hint = closest(self.weight, rows.names)
            raise DataError.of_option("sample_weight", f"names {self.weight!r}, but the data has no such column.{hint}")
        column = rows.column(self.weight)
        numeric = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
        if not any(matches(column.type) for matches in (*numeric, pa.types.is_null)):
            raise DataError(f"The sample weights in {self.weight!r} are of type {column.type}. Cast them to numbers.")
        weights: NDArray[np.float64] = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        if not (valid := np.isfinite(weights) & (weights >= 0)).all():
            raise DataError(
                f"Row {rows.numbers[valid.argmin()]:,} has {column[int(valid.argmin())].as_py()!r} in {self.weight!r}, "
                "but a sample weight is a finite number from 0 up. Fix it, or drop the row.",
                option="sample_weight",
                row=rows.numbers[valid.argmin()],
            )
        return weights / self.mean_weight

    def batch(self, rows: Rows, encoder: Encoder, strata: Strata, draw: Draw) -> Batch[Encoded]:
        """The rows, through the steps, as a batch."""
        prepared = self.prepared(rows, strata, trace=strata == Strata.predict)
        return self.encoded(rows, prepared, encoder, strata, draw)

    def encoded(
        self, rows: Rows, prepared: Rows, encoder: Encoder, strata: Strata, draw: Draw, *, whole: bool = False
    ) -> Batch[Encoded]:
        """The second half of `batch`, for a caller that needs the prepared rows too. `whole` is one microbatch."""
        try:
            parts = self._parts(prepared, encoder, strata, draw, whole)
        except DataError:
            if self.steps and strata != Strata.predict:
                # Once more, so that the error has the row's number in the user's data.
                self._parts(self.prepared(rows, strata, trace=True), encoder, strata, draw, whole)
            raise
        placed = strata == Strata.predict and self.steps and not whole
        if strata == Strata.train:
            columns = pa.schema([column for column in rows.fields if column.name in self._shown])
            return Batch(parts, Origin(tuple(step.name for step in self.steps), columns))
        return Batch(parts, Origin(placement=placement(rows, prepared) if placed else None))

    def _parts(self, rows: Rows, encoder: Encoder, strata: Strata, draw: Draw, whole: bool) -> list[Encoded]:
        weights, kept = self.weights(rows), None if self.steps else self.memory.of(rows, encoder.schema)
        parts = [encoder(rows.level(), strata, draw)] if whole else encoder.bounded(rows.level(), strata, draw, kept)
        if weights is None:
            return parts
        divided = np.split(weights, np.cumsum([len(part.rows) for part in parts[:-1]], dtype=np.int64))
        return [replace(part, weights=own) for part, own in zip(parts, divided, strict=True)]


def padded_across_ranks(network: Network, batch: Batch[Encoded]) -> Batch[Encoded]:
    """With empty microbatches until every rank has as many, since ranks bind each one together."""
    if not (lacking := max(ranks.gather(len(batch.parts))) - len(batch.parts)):
        return batch
    empty = Encoder.of(network)(Rows.none().level(), batch.strata, Draw(0, 0))
    return Batch([*batch.parts, *[empty] * lacking], batch.origin)


def known_labels(network: Network, sizes: Mapping[str, int] | None = None) -> Known:
    return {
        address: vocabulary.labels[: (sizes or {}).get(address)]
        for address, leaf in network.leaves.items()
        if (vocabulary := next((each for each in leaf.modules() if isinstance(each, Vocabulary)), None)) is not None
    }


def placement(rows: Rows, prepared: Rows) -> pa.Array:
    """Each of the ascending `rows`' position among the traced `prepared` ones, or null if a step has dropped it."""
    places: Indices = np.full(len(rows), -1)
    places[np.searchsorted(rows.numbers, prepared.numbers)] = np.arange(len(prepared))
    return pa.array(places, mask=places < 0)

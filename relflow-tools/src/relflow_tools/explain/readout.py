"""The one number of a prediction that an explanation follows, chosen by the output's shape."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

import relflow as rf
from relflow_data.nested_paths import Indices, owners, unnest
from relflow_tools.models.outputs import chance_member, ranked_member


@dataclass(frozen=True)
class Readout:
    """A numeric member, or the probability of one label in a member that ranks labels, with `labels` one for each
    output."""

    member: str
    labels: pa.Array | None = None

    @classmethod
    def of(cls, address: str, output: pa.StructArray, label: Any = None) -> Self:
        """`label`, or else the chance of yes, the likeliest label of each output, or the first number."""
        chance = chance_member(output.type) if label is None else None
        if chance is not None and output.field(chance).null_count < len(output):
            return cls(chance)
        if (ranked := ranked_member(output.type)) is not None:
            entries, sizes = unnest(pc.struct_field(output, [ranked]))
            if label is not None:
                return cls(ranked, pa.repeat(_typed(address, label, entries.field("value").type), len(output)))
            order = np.lexsort((-entries.field("probability").to_numpy(zero_copy_only=False), owners(sizes)))
            firsts = pa.array(np.cumsum(sizes) - sizes, mask=sizes == 0)
            return cls(ranked, entries.field("value").take(order).take(firsts))
        if label is not None:
            raise rf.SchemaError(f"{address} ranks no labels. Leave --label out, or choose another target.")
        for member in output.type:
            if pa.types.is_floating(member.type) or pa.types.is_duration(member.type):
                return cls(member.name)
        raise rf.SchemaError(
            f"{address}: this prediction has the members {output.type.names}, with no single number or ranked label "
            "to follow. Explain another row or target."
        )

    @property
    def label(self) -> pa.Scalar | None:
        """That of the first output."""
        return None if self.labels is None else self.labels[0]

    def take(self, index: Indices) -> "Readout":
        return self if self.labels is None else Readout(self.member, self.labels.take(index))

    def describe(self, output: pa.StructArray) -> str:
        if self.label is not None:
            return f"probability of {self.label.as_py()}"
        if self.member == "positive_probability" and "positive_value" in output.type.names:
            return f"probability of {output.field('positive_value')[0].as_py()}"
        return self.member + (" in seconds" if pa.types.is_duration(output.type[self.member].type) else "")

    def __call__(self, outputs: pa.StructArray) -> NDArray[np.float64]:
        """The number in each output. It is NaN where the label is not among those written."""
        values = pc.struct_field(outputs, [self.member])
        if self.labels is None:
            numbers = values.to_numpy(zero_copy_only=False)
            return np.asarray(numbers / np.timedelta64(1, "s") if numbers.dtype.kind == "m" else numbers, np.float64)
        entries, sizes = unnest(values)
        same = pc.equal(entries.field("value").cast(self.labels.type), self.labels.take(owners(sizes)))
        hits, chances = np.asarray(same.fill_null(False)), np.full(len(outputs), np.nan)
        chances[owners(sizes)[hits]] = entries.field("probability").to_numpy(zero_copy_only=False)[hits]
        return chances

    def ceilings(self, outputs: pa.StructArray, width: int = 0) -> NDArray[np.float64]:
        """The most that an unwritten label can have: the least written, or 0 if a ranking of `width` has room left."""
        entries, sizes = unnest(pc.struct_field(outputs, [self.member]))
        least = np.where(sizes < width, 0.0, 1.0)
        np.minimum.at(least, owners(sizes), entries.field("probability").to_numpy(zero_copy_only=False))
        return least

    def equals(self, values: pa.Array) -> NDArray[np.bool_]:
        """Which values are `label`, or are lists that have it."""
        if hasattr(values, "value_lengths"):
            members, sizes = unnest(values)
            return np.bincount(owners(sizes)[self.equals(members)], minlength=len(values)) > 0
        assert self.label is not None
        same = pc.equal(values.cast(self.label.type), self.label).fill_null(False)
        return np.asarray(same.to_numpy(zero_copy_only=False))


def _typed(address: str, label: Any, kind: pa.DataType) -> pa.Scalar:
    """A command gives every label as text."""
    try:
        return pa.scalar(label).cast(kind)
    except (pa.ArrowException, OverflowError):
        raise rf.SchemaError(f"{address}: its labels are {kind}, and {label!r} is not. Check --label.") from None

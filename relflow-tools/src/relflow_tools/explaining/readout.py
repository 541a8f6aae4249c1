"""The one number of a prediction that an explanation follows, chosen by the output's shape."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

import relflow as rf
from relflow_tools.explaining.paths import owners, unnest


@dataclass(frozen=True)
class Readout:
    """A numeric member, or the probability of one `label` in a member that ranks labels."""

    member: str
    label: Any = None

    @classmethod
    def of(cls, address: str, output: pa.StructArray) -> Self:
        """For one prediction: its likeliest label if it ranks labels, and otherwise its first number."""
        for member in output.type:
            entry = member.type.value_type if pa.types.is_list(member.type) else pa.null()
            if pa.types.is_struct(entry) and {"value", "probability"} <= set(entry.names):
                entries = unnest(output.field(member.name))[0]
                if len(entries):
                    return cls(member.name, entries[int(np.argmax(entries.field("probability")))]["value"])
        for member in output.type:
            if pa.types.is_floating(member.type) or pa.types.is_duration(member.type):
                return cls(member.name)
        raise rf.SchemaError(
            f"{address}: this prediction has the members {output.type.names}, with no single number or ranked label "
            "to follow. Explain another row or target."
        )

    def describe(self, output: pa.StructArray) -> str:
        if self.label is not None:
            return f"probability of {self.label.as_py()}"
        return self.member + (" in seconds" if pa.types.is_duration(output.type[self.member].type) else "")

    def __call__(self, outputs: pa.StructArray) -> NDArray[np.float64]:
        values = pc.struct_field(outputs, [self.member])
        if self.label is None:
            numbers = values.to_numpy(zero_copy_only=False)
            return np.asarray(numbers / np.timedelta64(1, "s") if numbers.dtype.kind == "m" else numbers, np.float64)
        entries, sizes = unnest(values)
        hits = pc.equal(entries.field("value"), self.label).to_numpy(zero_copy_only=False)
        chances = entries.field("probability").to_numpy(zero_copy_only=False)
        return np.asarray(np.bincount(owners(sizes), hits * chances, len(outputs)), np.float64)

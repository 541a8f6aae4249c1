"""Some rows, encoded."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from relflow.arrow.layouts import Indices
from relflow.contracts.tensorfield import TensorFieldBase
from relflow.structs.geometry import Items, Positions
from relflow.tokens import Strata


@dataclass(frozen=True, eq=False)
class Nesting:
    """Where a branch's items were in the user's data, so that output can nest as the input did."""

    rows: Indices  # (items,)
    owner: Indices  # (items,)
    origin: Indices  # (items,) the position in the user's list
    sizes: Indices  # (parents,) the size of that list, or -1 where it is null


class Batch:
    """`batch[address]` is a leaf's TensorField.

    Not a Mapping or a dataclass, which Lightning would take apart and fail to put together.
    """

    def __init__(self, strata: Strata, seed: int) -> None:
        self.strata = strata
        self.seed = seed
        self.bound = False
        self.fields: dict[str, TensorFieldBase] = {}
        self.positions: dict[str, Positions] = {}
        self.items: dict[str, Items] = {}
        self.nesting: dict[str, Nesting] = {}
        self.observations: dict[str, Any] = {}
        self.sources: dict[str, pa.DataType] = {}
        #: `(rows,)` each record's sample weight, if the run has any.
        self.weights: NDArray[np.float64] | None = None
        #: The further parts of a batch that has too many items to compute at once.
        self.rest: list[Batch] = []
        #: For each target, this part's share of the positions that the whole batch selects. Absent means all.
        self.shares: dict[str, float] = {}
        #: In training, the names of the preprocess steps, and the columns that were read for them or the schema.
        self.steps: tuple[str, ...] = ()
        self.columns: pa.Schema | None = None
        #: In prediction, each given row's position among those that the steps left, or null.
        self.placement: pa.Array | None = None

    def __getitem__(self, address: str) -> Any:
        return self.fields[address]

    def __iter__(self) -> Iterator[str]:
        return iter(self.fields)

    def __contains__(self, address: str) -> bool:
        return address in self.fields

    def keys(self) -> list[str]:
        return list(self.fields)

    @property
    def parts(self) -> "list[Batch]":
        return [self, *self.rest]

    @property
    def rows(self) -> Indices:
        """The rows of the user's data that this batch holds."""
        return np.concatenate([part.nesting["/"].rows for part in self.parts])

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        def moved(parts: Mapping[str, Any]) -> dict[str, Any]:
            return {address: part.to(device) for address, part in parts.items()}

        if torch.device(device).type != "cpu":
            self.fields, self.positions, self.items = moved(self.fields), moved(self.positions), moved(self.items)
            self.observations = moved(self.observations)
        return self

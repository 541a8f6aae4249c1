"""One leaf's input and targets in one batch as tensors, and what a datatype may know while it makes them."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from tensordict import TensorDictBase
from torch import Tensor

from relflow.address import Address
from relflow.arrow.layouts import Indices
from relflow.arrow.ragged import RaggedField
from relflow.schema.tree import Schema
from relflow.structs.packages import TensorInput, taken
from relflow.tokens import Strata, Tokens


@dataclass(frozen=True, eq=False)
class Context:
    """The last argument of `TensorField.new`.

    Attributes:
        state: The embedder's `context`: a resource that is safe to use in a data worker.
        salt: The same for every field of a batch. It changes with each training step, and is constant otherwise.
        pristine: In training, the field before any masking; otherwise None. Count its values; encoding them leaks.
        source_type: The Arrow type that the field was first trained on, if it has been.
        seed: Differs by field, step and rank, and seeds `random`.
        references: For each address in the request's `references()`, what the model sees of that leaf, in this
            field's geometry. An ancestor's value is repeated at each position beneath it. A hidden value is absent.
    """

    state: Any = None
    salt: int = 0
    pristine: RaggedField | None = None
    source_type: pa.DataType | None = None
    seed: int = 0
    references: Mapping[str, RaggedField] = field(default_factory=dict)

    @cached_property
    def random(self) -> np.random.Generator:
        """A generator for augmentation, which gives the same draws in any worker and after a resume."""
        return np.random.default_rng(self.seed)


class TensorFieldBase(ABC):
    """Every attribute has the leaf's geometry as its leading shape.

    Attributes:
        state: The Tokens value of each input position.
        content: The encoded input: a Tensor or a TensorDict.
        present: Neither padded nor skipped.
        trainable: Selected for the loss.
        inferred: The model does not see the value.
        targets: A TensorDict of `state` and `content`.
        members: For values of varying size, flat input values that `content` points into. It has no geometry.
        sample_weight: In `loss` and `calibrate` of a datatype with `weighted=True`, the weight of each position's
            record: doubles, positive wherever `trainable`. None in a run without weights.
        held: Where `schema.holds(request)`, the labels of the input, before any augmentation: the flat position of
            each, ascending, and its id in the attribute `labels`, as NumPy arrays. A position with several labels comes
            once for each, and one without a value never. Without it, nothing counts, matches or points at them.
        measures: Once bound, if the embedder `binds_measures`: for each flat position, the slot of the kind of thing
            that it measures, or -1 if that is unknown or there is no value; and `(positions, n)` numbers on a scale
            near one. Both are NumPy arrays.

    Any further keyword becomes an attribute that belongs to the batch as a whole.
    """

    sample_weight: Tensor | None = None
    held: tuple[Indices, Indices] | None = None
    measures: tuple[Indices, NDArray[np.float64]] | None = None

    def __init__(
        self,
        *,
        state: Tensor,
        content: Any,
        present: Tensor,
        trainable: Tensor,
        inferred: Tensor,
        targets: Any,
        members: Tensor | None = None,
        **shared: Any,
    ) -> None:
        self.state = state
        self.content = content
        self.present = present
        self.trainable = trainable
        self.inferred = inferred
        self.targets = targets
        self.members = members
        vars(self).update(shared)

    @classmethod
    @abstractmethod
    def new(
        cls,
        input: RaggedField,
        target: RaggedField,
        present: Tensor,
        trainable: Tensor,
        inferred: Tensor,
        address: Address,
        schema: Schema,
        strata: Strata,
        context: Context,
    ) -> Self:
        """Encode the two projections. This may run in a data worker, so it changes no learned state."""

    @property
    def answered(self) -> Tensor:
        """The positions that are selected for the loss and whose target has a value.

        Override it to leave out answers that cannot be scored, and allow in `loss` for none being left.
        """
        valued: Tensor = self.targets["state"] == Tokens.valued
        return self.trainable & valued

    @property
    def unseen(self) -> Tensor | None:
        """Once bound, the positions whose input has a label that training never met. None without a vocabulary."""
        return None

    def weighted_mean(self, values: Tensor, at: Tensor | None = None) -> tuple[Tensor, float]:
        """The mean of `values` by sample weight, and their total weight: the `value` and `count` to track.

        `values` has a row for each `answered` position, or for those that the mask or index `at` picks among them.
        Further axes are averaged. The mean of no rows is zero.
        """
        values = values if values.is_floating_point() else values.double()
        if self.sample_weight is None or not len(values):
            return (values.mean() if len(values) else values.sum()), len(values)
        weights = self.sample_weight[self.answered]
        weights = weights if at is None else weights[at]
        if len(weights) != len(values):
            raise ValueError(f"weighted_mean() got {len(values)} rows for {len(weights)} answered positions.")
        total = weights.sum()
        return (values.reshape(len(values), -1).mean(1) * (weights / total)).sum().to(values.dtype), float(total)

    def replace(self, **changes: Any) -> Self:
        """A copy with some attributes changed."""
        field = copy.copy(self)
        vars(field).update(changes)
        return field

    def to(self, device: torch.device) -> Self:
        return self.replace(**{name: value.to(device) for name, value in tensors_of(self).items()})

    def take(self, index: Tensor) -> Self:
        """The positions at the flat `index`, in the geometry `(len(index),)`."""
        names = ("state", "content", "present", "trainable", "inferred", "targets")
        weight = () if self.sample_weight is None else ("sample_weight",)
        return self.replace(**{name: taken(getattr(self, name), index, self.state.ndim) for name in names + weight})

    def inputs(self, index: Tensor | None) -> TensorInput:
        """What an embedder may see of the positions at the flat `index`. None stands for all of a packed field."""
        if index is None:
            return TensorInput(self.state, self.content, self.members)
        axes = self.state.ndim
        return TensorInput(taken(self.state, index, axes), taken(self.content, index, axes), self.members)


def tensors_of(field: TensorFieldBase) -> dict[str, Any]:
    """The field's attributes that are a Tensor or a TensorDict, by name."""
    return {name: value for name, value in vars(field).items() if isinstance(value, Tensor | TensorDictBase)}

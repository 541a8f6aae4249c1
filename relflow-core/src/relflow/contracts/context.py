"""What a datatype may know, beside its own values, while it encodes a batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from relflow.arrow.ragged import RaggedField


@dataclass(frozen=True, eq=False)
class Context:
    """The last argument of `TensorField.new`.

    Attributes:
        state: The embedder's `context`: a resource that is safe to use in a data worker.
        salt: The same for every field of a batch. It changes with each training step, and is constant otherwise.
        pristine: In training, the field before any masking; otherwise None. Learn from it, but never encode it.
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

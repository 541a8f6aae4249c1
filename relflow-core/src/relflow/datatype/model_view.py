"""All that a datatype may ask of the model that runs it."""

from typing import Any, Protocol

import pyarrow as pa
from torch import Tensor

from relflow.schema.tree import Schema
from relflow.tokens import Strata


class ModelView(Protocol):
    """The `module` that `loss`, `learn`, `output`, `write` and `calibrate` are given."""

    @property
    def schema(self) -> Schema:
        """The model's schema. `schema.requests[address]` has a field's options."""

    @property
    def idle(self) -> bool:
        """Whether no Trainer is running the model."""

    def embedder(self, address: str) -> Any:
        """The datatype's embedder for the leaf at `address`."""

    def decoder(self, address: str) -> Any:
        """The datatype's decoder for the leaf at `address`."""

    def source_type(self, address: str) -> pa.DataType | None:
        """The Arrow type that the leaf at `address` was first trained on, if it has been."""

    def loss_scale(self, address: str, strata: Strata, learned: Tensor) -> Tensor:
        """What to divide errors by, given a scale that training keeps learning, such as a running deviation.

        While a fit validates, it is the scale of its first validation, so that its losses can be compared. At any other
        time it is `learned` itself.
        """

    def track(self, key: tuple[str, Strata, str, str], value: Tensor | float | Any, count: float | None = None) -> Any:
        """Record a mean over `count` things, or a Metric, under `(address, strata, metric, component)`.

        Its name is `metric` if `component` is "content", and otherwise `component_metric`. A mean is averaged over
        batches and ranks. An `rf.Metric` or a torchmetrics Metric, which you keep on the decoder and have just updated,
        is merged across ranks, computed and reset. It may compute a scalar or a dict of them. A metric must be finite,
        so do not track one that has nothing to measure.
        """

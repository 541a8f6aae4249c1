"""A model without Lightning: its learned state, and the four things that every caller does with a batch."""

import warnings
from dataclasses import replace
from typing import Any

import pyarrow as pa
from torch import Tensor, nn

from relflow.datatype.metric import Metric
from relflow.errors import RelflowWarning, SchemaError
from relflow.schema.tree import Schema
from relflow.structs.packages import Prediction
from relflow.tokens import Strata
from relflow_runtime.batching.batch import Batch, Bound, Encoded
from relflow_runtime.batching.binding import bind
from relflow_runtime.blend.module import Blend
from relflow_runtime.inference.output import Writer
from relflow_runtime.metrics import loss
from relflow_runtime.metrics.collector import Tracker
from relflow_runtime.metrics.loss import Objective
from relflow_runtime.network.network import Network
from relflow_runtime.network.torch_state import seeded
from relflow_runtime.preprocessing.last_fit import TrainedWith


class Executor(nn.Module):
    """Binds, runs, scores and writes. It is the `ModelView` that datatypes are given."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.network = Network(schema)
        self.blend = Blend()
        self.trained_with = TrainedWith()
        self.tracker = Tracker()
        #: One entry for each epoch of every fit so far.
        self.history: list[dict[str, Any]] = []

    @property
    def schema(self) -> Schema:
        """The model's fields and options."""
        return self.network.schema

    @property
    def idle(self) -> bool:
        """Whether no Trainer is running this model."""
        return True

    def embedder(self, address: str) -> Any:
        """The datatype's embedder for the leaf at `address`."""
        return self.network.leaves[self.schema.leaf(address).address].embedder

    def decoder(self, address: str) -> Any:
        """The datatype's decoder for the leaf at `address`."""
        decoder = self.network.leaves[self.schema.leaf(address).address].decoder
        if decoder is None:
            raise SchemaError(f"{address} has no decoder, since it is neither a target nor embed=True.")
        return decoder

    def source_type(self, address: str) -> pa.DataType | None:
        """The Arrow type that the leaf at `address` was first trained on, if it has been."""
        return self.network.leaves[self.schema.leaf(address).address].source.datatype

    def loss_scale(self, address: str, strata: Strata, learned: Tensor) -> Tensor:
        """What a datatype divides its errors by. Outside a fit, that is the scale that it has learned."""
        return learned

    def track(
        self, key: tuple[str, Strata, str, str], value: Tensor | float | Metric, count: float | None = None
    ) -> Any:
        """Record a metric under `(address, strata, metric, component)`, and return `value`.

        A scalar is a mean over `count` things. A Metric has been updated already; the runtime reduces and resets it.
        The name is `metric` for the component "content", and `component_metric` for any other.
        """
        address, strata, metric, component = key
        name = str(metric) if component == "content" else f"{component}_{metric}"
        self.tracker.track(Strata(strata), address, name, value, count)
        return value

    def forward(self, batch: Batch[Encoded]) -> dict[str, Prediction]:
        """The prediction of each leaf that has selected positions."""
        return self._run(self._bound(batch).parts[0])[1]

    @property
    def _fitted(self) -> bool:
        # A loop of one's own leaves no history, but its batches teach the fields their types.
        return bool(self.history) or any(leaf.source.datatype is not None for leaf in self.network.leaves.values())

    def _warn_if_unfitted(self, consequence: str) -> None:
        if not self._fitted:
            message = f"This model was never fitted, so {consequence}. Call fit first, or load a fitted model."
            warnings.warn(message, RelflowWarning, stacklevel=2)

    def _bound(self, batch: Batch[Encoded]) -> Batch[Bound]:
        return Batch([part if isinstance(part, Bound) else self._bind(part) for part in batch.parts], batch.origin)

    def _bind(self, part: Encoded) -> Bound:
        if part.strata == Strata.train:
            self.blend.drop_for_training()
        bound = bind(self, self.network, part)
        return bound if self.blend.members is None else replace(bound, blends=self.blend.of(self.network, part))

    def _run(self, part: Bound) -> tuple[dict[str, Tensor], dict[str, Prediction]]:
        """Every branch's tokens, and the predictions."""
        network = self.network
        tokens = network(part.layouts)
        decoded = {address: each for address, each in part.positions.items() if len(each.selected)}
        own = {address: network.decode(address, tokens, each, part) for address, each in decoded.items()}
        return tokens, own | {at: replace(own[at], blend=blend) for at, blend in part.blends.items() if at in own}

    def _loss(self, batch: Batch[Encoded]) -> Tensor:
        """The loss, with the metrics recorded in `tracker`."""
        parts, objective = self._bound(batch).parts, Objective(self, self.network, self.tracker)
        with seeded(parts[0].seed, parts[0].device):
            return loss.summed(lambda part: objective(part, self._run(part)[1]), parts, self.parameters())

    def _written(self, batch: Batch[Encoded], writer: Writer) -> pa.Table:
        parts, placement = self._bound(batch).parts, batch.origin.placement
        with seeded(parts[0].seed, parts[0].device):
            tables = [writer(part, *self._run(part)) for part in parts]
        table = tables[0] if len(tables) == 1 else pa.concat_tables(tables)
        return table if placement is None else table.take(placement)

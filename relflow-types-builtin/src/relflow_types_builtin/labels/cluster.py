"""Cluster: labels that share a few latent representations, so that rare ones borrow strength from their kind."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
import torch
from lightning import Callback, LightningModule, Trainer
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn import functional

import relflow as rf
from relflow_types_builtin.labels import one_label_target, options
from relflow_types_builtin.labels.held_labels import PointingDecoder

cluster = rf.Extension(
    name="cluster",
    types=options.TYPES,
    arrow=options.MATCHERS,
    packed=True,
    weighted=True,
    features="label",
    maximized=options.RANKING,
    structural={"bounds": "Embedder"},
)

#: A rare label gets few updates, so each must move its assignment far.
_GAIN = 50.0
_BALANCING_RATE = 0.1
_ASSIGNED_LOGIT = 12.0


@cluster.register
class Request(options.LabelRequest):
    """A label that the model groups with others that behave alike. As a target, it is written as Category is.

    Attributes:
        bounds: The fewest and the most clusters to use.
    """

    type: Literal["cluster"] = "cluster"
    bounds: tuple[options.Count, Annotated[options.Count, pydantic.Field(le=4096)]] = (2, 16)

    @pydantic.model_validator(mode="after")
    def check_bounds(self) -> Self:
        if self.bounds[0] > self.bounds[1]:
            raise ValueError(f"bounds={self.bounds} must give the fewest clusters first, and then the most.")
        return self

    @classmethod
    def assignments(cls, model: rf.Model, address: str) -> Mapping[Any, int]:
        """The number of each label's most likely cluster, in slot order."""
        embedder = cls.embedder_in(model, address)
        with torch.no_grad():
            clusters = embedder.logits(embedder.table.rows()).argmax(1).tolist()
        return MappingProxyType(dict(zip(embedder.vocabulary.labels, clusters, strict=True)))

    @classmethod
    def assign(cls, model: rf.Model, address: str, assignments: Mapping[Any, int]) -> None:
        """Put labels, known or new, into clusters. Later training may move them again."""
        embedder = cls.embedder_in(model, address)
        most = embedder.request.bounds[1]
        if not model.idle:
            raise rf.TrainingError.at(address, "labels cannot be assigned while a Trainer runs. Wait until it ends.")
        for label, number in assignments.items():
            if not isinstance(number, int | np.integer) or not 0 <= number < most:
                raise rf.DataError.at(address, f"cannot put {label!r} in {number!r}. Map labels to 0 to {most - 1}.")
        slots = options.admit(embedder, list(assignments))
        chosen = functional.one_hot(torch.tensor(list(assignments.values()), dtype=torch.int64), most)
        embedder.table.weight.data[slots] = (_ASSIGNED_LOGIT * chosen.to(embedder.toll) + embedder.toll) / _GAIN


@cluster.register
class TensorField(options.ScalarField):
    pass


@cluster.register
class Embedder(options.ScalarEmbedder):
    toll: Tensor

    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        most = self.request.bounds[1]
        self.table = self.vocabulary.table(most, std=0.1 / _GAIN)
        self.unavailable = nn.Parameter(torch.zeros(most))
        self.centres = nn.Parameter(0.5 * torch.randn(most, schema.d_model))
        self.register_buffer("toll", torch.zeros(most))
        self._met: Tensor | None = None

    def logits(self, rows: Tensor) -> Tensor:
        return _GAIN * rows - self.toll

    def shares(self, rows: Tensor) -> Tensor:
        """`(labels, clusters)`: how each label is divided among the clusters."""
        mixture = self.logits(rows).softmax(1)
        if not self.training:
            return mixture
        # A label trains on its best cluster alone, or groups would hide in mixtures. The gradient is the mixture's.
        return mixture + (functional.one_hot(mixture.argmax(1), len(self.toll)) - mixture.detach())

    def vectors(self, content: Tensor) -> Tensor:
        # Not in `bind`: without an optimizer step to answer it, a toll only harms what has been learned.
        if self._met is not None and self.training and torch.is_grad_enabled() and self.table.weight.requires_grad:
            self._balance(self._met)
        self._met = None
        shares = torch.where(content[:, None] >= 0, self.shares(self.table(content)), self.unavailable.softmax(0))
        return shares @ self.centres

    def bind(self, field: Any, strata: rf.Strata) -> rf.TensorFieldBase:
        bound = super().bind(field, strata)
        if strata == rf.Strata.train:
            slots = torch.cat([bound.content.flatten(), bound.targets["content"].flatten()]).unique()
            self._met = slots[slots >= 0]
        return bound

    @torch.no_grad()
    def _balance(self, slots: Tensor) -> None:
        """Charge a toll for a cluster that holds so many labels that fewer than `bounds[0]` clusters would do."""
        held = self.logits(self.table.weight[slots]).argmax(1).bincount(minlength=len(self.toll))
        held = self.toll.new_tensor(rf.gather(held.tolist())).sum(0)
        fewest = self.request.bounds[0]
        if held.sum() >= fewest:
            self.toll += _BALANCING_RATE * (held / held.sum() * (fewest - 0.75) - 1)
            self.toll.clamp_(min=0)

    @torch.no_grad()
    def fill(self) -> None:
        """Meet the lower bound, by moving into empty clusters the labels that are nearest to them already."""
        logits = self.logits(self.table.rows())
        best, chosen = logits.max(1)
        while (held := chosen.bincount(minlength=len(self.toll))).count_nonzero() < min(
            self.request.bounds[0], len(best)
        ):
            gaps = torch.where((held[chosen, None] > 1) & (held == 0), best[:, None] - logits, torch.inf)
            label, empty = divmod(int(gaps.argmin()), len(held))
            self.table.weight[label, empty] += (gaps[label, empty] + 0.01) / _GAIN
            chosen[label] = empty


@cluster.callback
class KeepBounds(Callback):
    """A fit may end with an early epoch's state, which balancing had not yet spread."""

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for module in pl_module.modules():
            if isinstance(module, Embedder) and module.table.weight.requires_grad:
                module.fill()


@cluster.register
class Decoder(PointingDecoder):
    """Scores the clusters. Within one, labels are as likely as they are frequent."""

    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.head = nn.Linear(schema.d_model, self.request.bounds[1])

    def attach(self, embedder: Embedder) -> None:
        # In a tuple, so that the embedder is not saved a second time as a part of this module.
        self._embedder = (embedder,)
        super().attach(embedder)

    def decode(self, pooled: Tensor) -> TensorDict:
        return TensorDict({"query": self.head(pooled)}, pooled.shape[:-1])

    def keys(self, slots: Tensor) -> Tensor:
        (embedder,) = self._embedder
        return embedder.shares(embedder.table.rows(slots))


@cluster.register
class Export(rf.ExportBase):
    def encode(self, source: rf.Source) -> rf.Symbol:
        return source.labels(self.embedder.vocabulary)

    def embed(self, source: rf.Source) -> rf.Symbol:
        embedder = self.embedder
        shares = torch.cat([embedder.shares(embedder.table.rows()), embedder.unavailable.softmax(0)[None]])
        slots = self.encode(source).clamp(-1)  # An unknown label takes the last row.
        vectors: rf.Symbol = source.graph.constant(shares)[slots] @ embedder.centres
        return vectors

    def write(self, decoded: rf.Decoded) -> dict[str, Any]:
        return one_label_target.exported(self, decoded)


cluster.register(one_label_target.loss)
cluster.register(one_label_target.output)
cluster.register(one_label_target.write)
cluster.register(one_label_target.compare)

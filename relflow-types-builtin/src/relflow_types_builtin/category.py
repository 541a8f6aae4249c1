"""Category: one label out of a vocabulary that grows as training meets new ones."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

import relflow as rf
from relflow_types_builtin import choice, labels, snapshots

category = rf.Extension(
    name="category",
    types=labels.TYPES,
    arrow=labels.MATCHERS,
    packed=True,
    weighted=True,
    maximized=labels.RANKING,
    structural={},
)

#: Seeded keys start larger than random ones, which are only noise, so that training builds on them.
_KEY_SCALE = 0.1
_MOST_CLASSES = 10
#: With many labels a model memorises records by them. Hiding this share lowered the loss on every basket task.
_MANY, _FORGOTTEN = 100, 0.15


@category.register
class Request(labels.LabelRequest):
    """A label, as the user writes it. As a target, it is written as `value`, `probability` and `topk`."""

    type: Literal["category"] = "category"

    @classmethod
    def initialize(cls, model: rf.Model, address: str, vectors: snapshots.Snapshot) -> None:
        """Seed labels, known or new, with vectors from embed_train. Other labels and every count stay as they are.

        Args:
            model: A model that no Trainer is running.
            address: One of its Category fields.
            vectors: What `read_snapshot` returns, a snapshot's path, or an Arrow table of labels and vectors.
        """
        embedder = cls.embedder_in(model, address)
        if not model.idle:
            raise rf.TrainingError(f"{address}: labels cannot be initialized while a Trainer runs. Wait until it ends.")
        given, matrix = snapshots.read(vectors, embedder.request)
        rows = torch.from_numpy(snapshots.project(matrix, model.schema.d_model))  # (labels, d_model)
        slots = torch.from_numpy(embedder.vocabulary.admit(given))
        weight = embedder.table.weight.data
        weight[slots] = (embedder.table.std * rows).to(weight)
        if embedder.request.reconstructed:
            model.decoder(address).table.weight.data[slots] = (_KEY_SCALE * rows).to(weight)


@category.register
class TensorField(labels.ScalarField):
    pass


@category.register
class Embedder(labels.ScalarEmbedder):
    pointwise = True

    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.table = self.vocabulary.table(schema.d_model, std=0.3, fade=labels.FADE)

    def vectors(self, content: Tensor) -> Tensor:
        vectors: Tensor = self.table(content)  # An unknown label gets zeros.
        return vectors


@category.register
class Group(rf.TableGroup):
    def bind(self, found: Sequence[rf.Labels], strata: rf.Strata) -> list[NDArray[np.int64]]:
        totals = [vocabulary.total for vocabulary in self.vocabularies]
        slots = super().bind(found, strata)
        for own, vocabulary, before in zip(found, self.vocabularies, totals, strict=True):
            labels.warn_of_identifiers(own.address, vocabulary, before)
        return slots


@category.register
class Decoder(labels.QueryDecoder):
    pass


category.register(choice.loss)
category.register(choice.output)
category.register(choice.write)
category.register(choice.compare)


@category.register
def suggest(values: pa.Array, *, name: str, target: bool) -> rf.Suggestion | None:
    kind = values.type
    if pa.types.is_nested(kind) or pa.types.is_temporal(kind) or pa.types.is_boolean(kind):
        return None
    count = len(values.unique())
    options = {"p_unavailable": _FORGOTTEN} if count > _MANY and not target else {}
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)):
        return rf.Suggestion(0.5, f"{count:,} different labels", options)
    if not labels.whole(values):
        return None
    if labels.named_as_code(name):
        return rf.Suggestion(0.6, f"{count:,} different integers, named as codes", options)
    if target and count <= min(_MOST_CLASSES, len(values) / 3):
        return rf.Suggestion(0.6, f"only {count} different integers, taken as classes")
    return None

"""Short cuts for a datatype with a growing vocabulary, and one label at each position."""

from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDict
from torch import Tensor

from relflow.address import Address
from relflow.arrow.ragged import RaggedField
from relflow.datatype.simple import ValueEmbedder, states
from relflow.datatype.tensorfield import Context, TensorFieldBase
from relflow.growth.labels import Labels
from relflow.growth.vocabulary import Vocabulary
from relflow.schema.tree import Schema
from relflow.tokens import Strata, Tokens


class LabelField(TensorFieldBase):
    """Content is batch-local ids into `labels` until it is bound, and then slots. An unknown label is negative."""

    labels: Labels

    @property
    def unseen(self) -> Tensor:
        unknown: Tensor = self.content < 0
        return unknown & (self.state == Tokens.valued)

    @classmethod
    def normalize(cls, field: RaggedField, request: Any) -> RaggedField:
        """The field with its values as they should be learned. By default, as they are."""
        return field

    @classmethod
    def augment(cls, ids: NDArray[np.int64], request: Any, context: Context) -> NDArray[np.int64]:
        """The input ids to train on. Setting some to -1 teaches the model to do without a known label."""
        return ids

    @classmethod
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
        request = schema.requests[address]
        input, target = cls.normalize(input, request), cls.normalize(target, request)
        labels = Labels.collect(input, target, exposed=context.pristine and cls.normalize(context.pristine, request))
        ids = labels.ids(input.values)
        held = (input.placement, ids.copy()) if schema.holds(request) else None
        if strata == Strata.train:
            ids = cls.augment(ids, request, context)
        answers = torch.from_numpy(target.place(labels.ids(target.values), fill=-1))
        return cls(
            state=states(input),
            content=torch.from_numpy(input.place(ids, fill=-1)),
            present=present,
            trainable=trainable,
            inferred=inferred,
            targets=TensorDict({"state": states(target), "content": answers}, target.shape),
            labels=labels,
            held=held,
        )


class LabelEmbedder(ValueEmbedder):
    """Owns a `vocabulary` and binds a `LabelField` to it, so that `vectors` is given slots."""

    def __init__(self, schema: Schema, address: Address) -> None:
        super().__init__(schema, address)
        self.vocabulary = Vocabulary()

    def bind(self, field: Any, strata: Strata) -> TensorFieldBase:
        slots = self.vocabulary.bind(field.labels, strata).to(field.state.device)
        targets = {"state": field.targets["state"], "content": slots[field.targets["content"]]}
        bound: TensorFieldBase = field.replace(
            content=slots[field.content], targets=TensorDict(targets, field.state.shape)
        )
        return bound


class TableEmbedder(LabelEmbedder):
    """A label's vector is its row in `table`, and an unknown label's is zero.

    A `TableGroup` needs no method for it, and an Export needs no `embed`. `std` and `fade` are `Vocabulary.table`'s.
    """

    pointwise = True
    std: ClassVar[float] = 0.3
    fade: ClassVar[int | None] = None

    def __init__(self, schema: Schema, address: Address) -> None:
        super().__init__(schema, address)
        self.table = self.vocabulary.table(schema.d_model, std=self.std, fade=self.fade)

    def vectors(self, content: Tensor) -> Tensor:
        vectors: Tensor = self.table(content)
        return vectors

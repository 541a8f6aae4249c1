"""Category: one label out of a vocabulary that grows as training meets new ones."""

from typing import Literal

from torch import Tensor

import relflow as rf
from relflow_types_builtin import choice, labels

category = rf.Extension(name="category", types=labels.TYPES, arrow=labels.MATCHERS, packed=True)


@category.register
class Request(labels.LabelRequest):
    """A label, as the user writes it. As a target, it is written as `value`, `probability` and `topk`."""

    type: Literal["category"] = "category"


@category.register
class TensorField(labels.ScalarField):
    pass


@category.register
class Embedder(labels.ScalarEmbedder):
    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.table = self.vocabulary.table(schema.d_model, std=0.3)

    def vectors(self, content: Tensor) -> Tensor:
        vectors: Tensor = self.table(content)  # An unknown label gets zeros.
        return vectors


@category.register
class Decoder(labels.QueryDecoder):
    pass


category.register(choice.loss)
category.register(choice.output)
category.register(choice.write)

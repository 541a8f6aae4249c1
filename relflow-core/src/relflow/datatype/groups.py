"""How a datatype embeds all its plain inputs in one branch at once, so that a wide record costs few calls."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relflow.datatype.simple import LinearEmbedder, embeds_as
from relflow.growth.labels import Labels
from relflow.growth.table import Table
from relflow.growth.vocabulary import Vocabulary, bind_together
from relflow.tokens import Strata


class GroupBase:
    """Some fields of one datatype in one branch, none of them masked. It owns no state: that stays in `embedders`.

    It is built again when the schema changes.
    """

    def __init__(self, embedders: Sequence[Any]) -> None:
        self.embedders = embedders


class LinearGroup(GroupBase):
    """For a `ValueField` that encodes a value as one number, whose vector is linear in features of that number.

    `encode` may read only `context.source_type`, since its result is kept from one step to the next. For a
    `LinearEmbedder` of width 1 there is nothing to write. For any other embedder, define `features` and `weights`.
    """

    def learn(self, content: NDArray[Any], valued: NDArray[np.bool_]) -> None:
        """Take in a training batch, as `observe` and `learn` do for one field. Both are `(fields, items)`."""

    def features(self, content: Tensor) -> Tensor:
        """`(fields, features, items)` for `(fields, items)` content. A null is given as zero, and must stay finite."""
        return torch.stack([content, torch.ones_like(content)], dim=1)  # The ones are for the bias.

    def weights(self) -> Tensor:
        """`(fields, features, d_model)`."""
        if not embeds_as(self.embedders[0], LinearEmbedder):
            raise NotImplementedError(
                "its Embedder is no plain LinearEmbedder. Define Group.features and Group.weights"
            )
        return torch.stack([torch.cat([each.linear.weight.T, each.linear.bias[None]]) for each in self.embedders])


class TableGroup(GroupBase):
    """For a `LabelField` and a `LabelEmbedder` whose vector is its label's row in a table, and zero if unknown.

    For a `TableEmbedder` there is nothing to write. `vocabularies` has each field's vocabulary.
    """

    def __init__(self, embedders: Sequence[Any]) -> None:
        super().__init__(embedders)
        self.vocabularies: list[Vocabulary] = [embedder.vocabulary for embedder in embedders]
        self.tables: list[Table] = [self.table(embedder) for embedder in embedders]

    def table(self, embedder: Any) -> Table:
        """A field's table. By default, its embedder's `table`."""
        table: Table = embedder.table
        return table

    def bind(self, labels: Sequence[Labels], strata: Strata) -> list[NDArray[np.int64]]:
        """For each field, the slots of its labels, with -1 for an unknown one."""
        return bind_together(self.vocabularies, labels, strata)

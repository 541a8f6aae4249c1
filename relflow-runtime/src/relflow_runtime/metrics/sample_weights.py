"""Spreads each record's sample weight over a target's positions, and divides a target by weight."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from relflow.datatype.tensorfield import TensorFieldBase
from relflow.schema.nodes import RequestBase
from relflow.structs.packages import Prediction, taken
from relflow.tokens import Tokens
from relflow_runtime.batching.batch import Bound


def position_weights(leaf: RequestBase, part: Bound) -> Tensor:
    """The weight of each position's record, which is one by default, with the leading shape of the prediction."""
    positions = part.positions[leaf.address]
    weights = torch.from_numpy(np.ones(len(part.rows)) if part.weights is None else part.weights)  # (rows,)
    weights = weights.to(positions.selected.device)
    if not leaf.extension.packed:
        return weights.view(-1, *(1 for _ in positions.shape[1:])).expand(positions.shape)
    index = positions.selected
    if len(leaf.enclosing_scopes) == 1 and len(index) == len(weights):
        return weights
    for branch in leaf.enclosing_scopes[:0:-1]:
        index = part.layouts[branch.address].owner[index]
    return weights[index]


def narrowed(field: TensorFieldBase, chosen: Tensor) -> TensorFieldBase:
    """The field as if its masks had selected only the `chosen` of its positions."""
    dropped = field.trainable & ~chosen
    if not dropped.any():
        return field
    targets = field.targets.copy()
    targets["state"] = targets["state"].masked_fill(dropped, Tokens.masked)
    return field.replace(trainable=field.trainable & chosen, targets=targets)


def answers_in(field: TensorFieldBase) -> Tensor:
    """The positions that a datatype's loss is a mean over."""
    answers: Tensor = field.trainable & (field.targets["state"] != Tokens.null)
    return answers


def by_weight(
    leaf: RequestBase, prediction: Prediction, field: TensorFieldBase, weights: Tensor
) -> Iterator[tuple[float, Prediction, TensorFieldBase]]:
    """Each distinct weight among the answers, with a prediction and a field that select only its positions."""
    for weight in weights[answers_in(field)].unique().tolist():
        chosen = weights == weight
        if chosen.all():
            yield weight, prediction, field
        elif leaf.extension.packed:
            index = chosen.nonzero()[:, 0]
            parts = {name: getattr(prediction, name) for name in ("payload", "state", "embedding")}
            parts = {name: taken(part, index, axes=1) for name, part in parts.items() if part is not None}
            yield weight, replace(prediction, **parts), field.take(index)
        else:
            yield weight, prediction, narrowed(field, chosen)

"""Tells a model that has begun to learn from one that still predicts much the same for every record."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from relflow.growth import ranks
from relflow.structs.packages import Prediction, taken
from relflow.tokens import Strata
from relflow_runtime.batching.batch import Batch, Encoded
from relflow_runtime.inference.executor import Executor
from relflow_runtime.metrics.loss import Objective
from relflow_runtime.network.torch_state import frozen

#: A model whose loss is a share below a constant's loses about twice that share when its predictions are shuffled.
MIN_LOSS_BY_SHUFFLING = 0.03
#: Both losses are of the same rows, so few are needed.
_ROWS = 500


def has_learned(model: Executor, validation: Iterable[Batch[Encoded]]) -> bool:
    """Whether its predictions suit their own rows clearly better than other rows. Every rank gets the same answer."""
    objective, own, shuffled, rows = Objective(model, model.network, model.tracker), 0.0, 0.0, 0
    try:
        with frozen(model):
            for batch in validation:
                for part in model._bound(batch).parts:
                    predictions = model._run(part)[1]
                    own += float(objective(part, predictions))
                    shuffled += float(objective(part, {at: _shuffled(each) for at, each in predictions.items()}))
                if (rows := rows + len(batch.rows)) >= _ROWS:
                    break
    finally:
        model.tracker.discard(Strata.validate)
    own, shuffled = map(sum, zip(*ranks.gather((own, shuffled)), strict=True))
    return shuffled - own > MIN_LOSS_BY_SHUFFLING * abs(own)


def _shuffled(prediction: Prediction) -> Prediction:
    if (state := prediction.state) is None:
        return prediction
    order = torch.randperm(len(state), generator=torch.Generator().manual_seed(0)).to(state.device)
    return replace(prediction, payload=taken(prediction.payload, order, axes=1), state=state[order])

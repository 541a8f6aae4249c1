"""How the chance of yes is scored, for Boolean and for a Category with a positive label."""

import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

import relflow as rf
from relflow_types_builtin.kept_answers import KeptAnswers

MAXIMIZED = ("auc", "average_precision")


def weights_of(batch: rf.TensorFieldBase) -> Tensor:
    """One for each answer."""
    weights = torch.ones_like(batch.state, dtype=torch.float64) if batch.sample_weight is None else batch.sample_weight
    return weights[batch.answered]


class Ranking(KeptAnswers):
    """AUC and average precision, which exist only once both answers have been met."""

    def update(self, logits: Tensor, truths: Tensor, weights: Tensor) -> None:
        self.keep(torch.stack([logits.double(), truths * weights, (1 - truths) * weights], dim=1))

    def compute(self) -> dict[str, Tensor]:
        answers = self.answers()  # (answers, 3): the logit, its weight if true, its weight if false
        logits, order = answers[:, 0].sort(descending=True)
        ends = logits.unique_consecutive(return_counts=True)[1].cumsum(0) - 1
        # The weight of the true and the false answers above each threshold, from one that none passes.
        true, false = functional.pad(answers[order, 1:].cumsum(0)[ends].T, (1, 0))
        if not true[-1] or not false[-1]:
            return {}
        recall, precision = true / true[-1], (true / (true + false))[1:]
        return {"auc": torch.trapezoid(recall, false / false[-1]), "average_precision": recall.diff() @ precision}


def track(
    module: rf.ModelView,
    address: rf.Address,
    batch: rf.TensorFieldBase,
    strata: rf.Strata,
    logits: Tensor,
    truths: Tensor,
) -> None:
    """Record the metrics, from the log odds of yes and a 1 or 0 for each answer. The decoder has a `ranking`."""
    ranking = module.decoder(address).ranking
    ranking.update(logits, truths, weights_of(batch))
    module.track((address, strata, "ranking", "content"), value=ranking)
    chances = logits.sigmoid()
    for name, values in {
        "brier": (chances - truths).square(),
        "base_rate": truths,
        "mean_probability": chances,
    }.items():
        module.track((address, strata, name, "content"), *batch.weighted_mean(values.double()))


def tables(chances: pa.Array, truths: pa.Array) -> dict[str, pa.Table]:
    """For `compare`: the chance of yes beside whether the answer was yes."""
    pairs = pa.table({"predicted": chances.cast(pa.float64()), "actual": truths})
    return {"calibration": pairs, "ranking": pairs}

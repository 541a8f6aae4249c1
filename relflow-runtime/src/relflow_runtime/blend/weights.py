"""Chooses how much each member counts, from the scores that they gave the validation rows.

Validation is one sample of one period, and sees the members before they gain from its rows. So the weights lean towards
an even share, the more if a few rows make most of the loss. A small mean error of a number is excused, as
the period's. Over ten backtests within the benchmarks' training periods, the two lowered the RMSE by 0.25% and 0.2%.
"""

import numpy as np

#: A member with less weight is not worth its time in a prediction.
MIN_WEIGHT = 0.03
#: The squared distance from an even share costs this share of the loss, and this many rows' worth more.
_EVENNESS, _EVENNESS_ROWS = 0.02, 2
#: A mean error of up to this many deviations of the errors is put down to the period. More is the member's own fault.
_PERIOD_OFFSET = 0.25
_FOLDS = 5


def best_weights(task: str, scores: np.ndarray, answers: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For `(members, outputs, rows)` scores: weights that are not negative, sum to one, and give a low loss."""
    from scipy.optimize import minimize

    weights, even = weights / weights.sum(), np.full(len(scores), 1 / len(scores))
    if task == "number":
        scores = scores - answers
        scores = scores / (np.abs(scores).max() or 1)
        offsets = (scores @ weights)[..., None]
        excused = _PERIOD_OFFSET * np.sqrt(np.square(scores - offsets) @ weights)[..., None]
        scores = scores - offsets.clip(-excused, excused)
    elif task == "binary":
        scores = np.concatenate([np.zeros_like(scores), scores], axis=1)

    def losses(shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's weighted loss, and the slope of their sum along each share."""
        blend = np.tensordot(shares, scores, 1)
        if task == "number":
            own, slopes = np.square(blend[0]), 2 * blend
        else:
            blend -= blend.max(0)
            slopes, right = np.exp(blend), (answers.astype(np.int64), np.arange(len(answers)))
            own = np.log(total := slopes.sum(0)) - blend[right]
            slopes /= total
            slopes[right] -= 1
        return own * weights, np.tensordot(scores, slopes * weights, 2)

    best = min((losses(shares)[0] for shares in (even, *np.eye(len(even)))), key=np.sum)
    least = max(float(best.sum()), 1e-30)
    pull = _EVENNESS + _EVENNESS_ROWS * np.square(best / least).sum()

    def penalised(shares: np.ndarray) -> tuple[float, np.ndarray]:
        own, slopes = losses(shares)
        return own.sum() / least + pull * np.square(shares - even).sum(), slopes / least + 2 * pull * (shares - even)

    whole = {"type": "eq", "fun": lambda shares: shares.sum() - 1, "jac": np.ones_like}
    bounds = [(0, 1)] * len(even)
    found = minimize(penalised, even, jac=True, method="SLSQP", bounds=bounds, constraints=whole, tol=1e-9).x
    # Where one member is all but exact, the search can fail on the others' huge losses.
    found = min([found.clip(0) / found.clip(0).sum(), *np.eye(len(even))], key=lambda shares: penalised(shares)[0])
    found = np.where(found >= MIN_WEIGHT, found, 0)
    return np.asarray(found / found.sum())


def held_out_weights(task: str, scores: np.ndarray, answers: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`(members, rows)`: for each row, the best weights on other rows. A loss by these was not fitted on."""
    folds, found = np.arange(len(answers)) % _FOLDS, np.zeros((len(scores), len(answers)))
    for own in (folds == fold for fold in range(_FOLDS)):
        found[:, own] = best_weights(task, scores[..., ~own], answers[~own], weights[~own])[:, None]
    return found

"""Chooses how much each member counts, from the scores that they gave the validation rows."""

import numpy as np

#: A member with less weight is not worth its time in a prediction.
MIN_WEIGHT = 0.03
_FOLDS = 5


def best_weights(task: str, scores: np.ndarray, answers: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For `(members, outputs, rows)` scores: weights that are not negative, sum to one, and give the least loss."""
    from scipy.optimize import minimize

    weights, rows = weights / weights.sum(), np.arange(len(answers))
    if task == "number":
        scores = scores - answers
        scores = scores / (np.sqrt(np.square(scores) @ weights).min() or 1)
    elif task == "binary":
        scores = np.concatenate([np.zeros_like(scores), scores], axis=1)

    def loss(shares: np.ndarray) -> tuple[float, np.ndarray]:
        blend = np.tensordot(shares, scores, 1)
        if task == "number":
            losses, slopes = np.square(blend[0]), 2 * blend
        else:
            blend -= blend.max(0)
            slopes, right = np.exp(blend), (answers.astype(np.int64), rows)
            losses = np.log(total := slopes.sum(0)) - blend[right]
            slopes /= total
            slopes[right] -= 1
        return float(losses @ weights), np.tensordot(scores, slopes * weights, 2)

    even = np.full(len(scores), 1 / len(scores))
    whole = {"type": "eq", "fun": lambda shares: shares.sum() - 1, "jac": np.ones_like}
    found = minimize(loss, even, jac=True, method="SLSQP", bounds=[(0, 1)] * len(even), constraints=whole, tol=1e-9).x
    found = np.where(found >= MIN_WEIGHT, found, 0)
    return np.asarray(found / found.sum())


def held_out_weights(task: str, scores: np.ndarray, answers: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`(members, rows)`: for each row, the best weights on other rows. A loss by these was not fitted on."""
    folds, found = np.arange(len(answers)) % _FOLDS, np.zeros((len(scores), len(answers)))
    for own in (folds == fold for fold in range(_FOLDS)):
        found[:, own] = best_weights(task, scores[..., ~own], answers[~own], weights[~own])[:, None]
    return found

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
#: The search for the weights ends at a step this small. It takes about five.
_TOLERANCE, _MOST_STEPS = 1e-6, 200


def best_weights(task: str, scores: np.ndarray, answers: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For `(members, outputs, rows)` scores: weights that are not negative, sum to one, and give a low loss."""
    weights, even = weights / weights.sum(), np.full(len(scores), 1 / len(scores))
    if task == "number":
        scores = scores - answers
        scores = scores / (np.abs(scores).max() or 1)
        offsets = (scores @ weights)[..., None]
        excused = _PERIOD_OFFSET * np.sqrt(np.square(scores - offsets) @ weights)[..., None]
        scores = scores - offsets.clip(-excused, excused)
    elif task == "binary":
        scores = np.concatenate([np.zeros_like(scores), scores], axis=1)

    def losses(shares: np.ndarray) -> np.ndarray:
        blend = np.tensordot(shares, scores, 1)
        return np.asarray(weights * (np.square(blend[0]) if task == "number" else -_log_chances(blend)[right]))

    right = None if task == "number" else (answers.astype(np.int64), np.arange(len(answers)))
    found = min((even, *np.eye(len(even))), key=lambda shares: losses(shares).sum())
    least = max(float(losses(found).sum()), 1e-30)
    pull = (_EVENNESS + _EVENNESS_ROWS * np.square(losses(found) / least).sum()) * least

    def penalised(shares: np.ndarray) -> float:
        return float(losses(shares).sum() + pull * np.square(shares - even).sum())

    # Newton's method. Importing scipy.optimize would take a twentieth of a short fit.
    for _ in range(_MOST_STEPS):
        slopes, curvature = _derivatives(scores, found, right, weights)
        step = _best_step(found, slopes + 2 * pull * (found - even), curvature + 2 * pull * np.eye(len(even)))
        before = penalised(found)
        while np.abs(step).max() > _TOLERANCE and penalised(found + step) > before:
            step /= 2
        if np.abs(step).max() <= _TOLERANCE:
            break
        found = found + step
    found = np.where(found >= MIN_WEIGHT, found, 0)
    return np.asarray(found / found.sum())


def _log_chances(logits: np.ndarray) -> np.ndarray:
    logits = logits - logits.max(0)
    return np.asarray(logits - np.log(np.exp(logits).sum(0)))


def _derivatives(
    scores: np.ndarray, shares: np.ndarray, right: tuple[np.ndarray, np.ndarray] | None, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The loss's first and second, along the shares. Without the `right` classes, the scores are errors."""
    if right is None:
        curvature = 2 * (scores[:, 0] * weights) @ scores[:, 0].T
        return curvature @ shares, curvature
    chances = np.exp(_log_chances(np.tensordot(shares, scores, 1)))
    centred = scores - (scores * chances).sum(1, keepdims=True)
    return -centred[:, *right] @ weights, np.tensordot(centred * (chances * weights), centred, ((1, 2), (1, 2)))


def _best_step(shares: np.ndarray, slopes: np.ndarray, curvature: np.ndarray) -> np.ndarray:
    """To the least of this quadratic. By turns, weight moves from the steepest member that has any to the flattest."""
    moved = shares.copy()
    for _ in range(_MOST_STEPS):
        now = slopes + curvature @ (moved - shares)
        giver, taker = np.where(moved > 0, now, -np.inf).argmax(), now.argmin()
        bend = curvature[giver, giver] + curvature[taker, taker] - 2 * curvature[giver, taker]
        if not (gap := now[giver] - now[taker]) > 0:
            break
        amount = moved[giver] if gap >= bend * moved[giver] else gap / bend
        moved[giver], moved[taker] = moved[giver] - amount, moved[taker] + amount
    return np.asarray(moved - shares)


def held_out_weights(task: str, scores: np.ndarray, answers: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`(members, rows)`: for each row, the best weights on other rows. A loss by these was not fitted on."""
    folds, found = np.arange(len(answers)) % _FOLDS, np.zeros((len(scores), len(answers)))
    for own in (folds == fold for fold in range(_FOLDS)):
        found[:, own] = best_weights(task, scores[..., ~own], answers[~own], weights[~own])[:, None]
    return found

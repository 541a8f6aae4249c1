"""How much each member counts, for scores whose best weights are known."""

import numpy as np
import pytest

from relflow_runtime.blend import weights
from relflow_runtime.blend.weights import best_weights, held_out_weights


def errors(count, *deviations):
    """`(members, 1, rows)`, with no mean and no correlation, and exactly these deviations."""
    noise = np.random.default_rng(0).normal(size=(count, len(deviations)))
    return (np.linalg.qr(noise - noise.mean(0))[0] * np.sqrt(count) * deviations).T[:, None]


def for_errors(scores):
    return best_weights("number", scores, np.zeros(scores.shape[-1]), np.ones(scores.shape[-1]))


def test_without_the_lean_a_weight_is_the_inverse_of_a_variance(monkeypatch):
    monkeypatch.setattr(weights, "_EVENNESS", 0)
    monkeypatch.setattr(weights, "_EVENNESS_ROWS", 0)
    assert for_errors(errors(40, 1, 2)) == pytest.approx([0.8, 0.2], abs=1e-3)


def test_weights_lean_towards_an_even_share_the_more_if_few_rows_make_the_loss():
    few = errors(10, 1, 2)
    many, among_exact_rows = errors(5_000, 1, 2), np.pad(few, ((0, 0), (0, 0), (0, 4_990)))
    assert 0.5 < for_errors(few)[0] < 0.76 < for_errors(many)[0] < 0.798
    assert for_errors(among_exact_rows) == pytest.approx(for_errors(few), abs=1e-3)


def test_only_a_small_mean_error_of_a_number_is_excused():
    scores = errors(200, 1, 2, 1.5)
    scores -= scores.mean(-1, keepdims=True)
    assert for_errors(scores + np.array([0.2, 0, -0.3])[:, None, None]) == pytest.approx(for_errors(scores), abs=1e-3)
    assert for_errors(errors(200, 1, 1) + np.array([3, 0])[:, None, None])[0] < 0.2


def test_the_lean_gives_nothing_to_a_member_that_is_far_worse():
    assert for_errors(errors(200, 1e-9, 1, 1e3)).tolist() == [1, 0, 0]
    assert for_errors(errors(200, 1, 1, 20)) == pytest.approx([0.5, 0.5, 0], abs=1e-3)


@pytest.mark.parametrize("task", ["binary", "classes"])
def test_the_true_log_odds_win_over_noise(task):
    random = np.random.default_rng(0)
    scores = random.normal(0, 3, (2, 1, 4_000))
    answers = random.random(4_000) < 1 / (1 + np.exp(-scores[0, 0]))
    scores = scores if task == "binary" else np.concatenate([-scores, scores], axis=1) / 2
    assert best_weights(task, scores, answers * 1.0, np.ones(4_000))[0] > 0.9


def test_a_rows_own_answer_has_no_part_in_the_weights_that_score_it():
    scores, answers = errors(50, 1, 2), np.zeros(50)
    before = held_out_weights("number", scores, answers, np.ones(50))
    answers[7] = 30
    after = held_out_weights("number", scores, answers, np.ones(50))
    assert (after[0, 7] == before[0, 7], after[0, 8] == before[0, 8]) == (True, False)


@pytest.mark.parametrize("seed", range(6))
def test_no_other_shares_have_a_lower_log_loss(seed, monkeypatch):
    for name, value in {"_EVENNESS": 0, "_EVENNESS_ROWS": 0, "MIN_WEIGHT": 0}.items():
        monkeypatch.setattr(weights, name, value)
    random = np.random.default_rng(seed)
    truth, given = random.normal(0, 2, (3, 200)), random.random(200)
    scores = truth + random.normal(size=(4, 3, 200)) * random.choice([0.5, 1, 20], (4, 1, 1))
    answers = (truth + random.gumbel(size=truth.shape)).argmax(0)

    def loss(shares):
        logits = np.tensordot(shares, scores, 1)
        return given @ (np.logaddexp.reduce(logits) - logits[answers, np.arange(200)])

    best = best_weights("classes", scores, answers * 1.0, given)
    others = random.dirichlet(np.full(4, 0.5), 100)
    assert loss(best) <= min(map(loss, [*others, *(0.999 * best + 0.001 * others)])) + 1e-6

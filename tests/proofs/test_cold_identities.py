"""What a model can say about an identity that training never met, and what admitting one does to that."""

import copy
import functools
import math

import numpy as np
import pyarrow as pa
import pytest

import relflow as rf

KNOWN, COLD = 0, 1000
COIN = math.log(2)


def visits(first, decisive=False, size=1000, seed=1):
    """A hundred identities from `first` on, each with its own answer 19 times in 20. A decisive hint is the answer.

    The answers depend on neither `first` nor `decisive`, so every comparison below is on the same ones.
    """
    random = np.random.default_rng(seed)
    ids, hint = first + random.integers(100, size=size), random.random(size) < 0.5
    answers = (ids % 2 == 0) ^ (random.random(size) < 0.05)
    return pa.table({"id": ids, "hint": answers if decisive else hint, "y": np.where(answers, "yes", "no")})


@functools.cache
def fitted(decisive=False, std=None, fading=False, **options):
    """Every row starts at full size unless `fading`, since fading rows hide much of what is shown here."""
    model = rf.Model.xs(id=rf.Category(**options), hint=rf.Boolean, y=rf.Category(mask=True))
    if not fading:
        model.embedder("/id").table.fade = None
    if std is not None:
        model.embedder("/id").table.std = std
    rows = visits(KNOWN, decisive, size=2560, seed=0)
    return model.fit(rows, None, max_epochs=5, learning_rate=0.002, enable_progress_bar=False)


def known_and_cold(model, decisive=False):
    scores = model.evaluate(pa.concat_tables([visits(KNOWN, decisive), visits(COLD, decisive)]))["/y"]
    assert (scores["known_count"], scores["unseen_count"], scores["coverage"]) == (1000, 1000, 1)
    return scores


def jump(model, admitted, decisive=False):
    """The change in the cold rows' loss when a cohort is admitted. No weight is trained, and no target is added."""
    model, cold = copy.deepcopy(model), visits(COLD, decisive)
    before, answers = model.evaluate(cold)["/y"], rf.Category.vocabulary(model, "/y")
    model.encode(visits(admitted, decisive, seed=2), strata="train")
    after = model.evaluate(cold)["/y"]
    assert len(rf.Category.vocabulary(model, "/id")) == (100 if admitted == KNOWN else 200)
    assert rf.Category.vocabulary(model, "/y") == answers
    assert (before["count"], before["coverage"]) == (after["count"], after["coverage"]) == (1000, 1)
    return after["log_loss"] - before["log_loss"]


def test_known_identities_are_learned_and_cold_ones_are_a_guess():
    scores = known_and_cold(fitted())
    assert scores["known_log_loss"] < 0.3
    assert scores["unseen_accuracy"] == pytest.approx(0.5, abs=0.06)
    assert scores["unseen_log_loss"] > COIN - 0.01


def test_control_with_decisive_context_is_rightly_confident_about_cold_identities():
    scores = known_and_cold(fitted(decisive=True), decisive=True)
    assert scores["known_log_loss"] < 0.01
    assert scores["unseen_log_loss"] < 0.01


def test_unavailable_inputs_teach_honest_doubt_about_cold_identities():
    never, often = (known_and_cold(fitted(p_unavailable=chance)) for chance in (0.0, 0.3))
    assert often["unseen_log_loss"] == pytest.approx(COIN, abs=0.02)
    assert never["unseen_log_loss"] > COIN + 0.1
    assert often["known_log_loss"] < 0.3


def test_admitting_an_input_label_raises_its_loss_before_any_training():
    assert jump(fitted(), COLD) > 0.1


def test_rows_that_fade_with_their_slot_halve_the_jump_and_learn_as_well():
    assert jump(fitted(fading=True), COLD) < jump(fitted(), COLD) / 2
    assert known_and_cold(fitted(fading=True))["known_log_loss"] < 0.3


def test_control_that_admits_nothing_new_has_no_jump():
    assert jump(fitted(), KNOWN) == pytest.approx(0, abs=0.005)


def test_control_with_decisive_context_has_no_jump():
    assert jump(fitted(decisive=True), COLD, decisive=True) == pytest.approx(0, abs=0.005)


def test_rows_that_start_at_the_unknown_representation_have_no_jump():
    assert jump(fitted(std=0.0), COLD) == pytest.approx(0, abs=0.005)
    assert known_and_cold(fitted(std=0.0))["known_log_loss"] < 0.3

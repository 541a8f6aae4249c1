"""From the figures to plain words."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from relflow_tools.evaluate.metric_names import described
from relflow_tools.report.figures import Blend, Figures, Target
from relflow_tools.report.guess import Shift
from relflow_tools.report.html import number, signed
from relflow_tools.rivals.contests import Contest, Standing

_MIN_GAIN = 0.02
_FEW_ANSWERS = 200
_MAX_CALIBRATION_ERROR = 0.05
_MAX_OVERFIT_GAP = 0.2
#: A network with less weight than this in a blend has been made up for, since the weights come from held-out rows.
_MAIN_WEIGHT = 0.5
_DOMINANT_SHARE, _FIELDS_TO_DOMINATE = 0.9, 3
_MAX_UNKNOWN_SHARE = 0.1
_MOSTLY_UNKNOWN_SHARE = 0.5
_MAX_DROPPED_SHARE = 0.2
#: Sound rivals that find no pattern may trail the guess a little by luck.
_WORSE_THAN_A_GUESS = 0.1
#: From the worst outcome to the best.
_PLACES = {"behind": "behind", "level": "level with", "ahead": "ahead of"}


@dataclass(frozen=True)
class Concern:
    kind: str
    title: str
    text: str


@dataclass(frozen=True)
class Verdict:
    level: Literal["good", "caution", "poor"]
    headline: str
    summary: list[str]
    concerns: list[Concern]


def judge(figures: Figures) -> Verdict:
    concerns = [concern for target in figures.targets for concern in _of_target(target, figures.copies)]
    concerns += [*_of_training(figures), *_of_data(figures)]
    warned = bool(concerns)
    concerns[:0] = _of_rivals(figures)
    contests = [target.contest for target in figures.targets if target.contest]
    summary = [_standing(contest) for contest in contests]
    summary += [
        f"{target.address}: its loss, a measure of error, is {abs(target.gain):.0%} "
        f"{'lower' if target.gain >= 0 else 'higher'} than that of a constant guess, "
        f"over {target.metrics['count']:,.0f} answers."
        for target in figures.targets
        if target.gain is not None and _unknown(target) < _MOSTLY_UNKNOWN_SHARE
    ]
    summary += [_of_blend(target, target.blend) for target in figures.targets if target.blend]
    summary += [_in_segments(target, figures.by) for target in figures.targets if target.contest and target.segments]
    summary += [note for note in figures.rival_notes if note != figures.overlap]
    if unjudged := [target.address for target in figures.targets if _unknown(target) >= _MOSTLY_UNKNOWN_SHARE]:
        headline = f"This data cannot judge the model: training never met most answers of {', '.join(unjudged)}."
        concerns.sort(key=lambda concern: concern.kind != "unknown_labels")
        return Verdict("poor", headline, summary, concerns)
    if figures.refitted:
        text = (
            "These are the validation rows. The trees were fitted again with them, so every figure here flatters the "
            "model, and thresholds will not hold. Judge it by other rows, such as a test split."
        )
        headline = "This data cannot judge the model: its trees were fitted on these rows."
        return Verdict("poor", headline, summary, [Concern("refitted", "Judged on validation rows", text), *concerns])
    useful = [_beats_a_guess(target) for target in figures.targets]
    if not any(useful):
        return Verdict("poor", "Do not rely on this model: it does no better than a guess.", summary, concerns)
    if not contests:
        beats = "beats a guess" if all(useful) else "beats a guess on only some targets"
        return Verdict("caution", f"This model {beats}, but nothing has been compared with it.", summary, concerns)
    headline = f"This model is {_placing(contests, len(figures.targets) > 1)}"
    if not concerns:
        return Verdict("good", f"{headline}, and no check raised a warning.", summary, concerns)
    advice = " Read the warnings before you rely on it." if warned else ""
    return Verdict("caution", f"{headline}.{advice}", summary, concerns)


def _beats_a_guess(target: Target) -> bool:
    """A shift in base rate adds to both losses and hides the gain, but a model can still put the rows in order."""
    if (target.gain or 0) >= _MIN_GAIN:
        return True
    rate, count = target.metrics.get("base_rate", 0), target.metrics["count"]
    if target.shift is None or not 0 < rate < 1:
        return False
    # Three standard errors of the AUC of a random order.
    return target.metrics.get("auc", 0) > 1 / 2 + 3 / math.sqrt(12 * count * rate * (1 - rate))


def _of_shift(target: Target, shift: Shift) -> Concern:
    way = "rose" if shift.change > 0 else "fell"
    if shift.what == "mean":
        moved = f"The mean of {target.address} {way} by {number(abs(shift.change))} from training to these rows."
    else:
        now = target.metrics["base_rate"]
        moved = (
            f"The base rate of {target.address} {way} from {now - shift.change:.1%} in training to {now:.1%} in these "
            "rows."
        )
    advice = "Neither the model nor the guess could know of this shift. If it lasts, train on newer rows."
    return Concern("shift", f"The {shift.what} has shifted", f"{moved} {advice}")


def resampled(contest: Contest) -> str:
    """What the bootstrap drew."""
    return f"the entities of {', '.join(contest.resampled)}" if contest.resampled else "records"


def _placing(contests: list[Contest], several: bool) -> str:
    """Of several targets, the one that fares worst speaks."""
    order = list(_PLACES)
    worst = min(contests, key=lambda contest: order.index(contest.standings[0].outcome))
    best = worst.standings[0]
    if not several:
        return f'{_PLACES[best.outcome]} its best rival, "{best.rival}"'
    if best.outcome == "ahead" and len(contests) > 1:
        return f"ahead of its best rival on {len(contests)} targets"
    return f'{_PLACES[best.outcome]} its best rival for {worst.address}, "{best.rival}"'


def _standing(contest: Contest) -> str:
    best = contest.standings[0]
    better = "higher" if contest.higher_is_better else "lower"
    return (
        f'{contest.address}: {_PLACES[best.outcome]} "{best.rival}". {described(contest.metric)[0]} is '
        f"{number(contest.score)} against {number(best.score)}, where {better} is better. The model's lead is "
        f"{_lead(best)}, from resampling {resampled(contest)}."
    )


def _of_blend(target: Target, blend: Blend) -> str:
    shares = ", ".join(f"{weight:.0%} {name}" for name, weight in blend.weights.items() if weight or name == "network")
    if target.contest and target.contest.network:
        name, alone, whole = described(target.contest.metric)[0], target.contest.network.score, target.contest.score
    else:
        name, alone, whole = "Loss", blend.network.get("loss", math.nan), target.metrics.get("loss", math.nan)
    return (
        f"{target.address} is a blend of {shares}. {name} is {number(alone)} for the network alone, against the "
        f"blend's {number(whole)}."
    )


def _in_segments(target: Target, by: str | None) -> str:
    names = {outcome: [each.name for each in target.segments if each.outcome == outcome] for outcome in _PLACES}
    counts = ", ".join(f"{outcome} in {len(each)}" for outcome, each in reversed(names.items()))
    behind = f" ({'; '.join(names['behind'])})" if names["behind"] else ""
    return f"{target.address}, among {len(target.segments)} segments of {by}: {counts}{behind}."


def _lead(standing: Standing) -> str:
    return f"{signed(standing.lead)}, with a 95% interval of {signed(standing.low)} to {signed(standing.high)}"


def _of_rivals(figures: Figures) -> Iterator[Concern]:
    if not any(target.contest or target.uncontested for target in figures.targets):
        text = (
            "A simpler method may do as well. Add --train FILE to fit rivals on the training rows, "
            "or --baseline COLUMN to compare with predictions of your own."
        )
        yield Concern("no_rival", "No rival", text)
        return
    for target in figures.targets:
        if not target.contest:
            reason = (target.uncontested or "no rival predicts it").rstrip(".")
            yield Concern("no_rival", "No rival", f"Nothing has been compared for {target.address}: {reason}.")
        # A rival with a worse score than the best may have the narrower interval.
        elif winners := [f'"{each.rival}"' for each in target.contest.standings if each.outcome == "behind"]:
            text = (
                f"For {target.address}, it loses to {' and to '.join(winners)} by more than chance explains. "
                "Use the best rival instead, or train on more rows or for longer."
            )
            yield Concern("behind", "Behind a rival", text)


def _of_contest(target: Target, contest: Contest) -> Iterator[Concern]:
    """Why its outcome may say less than it seems to."""
    best = contest.standings[0]
    if contest.few_entities and best.outcome == "level":
        text = (
            f"Most answers of {target.address} belong to a few values of {', '.join(contest.resampled)}, so even a "
            "large difference from a rival counts as level. Judge it on more of them."
        )
        yield Concern("few_entities", "Few entities", text)
    name = f"all_{contest.metric}" if f"all_{contest.metric}" in target.metrics else contest.metric
    if target.metrics.get(name) and name in target.baseline:
        # By way of the model's two scores, since a contest may have other units or leave out other answers.
        guess = target.baseline[name] * contest.score / target.metrics[name]
        if (guess - best.score if contest.higher_is_better else best.score - guess) > _WORSE_THAN_A_GUESS * guess:
            text = (
                f"For {target.address}, every rival does worse than a constant guess, so beating them shows little. "
                "Give --train the model's own training rows, with the same labels and units, and check any --baseline."
            )
            yield Concern("weak_rivals", "Weak rivals", text)


def _unknown(target: Target) -> float:
    return 1 - target.metrics.get("coverage", 1)


def _of_target(target: Target, copies: float) -> Iterator[Concern]:
    name, count = target.address, target.metrics["count"]
    if (unknown := _unknown(target)) > _MAX_UNKNOWN_SHARE:
        text = (
            f"{unknown:.0%} of the answers of {name} are labels that training never met. The loss leaves them out. "
            "Check their spelling and letter case."
        )
        yield Concern("unknown_labels", "Many unknown answers", text)
    if unknown >= _MOSTLY_UNKNOWN_SHARE:
        return
    if target.shift:
        yield _of_shift(target, target.shift)
    if target.gain is not None and not _beats_a_guess(target):
        text = (
            f"For {name}, one answer for every row does about as well, or better. Add rows, or fields that tell more."
        )
        yield Concern("baseline", "No better than a guess", text)
    if target.contest:
        yield from _of_contest(target, target.contest)
    if count < _FEW_ANSWERS:
        text = f"{name} has only {count:,.0f} answers here, so its figures may be luck. Judge it on more rows."
        yield Concern("few_rows", "Few rows", text)
    bins = [*target.calibration, *(each for horizon in target.horizons for each in horizon.calibration)]
    if total := sum(each.count for each in bins):
        gap = sum(each.count * abs(each.predicted - each.actual) for each in bins) / total
        chance = sum(math.sqrt(copies * each.count * each.predicted * (1 - each.predicted)) for each in bins)
        if gap > max(_MAX_CALIBRATION_ERROR, 1.5 * chance / total):
            text = (
                f"The probabilities of {name} are off by {100 * gap:.0f} percentage points on average. "
                "Use them to rank, not as chances, or train on rows more like these."
            )
            yield Concern("calibration", "Miscalibrated", text)
    fields = [each for each in target.importance if not each.branch and not each.part]
    if len(fields) >= _FIELDS_TO_DOMINATE and (target.gain or 0) >= _MIN_GAIN:
        first, whole = fields[0], sum(max(each.rise, 0) for each in fields)
        # A branch may matter by its number of items, while all of its fields are noise.
        if first.rise > _DOMINANT_SHARE * whole > 0 and first.rise > target.importance[0].rise / 2:
            text = (
                f"{first.address} has {first.rise / whole:.0%} of the importance for {name}. "
                "Check that it is known before the answer is, and does not give it away."
            )
            yield Concern("one_field", "One field carries everything", text)


def _of_training(figures: Figures) -> Iterator[Concern]:
    epochs = [(each.validate, each.train) for each in figures.history if each.validate and each.train]
    if epochs and any(not each.blend or each.blend.weights["network"] >= _MAIN_WEIGHT for each in figures.targets):
        validate, train = min(epochs)
        # A gap that was there from the first epoch is the luck of the split, as when one outlier is held out.
        gap = validate - train - max(0, epochs[0][0] - epochs[0][1])
        # Against the loss at the start as well, since the ratio of two tiny losses means little.
        if gap > _MAX_OVERFIT_GAP * max(abs(validate), abs(epochs[0][1]) / 2):
            text = (
                f"At its best epoch the network's loss was {train:.3g} on training rows and {validate:.3g} on held-out "
                "ones. It has partly memorised them: add rows, or drop fields that identify a row."
            )
            yield Concern("overfitting", "Overfitting", text)


def _of_data(figures: Figures) -> Iterator[Concern]:
    if figures.overlap:
        yield Concern("overlap", "Judged on training rows", figures.overlap)
    for field in figures.labels:
        if field.unknown > _MAX_UNKNOWN_SHARE * field.count:
            cost = "the model can only compare them within a record" if field.shared else "they tell the model nothing"
            text = (
                f"{field.unknown / field.count:.0%} of the values of {field.address} never came up in training, "
                f"so {cost}. Check their spelling, or train on newer rows."
            )
            yield Concern("unknown_labels", "Many unknown labels", text)
    for branch in figures.overflow:
        if branch.dropped > _MAX_DROPPED_SHARE * branch.total:
            text = (
                f"{branch.dropped / branch.total:.0%} of the items of {branch.address} are not read, since it keeps "
                f"{branch.length:,} of each list. A greater length may help."
            )
            yield Concern("overflow", "Much overflow", text)

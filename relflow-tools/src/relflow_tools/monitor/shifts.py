"""How far one field has moved, and whether chance could explain that."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

import relflow as rf
from relflow_tools.report.html import number

#: The chance that data from training's distribution is flagged at all, however many fields there are.
FALSE_ALARMS = 0.02
#: With enough rows any difference is significant. One that moves under a tenth of the values is seldom worth an alarm.
LEAST_DISTANCE = 0.1
#: A summary leaves out labels below this share or this count.
_RARE_SHARE, _RARE_COUNT = 0.01, 10
#: A share that is read from two sets of percentiles may be off by this much.
_RESOLUTION = 0.01
#: Numbers count as equal within this part of their size: a few steps of a 32-bit float, and more after a network.
_ROUNDING = {"field": 5e-7, "list": 0.0, "prediction": 1e-5}
#: And within this part of their spread, which covers the rounding of a sum or a difference.
_ROUNDING_OF_SPREAD = 1e-5
#: Chances count as equal within this part of their mean. Where trees are sure, they gave 0.9998 to the rows that they
#: had learned from, and 0.9997 to fresh ones.
_SLACK_OF_CHANCES = 0.002


@dataclass(frozen=True)
class Shift:
    """One field, list or member of a prediction.

    Attributes:
        address: Of the field or the list, or the target's with the member's name.
        kind: Which of those it is.
        distance: The share of its values that would have to change for it to match training's, from 0 to 1.
        limit: The distance above which it has moved. It is greater for fewer records.
        moved: Whether it is past that limit, or grossly unlike training's.
        change: What differs most, in words.
    """

    address: str
    kind: Literal["field", "list", "prediction"]
    distance: float
    limit: float
    moved: bool
    change: str


@dataclass(frozen=True)
class Sample:
    """`independent` is how many independent values the summary is worth. Those of one record are alike."""

    summary: rf.Summary
    independent: float

    @property
    def present(self) -> float:
        return min(self.independent, self.summary.values * (1 - self.summary.missing))


def shift(
    address: str, kind: Literal["field", "list", "prediction"], before: Sample, now: Sample, comparisons: int
) -> Shift:
    """The share that is missing, the values that are present, and any new labels each count among the `comparisons`."""
    old, new = before.summary, now.summary
    missing = f"{new.missing:.0%} missing, against {old.missing:.0%}"
    found = [(abs(new.missing - old.missing), _limit(before.independent, now.independent, comparisons), missing)]
    if before.present and now.present and old.kind == new.kind != "other":
        slack = _SLACK_OF_CHANCES if kind == "prediction" and address.endswith("probability") else 0.0
        distance, change = (
            _of_labels(old, new) if old.kind == "labels" else _of_numbers(old, new, _ROUNDING[kind], slack)
        )
        found.insert(0, (distance, _limit(before.present, now.present, comparisons) + _RESOLUTION, change))
    if old.unknown is not None and new.unknown is not None:
        change = f"{new.unknown:.0%} of its values are new labels, against {old.unknown:.0%}"
        found.append((new.unknown - old.unknown, _limit(before.present, now.present, comparisons), change))
    distance, limit, change = max(found, key=lambda each: each[0] / each[1])
    if gross := new.unlike(old):
        change = gross.partition(". ")[0]
    return Shift(address, kind, distance, limit, distance > limit or gross is not None, change)


def _limit(before: float, now: float, comparisons: int) -> float:
    """By the Dvoretzky-Kiefer-Wolfowitz bound, with the false alarms divided among the comparisons."""
    spread = 1 / max(before, 1) + 1 / max(now, 1)
    return max(LEAST_DISTANCE, math.sqrt(math.log(2 * comparisons / FALSE_ALARMS) / 2 * spread))


def _of_numbers(old: rf.Summary, new: rf.Summary, rounding: float, slack: float) -> tuple[float, str]:
    """The Kolmogorov-Smirnov distance, with numbers that differ only by rounding taken as equal."""
    if not (old.percentiles and new.percentiles):
        return 0.0, "no finite values to compare"
    ours, theirs = np.array(old.percentiles), np.array(new.percentiles)
    spread = ours[90] - ours[10] or ours[99] - ours[1]
    distance = 0.0
    for one, other in ((ours, theirs), (theirs, ours)):
        reach = one + rounding * np.abs(one) + _ROUNDING_OF_SPREAD * spread + slack * ours.mean()
        gaps = np.searchsorted(one, one, "right") - np.searchsorted(other, reach, "right")
        distance = max(distance, float(gaps.max()) / len(one))
    (low, middle, high), (was_low, was, was_high) = (
        [_short(each.percentiles[at]) for at in (10, 50, 90)] for each in (new, old)
    )
    what = "median length" if old.kind == "lengths" else "median"
    change = f"{what} {middle} (most from {low} to {high}), against {was} ({was_low} to {was_high})"
    return distance, change


def _short(value: float) -> str:
    return f"{value:,.0f}" if value.is_integer() and abs(value) < 1e12 else number(value)


def _of_labels(old: rf.Summary, new: rf.Summary) -> tuple[float, str]:
    """The most that one label has surely moved, or all those that are common on only one side."""
    found = [(0.0, "no common label has moved")]
    for one, other, when in ((new, old, "now"), (old, new, "in training")):
        unlisted = max(_RARE_SHARE, _RARE_COUNT / max(other.values * (1 - other.missing), 1))
        own = {label: share for label, share in one.labels.items() if label not in other.labels}
        if own:
            share, most = sum(own.values()), max(0, min(unlisted * len(own), 1 - sum(other.labels.values())))
            example = f"{max(own, key=own.__getitem__)!r:.40}"
            change = f"labels such as {example} make up {share:.0%} {when}, against at most {most:.0%}"
            found.append((share - most, change))
    for label in (label for label in old.labels if label in new.labels):
        was, now = old.labels[label], new.labels[label]
        found.append((abs(now - was), f"{label!r:.40} makes up {now:.0%}, against {was:.0%}"))
    return max(found, key=lambda each: each[0])

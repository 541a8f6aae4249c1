"""What the usual metrics mean, and which of a target's to show first. It goes by their names alone."""

import re
from collections.abc import Iterable

_MOST_LEADING = 4
#: In the order in which they lead.
_TELLING = {
    "auc": ("AUC", "How well it ranks: 0.5 is chance, 1 is perfect."),
    "average_precision": ("Average precision", "How well it finds the true cases. Higher is better."),
    "accuracy": ("Accuracy", "The share of right answers. Higher is better."),
    r"ndcg_at_(\d+)": (r"NDCG at \1", r"How early the right labels come. Higher is better."),
    r"recall_at_(\d+)": (r"Recall at \1", r"The share of right labels in its first \1."),
    "concordance": ("Concordance", "How often it knows which of two waits ends first: 0.5 is chance, 1 is perfect."),
    "calibration_error": ("Calibration error", "How far its chances are from what happened. Lower is better."),
    r"calibration_error_at_(.+)": (r"Calibration error at \1", r"How far off its chance of the event by then is."),
    "rmse": ("Root mean squared error", "Counts large misses for more. Lower is better."),
    "mae": ("Mean absolute error", "The usual miss, in the data's units. Lower is better."),
    "bias": ("Bias", "The mean of prediction minus truth. Best near zero."),
    "pinball": ("Pinball loss", "The error of its quantiles, in the data's units. Lower is better."),
    r"below_([\d.]+)": (r"Share below quantile \1", r"Best near \1."),
    "log_loss": ("Log loss", "The error of its probabilities. Lower is better."),
}
_MEANINGS = _TELLING | {
    "brier": ("Brier score", "The squared error of its probabilities. Lower is better."),
    "mean_probability": ("Mean probability", "The share of true answers that is expected. Compare the base rate."),
    "base_rate": ("Base rate", "The share of true answers in the data."),
    "coverage": ("Coverage", "The share of answers that training met."),
    "loss": ("Loss", "The error that training minimises. Lower is better."),
}
_OF_EVERY_TARGET = ("count", "loss", "state_loss")


def leading(names: Iterable[str]) -> list[str]:
    """The few that matter most. `all_accuracy` stands for `accuracy`, as it counts an unknown answer as a miss."""
    whole = _over_all_rows(names)
    telling = [
        name
        for pattern in _TELLING
        for name in whole
        if re.fullmatch(pattern, name.removeprefix("all_")) and f"all_{name}" not in whole
    ]
    if "accuracy" in whole:
        # One label is chosen, often among fewer than the ranking holds, so the ranking says little.
        telling = sorted((name for name in telling if "ndcg_at_" not in name), key=lambda name: "recall_at_" in name)
    own = [name for name in whole if name not in _OF_EVERY_TARGET]
    return (telling or own or [name for name in whole if name == "loss"])[:_MOST_LEADING]


def ordered(names: Iterable[str]) -> list[str]:
    """Every metric that is over all rows: the leading ones first, and those that every target has last."""
    whole = _over_all_rows(names)
    own = [name for name in whole if name not in _OF_EVERY_TARGET]
    return list(dict.fromkeys([*leading(whole), *own, *(name for name in _OF_EVERY_TARGET if name in whole)]))


def described(name: str, beside: Iterable[str] = ()) -> tuple[str, str]:
    """A title and a meaning, among the metrics `beside`. An unfamiliar metric is shown under its own name."""
    for pattern, (title, meaning) in _MEANINGS.items():
        if found := re.fullmatch(pattern, name.removeprefix("all_")):
            if f"all_{name}" in beside:
                return f"{found.expand(title)}, of known answers", "Leaves out answers that training never met."
            return found.expand(title), found.expand(meaning)
    return name, ""


def _over_all_rows(names: Iterable[str]) -> list[str]:
    return [name for name in names if not name.startswith(("known_", "unseen_"))]

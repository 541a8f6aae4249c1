"""The report's pictures."""

import itertools
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from relflow_tools.explain.samples import drawn
from relflow_tools.report import chances
from relflow_tools.report.chances import Bin
from relflow_tools.report.figures import Epoch, Target
from relflow_tools.report.html import BLUE, GREY, ORANGE, drawing, image

_MAX_LABELS, _LABEL_WIDTH, _MAX_POINTS = 8, 14, 1000
#: Each point flags a further half percent. Fewer answers than that share make precision mere noise.
_CURVE_POINTS = 200


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    source: str


def of_target(target: Target, tables: Mapping[str, pa.Table]) -> Iterator[Plot]:
    if target.thresholds:
        curve = chances.curve(tables["ranking"], _CURVE_POINTS)
        caption = "A lower threshold finds more true cases, and is right less often. The dashed line is chance."
        yield Plot("Precision and recall", caption, picture(_precision, curve))
        caption = "How many times more true cases the likeliest answers hold than as many picked at random."
        yield Plot("Lift", caption, picture(_lift, curve))
    if target.calibration:
        caption = "On the dashed line, what the model calls 70% likely happens 70% of the time."
        yield Plot("Calibration", caption, picture(_calibration, target.calibration))
    if len(pairs := tables.get("confusion", ())):
        caption = "Counts of answers. Those on the diagonal are right; darker cells hold more of their row."
        yield Plot("Confusion", caption, picture(_confusion, pairs))
    if len(pairs := tables.get("residuals", ())):
        caption = f"Up to {_MAX_POINTS:,} answers. The nearer to the dashed line, the better."
        yield Plot("Predicted and actual", caption, picture(_scatter, pairs))
        caption = "Best when narrow and centred on zero. The outer bars also hold the most extreme 1%."
        yield Plot("Residuals", caption, picture(_residuals, pairs))


def of_history(history: Sequence[Epoch], blended: bool = False) -> Plot | None:
    if all(epoch.train is None and epoch.validate is None for epoch in history):
        return None
    caption = "Both lines should fall. If the held-out one turns up, the network has begun to memorise."
    if all(epoch.validate is None for epoch in history):
        caption = "No rows were held out in training, so this cannot show whether the network memorised."
    if blended:
        caption = f"These are the network's, before it was blended with the other members. {caption}"
    return Plot("Learning curves", caption, picture(_curves, history))


def picture(draw: Callable[[Axes, Any], None], values: Any) -> str:
    with drawing() as figure:
        draw(figure.subplots(), values)
    return image(figure)


def _curves(axes: Axes, history: Sequence[Epoch]) -> None:
    losses = np.array([(epoch.train, epoch.validate) for epoch in history], dtype=np.float64)
    for line, label, color in zip(losses.T, ("Training rows", "Held-out rows"), (BLUE, ORANGE), strict=True):
        if (known := np.flatnonzero(np.isfinite(line))).size:
            axes.plot(known + 1, line[known], ".-", color=color, label=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="Epoch", ylabel="Loss")
    axes.legend()


def _calibration(axes: Axes, bins: Sequence[Bin]) -> None:
    predicted, actual = np.array([(each.predicted, each.actual) for each in bins]).T
    top = min(1.02, 1.15 * max(predicted.max(), actual.max(), 1e-4))
    axes.plot([0, top], [0, top], "--", color=GREY)
    axes.plot(predicted, actual, "o-", color=BLUE, clip_on=False)
    axes.set(xlabel="Predicted chance", ylabel="How often it happened", xlim=(0, top), ylim=(0, top))
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(PercentFormatter(1))


def _precision(axes: Axes, curve: Sequence[chances.Threshold]) -> None:
    axes.plot([each.recall for each in curve], [each.precision for each in curve], color=BLUE, clip_on=False)
    axes.axhline(curve[-1].precision, linestyle="--", color=GREY)
    top = min(1.0, 1.15 * max(each.precision for each in curve))
    axes.set(xlabel="Recall: true cases found", ylabel="Precision: flags that are right", xlim=(0, 1), ylim=(0, top))
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(PercentFormatter(1))


def _lift(axes: Axes, curve: Sequence[chances.Threshold]) -> None:
    axes.plot([each.flagged for each in curve], [each.lift for each in curve], color=BLUE)
    axes.axhline(1, linestyle="--", color=GREY)
    axes.set(xlabel="Share flagged, likeliest first", ylabel="Lift", xlim=(0, 1), ylim=(0, None))
    axes.xaxis.set_major_formatter(PercentFormatter(1))


def _confusion(axes: Axes, pairs: pa.Table) -> None:
    actual, predicted = pairs["actual"].to_pylist(), pairs["predicted"].to_pylist()
    labels = list(dict.fromkeys(label for each in (actual, predicted) for label, _ in Counter(each).most_common()))
    places = {label: place for place, label in enumerate(labels[:_MAX_LABELS])}
    names = [*map(_short, places), *["(others)"] * (len(labels) > len(places))]
    counts = np.zeros((len(names), len(names)), dtype=np.int64)
    np.add.at(counts, tuple([places.get(label, len(places)) for label in each] for each in (actual, predicted)), 1)
    shares, ticks = counts / counts.sum(axis=1, keepdims=True).clip(min=1), np.arange(len(names))
    axes.pcolormesh(ticks, ticks, shares, cmap="Blues", vmin=0, vmax=1, edgecolors="white", shading="nearest")
    for (row, column), count in np.ndenumerate(counts):
        color, size = "white" if shares[row, column] > 1 / 2 else "#0f172a", min(11, 60 / len(names))
        axes.text(column, row, f"{count:,}", ha="center", va="center", color=color, size=size)
    crowded = len(names) * max(map(len, names)) > 2 * _LABEL_WIDTH
    axes.set_xticks(ticks, names, rotation=30 * crowded, ha="right" if crowded else "center", rotation_mode="anchor")
    axes.set_yticks(ticks, names)
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    axes.set(xlabel="Predicted", ylabel="Actual")


def _short(label: object) -> str:
    """Within a width, and without the control characters that XML cannot hold."""
    text = "".join(each if each.isprintable() else " " for each in str(label)[: _LABEL_WIDTH + 1])
    widths = itertools.accumulate(2 if unicodedata.east_asian_width(each) in "WF" else 1 for each in text)
    fits = sum(width <= _LABEL_WIDTH for width in widths)
    return text if fits == len(text) else f"{text[: fits - 1]}…"


def _scatter(axes: Axes, pairs: pa.Table) -> None:
    shown = pairs.take(drawn(len(pairs), _MAX_POINTS, 0))
    predicted, actual = shown["predicted"].to_numpy(), shown["actual"].to_numpy()
    axes.scatter(predicted, actual, s=12, alpha=0.35, color=BLUE, linewidths=0)
    axes.axline((predicted[0], predicted[0]), slope=1, linestyle="--", color="#475569")
    axes.locator_params(nbins=5)
    axes.set(xlabel="Predicted", ylabel="Actual")


def _residuals(axes: Axes, pairs: pa.Table) -> None:
    errors = pairs["actual"].to_numpy() - pairs["predicted"].to_numpy()
    axes.hist(errors.clip(*np.quantile(errors, [0.005, 0.995])), bins=30, color=BLUE, rwidth=0.9)
    axes.axvline(0, linestyle="--", color="#475569")
    axes.locator_params(nbins=5)
    axes.set(xlabel="Actual minus predicted", ylabel="Answers")

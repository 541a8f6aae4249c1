"""The page of `monitor`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

import relflow as rf
from relflow_tools.report.html import BLUE, GREY, drawing, image, render

_MOST_PLOTS, _MOST_LABELS, _LABEL_WIDTH = 6, 8, 18
#: Numbers that span more than this factor are drawn on a logarithmic axis.
_WIDE = 50


def page(
    found: Any, before: Mapping[str, rf.Summary], now: Mapping[str, rf.Summary], model: str | None, data: str | None
) -> str:
    shown = [each for each in found.shifts if each.moved][:_MOST_PLOTS]
    plots = [(each, _plot(before[each.address], now[each.address])) for each in shown]
    return render("page.html", __package__, found=found, plots=plots, model_name=model, data_name=data)


def _plot(before: rf.Summary, now: rf.Summary) -> str:
    with drawing(height=2.8) as figure:
        axes = figure.subplots()
        if before.percentiles and now.percentiles and abs(before.missing - now.missing) < 0.1:
            _curves(axes, before, now)
        else:
            _bars(axes, before, now)
        figure.legend(loc="outside upper right", ncols=2)
        return image(figure)


def _curves(axes: Axes, before: rf.Summary, now: rf.Summary) -> None:
    # The extremes would squeeze all else into a corner.
    for summary, name, colour in ((before, "Training", GREY), (now, "Now", BLUE)):
        axes.step(summary.percentiles[1:-1], np.arange(1, 100) / 100, where="post", color=colour, label=name)
    sizes = np.abs([*before.percentiles[1:-1], *now.percentiles[1:-1]])
    if sizes.any() and sizes.max() > _WIDE * (small := np.quantile(sizes[sizes > 0], 0.1)):
        axes.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(small)))
        axes.xaxis.set_major_formatter("{x:,g}")
    axes.set(ylabel="Share at or below", xlabel="Length" if now.kind == "lengths" else "Value", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _bars(axes: Axes, before: rf.Summary, now: rf.Summary) -> None:
    gaps = {label: abs(before.labels.get(label, 0) - now.labels.get(label, 0)) for label in before.labels | now.labels}
    labels = sorted(gaps, key=lambda label: -gaps[label])[:_MOST_LABELS]
    places = np.arange(len(labels) + 2)
    for summary, name, colour, offset in ((before, "Training", GREY, -0.2), (now, "Now", BLUE, 0.2)):
        shares = [summary.labels.get(label, 0) * (1 - summary.missing) for label in labels]
        axes.barh(
            places + offset,
            [*shares, 1 - summary.missing - sum(shares), summary.missing],
            0.4,
            color=colour,
            label=name,
        )
    printable = ("".join(filter(str.isprintable, label))[:_LABEL_WIDTH] for label in labels)
    axes.set_yticks(places, [*printable, "(other)" if labels else "(present)", "(missing)"])
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1))

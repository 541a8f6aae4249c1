"""A backtest as one page, with its pictures inline."""

import itertools
import math

from matplotlib.axes import Axes

from relflow_tools.backtest.results import Backtest, Series
from relflow_tools.report.html import BLUE, GREY, ORANGE, drawing, image, render

_RIVAL_COLOURS = (ORANGE, "#0d9488", "#9333ea", "#64748b", "#be185d")
_OUTCOME_COLOURS = {"ahead": "#15803d", "level": "#64748b", "behind": "#b91c1c"}
_MAX_TICKS = 6


def page(backtest: Backtest, name: str | None) -> str:
    sections = [(each, _scores(each), _leads(each)) for each in backtest.series]
    return render("page.html", __package__, name=name, backtest=backtest, sections=sections)


def _scores(series: Series) -> str:
    with drawing() as figure:
        axes = figure.subplots()
        axes.plot([contest.score for _, contest in series.rounds], "o-", color=BLUE, lw=2.5, label="model", zorder=3)
        scores = [{each.rival: each.score for each in contest.standings} for _, contest in series.rounds]
        for rival, colour in zip(series.rivals, itertools.cycle(_RIVAL_COLOURS)):
            axes.plot([each.get(rival, math.nan) for each in scores], ".--", color=colour, label=rival)
        _label(axes, series, series.metric)
        figure.legend(loc="outside upper center", ncols=2)
        return image(figure)


def _leads(series: Series) -> str:
    with drawing() as figure:
        axes = figure.subplots()
        axes.axhline(0, color=GREY, ls="--")
        for place, (_, contest) in enumerate(series.rounds):
            best = contest.standings[0]
            axes.vlines(place, best.low, best.high, color=_OUTCOME_COLOURS[best.outcome], lw=2)
            axes.plot(place, best.lead, "o", color=_OUTCOME_COLOURS[best.outcome])
        _label(axes, series, f"lead in {series.metric}")
        return image(figure)


def _label(axes: Axes, series: Series, measure: str) -> None:
    labels = [fold.label for fold, _ in series.rounds]
    step = math.ceil(len(labels) / _MAX_TICKS)
    axes.set_xticks(range(0, len(labels), step), labels[::step], rotation=25, ha="right", rotation_mode="anchor")
    axes.set(xlim=(-0.4, len(labels) - 0.6), ylabel=measure)

"""The pictures of a time to an event."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

import relflow as rf
from relflow_data.provenance import remembered_roles
from relflow_tools.report.figures import Target
from relflow_tools.report.html import BLUE, GREY, ORANGE
from relflow_tools.report.plots import Plot, picture
from relflow_tools.report.survival import Curve, Horizon

_COLOURS = (BLUE, "#0d9488", ORANGE, "#be185d", "#64748b")
_SECONDS = {"days": 86_400, "hours": 3_600, "minutes": 60, "seconds": 1}


@dataclass(frozen=True)
class _Unit:
    """What waits are shown in, and how much one is in the figures. Plain numbers may have no known unit."""

    name: str = ""
    size: float = 1

    def number(self, wait: float) -> str:
        return f"{float(f'{wait / self.size:.3g}'):,g}"

    def text(self, wait: float) -> str:
        return f"{self.number(wait)} {self.name.removesuffix('s' * (wait == self.size))}".strip()


def of_waits(model: rf.Model, target: Target) -> Iterator[Plot]:
    if not target.curves:
        return
    unit = _unit(model, target)
    caption = (
        "Kaplan-Meier curves of the answers, in groups by predicted median. The further apart, the better. "
        "Each should cross 50% within its group's range."
    )
    yield Plot("Who is still waiting", caption, picture(partial(_curves, unit=unit), target.curves))
    if watched := [each for each in target.horizons if each.calibration]:
        caption = "On the dashed line, an event that the model calls 70% likely by then comes by then 70% of the time."
        if unwatched := [unit.text(each.horizon) for each in target.horizons if not each.calibration]:
            caption += f" These rows were not watched for {' or '.join(unwatched)}."
        yield Plot("Calibration at each horizon", caption, picture(partial(_calibration, unit=unit), watched))


def _unit(model: rf.Model, target: Target) -> _Unit:
    kind, roles = model.source_type(rf.Address.parse(target.address)), remembered_roles(model)
    if kind is not None and pa.types.is_struct(kind) and any(pa.types.is_duration(each.type) for each in kind):
        longest = max(each.times[-1] for each in target.curves)
        return next((_Unit(name, size) for name, size in _SECONDS.items() if longest >= 3 * size), _Unit("seconds"))
    asked = (roles.spec or {}).get("targets", {}).get(target.address[1:], {}) if roles else {}
    return _Unit(asked["wait"]) if asked.get("wait") in _SECONDS else _Unit()


def _curves(axes: Axes, curves: Sequence[Curve], unit: _Unit) -> None:
    axes.axhline(0.5, linestyle="--", color=GREY)
    for curve, colour in zip(curves, _COLOURS, strict=False):
        times = [each / unit.size for each in curve.times]
        label = f"{unit.number(curve.shortest)} to {unit.number(curve.longest)}"
        axes.step(times, curve.waiting, where="post", color=colour, label=label, clip_on=False)
    axes.set(xlabel=f"Wait in {unit.name}" if unit.name else "Wait", ylabel="Still waiting", xlim=0, ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.figure.legend(loc="outside upper center", ncols=2, title="Predicted median")


def _calibration(axes: Axes, horizons: Sequence[Horizon], unit: _Unit) -> None:
    highest = max(max(each.predicted, each.actual) for horizon in horizons for each in horizon.calibration)
    top = min(1.02, 1.15 * max(highest, 1e-4))
    axes.plot([0, top], [0, top], "--", color=GREY)
    for horizon, colour in zip(horizons, _COLOURS, strict=False):
        points = zip(*((each.predicted, each.actual) for each in horizon.calibration), strict=True)
        axes.plot(*points, ".-", color=colour, label=f"By {unit.text(horizon.horizon)}", clip_on=False)
    axes.set(xlabel="Predicted chance", ylabel="How often it happened", xlim=(0, top), ylim=(0, top))
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(PercentFormatter(1))
    axes.figure.legend(loc="outside upper center", ncols=3, columnspacing=1, handlelength=1)

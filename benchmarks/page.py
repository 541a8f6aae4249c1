"""Writes tables and plots into `docs/performance.md`, between the comments that name each part."""

import datetime
import importlib.metadata
import os
import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def measures(rows: Mapping[str, str]) -> str:
    return table(("Measure", "Result"), rows.items())


def bars(name: str, title: str, values: Mapping[str, float]) -> str:
    figure = Figure(figsize=(6.5, 0.9 + 0.32 * len(values)), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh([label.replace("`", "") for label in values], list(values.values()), color="#2563eb")
    axes.bar_label(drawn, fmt="%.1f", padding=3)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.margins(x=0.15)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(title, fontsize=11)
    figure.savefig(PAGE.with_name(f"{name}.png"), dpi=100)
    return f"![{title}]({name}.png)"


def hardware() -> str:
    described = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    named = re.search(r"model name\s*: (.*)", described)
    processor = (named[1] if named else platform.machine()) + " with AVX-512" * ("avx512f" in described)
    return (
        f"{processor}, {os.cpu_count()} cores, "
        f"Python {platform.python_version()}, torch {importlib.metadata.version('torch')}, {datetime.date.today()}"
    )


def write(part: str, text: str) -> None:
    before, start, rest = PAGE.read_text(encoding="utf-8").partition(f"<!-- {part} -->\n")
    after = rest[rest.index("<!-- end -->") :]
    PAGE.write_text(f"{before}{start}{text}\n\nMeasured on: {hardware()}.\n{after}", encoding="utf-8")

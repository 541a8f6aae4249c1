"""What the pages share: a shell with its styles, the filters for numbers, and inline pictures."""

import base64
import contextlib
import io
import math
import warnings
from collections.abc import Iterator
from html import escape
from typing import Any

import jinja2
import matplotlib as mpl
from matplotlib.figure import Figure

BLUE, ORANGE, GREY = "#2563eb", "#d97706", "#94a3b8"
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "relflow",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.formatter.use_mathtext": False,
    "legend.frameon": False,
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], "#334155"),
}


def render(template: str, package: str, **values: Any) -> str:
    """Fill the template of that name in `package`. It may extend "base.html", whose blocks are `title` and `body`."""
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(each, ".") for each in (package, __package__)])
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    pages.filters.update(number=number, signed=signed, count="{:,.0f}".format, share=_share)
    return pages.get_template(template).render(values)


def framed(page: str, title: str) -> str:
    """A whole page for a notebook's cell. A frame keeps its styles from the notebook, and the notebook's from it."""
    style = "width: 100%; height: 720px; border: 0; resize: vertical"
    return f'<iframe sandbox="" title="{escape(title)}" style="{style}" srcdoc="{escape(page)}"></iframe>'


@contextlib.contextmanager
def drawing(width: float = 4.4, height: float = 3.4) -> Iterator[Figure]:
    """A figure of so many inches in the pages' style. Within the block, a `$` in a label stays text."""
    with mpl.rc_context(_STYLE):
        yield Figure(figsize=(width, height), layout="constrained")


def image(figure: Figure) -> str:
    """The `src` of an `<img>`: SVG whose text the browser sets in its own fonts."""
    file = io.BytesIO()
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(file, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"


def number(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return "n/a"
    digits = math.floor(math.log10(abs(value))) + 1 if value else 0
    return f"{value:,.{max(0, min(4 - digits, 3 if digits >= 0 else 4))}f}" if -3 <= digits <= 12 else f"{value:.1e}"


def signed(value: float) -> str:
    """A difference, with at least two digits that count, so that a small one does not read as zero."""
    text = f"{abs(value):#.2g}" if 0 < abs(value) < 0.1 else number(abs(value))
    return f"{'-' if value < 0 else '+'}{text}" if math.isfinite(value) else text


def _share(part: float, whole: float) -> str:
    return f"{part / whole if whole else 0:.1%}"

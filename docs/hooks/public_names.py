"""A hook for MkDocs. It lists the API reference's names from the packages, so that a new one cannot be forgotten.

`<!-- public names: PACKAGE -->` stands for each name in that package's `__all__` that no page lists by hand, and
`<!-- datatypes -->` for the built-in datatypes.
"""

import re
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path

API = Path(__file__).resolve().parents[1] / "api"


def _public_names(marker: re.Match[str]) -> str:
    pages = "".join(page.read_text(encoding="utf-8") for page in API.glob("*.md"))
    listed = re.findall(r"^::: (\S+)", pages, re.MULTILINE)
    paths = (f"{marker[1]}.{name}" for name in import_module(marker[1]).__all__)
    return "\n\n".join(f"::: {path}" for path in paths if path not in listed)


def _datatypes(_: re.Match[str]) -> str:
    sections = []
    for entry in sorted(distribution("relflow-types-builtin").entry_points.select(group="relflow.datatypes")):
        name = entry.name.title().replace("_", "")
        sections.append(
            f"## relflow.{name}\n\n"
            f"[{name}](../datatypes/{entry.name}.md) has the defaults, the outputs and the metrics.\n\n"
            f"::: {entry.module}.Request\n"
            "    options: {show_root_heading: false, show_root_toc_entry: false, heading_level: 3,\n"
            "      filters: ['!^_', '!^check_', '!^references$', '!^post_bind']}"
        )
    return "\n\n".join(sections)


def on_page_markdown(markdown: str, **_: object) -> str:
    markdown = re.sub(r"<!-- public names: ([\w.]+) -->", _public_names, markdown)
    return re.sub(r"<!-- datatypes -->", _datatypes, markdown)

"""Builds the manual into `site/`. Zensical has no hooks, so the pages are first assembled in `build/manual/`.

- A file of the repository that the manual links to, such as an example, becomes a page. Pages can then use plain
  relative links, which work in a clone too.
- `<!-- public names: PACKAGE -->` becomes the reference for each name in that package's `__all__` that no page lists
  by hand, and `<!-- datatypes -->` that for the built-in datatypes. So a new name cannot be forgotten.
- `<!-- defaults: CLASS -->` becomes the defaults of its options, which docstrings therefore leave out.
"""

import logging
import pkgutil
import posixpath
import re
import shutil
import sys
from importlib import import_module
from importlib.metadata import distribution
from logging.handlers import BufferingHandler
from pathlib import Path

import zensical

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
ASSEMBLED = ROOT / "build" / "manual"
LINK = re.compile(r"(?<=\]\()[^)#:\s]+(?=(?:#[^)]*)?\))")


def place_of(source: Path) -> str:
    if source.is_relative_to(DOCS):
        return source.relative_to(DOCS).as_posix()
    return f"repository/{source.relative_to(ROOT).as_posix().removesuffix('.md')}.md"


def public_names(marker: re.Match[str]) -> str:
    pages = "".join(page.read_text(encoding="utf-8") for page in (DOCS / "api").glob("*.md"))
    listed = re.findall(r"(?:^:::|heading:) ([\w.]+)", pages, re.MULTILINE)
    paths = (f"{marker[1]}.{name}" for name in import_module(marker[1]).__all__)
    return "\n\n".join(f"::: {path}" for path in paths if path not in listed)


def defaults(path: str, but: str | None = None) -> str:
    """A line with the defaults of a pydantic model's options, less those of the model `but`."""
    inherited = pkgutil.resolve_name(but).model_fields if but else {}
    shown = [
        f"`{name}={field.default!r}`"
        for name, field in pkgutil.resolve_name(path).model_fields.items()
        if name not in {"type", "vocabulary_name", *inherited} and not (field.is_required() or field.default_factory)
    ]
    return f"**Defaults:** {', '.join(shown)}" if shown else ""


def datatypes(_: re.Match[str]) -> str:
    sections = []
    for entry in sorted(distribution("relflow-types-builtin").entry_points.select(group="relflow.datatypes")):
        name = entry.name.title().replace("_", "")
        sections.append(
            f"## relflow.{name}\n\n"
            f"[{name}](../datatypes/{entry.name}.md) says what it is for, with its outputs and metrics.\n\n"
            f"{defaults(f'{entry.module}.Request', but='relflow.RequestBase')}\n\n"
            f"::: {entry.module}.Request\n"
            "    options: {show_root_heading: false, show_root_toc_entry: false, heading_level: 3,\n"
            "      filters: ['!^_', '!^check_', '!^references$', '!^post_bind']}"
        )
    return "\n\n".join(sections)


def page_of(source: Path, linked: list[Path]) -> str:
    """The Markdown that stands for a file. The files that it links to are added to `linked`."""
    text = source.read_text(encoding="utf-8")
    if source.suffix != ".md":
        title = source.relative_to(ROOT).as_posix()
        return f"---\nsearch: {{exclude: true}}\n---\n# `{title}`\n\n````{source.suffix[1:]}\n{text}\n````\n"

    def moved(link: re.Match[str]) -> str:
        target = (source.parent / link[0]).resolve()
        if not (target.is_file() and target.is_relative_to(ROOT)):
            return link[0]  # Broken, which the build reports.
        linked.append(target)
        return posixpath.relpath(place_of(target), posixpath.dirname(place_of(source)) or ".")

    text = re.sub(r"<!-- public names: ([\w.]+) -->", public_names, text)
    text = re.sub(r"<!-- defaults: ([\w.]+) -->", lambda marker: defaults(marker[1]), text)
    return LINK.sub(moved, re.sub(r"<!-- datatypes -->", datatypes, text))


def assemble() -> None:
    shutil.rmtree(ASSEMBLED, ignore_errors=True)
    shutil.copytree(DOCS, ASSEMBLED, ignore=shutil.ignore_patterns("*.md", "*.py", "__pycache__"))
    waiting = list(DOCS.rglob("*.md"))
    while waiting:
        source = waiting.pop()
        page = ASSEMBLED / place_of(source)
        if not page.exists():
            page.parent.mkdir(parents=True, exist_ok=True)
            page.write_text(page_of(source, waiting), encoding="utf-8")


def build() -> None:
    # Zensical's strict mode covers links, but not what mkdocstrings logs, such as an argument that does not exist.
    logged = BufferingHandler(capacity=sys.maxsize)
    logged.setLevel(logging.WARNING)
    logging.getLogger().addHandler(logged)
    zensical.build(str(ROOT / "mkdocs.yml"), {"clean": True, "strict": True})
    if logged.buffer:
        sys.exit("\n".join(record.getMessage() for record in logged.buffer))


if __name__ == "__main__":
    assemble()
    build()

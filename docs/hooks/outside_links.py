"""A hook for MkDocs. A file of the repository that the manual links to, such as an example, becomes a page.

Pages can then use plain relative links, which work in a clone too.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
LINK = re.compile(r"(?<=\]\()[^)#:\s]+(?=(?:#[^)]*)?\))")

_sources: dict[str, Path] = {}


def _linked(source: Path, link: str) -> Path | None:
    """None for a broken link, which MkDocs then reports."""
    target = (source.parent / link).resolve()
    return target if target.is_file() and target.is_relative_to(ROOT) else None


def _place(source: Path) -> str:
    if source.is_relative_to(DOCS):
        return source.relative_to(DOCS).as_posix()
    return f"repository/{source.relative_to(ROOT).as_posix().removesuffix('.md')}.md"


def _markdown(source: Path) -> str:
    text = source.read_text(encoding="utf-8")
    if source.suffix == ".md":
        return text
    title = source.relative_to(ROOT).as_posix()
    return f"---\nsearch: {{exclude: true}}\n---\n# `{title}`\n\n````{source.suffix[1:]}\n{text}\n````\n"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    _sources.clear()
    waiting = [DOCS / file.src_uri for file in files.documentation_pages()]
    while waiting:
        source = waiting.pop()
        if _place(source) in _sources:
            continue
        _sources[_place(source)] = source
        if not source.is_relative_to(DOCS):
            files.append(File.generated(config, _place(source), content=_markdown(source)))
        if source.suffix == ".md":
            targets = (_linked(source, link) for link in LINK.findall(source.read_text(encoding="utf-8")))
            waiting += [target for target in targets if target and not target.is_relative_to(DOCS)]
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    source, folder = _sources[page.file.src_uri], posixpath.dirname(page.file.src_uri)

    def moved(link: re.Match[str]) -> str:
        target = _linked(source, link[0])
        return posixpath.relpath(_place(target), folder or ".") if target else link[0]

    return LINK.sub(moved, markdown) if source.suffix == ".md" else markdown

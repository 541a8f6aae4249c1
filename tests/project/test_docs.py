"""The manual's examples run, and its links lead somewhere."""

import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
#: tests/tools/spark/ runs its blocks, in the one session that it starts.
SPARK_PAGE = ROOT / "docs" / "tools" / "spark.md"
LINK = re.compile(r"\]\((?!https?:)([^)#\s]+)(?:#[^)]*)?\)")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def text_of(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(text_of(page)) and page != SPARK_PAGE], ids=name_of
)
def test_every_python_block_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A real module, since pydantic and dataclasses look a class's module up by its name.
    module = types.ModuleType("documentation_page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    text = text_of(page)
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```py"), "Start each block at the margin, with ```python."
    for block in blocks:
        # Blank lines make a traceback point at the page's own line.
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, page, "exec"), vars(module))


def test_every_relative_link_leads_to_a_file():
    links = [(page, link) for page in PAGES for link in LINK.findall(text_of(page))]
    assert [(name_of(page), link) for page, link in links if not (page.parent / link).exists()] == []


def test_the_sites_navigation_lists_every_page_and_no_other():
    listed = re.findall(r" (?!repository/)([\w/]+\.md)$", text_of(ROOT / "mkdocs.yml"), re.MULTILINE)
    assert sorted(listed) == sorted(name_of(page).removeprefix("docs/") for page in (ROOT / "docs").rglob("*.md"))

"""Links between the pages, and from the source to them, lead to a file and a heading."""

import re

import pytest
from snippets import FENCED, MANUAL, ROOT

PAGES = sorted({*MANUAL, *ROOT.glob("*.md")})
SOURCES = [
    path for top in ("aiocoll", "plugins", "examples") for path in (ROOT / top).rglob("*.py")
]


def prose(path):
    return FENCED.sub("", path.read_text())


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(link, origin):
    name, _, anchor = link.partition("#")
    path = origin.parent / name if name else origin
    return path.exists() and (not anchor or anchor in anchors(path))


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_links_of_a_page(page):
    links = re.findall(r"\]\((?!https?:)([^) ]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []


def test_pages_that_the_source_names():
    text = "\n".join(path.read_text() for path in SOURCES)
    links = set(re.findall(r"docs/\w+\.md(?:#[\w-]+)?", text))
    assert links
    assert [link for link in links if not leads_somewhere(link, ROOT / "README.md")] == []

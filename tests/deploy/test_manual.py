import re

import pytest

from tests.deploy.generate import PAGES_FROM_CODE
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_troubleshooting_quotes_real_messages():
    source = "".join(path.read_text() for path in (ROOT / "aviary").rglob("*.py"))
    page = (ROOT / "docs/troubleshooting.md").read_text().partition("## Docker")[0]
    quotes = re.findall(r"^\| `([^`]+)` \|", page, re.MULTILINE)
    assert quotes and [quote for quote in quotes if quote not in source] == []


@pytest.mark.parametrize("name", PAGES_FROM_CODE)
def test_the_generated_pages_are_current(name):
    assert (ROOT / name).read_text() == PAGES_FROM_CODE[name](), "run `make generated`"

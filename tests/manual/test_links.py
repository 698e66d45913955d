"""The manual's links."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def links(page):
    """Each link within the repository, as a path and an anchor."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [(page.parent / target if target else page, anchor) for target, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_one_place(page):
    """An anchor that two headings share would lead to the first, which may be the wrong one."""
    broken = [
        f"{linked.name}#{anchor}"
        for linked, anchor in links(page)
        if not linked.exists() or (anchor and anchors(linked).count(anchor) != 1)
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    assert set(MANUAL) <= {linked for linked, _ in links(ROOT / "README.md")}

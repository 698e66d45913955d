"""The manual's own examples."""

import re
from pathlib import Path

import pytest

from qbench.store.cache import Cache
from qbench.suite.load import load_suite
from suite_files import write_suite

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_python_examples_run(project, capsys):
    write_suite(project)
    exec("\n".join(blocks("docs/python.md", "python")), {})
    printed = capsys.readouterr().out
    assert "PackedLinear(512 -> 64, weight=int8" in printed
    assert "\nTrue\n" in printed


def test_the_example_suite_loads(project):
    (project / "tiny").rename("my-checkpoint")
    (project / "example.toml").write_text(blocks("docs/suites.md", "toml")[0].replace(', "arc_easy"', ""))
    assert len(load_suite("example.toml", Cache()).cells) == 8


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

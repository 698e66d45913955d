"""results/published and the README's table, which `make publish` writes."""

import csv
import json
import re
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

import pytest

from qbench.store.cache import Cache
from qbench.store.results import RULES, load_results
from qbench.suite.load import load_suite

ROOT = Path(__file__).parents[2]
PUBLISHED = ROOT / "results/published"
COLUMNS = {
    "size": ("weight_bytes", 1e6),
    "KL": ("kl", 1),
    "perplexity": ("perplexity", 1),
    "ARC-Easy": ("arc_easy.acc", 1),
    "PIQA": ("piqa.acc", 1),
    "decode": ("decode_speedup", 1),
    "peak memory": ("peak_memory_bytes", 1e6),
}
LATER_COLUMNS = {"model memory": ("model_memory_bytes", 1e6)}


@pytest.fixture(scope="module")
def results():
    return load_results(PUBLISHED)


@pytest.fixture(scope="module")
def shown(results):
    return {cell.scheme: cell for cell in results.cells if cell.model == "SmolLM2-135M"}


@pytest.mark.slow
def test_it_is_a_whole_run_of_the_shipped_suite(results, tmp_path):
    suite = load_suite(ROOT / "suites/leaderboard.toml", Cache(tmp_path))
    assert [cell.id for cell in results.cells] == [cell.id for cell in suite.cells]
    assert results.passed
    assert [cell.id for cell in results.cells for key, _ in COLUMNS.values() if cell.value(key) is None] == []


def test_the_leaderboard_has_the_results_figures(results):
    with (PUBLISHED / "leaderboard.csv").open(encoding="utf-8-sig", newline="") as file:
        listed = {row["id"]: float(row["kl"]) for row in csv.DictReader(file)}
    assert listed == {cell.id: cell.value("kl") for cell in results.cells}


def test_equal_figures_have_equal_ranks():
    ranks = defaultdict(set)
    for row in json.loads((PUBLISHED / "leaderboard.json").read_bytes())["rows"]:
        for key, standing in row["ranks"].items():
            ranks[standing["group"], row["metrics"][key]["value"]].add(standing["rank"])
    assert {len(found) for found in ranks.values()} == {1}


def test_the_readmes_table_is_the_results_rounded(shown):
    table = re.search(r"^\| scheme \| size .*?\n\n", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE)[0]
    header, _, *rows = [[part.strip(" `") for part in line.split("|")[1:-1]] for line in table.strip().splitlines()]
    names = ["baseline" if row[0] in ("float32", "bfloat16") else row[0] for row in rows]
    assert sorted(names) == sorted(shown)
    for name, row in zip(names, rows, strict=True):
        for title, written in zip(header[1:], row[1:], strict=True):
            (key, unit), number = (COLUMNS | LATER_COLUMNS)[title], re.fullmatch(r"([\d.]+)(x| MB| GB)?", written)
            value = shown[name].value(key) / unit / (1000 if number[2] == " GB" else 1)
            assert f"{value:.{len(number[1].partition('.')[2])}f}" == number[1]


def test_the_readme_and_the_site_say_whether_the_rules_are_earlier(results):
    earlier = {cell.rules for cell in results.cells} != {RULES}
    for page in (ROOT / "README.md", PUBLISHED / "leaderboard.md", PUBLISHED / "index.html"):
        assert ("earlier rules" in page.read_text("utf-8")) == earlier, page


def test_the_plot_has_a_point_for_each_scheme(shown):
    tips = [title.text for title in ElementTree.parse(PUBLISHED / "kl-by-size.svg").iterfind(".//{*}title")]
    assert sorted(tip.split()[0] for tip in tips) == sorted(shown.keys() - {"baseline"})


def test_the_files_are_small_and_hold_no_local_path():
    files = list(PUBLISHED.iterdir())
    assert sum(file.stat().st_size for file in files) < 5e6
    for file in files:
        assert re.findall(r"""(?<![\w<./-])/(?:home|root|tmp|Users|var|work|opt|mnt)/""", file.read_text("utf-8")) == []


def test_the_samples_hold_numbers_and_no_text():
    def strings(node):
        parts = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
        return [node] if isinstance(node, str) else [text for part in parts for text in strings(part)]

    cells = json.loads((PUBLISHED / "results.json").read_text("utf-8"))["cells"]
    assert [text for cell in cells for text in strings(cell["samples"]) if " " in text] == []

"""No page names a folder of the machine that made it."""

import runpy
import shutil
from pathlib import Path

import pytest

from leaderboard_files import build, minimal_cell, minimal_results
from qbench.report.local_paths import shorten_paths
from qbench.report.views.page import render
from qbench.store.results import load_results
from qbench_quantizers.gguf.conversion.convert import convert
from suite_files import FIDELITY, SPEED, stored_cells, write_suite


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("/home/me/My Big Project/m: it has no weights and/or config", "…/m: it has no weights and/or config"),
        ("'/a/b/c.txt' -> '/d/e/f'", "'…/c.txt' -> '…/f'"),
        ("copy /a/b to ~/x/y or ../z/w (file:///a/b/c)", "copy …/b to …/y or …/w (…/c)"),
        ("/a/b failed. Use org/name", "…/b failed. Use org/name"),
        ("in /home/me, or /home/me/m", "in ~, or …/m"),
        ("https://a.b/c/d, org/repo, ./m/x, <org>/<name>/, tok/s and Linux's /proc", None),
    ],
)
def test_paths_in_a_message_keep_their_last_name(text, shown, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    assert shorten_paths(text) == (shown or text)


@pytest.mark.slow
def test_a_run_with_paths_of_every_kind(project, cli, tmp_path):
    secret = tmp_path / "Acme, Inc. secret"
    shutil.copytree("tiny", secret / "outside")
    (secret / "text.txt").write_text("Some words in a row. " * 400)
    shutil.copytree("tiny", "hollow", ignore=shutil.ignore_patterns("*.safetensors"))
    shutil.copytree("hollow", secret / "empty")
    models = ["./hollow", secret / "outside", f"../{secret.name}/empty"]
    suite = write_suite(project, f"{FIDELITY}text = '{secret}/text.txt'", models=models)
    assert cli("run", suite).code == 1
    assert str(project) not in stored_cells()["hollow::int8"]["reason"]
    assert cli("leaderboard", "results/suite", "--out", "site").code == 0
    for page in (*Path("site").iterdir(), *Path("results/suite").glob("report.*"), Path("results/suite/results.csv")):
        assert [word for word in ("Acme", "secret", tmp_path.name) if word in page.read_text()] == [], page
    assert 'path = \\"./outside\\"' in Path("site/leaderboard.json").read_text()


@pytest.mark.slow
def test_the_published_folder_holds_no_path_though_it_holds_the_results(project, cli, tmp_path):
    (secret := tmp_path / "secret").mkdir()
    shutil.copytree("tiny", secret / "model")
    convert(secret / "model", secret / "file.gguf", "f16")
    assert cli("export", "tiny", "int8", "--to", "compressed-tensors", "-o", secret / "packed").code == 0
    (secret / "text.txt").write_text("Some words in a row. " * 400)
    tables = f"[scheme.a]\nfile = '{secret}/file.gguf'\n[scheme.b]\ncheckpoint = '{secret}/packed'"
    sections = (f"{FIDELITY}text = '{secret}/text.txt'", SPEED, tables)
    assert cli("run", write_suite(project, *sections, models=[secret / "model"], schemes=["a", "b"])).code == 0

    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/publish.py"))["publish"]
    (readme := Path("README.md")).write_text("| scheme | size | KL |\n")
    script.__globals__.update(PUBLISHED=Path("site"), README=readme, SHOWN="model", table=lambda _: "")
    script(results := load_results(Path("results/suite")), Path("results/suite"))
    assert [page.name for page in Path("site").iterdir() if tmp_path.name in page.read_text()] == []
    assert [cell.metrics for cell in load_results(Path("site")).cells] == [cell.metrics for cell in results.cells]


def test_stored_results_lose_their_paths_and_keep_patterns_that_look_like_them(tmp_path):
    rule = {"match": ["/encoder/layer.0/*"], "weights": "int8"}
    cell = minimal_cell("x", status="error", reason="/srv/acme/m: no weights", protocol={"scheme": {"rules": [rule]}})
    (row,) = build(tmp_path, minimal_results([cell]))["rows"]
    assert (row["reason"], row["protocol"]["scheme"]["rules"]) == ("…/m: no weights", [rule])


def test_the_working_folders_name_is_not_published(tmp_path, monkeypatch):
    (tmp_path / "run-0000").mkdir()
    monkeypatch.chdir(tmp_path / "run-0000")
    assert build(tmp_path, minimal_results([minimal_cell("x", 0.1)]))["runs"][0]["file"] == "results.json"


def test_the_pages_of_other_commands():
    page = render("base.html", "m", summary=["Scored on /srv/acme/text.txt."], notices=["/srv/acme/m is odd."])
    assert ("acme" in page, "…/text.txt" in page) == (False, True)

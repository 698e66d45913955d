"""The command, and the files that it writes."""

import csv
import errno
import json
import os
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt

from leaderboard_files import build, minimal_cell, minimal_results, store
from qbench.report.files import write_reports
from qbench.report.text import visible
from sample_results import AWKWARD_NAMES, RECIPES, awkward_results, results_of, sample_cells

FILES = {"index.html", ".nojekyll", "leaderboard.md", "leaderboard.csv", "leaderboard.json"}
ONE = minimal_results([minimal_cell("int8", (0.0, 0.0, 0.0), model="gpt2")])
TWO = minimal_results([minimal_cell("fp8", (0.5, 0.4, 0.6), model="gpt2")])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def read_csv(folder):
    with (folder / "site" / "leaderboard.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_the_command_takes_files_and_folders_and_imports_no_torch(tmp_path):
    inputs = [store(ONE, tmp_path / "a") / "results.json", store(results_of(sample_cells(RECIPES)), tmp_path / "b")]
    program = (
        "import sys; from qbench.cli.app import invoke; code = invoke(sys.argv[1:]); "
        "print(sorted({'torch', 'transformers', 'pandas', 'matplotlib'} & set(sys.modules))); sys.exit(code)"
    )
    command = [sys.executable, "-c", program, "leaderboard", *inputs, "--out", tmp_path / "new" / "site"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert printed[0].startswith("7 rows for 2 models, from 2 runs.")
    assert printed[1] == "[]"
    site = contents(tmp_path / "new" / "site")
    assert set(site) == FILES
    assert json.loads(site["leaderboard.json"])["format_version"] == 1
    assert not any(str(tmp_path).encode() in content for content in site.values())


def test_the_site_does_not_depend_on_the_order_of_the_inputs(tmp_path, cli):
    a, b = store(ONE, tmp_path / "a"), store(TWO, tmp_path / "b")
    assert cli("leaderboard", a, b, "--out", tmp_path / "one").code == 0
    assert cli("leaderboard", b, a, b / "results.json", "--out", tmp_path / "two").code == 0
    assert contents(tmp_path / "one") == contents(tmp_path / "two")


def test_csv_and_json_hold_every_figure_exactly(tmp_path):
    cells = {cell.id: cell for cell in sample_cells(RECIPES)}
    site = build(tmp_path, results_of(list(cells.values())))
    assert {row["id"] for row in site["rows"]} == set(cells)
    for row, line in zip(site["rows"], read_csv(tmp_path), strict=True):
        assert (line["id"], int(line["rank"])) == (row["id"], row["rank"])
        for key, standing in row["ranks"].items():
            assert (int(line[f"{key}.rank"]), int(line[f"{key}.group"])) == (standing["rank"], standing["group"])
            assert site["groups"][standing["group"] - 1]["measure"] == key
        for key, metric in cells[row["id"]].metrics.items():
            assert row["metrics"][key] == metric.model_dump()
            stored = [line[key], line.get(f"{key}.low"), line.get(f"{key}.high")]
            assert [float(field) if field else None for field in stored] == [metric.value, metric.low, metric.high]


def test_names_stay_text_in_csv_and_markdown(tmp_path):
    site = build(tmp_path, awkward_results())
    assert set(AWKWARD_NAMES) <= {row["scheme"] for row in site["rows"]}
    lines = read_csv(tmp_path)
    assert {"'=1+1", "'-1+2", "a|b"} <= {line["scheme"] for line in lines}
    assert not [field for line in lines for field in (*line, *line.values()) if field.startswith(("=", "@", "+"))]

    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(_markdown(tmp_path).split("## How")[0])
    spans = [token.children for token in tokens if token.type == "inline"]
    assert {part.type for span in spans for part in span} == {"text"}
    assert "html_block" not in {token.type for token in tokens}
    assert set(map(visible, AWKWARD_NAMES)) <= {"".join(part.content for part in span) for span in spans}


@pytest.mark.parametrize("text", ["chats.jsonl", None, "self:chat"])
def test_categories_are_published_only_where_the_text_is_built_in(tmp_path, text):
    figures = dict.fromkeys(["kl[secret]", "kl[secret] plans]", "kl[0:128]"], 1)
    gate = {"metric": "kl[secret, unmeasured]", "kind": "max", "limit": 1, "status": "failed", "message": ""}
    failed = {"status": "failed", "reason": "kl[secret] plans] is 1. kl[secret, unmeasured] has no value."}
    gates = [gate | {"observed": {"value": None}}]
    cell = minimal_cell("a", 1, metrics=figures, protocol={"fidelity": {"text": text}}, gates=gates, **failed)
    (row,) = build(tmp_path, minimal_results([cell]))["rows"]
    assert "kl[0:128]" in row["metrics"]
    published = b"".join(contents(tmp_path / "site").values())
    assert [b"secret" in published, b"plans]" in published] == [text == "self:chat"] * 2


def _markdown(folder):
    return (folder / "site" / "leaderboard.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_another_editor_gives_the_same_site(tmp_path, cli, encoding):
    file = store(results_of(sample_cells(RECIPES[:1])), tmp_path / "run") / "results.json"
    cli("leaderboard", file, "--out", tmp_path / "clean")
    file.write_bytes(file.read_text().replace("\n", "\r\n").encode(encoding))
    assert cli("leaderboard", file, "--out", tmp_path / "saved").code == 0
    assert contents(tmp_path / "saved") == contents(tmp_path / "clean")


@pytest.mark.parametrize("odd", [None, 5, True, "\ud800", float("nan"), [[{}]], {"plan": [{"a": 1}]}], ids=ascii)
def test_free_form_parts_may_hold_anything(tmp_path, odd):
    keys = "fingerprint revision path runtime text name items limit batch cpu threads machine device models scheme"
    table = dict.fromkeys(keys.split(), odd)
    protocol = dict.fromkeys(("model", "scheme", "fidelity", "tasks", "speed"), table)
    cell = minimal_cell("a", 1, metrics={"t.acc": 1, "decode_tps": 1}, protocol=protocol)
    suites = [table, {"models": [table | {"name": "m"}], "scheme": {"a": table}, "fidelity": table}]
    for number, suite in enumerate(suites):
        site = build(tmp_path / str(number), minimal_results([cell], environment=table, resolved_suite=suite))
        assert [row["rank"] for row in site["rows"]] == [1]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "no such file"),
        ("", "not valid JSON"),
        (json.dumps(ONE)[:-20], "not valid JSON"),
        ("[1]", "not a qbench results file"),
        (json.dumps(ONE | {"format_version": 99}), "Upgrade qbench"),
        (json.dumps(ONE | {"cells": [3]}), "cells.0"),
        (json.dumps(minimal_results([minimal_cell("a", "small")])), "cells.0.metrics.kl"),
        (json.dumps(minimal_results([minimal_cell("a", 10**400)])), "cells.0.metrics.kl"),
        (json.dumps(minimal_results([minimal_cell("a", plan=[{"name": "w"}])])), "cells.0.plan.0"),
        (json.dumps(minimal_results([minimal_cell("a", plan=None)])), "cells.0.plan"),
    ],
    ids=lambda part: str(part)[:24],
)
def test_unreadable_input_is_one_error_and_the_older_site_stays(tmp_path, cli, content, words):
    build(tmp_path, ONE)
    before, bad = contents(tmp_path / "site"), tmp_path / "bad.json"
    if content is not None:
        bad.write_text(content)
    outcome = cli("leaderboard", store(TWO, tmp_path / "good"), bad, "--out", tmp_path / "site")
    assert outcome.code == 4
    assert outcome.output.startswith(f"error: {bad}: ")
    assert words in outcome.output
    assert outcome.output.count("\n") == 1
    assert contents(tmp_path / "site") == before


def test_no_cells_and_a_leaderboard_as_input_are_refused(tmp_path, cli):
    build(tmp_path, ONE)
    inputs = {"no cells": store(minimal_results([]), tmp_path / "empty"), "a leaderboard": "site/leaderboard.json"}
    for words, path in inputs.items():
        outcome = cli("leaderboard", tmp_path / path, "--out", tmp_path / "other")
        assert (outcome.code, words in outcome.output) == (4, True)
    assert not (tmp_path / "other").exists()


def test_a_full_disk_leaves_the_whole_older_site(tmp_path, cli, monkeypatch):
    build(tmp_path, ONE)
    before, newer, synced = contents(tmp_path / "site"), store(TWO, tmp_path / "newer"), []

    def fill_up(descriptor):
        synced.append(descriptor)
        if len(synced) > 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fill_up)
    outcome = cli("leaderboard", newer, "--out", tmp_path / "site")
    assert (outcome.code, "No space left" in outcome.output) == (4, True)
    assert contents(tmp_path / "site") == before


def test_a_site_can_share_a_runs_folder_and_be_built_again(tmp_path, cli):
    results = results_of(sample_cells(RECIPES[:1]))
    write_reports(results, store(results, tmp_path / "run"))
    before = contents(tmp_path / "run")
    assert cli("leaderboard", tmp_path / "run", "--out", tmp_path / "run").code == 0
    assert cli("leaderboard", tmp_path / "run", store(ONE, tmp_path / "more"), "--out", tmp_path / "run").code == 0
    after = contents(tmp_path / "run")
    assert {name: after[name] for name in after.keys() - FILES} == before
    assert b"gpt2" in after["leaderboard.csv"]


@pytest.mark.parametrize("name", sorted(FILES))
@pytest.mark.parametrize("linked", [False, True])
def test_an_input_is_never_overwritten(tmp_path, cli, name, linked):
    (tmp_path / "site").mkdir()
    file = (store(ONE, tmp_path) / "results.json").rename(tmp_path / "site" / name)
    (tmp_path / "link.json").symlink_to(file)
    outcome = cli("leaderboard", tmp_path / "link.json" if linked else file, "--out", tmp_path / "site")
    assert (outcome.code, "one of the inputs" in outcome.output) == (4, True)
    assert contents(tmp_path / "site") == {name: json.dumps(ONE).encode()}


def test_somebody_elses_page_and_a_file_as_the_folder_are_refused(tmp_path, cli):
    page = store(ONE, tmp_path) / "index.html"
    page.write_text("<h1>My project</h1>")
    for out, words in ((tmp_path, "is not a leaderboard's"), (page, "is a file"), (page / "below", "cannot write")):
        outcome = cli("leaderboard", tmp_path, "--out", out)
        assert (outcome.code, words in outcome.output) == (4, True)
    assert page.read_text() == "<h1>My project</h1>"

import os
import time

import qbench
from qbench.execute.engine import Options, Run
from suite_files import FIDELITY, write_fake_suite


def test_it_shows_what_a_run_kept_and_clears_it_by_kind(project, cli, tmp_path, measured):
    cache = tmp_path / "cache"
    assert cli("cache").output == f"{cache}: empty\n"
    qbench.run(suite := write_fake_suite(project, FIDELITY))
    [reference] = (cache / "references").iterdir()
    rows = {line.split()[0]: line.split()[1:4] for line in cli("cache").output.splitlines()[2:]}
    assert rows["references"] == ["1", f"{reference.stat().st_size / 1000:.1f}", "kB"]
    assert cli("cache", "clear", "References").code == 0
    assert "references" not in cli("cache", "show").output
    measured.clear()
    assert qbench.run(suite).passed
    assert not measured
    assert cli("cache", "clear").code == 0
    assert not [file for file in cache.rglob("*") if file.is_file()]
    assert qbench.run(suite).passed
    assert len(measured) == 4


def test_files_that_are_not_ours_are_left(project, cli, tmp_path):
    mine = [tmp_path / "cache" / name for name in ("notes.txt", "gguf/llama.gguf", "datasets/org/set/train.json")]
    for file in mine:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    (tmp_path / "cache/datasets" / ("0" * 32)).symlink_to(project / "tiny")
    assert cli("cache", "clear").code == 0
    assert all(file.read_text() == "mine" for file in mine)
    assert (project / "tiny/config.json").exists()


def test_it_is_not_cleared_under_a_run(project, cli):
    with Run(write_fake_suite(project), Options()) as run:
        run.start()
        refused = cli("cache", "clear")
    assert (refused.code, "a run is using the cache" in refused.output) == (4, True)
    assert cli("cache", "clear").code == 0


def test_a_misspelt_kind_removes_nothing(project, cli):
    qbench.run(write_fake_suite(project))
    done = cli("cache", "clear", "records", "refrences")
    assert (done.code, 'Did you mean "references"' in done.output) == (4, True)
    assert "records" in cli("cache").output


def test_a_run_removes_the_drafts_that_killed_runs_left_long_ago(project, tmp_path):
    folders = tmp_path / "cache/references", project / "results/suite"
    old, young = ([folder / f".{digit * 32}.partial" for folder in folders] for digit in "01")
    for draft in (*old, *young):
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text("half")
    for draft in old:
        os.utime(draft, (time.time() - 7200,) * 2)
    qbench.run(write_fake_suite(project))
    assert [draft.exists() for draft in (*old, *young)] == [False, False, True, True]

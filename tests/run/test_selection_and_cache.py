"""Which cells run, and which measurements are taken again."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

import qbench
from qbench.data.python_docs import evaluation_text
from qbench.execute import identity
from qbench.system import machine
from suite_files import CLOZE, FIDELITY, SPEED, language_model, stored_cells, write_fake_suite, write_suite

OWN_TEXT = FIDELITY + 'text = "text.txt"\n'


def steps(measured):
    taken = {step for _, step in measured}
    measured.clear()
    return taken


def test_collect_only_lists_cells_and_touches_nothing(project, cli, measured):
    suite = write_fake_suite(
        project, FIDELITY, models=["./tiny.fake", "no-such-org/no-such-model"], schemes=["int8", "fp8"]
    )
    result = cli("run", suite, "--collect-only", "-k", "tiny and not fp8")
    assert (result.code, result.output.splitlines()[1:]) == (0, ["tiny::baseline", "tiny::int8"])
    assert "4 deselected" in result.output
    assert (measured, (project / "results").exists()) == ([], False)
    assert cli("run", suite, "-k", "nothing").code == 5


@pytest.mark.slow
def test_each_measurement_is_cached_alone(project, measured):
    first = qbench.run(write_suite(project, FIDELITY, SPEED))
    assert steps(measured) == {"weights", "fidelity", "memory", "speed"}
    assert qbench.run(write_suite(project, FIDELITY, SPEED), out="elsewhere").cells == first.cells
    assert steps(measured) == set()
    qbench.run(write_suite(project, FIDELITY, SPEED, CLOZE))
    assert steps(measured) == {"task builtin_cloze"}
    qbench.run(write_suite(project, FIDELITY, schemes=["fp8", "int8"]))
    assert {cell for cell, _ in measured} == {"tiny::fp8"}
    measured.clear()
    qbench.run(write_suite(project, FIDELITY), cache=False)
    assert steps(measured) == {"weights", "fidelity"}


@pytest.mark.slow
def test_the_cache_follows_content_and_not_paths(project, measured):
    (project / "text.txt").write_text(evaluation_text()[:4000])
    suite = write_suite(project, OWN_TEXT)
    kls = [qbench.run(suite).cells[1].value("kl")]
    measured.clear()
    shutil.copytree(project / "tiny", project / "moved")
    assert qbench.run(write_suite(project, OWN_TEXT, models=["./moved"], name="other")).cells[1].id == "moved::int8"
    assert steps(measured) == set()
    (project / "text.txt").write_text(evaluation_text()[4000:8000])
    kls.append(qbench.run(suite).cells[1].value("kl"))
    assert steps(measured) == {"fidelity"}
    language_model(seed=1).save_pretrained(project / "tiny")
    kls.append(qbench.run(suite).cells[1].value("kl"))
    assert steps(measured) == {"weights", "fidelity"}
    assert len(set(kls)) == 3


@pytest.mark.slow
def test_other_code_repeats_everything_and_another_machine_only_what_depends_on_it(project, measured, monkeypatch):
    suite = write_suite(project, FIDELITY, SPEED)
    qbench.run(suite)
    measured.clear()
    monkeypatch.setattr(machine, "_cpu_name", lambda: "another processor")
    qbench.run(suite)
    assert steps(measured) == {"weights", "memory", "speed"}
    monkeypatch.setattr(identity, "library_versions", lambda *_: {"torch": "99"})
    qbench.run(suite)
    assert steps(measured) == {"weights", "fidelity", "memory", "speed"}


def test_a_damaged_reference_is_computed_again(project, tmp_path):
    expected = qbench.run(write_fake_suite(project, FIDELITY, schemes=["fp8"]), cache=False).cells[1].metrics["kl"]
    shutil.rmtree(tmp_path / "cache")
    qbench.run(write_fake_suite(project, FIDELITY))
    [reference] = (tmp_path / "cache/references").iterdir()
    reference.write_bytes(reference.read_bytes()[:-400] + bytes(400))
    assert qbench.run(write_fake_suite(project, FIDELITY, schemes=["fp8"])).cells[1].metrics["kl"] == expected


def test_a_selection_keeps_the_other_cells_while_they_are_valid(project, cli, tmp_path):
    schemes = ["int8", "fp8", "mine"]
    suite = write_fake_suite(project, '[scheme.mine]\nweights = "int4"', schemes=schemes)
    assert cli("run", suite, "-k", "fp8 or mine").code == 0
    before = stored_cells()
    assert list(before) == ["tiny::baseline", "tiny::fp8", "tiny::mine"]
    shutil.rmtree(tmp_path / "cache")
    write_fake_suite(project, '[scheme.mine]\nweights = "mx4"', schemes=schemes)
    assert cli("run", suite, "-k", "int8").code == 0
    assert list(stored_cells()) == ["tiny::baseline", "tiny::int8", "tiny::fp8"]
    assert stored_cells()["tiny::fp8"] == before["tiny::fp8"]


def test_exit_first_stops_and_last_failed_resumes(project, cli, measured):
    gate = '[[gates]]\nmetric = "weight_sqnr_db"\nmin = 35'
    suite = write_fake_suite(project, gate, schemes=["int8", "int4", "q8_0"])
    stopped = cli("run", suite, "-x")
    assert (stopped.code, list(stored_cells())) == (1, ["tiny::baseline", "tiny::int8", "tiny::int4"])
    assert "2 passed, 1 failed, 1 not run" in stopped.output
    listed = cli("run", suite, "--lf", "--collect-only").output.splitlines()[1:]
    assert listed == ["tiny::baseline", "tiny::int4", "tiny::q8_0"]
    measured.clear()
    assert cli("run", suite, "--lf").code == 1
    assert measured == [("tiny::q8_0", "weights")]
    assert [cell["status"] for cell in stored_cells().values()] == ["passed", "passed", "failed", "passed"]


def test_a_keyword_that_selects_nothing_raises_in_python(project):
    with pytest.raises(qbench.QbenchError, match="selects none"):
        qbench.run(write_fake_suite(project), keyword="nothing")


@pytest.mark.slow
def test_pickled_weights_count_when_a_stray_safetensors_file_lies_beside_them(project):
    (project / "tiny/model.safetensors").unlink()
    save_file({"value": torch.zeros(4, dtype=torch.float16)}, project / "tiny/value_head.safetensors")
    cells = []
    for seed in (0, 1):
        torch.save(language_model(seed=seed).state_dict(), project / "tiny/pytorch_model.bin")
        cells.append(qbench.run(write_suite(project)).cells[1])
    assert cells[0].value("weight_mse") != cells[1].value("weight_mse")
    assert cells[0].checkpoint_dtype == "float32"


def test_settings_that_change_speed_repeat_the_timings(project, measured, monkeypatch):
    qbench.run(write_fake_suite(project, SPEED))
    measured.clear()
    monkeypatch.setenv("MKL_ENABLE_INSTRUCTIONS", "SSE4_2")
    qbench.run("suite.toml")
    assert steps(measured) == {"memory", "speed"}


def test_last_failed_includes_the_cells_of_a_baseline_that_failed(project, cli):
    cli("run", write_fake_suite(project, '[[gates]]\nschemes = "baseline"\nmetric = "coverage"\nmin = 1'))
    assert cli("run", "suite.toml", "--lf", "--collect-only").output.splitlines()[1:] == [
        "tiny::baseline",
        "tiny::int8",
    ]


def test_another_pythons_built_in_text_is_other_data(project, measured, monkeypatch):
    suite = write_fake_suite(project, FIDELITY)
    before = qbench.run(suite).cells[1].samples.fidelity.fingerprint
    measured.clear()
    monkeypatch.setattr("qbench.data.python_docs.evaluation_text", lambda: "A new topic.\n\n" + evaluation_text())
    assert qbench.run(suite).cells[1].samples.fidelity.fingerprint != before
    assert steps(measured) == {"fidelity"}

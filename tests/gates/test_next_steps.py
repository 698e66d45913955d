"""What a gate that did not pass says has changed, and the command that it gives."""

import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from qbench.gates.changes import with_changes
from qbench.gates.judge import judge_cell
from qbench.report.next_steps import NextSteps
from qbench.store.suite_schema import Gate
from sample_results import AWKWARD_NAMES, Recipe, results_of, sample_cells
from suite_files import FIDELITY, language_model, write_fake_suite, write_suite

REGRESSION = '[[gates]]\nmetric = "kl"\nmax_regression = "10%"'
DOWN = "model.layers.1.mlp.down_proj.weight"


def advice(output):
    """The indented lines under the verdicts."""
    return [line.strip() for line in output[output.rindex("FAILED  ") :].splitlines() if line.startswith("  ")]


def test_a_changed_scheme_reads_the_same_everywhere(project, cli):
    def suite(weights):
        table = f'[scheme.ship]\nweights = "{weights}"'
        return write_fake_suite(project, table, FIDELITY, REGRESSION, schemes=["ship"], name="my suite")

    cli("run", suite("int8"), "--out", "main", "--first-baseline")
    expected = [
        "Changed since the baseline run:",
        "- the scheme: weights from int8 to int4",
        "- 1 tensor from int8 to int4: table",
        "Next, see which tensors cause the loss:",
        "qbench explain ./tiny.fake 'my suite.toml::ship'",
    ]
    assert (
        advice(cli("run", suite("int4"), "--baseline", "main", "--out", "new", "--junit-xml", "j.xml").output)
        == expected
    )
    assert advice(cli("gate", "new", "--baseline", "main").output) == expected
    assert advice(cli("report", "new").output) == expected
    for name in ("j.xml", "new/report.md", "new/report.html"):
        page = (project / name).read_text()
        assert ("weights from int8 to int4" in page, "qbench explain ./tiny.fake" in page) == (True, True)
    (project / "moved").mkdir()
    shutil.copy("new/results.json", "moved")
    assert "(in the suite's folder)" in cli("gate", "moved", "--baseline", "main").output
    assert "Changed" not in cli("run", suite("int8"), "--baseline", "main").output


def test_other_data_asks_for_a_new_baseline_and_that_command_gives_one(project, cli):
    suite = write_fake_suite(project, FIDELITY + 'text = "words.txt"', REGRESSION)
    (project / "words.txt").write_text(" ".join(map(str, range(300))))
    cli("run", suite, "--out", "main", "--first-baseline")
    (project / "words.txt").write_text(" ".join(map(str, range(7, 300))))
    _, change, purpose, command = advice(cli("run", suite, "--baseline", "main").output)
    assert (change.startswith("- the data: its content"), "new baseline" in purpose) == (True, True)
    assert cli(*shlex.split(command)[1:]).code == 0
    assert cli("run", suite, "--baseline", shlex.split(command)[-1]).code == 0


def failing(edit=lambda _: None, metric="kl", recipe=Recipe("int8")):  # noqa: B008
    """A cell that fails a gate, whose run differs from the baseline run by what `edit` does to it."""
    earlier, now = (results_of(sample_cells([recipe], tasks=("quiz",))) for _ in range(2))
    for results in (earlier, now):
        results.resolved_suite = {"models": [{"name": "tiny", "path": "org/tiny"}]}
        pins = {"model": {"revision": "a" * 40, "fingerprint": "1"}, "file": {"fingerprint": "1"}}
        results.cells[1].protocol |= pins | {"calibration": {"tokens": 64, "fingerprint": "1"}}
    edit(now)
    cell = judge_cell(now.cells[1], now.cells[0], [Gate(metric=metric, max=-1)], earlier, None)
    return with_changes(cell, now.environment, earlier), NextSteps.of(now)


def set_in(section, **settings):
    return lambda run: run.cells[1].protocol.setdefault(section, {}).update(settings)


@pytest.mark.parametrize(
    ("edit", "changes"),
    [
        (lambda _: None, []),
        (set_in("model", path="./renamed"), []),
        (set_in("model", revision="b" * 40, fingerprint="2"), ["the checkpoint: revision from aaaaaaa to bbbbbbb"]),
        (set_in("file", fingerprint="2"), ["the file: its content"]),
        (set_in("calibration", tokens=32, fingerprint="2"), ["the calibration data: tokens from 64 to 32"]),
        (set_in("fidelity", precision="5%"), ["the data: precision from unset to 5%"]),
        (set_in("scheme", method="gptq"), ["the scheme: method from unset to gptq"]),
        (lambda run: run.environment["packages"].update(torch="3.0"), ["libraries: torch from 2.13.0 to 3.0"]),
        (lambda run: run.environment.update(threads=8), ["the machine: threads from 2 to 8"]),
        (
            lambda run: vars(run.cells[1].samples.tasks["quiz"]).update(fingerprint="2"),
            ["the task quiz: its items or prompts"],
        ),
        (
            lambda run: vars(next(row for row in run.cells[1].plan if row.name == DOWN)).update(squared_error=1e3),
            [f"1 tensor with more error in the same format: {DOWN}"],
        ),
    ],
)
def test_each_change_is_named_and_no_other(edit, changes):
    assert failing(edit)[0].changes == changes


@pytest.mark.parametrize(
    ("metric", "edit", "command"),
    [
        ("quiz.acc", lambda _: None, "qbench explain org/tiny llm.toml::int8"),
        ("weight_bytes", lambda _: None, "qbench plan org/tiny llm.toml::int8"),
        ("kl", set_in("model", workload="text-classification"), "qbench plan org/tiny llm.toml::int8"),
        ("kl", set_in("checkpoint", fingerprint="1"), "qbench plan org/tiny llm.toml::int8"),
        ("ttft_ms", lambda _: None, "qbench run llm.toml -k tiny::int8 --no-cache"),
    ],
)
def test_the_command_suits_the_gate_and_the_model(metric, edit, command):
    cell, steps = failing(edit, metric)
    assert list(steps.commands(cell).values()) == [command]


@pytest.mark.parametrize("name", [*(name for name in AWKWARD_NAMES if name.isprintable()), "it's; $(echo x)"])
def test_a_shell_reads_each_name_as_one_word(name):
    cell, steps = failing(recipe=Recipe(name))
    shell = subprocess.run(
        ["sh", "-c", f"qbench() {{ printf '%s\\n' \"$@\"; }}; {steps.lines(cell)[-1]}"], capture_output=True
    )
    assert shell.stdout.decode().splitlines() == ["explain", "org/tiny", f"llm.toml::{name}"]


@pytest.mark.slow
def test_a_retrained_tensor_is_named_and_the_command_finds_it(project, cli):
    (project / "suites").mkdir()
    suite = write_suite(project / "suites", FIDELITY, REGRESSION, models=["../tiny"])
    cli("run", suite, "--out", "main", "--first-baseline")
    model = language_model()
    with torch.no_grad():
        model.get_parameter(DOWN)[:, 0] = 8  # an outlier in every row coarsens the rest
    model.save_pretrained(project / "tiny")
    _, *changes, _, command = advice(cli("run", suite, "--baseline", "main").output)
    assert changes == ["- the checkpoint: its content", f"- 1 tensor with other weights in the checkpoint: {DOWN}"]
    done = cli(*shlex.split(command)[1:], "--tasks", "none", "--top", "1", "--out", "why")
    assert (done.code, DOWN in done.output) == (0, True), done.output


@pytest.mark.parametrize("data", ["suites/data", "private"])
def test_the_command_repeats_the_options_that_the_run_needed(project, cli, data):
    for folder in ("suites", data):
        (project / folder).mkdir()
    suite = write_fake_suite(project / "suites", FIDELITY, '[[gates]]\nmetric = "kl"\nmax = 1e-12')
    flags = f"--data-dir {data} --device cpu --trust-remote-code"
    ran = advice(cli("run", suite, *flags.split(), "--precision", "5%", "--out", "new").output)[-1]
    is_inside = data != "private"
    assert ran.endswith(flags.replace(data, f"./{data}" if is_inside else str(project / data)))
    assert advice(cli("gate", "new").output)[-1] == (ran if is_inside else ran.replace(str(project / data), "DIR"))
    assert [file.name for file in (project / "new").iterdir() if "private" in file.read_text()] == []


def test_a_run_that_is_repeated_keeps_its_precision_and_its_folder():
    cell, steps = failing(metric="ttft_ms")
    steps = replace(steps, options={"precision": "5%", "executor": "ray"}, out=Path("new"))
    assert steps.lines(cell)[-1].endswith("--out new --no-cache --precision 5% --executor ray")

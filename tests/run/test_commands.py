import io
from types import SimpleNamespace

import pytest
from rich.console import Console

import qbench
from qbench.cli.progress import Progress
from qbench.execute.forecast import Forecast
from qbench_quantizers.formats import format_names
from suite_files import language_model, write_suite


def test_plan_lists_every_parameter_without_reading_weights(project, cli):
    (project / "tiny/model.safetensors").unlink()
    result = cli("plan", "tiny", "q4_k_m")
    model = language_model()
    assert result.code == 0
    for entry in qbench.quantize(model, "q4_k_m").entries:
        [line] = [line for line in result.output.splitlines() if line.startswith(f"{entry.name} ")]
        assert f" {entry.nbytes:,} " in line
        assert entry.reason in line


def test_plan_takes_a_suites_own_scheme(project, cli):
    write_suite(project, '[scheme.mine]\nrules = [{match = "*.down_proj", weights = "fp8"}]', schemes=["mine"])
    assert cli("plan", "tiny", "suite.toml::mine").output.count("down_proj.weight") == 2
    refused = cli("plan", "tiny", "suite.toml::mien")
    assert (refused.code, 'Did you mean "mine"' in refused.output) == (4, True)


def test_formats_lists_every_format_and_the_mixes(cli):
    output = cli("formats").output
    assert all(f"\n{name} " in output for name in format_names())
    assert "q4_k = q4_k_m" in output


@pytest.mark.parametrize(
    ("arguments", "code"), [([], 0), (["--version"], 0), (["run"], 4), (["rnu"], 4), (["report", "."], 4)]
)
def test_exit_codes_of_help_and_bad_usage(project, cli, arguments, code):
    result = cli(*arguments)
    assert (result.code, "Traceback" in result.output) == (code, False)


def test_a_fault_of_ours_is_an_internal_error(cli, monkeypatch):
    monkeypatch.setattr("qbench.cli.formats.all_formats", lambda: 1 / 0)
    assert cli("formats").code == 3


def job(cell_id, parameters):
    return SimpleNamespace(cell_id=cell_id, scheme=None, steps=("fidelity",), parameters=parameters)


def test_time_left_scales_with_the_size_of_the_models_to_come():
    now = [0.0]
    forecast = Forecast([job("small", 100), job("large", 300)], lambda: now[0])
    for step, seconds in (("weights", 2), ("fidelity", 10)):
        forecast.update("small", step, 0)
        now[0] += seconds
    forecast.end_cell("small", completed=True)
    assert forecast.seconds_left() == pytest.approx(36)
    forecast.update("large", "weights", 0)
    now[0] += 6
    forecast.update("large", "fidelity", 0.5)
    assert forecast.seconds_left() == pytest.approx(15)


def test_a_terminal_gets_a_status_line_with_names_as_text(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen = io.StringIO()
    Progress(Console(file=screen, force_terminal=True, width=80)).progress("\x1b[2Jevil::int8", "fidelity", 0.5)
    assert screen.getvalue() == "\r\x1b[K[0/0] \\x1b[2Jevil::int8: fidelity 50%"

"""Which files become tests, and what an unrelated project sees of qbench."""

import json

import pytest

from installed_plugin import start_pytest
from suite_files import write_suite

CELLS = ["suites/llm.toml::tiny::baseline", "suites/llm.toml::tiny::int8", "suites/llm.toml::tiny::fp8"]
OWN = "test_own.py::test_own"


@pytest.fixture
def suite(project):
    (project / "suites").mkdir()
    (project / "test_own.py").write_text("def test_own(): pass")
    return write_suite(project / "suites", models=["../tiny"], schemes=["int8", "fp8"], name="llm")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["suites/llm.toml"], CELLS),
        (["./suites/../suites/llm.toml"], CELLS),
        (["suites/llm.toml::tiny"], CELLS),
        (["suites/llm.toml::tiny::fp8", "suites/llm.toml::tiny::int8"], [CELLS[2], CELLS[1]]),
        (["suites/llm.toml", "-k", "tiny and not fp8"], CELLS[:2]),
        (["suites/llm.toml", "-k", "tiny::fp8"], CELLS[2:]),
        (["suites/llm.toml", "--deselect", CELLS[0]], CELLS[1:]),
        ([".", "suites/llm.toml"], [*CELLS, OWN]),
        (["."], [OWN]),
        (["suites"], []),
        (["-o", "qbench_suites=suites/*.toml"], [*CELLS, OWN]),
        (["-o", "qbench_suites=**/*.toml", "suites"], CELLS),
        (["-o", "qbench_suites=other/*.toml"], [OWN]),
        (["-o", "testpaths=suites/*.toml"], CELLS),
    ],
)
def test_suites_are_collected_only_when_asked_for(suite, project, run_pytest, arguments, expected):
    assert run_pytest("--collect-only", *arguments).collected == expected
    assert not (project / "results").exists()


def test_a_setup_plan_measures_nothing(suite, project, run_pytest):
    assert run_pytest(suite, "--setup-plan").code == 0
    assert not (project / "results").exists()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("pyproject.toml", b'models = ["./tiny"]\nschemes = ["int8"]\n'),
        ("ruff.toml", b"line-length = 100\n"),
        ("empty.toml", b""),
        ("app.toml", b'models = ["user", "order"]\ndatabase = "shop"\n'),
        ("tables.toml", b"[models]\na = 1\n[schemes]\nb = 2\n"),
        ("invalid.toml", b"this is [not TOML"),
        ("binary.toml", bytes(range(256))),
    ],
)
def test_other_toml_is_never_collected(project, run_pytest, name, content):
    (project / name).write_bytes(content)
    walked, named = run_pytest("-o", "qbench_suites=*.toml"), run_pytest(name)
    assert walked.code == pytest.ExitCode.NO_TESTS_COLLECTED
    assert "not found" in named.output


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_suite_saved_on_windows_is_collected(project, run_pytest, encoding):
    (project / "A.TOML").write_bytes('Models = ["./tiny"]\r\nSCHEMES = ["int8"]\r\n'.encode(encoding))
    assert run_pytest("A.TOML", "--collect-only").collected == ["A.TOML::tiny::baseline", "A.TOML::tiny::int8"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'models = ["./tiny"]\nschemes = ["q4km"]', 'schemes[0]: unknown scheme "q4km". Did you mean "q4_k_m"?'),
        (b'modles = ["./tiny"]\nschemes = ["int8"]', 'modles: unknown key. Did you mean "models"?'),
        (b'models = ["./tiny"]', "schemes: this key is required"),
        (b'schemes = ["int8"]\n[[models]]\npth = "x"', "models[0].pth: unknown key"),
        (b'models = ["./tiny"\nschemes = ["int8"]', "not valid TOML"),
        (b'models = ["./caf\xe9"]\nschemes = ["int8"]', "line 1 is not valid UTF-8"),
    ],
)
def test_a_broken_suite_is_one_message(project, run_pytest, content, message):
    (project / "suite.toml").write_bytes(content)
    run = run_pytest("suite.toml", "-rN")
    assert run.code == pytest.ExitCode.INTERRUPTED
    assert run.output.count(f"suite.toml: {message}") == 1
    assert ".py" not in run.output


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--qbench-device=tpu", '--qbench-device: unknown device "tpu"'),
        ("--qbench-data-dir=absent", "--qbench-data-dir: no such folder"),
        ("--qbench-baseline=absent", "absent: no such file"),
        ("--qbench-baseline=", "results.json: no such file"),
        ("--qbench-baseline=results/llm/results.json", "Give --qbench-out another"),
    ],
)
def test_a_bad_option_is_named_as_pytest_spells_it(suite, run_pytest, option, message):
    run = run_pytest(suite, option)
    assert run.code == pytest.ExitCode.INTERRUPTED
    assert message in run.output


def test_outside_task_files_need_trust(suite, project, run_pytest):
    (project / "tasks").mkdir()
    suite.write_text(suite.read_text() + '\n[tasks]\ninclude_path = "../tasks"')
    assert "Pass --qbench-trust-remote-code" in run_pytest(suite, "--collect-only").output
    assert run_pytest(suite, "--collect-only", "--qbench-trust-remote-code").collected == CELLS


def test_two_suites_may_not_share_a_results_folder(suite, project, run_pytest):
    other = write_suite(project)
    run = run_pytest(suite, other, "--qbench-out=out")
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert "would both write their results to" in run.output
    assert run_pytest(suite, other, "--qbench-out=out", "-k", "llm", "--collect-only").code == 0


def test_an_xdist_worker_refuses_suites(suite, project, run_pytest):
    (project / "conftest.py").write_text("def pytest_configure(config): config.workerinput = {}")
    run = run_pytest(suite)
    assert run.code != 0
    assert "cannot run under pytest-xdist" in run.output


@pytest.mark.slow
def test_an_unrelated_run_imports_only_the_hooks(tmp_path, site):
    (tmp_path / "pyproject.toml").write_text("[project]\nname = 'shop'")
    (tmp_path / "settings.toml").write_text("models = ['a']\nschemes = ['b']")
    (tmp_path / "test_own.py").write_text(
        "import json, pathlib, sys\n"
        "def test_own(pytestconfig):\n"
        "    pathlib.Path(pytestconfig.getini('cache_dir') + '.json').write_text(json.dumps(list(sys.modules)))\n"
    )
    for name, options in (("with", []), ("without", ["-p", "no:qbench"])):
        output, _ = start_pytest(tmp_path, site, ".", "-W", "error", "-o", f"cache_dir={name}", *options).communicate()
        assert "1 passed in" in output
    present, absent = ({*json.loads((tmp_path / f"{name}.json").read_text())} for name in ("with", "without"))
    assert present - absent == {"qbench", "qbench._version", "qbench.pytest_plugin", "qbench.pytest_plugin.discovery"}

import sys
from types import SimpleNamespace

import pytest
import pytest_benchmark.plugin

import qbench.pytest_plugin
from installed_plugin import install_metadata


class Recorder:
    def __init__(self):
        self.collected, self.outcomes, self.messages, self.warnings = [], {}, {}, []

    def pytest_collection_finish(self, session):
        self.collected = [item.nodeid for item in session.items]

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.outcomes[report.nodeid], self.messages[report.nodeid] = report.outcome, report.longreprtext

    def pytest_warning_recorded(self, warning_message):
        self.warnings.append(str(warning_message.message))


@pytest.fixture
def run_pytest(tmp_path, monkeypatch, capsys):
    """Runs a user's pytest in this process and the working folder, so that it shares the tests' fork server."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # pytest-benchmark would switch itself off
    monkeypatch.setattr(pytest_benchmark.plugin, "get_cpu_info", dict)  # it takes over a second

    def run(*arguments, benchmark=True):
        capsys.readouterr()
        recorder = Recorder()
        plugins = [recorder, qbench.pytest_plugin, *([pytest_benchmark.plugin] if benchmark else [])]
        # That plug-in ends each run with full garbage collections, which take a second once torch is imported.
        options = ["--import-mode=importlib", "--color=no", "-pno:unraisableexception"]
        code = pytest.main([*options, *map(str, arguments)], plugins)
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
                del sys.modules[name]
        printed = capsys.readouterr()
        return SimpleNamespace(code=code, output=printed.out + printed.err, **vars(recorder))

    return run


@pytest.fixture
def checker(project, request, monkeypatch):
    """The fixture as a test file in the project gets it, whether or not this run has the plug-in."""
    from qbench.pytest_plugin.fixture import Checker  # it imports torch

    for option in ("qbench_data_dir", "qbench_trust_remote_code"):
        monkeypatch.setattr(request.config.option, option, None, raising=False)
    monkeypatch.setattr(request.node, "path", project / "test_own.py")
    return Checker(request.node)


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    return install_metadata(tmp_path_factory.mktemp("site"))

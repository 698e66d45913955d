"""The pytest plug-in's hooks. Every pytest run imports this file, so all else is imported only when it is needed."""

from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from qbench.pytest_plugin.fixture import Checker


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("qbench", "quantization suites").addoption
    add("--qbench-baseline", metavar="RESULTS", help="The earlier run that max_regression gates use.")
    add("--qbench-first-baseline", action="store_true", help="This run makes the first baseline, so CI needs none.")
    add("--qbench-out", metavar="DIR", help="Where results go. Default: results/<suite>.")
    add("--qbench-data-dir", metavar="DIR", help="Data sets, laid out as <org>/<name>/.")
    add("--qbench-device", metavar="D", default="auto", help="auto, cpu, cuda, cuda:N or mps.")
    add("--qbench-memory", metavar="SIZE", help="Go block by block to stay within this. Default: what is free.")
    add("--qbench-no-cache", action="store_true", help="Measure everything again.")
    add("--qbench-trust-remote-code", action="store_true", help="Run code from a hub, or outside the suite's folder.")
    parser.addini("qbench_suites", "Globs of qbench suites to collect from the folders that pytest searches.", "args")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix.lower() != ".toml" or file_path.name.lower() == "pyproject.toml":
        return None
    from qbench.pytest_plugin.discovery import is_asked_for, is_suite

    if not (is_asked_for(file_path, parent.config) and is_suite(file_path)):
        return None
    from qbench.pytest_plugin.nodes import SuiteFile

    return SuiteFile.from_parent(parent, path=file_path)


@pytest.fixture
def qbench(request: pytest.FixtureRequest) -> "Checker":
    """Gates a model in memory: `qbench.check(model, tokenizer, "int8", gates=[{"metric": "kl", "max": 0.01}])`."""
    from qbench.pytest_plugin.fixture import Checker

    return Checker(request.node)

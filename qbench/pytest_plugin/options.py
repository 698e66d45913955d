"""The engine's options, under the names that they have in pytest."""

import re
from pathlib import Path

import pytest

from qbench.execute.engine import Options

_NAMES = "(first-)?baseline|out|data-dir|device|memory|no-cache|trust-remote-code"
_FLAG = re.compile(rf"(?<![\w-])--(?=({_NAMES})(?![\w-]))")
_COMMAND = re.compile(r" +qbench ")


def engine_options(config: pytest.Config, suite_name: str) -> Options:
    """The engine's options. Paths are made absolute, because other tests may change the working folder."""
    return Options(
        out=path_option(config, "qbench_out") or config.invocation_params.dir / "results" / suite_name,
        data_dir=path_option(config, "qbench_data_dir"),
        device=config.getoption("qbench_device"),
        memory=config.getoption("qbench_memory"),
        use_cache=not config.getoption("qbench_no_cache"),
        baseline=path_option(config, "qbench_baseline"),
        first_baseline=config.getoption("qbench_first_baseline"),
        collect_only=True,  # results are withdrawn once it is known which suites run
        trust_remote_code=config.getoption("qbench_trust_remote_code"),
    )


def path_option(config: pytest.Config, name: str) -> Path | None:
    given = config.getoption(name)
    return None if given is None else config.invocation_params.dir / Path(given).expanduser()


def with_pytest_flags(message: str) -> str:
    """The message with pytest's flags in the place of those of `qbench run`. A line that is a command keeps its own."""
    return "\n".join(line if _COMMAND.match(line) else _FLAG.sub("--qbench-", line) for line in message.split("\n"))


def is_xdist_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput")

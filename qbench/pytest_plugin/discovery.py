"""Which TOML files are collected. An unrelated project's run may import this, so it imports next to nothing."""

import os
import re
from pathlib import Path

import pytest


def is_asked_for(path: Path, config: pytest.Config) -> bool:
    """Whether the file is named on the command line or in `testpaths`, or matches `qbench_suites`."""
    # Not `session.isinitpath`: pytest forgets a named file when a folder above it is named too.
    named = (config.invocation_params.dir / argument.partition("::")[0] for argument in config.args)
    matched = (found for pattern in config.getini("qbench_suites") for found in _matches(pattern, config))
    return any(path == Path(os.path.normpath(one)) for paths in (named, matched) for one in paths)


def is_suite(path: Path) -> bool:
    """Whether the file looks like a suite. It is lenient, so that one with a mistake is reported, not passed over."""
    import difflib
    import tomllib

    from qbench.store.files import read_text
    from qbench_kernels.errors import QbenchError

    try:
        text = read_text(path)
    except QbenchError:
        if not os.access(path, os.R_OK):
            return True  # there is no telling, and loading it gives the reason
        text = path.read_text(encoding="utf-8", errors="replace")
    try:
        table = {key.lower(): value for key, value in tomllib.loads(text).items()}
    except (tomllib.TOMLDecodeError, RecursionError):
        return re.search(r"^[ \t]*(models|schemes)[ \t]*=", text, re.IGNORECASE | re.MULTILINE) is not None
    values = [key for key, value in table.items() if not isinstance(value, dict)]
    required = [key for key in ("models", "schemes") if difflib.get_close_matches(key, values, cutoff=0.8)]
    others = table.keys() - {"models", "schemes", "scheme", "fidelity", "calibration", "tasks", "speed", "gates"}
    return len(required) == 2 or (len(required) == 1 and not others)


def _matches(pattern: str, config: pytest.Config) -> list[Path]:
    import glob

    base = config.inipath.parent if config.inipath else config.rootpath
    # Path.glob refuses absolute patterns.
    return [base / name for name in glob.glob(pattern, root_dir=base, recursive=True)]  # noqa: PTH207

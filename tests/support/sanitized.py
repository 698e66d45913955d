"""Runs the core's tests with the build of it in the folder named first. `make sanitize` preloads the sanitizers."""

import importlib.util
import sys
from pathlib import Path

import pytest

TESTS = ["tests/core/test_buffers.py", "tests/core/test_core.py", "tests/core/test_decode.py"]

if __name__ == "__main__":
    folder, *arguments = sys.argv[1:]
    [binary] = Path(folder, "qbench_kernels").glob("_core.*.so")
    assert all(name in binary.read_bytes() for name in (b"__asan_report", b"__ubsan_handle")), "it is not sanitized"
    spec = importlib.util.spec_from_file_location("qbench_kernels._core", binary)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    # A sanitizer ends the process, and its report must not be in a buffer of pytest's by then.
    sys.exit(pytest.main(["--capture=sys", "--quiet", *(arguments or TESTS)]))

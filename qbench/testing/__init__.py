"""Tests for the authors of plug-ins to run on their own."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from qbench_kernels.errors import QbenchError

if TYPE_CHECKING:
    from qbench.store.cache import Cache
    from qbench.suite.load import Suite
    from qbench_quantizers.formats import Format

__all__ = ["backend_conformance", "format_conformance"]

pytest.register_assert_rewrite("qbench.testing._backend_checks", "qbench.testing._format_checks")


def format_conformance(*formats: "str | Format") -> Callable[..., None]:
    """A test of every check on each format: `test_coarse = format_conformance("coarse", "coarse:levels=15")`.

    A format is a registered name, or an object. The test's name must start with `test`, as any other's.
    """
    from qbench.testing import _format_checks
    from qbench_quantizers.formats import get_format

    if not formats:
        raise QbenchError('format_conformance: with no format, nothing would be tested. Name one, such as "int8".')
    cases = [
        pytest.param(spec, check, id=f"{label}-{check.__name__.removeprefix('check_')}")
        for spec in formats
        for label in [spec if isinstance(spec, str) else get_format(spec).name]
        for check in _format_checks.CHECKS
        if isinstance(spec, str) or check is not _format_checks.check_its_name_finds_it
    ]

    @pytest.mark.filterwarnings("ignore:.*importance is all zeros")
    @pytest.mark.parametrize(("spec", "check"), cases)
    def test(spec: "str | Format", check: "Callable[[Format], None]") -> None:
        # The references make thousands of small torch calls, which crawl when their threads wait for a busy core.
        with _format_checks.threads(1):
            check(get_format(spec))

    return test


def backend_conformance(
    name: str, scheme: Mapping[str, Any] | None = None, model: Callable[[Path], Any] | None = None
) -> Callable[..., None]:
    """A test of every check on a registered backend: `test_mine = backend_conformance("mine")`.

    `scheme` has the keys of a `[scheme.*]` table of about 8 bits, by default `weights = "int8"`. `model` writes a
    model into a folder and returns its entry for a suite's `models`. By default it is a tiny Llama.
    """
    from qbench.store.suite_schema import Document
    from qbench.suite.load import read_suite
    from qbench.testing._backend_checks import write_tiny_llama

    def make_suite(folder: Path, cache: "Cache") -> "Suite":
        tables = {
            "models": [(model or write_tiny_llama)(folder)],
            "schemes": ["tested"],
            "scheme": {"tested": {**(scheme or {"weights": "int8"}), "runtime": name}},
            "fidelity": {"tokens": 64, "context": 32},
            "speed": {"prompt": 8, "generate": 2, "rounds": 2},
        }
        return read_suite(folder / "conformance.toml", Document.model_validate(tables), cache)

    return _conformance_of(make_suite)


def _conformance_of(make_suite: "Callable[[Path, Cache], Suite]") -> Callable[..., None]:
    from qbench.execute.in_process import open_in_process
    from qbench.store.cache import Cache
    from qbench.testing._backend_checks import CHECKS, Case

    loaded: list[Case] = []

    @pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__.removeprefix("check_"))
    def test(check: Callable[[Case], None], tmp_path_factory: pytest.TempPathFactory) -> None:
        if not loaded:
            cache = Cache(tmp_path_factory.mktemp("cache"))
            suite = make_suite(tmp_path_factory.mktemp("model"), cache)
            _, pool, (baseline, cell) = open_in_process(suite, cache, "cpu")
            loaded.append(Case(pool, *baseline, *cell))
        check(loaded[0])

    return test

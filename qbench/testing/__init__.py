"""Tests for the authors of plug-ins to run on their own."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import pytest

from qbench_kernels.errors import QbenchError

if TYPE_CHECKING:
    from qbench_quantizers.formats import Format

__all__ = ["format_conformance"]

pytest.register_assert_rewrite("qbench.testing._checks")


def format_conformance(*formats: "str | Format") -> Callable[..., None]:
    """A test of every check on each format: `test_coarse = format_conformance("coarse", "coarse:levels=15")`.

    A format is a registered name, or an object. The test's name must start with `test`, as any other's.
    """
    from qbench.testing import _checks
    from qbench_quantizers.formats import get_format

    if not formats:
        raise QbenchError('format_conformance: with no format, nothing would be tested. Name one, such as "int8".')
    cases = [
        pytest.param(spec, check, id=f"{label}-{check.__name__.removeprefix('check_')}")
        for spec in formats
        for label in [spec if isinstance(spec, str) else get_format(spec).name]
        for check in _checks.CHECKS
        if isinstance(spec, str) or check is not _checks.check_its_name_finds_it
    ]

    @pytest.mark.filterwarnings("ignore:.*importance is all zeros")
    @pytest.mark.parametrize(("spec", "check"), cases)
    def test(spec: "str | Format", check: "Callable[[Format], None]") -> None:
        # The references make thousands of small torch calls, which crawl when their threads wait for a busy core.
        with _checks.threads(1):
            check(get_format(spec))

    return test

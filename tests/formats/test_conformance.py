"""The conformance checks, over every registered format and some options."""

import pytest

from format_conformance import CHECKS
from qbench_quantizers.formats import format_names, get_format

WITH_OPTIONS = ["int4:group=6", "int4:group=320", "mx4:group=16,rounding=ceil", "mx4:group=130,rounding=nearest"]


@pytest.mark.filterwarnings("ignore:.*importance is all zeros")
@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__.removeprefix("check_"))
@pytest.mark.parametrize("name", format_names() + WITH_OPTIONS)
def test_format_conforms(name, check):
    check(get_format(name))

"""The conformance checks, over every registered format and some options."""

from qbench.testing import format_conformance
from qbench_quantizers.formats import format_names

WITH_OPTIONS = ["int4:group=6", "int4:group=320", "mx4:group=16,rounding=ceil", "mx4:group=130,rounding=nearest"]

test_format_conforms = format_conformance(*format_names(), *WITH_OPTIONS)

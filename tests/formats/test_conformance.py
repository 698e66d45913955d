"""The conformance checks, over every registered format and some options."""

from qbench.testing import format_conformance
from qbench_quantizers.formats import format_names

WITH_OPTIONS = [
    "int4:group=6",
    "int4:group=320",
    "int2:symmetric=true,scale=channel",
    "int3:group=7",
    "int4:symmetric=true,group=128",
    "int5:scale=tensor",
    "int6:scale=3x40",
    "int8:scale=128x128",
    "int8:symmetric=false",
    "int8:group=32",
    "mx4:group=16,rounding=ceil",
    "mx4:group=130,rounding=nearest",
    "mx4:element=e3m0",
    "mx4:group=130,fallback=pad",
    "mx4:rounding=stochastic,seed=7",
    "mx4:group=6,rounding=stochastic,element=e3m0,stochastic_casting=true",
    "mx4:stochastic_casting=true,fallback=pad",
    "mxfp4:scale=rceil",
    "mxfp6:element=e3m2,scale=even",
    "mxfp8:element=e5m2,scale=ceil",
    "q4_k:effort=high",
    "q5_0:effort=high",
    "fp8:element=e5m2",
    "fp8:scale=tensor",
    "fp8:scale=block",
    "fp8:element=e5m2,scale=tensor",
    "fp8:element=e5m2,scale=block",
]

test_format_conforms = format_conformance(*format_names(), *WITH_OPTIONS)

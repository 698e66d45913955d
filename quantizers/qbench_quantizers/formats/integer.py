"""Integers on an even grid."""

from qbench_kernels.layouts import layout
from qbench_quantizers.formats.base import Format, KernelFormat, canonical_name

INT8 = KernelFormat(
    name="int8",
    summary="symmetric 8-bit integers, with an fp32 scale for each output channel",
    granularity="per-channel",
    layout=layout("int8"),
)


def int4(group: int = 32) -> Format:
    return KernelFormat(
        name=canonical_name("int4", group=(group, 32)),
        summary=f"4-bit integers, with an fp16 scale and a 4-bit zero point for each group of {group}",
        granularity=f"groups of {group}",
        layout=layout("int4", group),
        fallback="int8",
    )

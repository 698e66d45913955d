"""E2M1 elements that share a power-of-two scale. The two formats differ in rounding and in byte order."""

from dataclasses import dataclass

from qbench_kernels import encoding
from qbench_kernels.layouts import layout
from qbench_quantizers.errors import QbenchError, did_you_mean
from qbench_quantizers.formats.base import Floats, Format, KernelFormat, Planes, canonical_name

MXFP4 = KernelFormat(
    name="mxfp4",
    summary="OCP MX: E2M1 floats with a power-of-two scale for each block of 32, as torchao",
    granularity="blocks of 32",
    layout=layout("mxfp4"),
    fallback="int8",
)


@dataclass(frozen=True, kw_only=True)
class Mx4(KernelFormat):
    rounding: str

    def encode(self, weight: Floats, importance: Floats | None = None) -> Planes:
        return encoding.encode(self.layout, weight, rounding=self.rounding)


def mx4(group: int = 32, rounding: str = "even") -> Format:
    if rounding not in encoding.ROUNDINGS:
        raise QbenchError(
            f'mx4: unknown rounding "{rounding}".{did_you_mean(rounding, encoding.ROUNDINGS)} '
            f"Use one of: {', '.join(encoding.ROUNDINGS)}."
        )
    return Mx4(
        name=canonical_name("mx4", group=(group, 32), rounding=(rounding, "even")),
        summary=f"FBGEMM's MX4: E2M1 floats with a power-of-two scale for each group of {group}",
        granularity=f"groups of {group}",
        layout=layout("mx4", group),
        fallback="int8",
        rounding=rounding,
    )

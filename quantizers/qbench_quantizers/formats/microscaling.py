"""Small floats that share a scale with their neighbours: the OCP MX formats, NVIDIA's NVFP4 and FBGEMM's MX4."""

from dataclasses import dataclass, fields, replace

from qbench_kernels.layouts import layout
from qbench_kernels.rounding import MX4_RULES, OCP_RULES, Rounding
from qbench_quantizers.common.options import canonical_name, family_of, require_choice
from qbench_quantizers.formats.base import COMPRESSED_TENSORS, GGUF, Format, KernelFormat
from qbench_quantizers.formats.ggml import EFFORTS, HIGH, NORMAL, with_effort
from qbench_quantizers.formats.sweep import Swept

_TARGETS = (GGUF, COMPRESSED_TENSORS)

NVFP4 = KernelFormat(
    name="nvfp4",
    summary="NVIDIA's FP4: E2M1 floats with an E4M3 scale for each block of 16, under an fp32 one for the matrix",
    granularity="blocks of 16",
    layout=layout("nvfp4"),
    fallback="int8",
    grid_class="floating:Nvfp4Grid",
    exports=dict.fromkeys(_TARGETS, "nvfp4"),
)


def nvfp4(effort: str = NORMAL) -> Format:
    return _at_effort(NVFP4, effort)


def _at_effort(format: KernelFormat, effort: str) -> Format:
    require_choice(family_of(format.name), "effort", effort, EFFORTS)
    if effort != HIGH:
        return format
    own = {one.name: getattr(format, one.name) for one in fields(format)}
    return replace(Swept(**own), name=with_effort(format.name, HIGH), uses_importance=True)


def mxfp4(scale: str = "floor", effort: str = NORMAL) -> Format:
    return _at_effort(_ocp("mxfp4", {"e2m1": "mxfp4"}, "e2m1", scale), effort)


def mxfp6(element: str = "e2m3", scale: str = "floor", effort: str = NORMAL) -> Format:
    return _at_effort(_ocp("mxfp6", {"e2m3": "mxfp6", "e3m2": "mxfp6_e3m2"}, element, scale), effort)


def mxfp8(element: str = "e4m3", scale: str = "floor", effort: str = NORMAL) -> Format:
    return _at_effort(_ocp("mxfp8", {"e4m3": "mxfp8", "e5m2": "mxfp8_e5m2"}, element, scale), effort)


def _ocp(family: str, kinds: dict[str, str], element: str, scale: str) -> KernelFormat:
    """Makes an OCP MX format. `kinds` has a layout for each element, the default first."""
    require_choice(family, "element", element, kinds)
    require_choice(family, "scale", scale, OCP_RULES)
    name = canonical_name(family, element=(element, next(iter(kinds))), scale=(scale, "floor"))
    return KernelFormat(
        name=name,
        summary=f"OCP MX: {element.upper()} floats with a power-of-two scale for each block of 32, as torchao",
        granularity="blocks of 32",
        layout=layout(kinds[element]),
        fallback="int8",
        rounding=Rounding(scale),
        grid_class="floating:OcpGrid",
        exports=dict.fromkeys(_TARGETS, name),
    )


@dataclass(frozen=True, kw_only=True)
class Mx4(KernelFormat):
    """FBGEMM's MX4. It encodes rows of any width, but a plan pads them only where the format has no fallback."""

    @property
    def block(self) -> int:
        return self.layout.block if self.fallback else 1


def mx4(
    group: int = 32,
    rounding: str = "even",
    element: str = "e2m1",
    stochastic_casting: bool = False,
    seed: int = 0,
    fallback: str = "int8",
) -> Format:
    kinds = {"e2m1": "mx4", "e3m0": "mx4_e3m0"}
    require_choice("mx4", "rounding", rounding, MX4_RULES)
    require_choice("mx4", "element", element, kinds)
    require_choice("mx4", "fallback", fallback, ("int8", "pad"))
    if rounding != "stochastic" and not stochastic_casting:
        seed = 0  # The same bytes get the same name.
    name = canonical_name(
        "mx4",
        group=(group, 32),
        rounding=(rounding, "even"),
        element=(element, "e2m1"),
        stochastic_casting=(stochastic_casting, False),
        seed=(seed, 0),
        fallback=(fallback, "int8"),
    ).lower()
    return Mx4(
        name=name,
        summary=f"FBGEMM's MX4: {element.upper()} floats with a power-of-two scale for each group of {group}",
        granularity=f"groups of {group}",
        layout=layout(kinds[element], group),
        fallback=None if fallback == "pad" else fallback,
        rounding=Rounding(rounding, stochastic_casting, seed),
        grid_class="floating:Mx4Grid",
        exports=dict.fromkeys(_TARGETS, name),
    )

"""GGML's block types, with the fallbacks that llama-quantize takes when a width does not fit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from qbench_kernels.encoding import NEED_IMPORTANCE, REACHES, refit
from qbench_kernels.ggml.blocks import BLOCK_TYPES, BlockType
from qbench_kernels.ggml.codebook_types import CODEBOOK_TYPES, CodebookType
from qbench_kernels.layouts import layout
from qbench_quantizers.common.options import family_of, require_choice
from qbench_quantizers.formats.base import GGUF, Floats, Format, KernelFormat, Planes

NORMAL, HIGH = EFFORTS = ("normal", "high")
_SWEPT = ("nvfp4", "mxfp4", "mxfp6", "mxfp8")
_IGNORE_IMPORTANCE = ("q8_0", "tq1_0", "tq2_0", "q1_0", "q2_0", "ggml_mxfp4", "ggml_nvfp4", "f8_e4m3")


@dataclass(frozen=True, kw_only=True)
class Refitted(KernelFormat):
    """The same storage, with the scales and codes of a wider search."""

    def encode(self, weight: Floats, importance: Floats | None = None, **part: Any) -> Planes:
        data = super().encode(weight, importance, **part)["data"]
        return {"data": refit(self.layout.kind, weight, importance, data)}


def with_effort(name: str, effort: str | None) -> str:
    """The name of a format at that effort. One that has no wider search stays as it is."""
    if effort != HIGH or "effort=" in name or family_of(name) not in (*REACHES, *_SWEPT):
        return name
    return f"{name}{',' if ':' in name else ':'}effort={HIGH}"


def block_type_of(format: Format) -> BlockType | None:
    """The block type of a GGML format in which each weight's code can be chosen on its own, or None."""
    is_built_in = type(format) in (KernelFormat, Refitted)
    return BLOCK_TYPES.get(format.layout.kind) if is_built_in and format.layout else None


def codebook_type_of(format: Format) -> CodebookType | None:
    """The type of a GGML format whose codes are points of a codebook, or None."""
    return CODEBOOK_TYPES.get(format.layout.kind) if type(format) is KernelFormat and format.layout else None


def _ggml(name: str, summary: str, fallback: str | None) -> Format | Callable[..., Format]:
    storage = layout(name)

    def at_effort(kind: type[KernelFormat], effort: str) -> Format:
        return kind(
            name=with_effort(name, effort),
            summary=f"GGML: {summary}",
            granularity=f"blocks of {storage.block}" if storage.block > 1 else "no scale",
            layout=storage,
            fallback=fallback and with_effort(fallback, effort),
            uses_importance=name not in _IGNORE_IMPORTANCE or effort == HIGH,
            needs_importance=name in NEED_IMPORTANCE,
            exports={GGUF: name},  # A file does not record the effort.
        )

    formats = {NORMAL: at_effort(KernelFormat, NORMAL), HIGH: at_effort(Refitted, HIGH)}

    def make(effort: str = NORMAL) -> Format:
        require_choice(name, "effort", effort, EFFORTS)
        return formats[effort]

    return make if name in REACHES else formats[NORMAL]


# name: (summary, fallback)
_TYPES: dict[str, tuple[str, str | None]] = {
    "q2_k": ("2-bit codes, with a 4-bit scale and minimum for each 16", "q4_0"),
    "q3_k": ("3-bit codes, with a 6-bit scale for each 16", "q4_0"),
    "q4_k": ("4-bit codes, with a 6-bit scale and minimum for each 32", "q5_0"),
    "q5_k": ("5-bit codes, with a 6-bit scale and minimum for each 32", "q5_1"),
    "q6_k": ("6-bit codes, with an 8-bit scale for each 16", "q8_0"),
    "q4_0": ("4-bit codes, with an fp16 scale for each 32", "f16"),
    "q4_1": ("4-bit codes, with an fp16 scale and minimum for each 32", "f16"),
    "q5_0": ("5-bit codes, with an fp16 scale for each 32", "f16"),
    "q5_1": ("5-bit codes, with an fp16 scale and minimum for each 32", "f16"),
    "q8_0": ("8-bit codes, with an fp16 scale for each 32", "f16"),
    "iq1_s": ("eight weights from a grid of 2048, with a 3-bit scale for each 32", "iq4_nl"),
    "iq1_m": ("eight weights from a grid of 2048, with a 3-bit scale for each 16", "iq4_nl"),
    "iq2_xxs": ("eight weights from a grid of 256, with a 4-bit scale for each 32", "iq4_nl"),
    "iq2_xs": ("eight weights from a grid of 512, with a 4-bit scale for each 16", "iq4_nl"),
    "iq2_s": ("eight weights from a grid of 1024, with a 4-bit scale for each 16", "iq4_nl"),
    "iq3_xxs": ("four weights from a grid of 256, with a 4-bit scale for each 32", "iq4_nl"),
    "iq3_s": ("four weights from a grid of 512, with a 4-bit scale for each 32", "iq4_nl"),
    "iq4_xs": ("16 uneven levels, with a 6-bit scale for each 32", "iq4_nl"),
    "iq4_nl": ("16 uneven levels, with an fp16 scale for each 32", "f16"),
    "tq1_0": ("-1, 0 or 1, five to a byte, for models trained ternary", "q4_0"),
    "tq2_0": ("-1, 0 or 1, four to a byte, for models trained ternary", "q4_0"),
    "q1_0": ("signs, with an fp16 scale for each 128, for models trained binary", "q4_0"),
    "q2_0": ("-1, 0 or 1, with an fp16 scale for each 64, for models trained ternary", "q4_0"),
    "ggml_mxfp4": ("E2M1 floats with a power-of-two scale for each 32", "f16"),
    "ggml_nvfp4": ("E2M1 floats with an E4M3 scale for each 16", "q4_0"),
    "f8_e4m3": ("E4M3 floats with no scale", None),
}
GGML_FORMATS = {name: _ggml(name, *facts) for name, facts in _TYPES.items()}
# These suit only a model that was trained for them, or whose matrices have a scale elsewhere.
SPECIAL_TYPES = ("tq1_0", "tq2_0", "q1_0", "q2_0", "ggml_nvfp4", "f8_e4m3")

"""GGML's block types, with the fallbacks that llama-quantize takes when a width does not fit."""

from qbench_kernels.encoding import NEED_IMPORTANCE
from qbench_kernels.layouts import layout
from qbench_quantizers.formats.base import Format, KernelFormat


def _ggml(name: str, summary: str, fallback: str, *, uses_importance: bool = True) -> Format:
    storage = layout(name)
    return KernelFormat(
        name=name,
        summary=f"GGML: {summary}",
        granularity=f"blocks of {storage.block}",
        layout=storage,
        fallback=fallback,
        uses_importance=uses_importance,
        needs_importance=name in NEED_IMPORTANCE,
    )


GGML_FORMATS = (
    _ggml("q2_k", "2-bit codes, with a 4-bit scale and minimum for each 16", "q4_0"),
    _ggml("q3_k", "3-bit codes, with a 6-bit scale for each 16", "q4_0"),
    _ggml("q4_k", "4-bit codes, with a 6-bit scale and minimum for each 32", "q5_0"),
    _ggml("q5_k", "5-bit codes, with a 6-bit scale and minimum for each 32", "q5_1"),
    _ggml("q6_k", "6-bit codes, with an 8-bit scale for each 16", "q8_0"),
    _ggml("q4_0", "4-bit codes, with an fp16 scale for each 32", "f16"),
    _ggml("q4_1", "4-bit codes, with an fp16 scale and minimum for each 32", "f16"),
    _ggml("q5_0", "5-bit codes, with an fp16 scale for each 32", "f16"),
    _ggml("q5_1", "5-bit codes, with an fp16 scale and minimum for each 32", "f16"),
    _ggml("q8_0", "8-bit codes, with an fp16 scale for each 32", "f16", uses_importance=False),
    _ggml("iq2_xxs", "eight weights from a grid of 256, with a 4-bit scale for each 32", "iq4_nl"),
    _ggml("iq2_xs", "eight weights from a grid of 512, with a 4-bit scale for each 16", "iq4_nl"),
    _ggml("iq2_s", "eight weights from a grid of 1024, with a 4-bit scale for each 16", "iq4_nl"),
    _ggml("iq3_xxs", "four weights from a grid of 256, with a 4-bit scale for each 32", "iq4_nl"),
    _ggml("iq3_s", "four weights from a grid of 512, with a 4-bit scale for each 32", "iq4_nl"),
    _ggml("iq4_xs", "16 uneven levels, with a 6-bit scale for each 32", "iq4_nl"),
    _ggml("iq4_nl", "16 uneven levels, with an fp16 scale for each 32", "f16"),
    _ggml("tq1_0", "-1, 0 or 1, five to a byte, for models trained ternary", "q4_0", uses_importance=False),
    _ggml("tq2_0", "-1, 0 or 1, four to a byte, for models trained ternary", "q4_0", uses_importance=False),
    _ggml("ggml_mxfp4", "E2M1 floats with a power-of-two scale for each 32", "f16", uses_importance=False),
)

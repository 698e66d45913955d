"""GGML's block types, with the fallbacks that llama-quantize takes when a width does not fit."""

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
)

"""Small floats that fit any width."""

from qbench_kernels.layouts import TILE, layout
from qbench_quantizers.common.options import canonical_name, require_choice
from qbench_quantizers.formats.base import EXPORT_TARGETS, GGUF, Format, KernelFormat

# scale: (the layout's suffix, what shares a scale, the same in short)
_FP8_SCALES = {
    "channel": ("", "output channel", "per-channel"),
    "tensor": ("_tensor", "matrix", "per-tensor"),
    "block": ("_block", f"block of {TILE} x {TILE}", f"blocks of {TILE} x {TILE}"),
}


def fp8(element: str = "e4m3", scale: str = "channel") -> Format:
    kinds = {"e4m3": "fp8", "e5m2": "fp8_e5m2"}
    require_choice("fp8", "element", element, kinds)
    scale = "block" if scale == f"{TILE}x{TILE}" else scale
    require_choice("fp8", "scale", scale, _FP8_SCALES)
    suffix, sharing, granularity = _FP8_SCALES[scale]
    name = canonical_name("fp8", element=(element, "e4m3"), scale=(scale, "channel"))
    return KernelFormat(
        name=name,
        summary=f"{element.upper()} floats, saturating, with an fp32 scale for each {sharing}",
        granularity=granularity,
        layout=layout(kinds[element] + suffix),
        grid_class="floating:Fp8Grid",
        exports=dict.fromkeys(EXPORT_TARGETS, name),
    )


def _unscaled(name: str, summary: str) -> Format:
    return KernelFormat(name=name, summary=summary, granularity="unscaled", layout=layout(name), exports={GGUF: name})


F16 = _unscaled("f16", "IEEE half precision, the last fallback of the GGML types")
BF16 = _unscaled("bf16", "bfloat16: float32's range, with 8 bits of precision")

"""Small floats that fit any width."""

from qbench_kernels.layouts import layout
from qbench_quantizers.formats.base import KernelFormat

FP8 = KernelFormat(
    name="fp8",
    summary="E4M3 floats, saturating, with an fp32 scale for each output channel",
    granularity="per-channel",
    layout=layout("fp8"),
)

F16 = KernelFormat(
    name="f16",
    summary="IEEE half precision, the last fallback of the GGML types",
    granularity="unscaled",
    layout=layout("f16"),
)

BF16 = KernelFormat(
    name="bf16",
    summary="bfloat16: float32's range, with 8 bits of precision",
    granularity="unscaled",
    layout=layout("bf16"),
)

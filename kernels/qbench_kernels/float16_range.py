"""Whether a packed weight can decode to float16. The scales settle it for nearly every weight, without decoding."""

from collections.abc import Mapping

import torch
from torch import Tensor

from qbench_kernels.elements import E4M3
from qbench_kernels.errors import QbenchError
from qbench_kernels.ggml.blocks import BLOCK_TYPES
from qbench_kernels.integers import Integers
from qbench_kernels.layouts import GGML_BLOCKS, Layout
from qbench_kernels.reference.decode import decode_chunks
from qbench_kernels.reference.decode_ggml import reinterpret

# Halfway between float16's largest value and 2^16: from here up, a cast gives Inf.
OVERFLOW = 65520.0

# Where a GGML block holds its float16 scale and minimum. The types not listed have a scale at their start.
_HALVES_AT = {kind: one.halves_at for kind, one in BLOCK_TYPES.items()} | {"tq1_0": (52,), "tq2_0": (64,)}
# No GGML type multiplies those by more than q6_k's scale of 128 times its code of 32.
_GGML_REACH = 4096


def fits_float16(layout: Layout, planes: Mapping[str, Tensor], cols: int) -> bool:
    """False if a cast to float16 would turn a finite weight into Inf. It waits for the planes' device."""
    data = planes["data"]
    if layout.kind == "f16" or data.is_meta or data.numel() == 0 or _bound(layout, planes) < OVERFLOW:
        return True
    sizes = (weights.abs() for _, weights in decode_chunks(layout, planes, cols))
    return not any(((size >= OVERFLOW) & size.isfinite()).any() for size in sizes)


def overflow_error(name: str) -> QbenchError:
    return QbenchError(
        f"decode: this {name} weight holds values beyond float16's largest, 65504, which would become Inf. "
        "Decode it to bfloat16 or float32."
    )


def _bound(layout: Layout, planes: Mapping[str, Tensor]) -> float:
    """At least the largest finite magnitude, or NaN."""
    data = planes["data"]
    match layout.family:
        case "int8":
            return 128 * _largest_float32(planes["scales"])
        case "fp8" | "fp8_tensor" | "fp8_block":
            return layout.element.largest * _largest_float32(planes["scales"])
        case "int4":
            return 15 * _half_bound(planes["scales"][:, 1::2])
        case "intn" if layout.integers.grouped:
            return (1 << layout.integers.bits) * _half_bound(planes["scales"][:, 1::2])
        case "intn":
            return _integer_bound(layout.integers, planes["scales"])
        case "ocp":
            return layout.element.largest * _largest_e8m0(planes["scales"])
        case "nvfp4":
            return layout.element.largest * E4M3.largest * _largest_float32(planes["tensor_scale"])
        case "mx4":
            return layout.element.largest * _largest_e8m0(data[:, layout.block // 2 :: layout.block // 2 + 1])
        case "ggml_mxfp4":
            return 6 * _largest_e8m0(data[:, ::17])
        case "ggml_nvfp4" | "f8_e4m3":
            return _GGML_REACH
        case "iq1_m":
            # The block's last nibble is the highest of its float16 scale.
            return _GGML_REACH * _half_bound(data[:, 55::56] | 15)
        case "bf16":
            # The upper byte lacks the exponent's last bit.
            return 2.0 ** (2 * _largest_without_sign(data[:, 1::2]) + 2 - 127)
        case kind:
            step = GGML_BLOCKS[kind][1]
            return _GGML_REACH * max(_half_bound(data[:, at + 1 :: step]) for at in _HALVES_AT.get(kind, (0,)))


def _integer_bound(spec: Integers, plane: Tensor) -> float:
    numbers = reinterpret(plane, torch.float32).abs()
    scales, zeros = (numbers, 0) if spec.symmetric else (numbers[:, 0::2], numbers[:, 1::2])
    return float((scales * (zeros + (1 << spec.bits))).amax())


def _largest_float32(plane: Tensor) -> float:
    """With a margin, as the products that it bounds are rounded to float32."""
    return float(reinterpret(plane, torch.float32).abs().amax()) * (1 + 2.0**-20)


def _largest_e8m0(exponents: Tensor) -> float:
    return 2.0 ** (int(exponents.amax()) - 127)


def _half_bound(upper_bytes: Tensor) -> float:
    return 2.0 ** ((_largest_without_sign(upper_bytes) >> 2) + 1 - 15)


def _largest_without_sign(raw: Tensor) -> int:
    """The largest of `raw & 127`, without a copy."""
    return max(int(raw.amax()) - 128, int(raw.view(torch.int8).amax()))

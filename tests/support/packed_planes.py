"""Random packed planes for every layout, and what they mean according to code that is not ours."""

import gguf
import numpy as np
import torch

from qbench_kernels.layouts import GGML_BLOCKS, KINDS, Layout, layout
from qbench_kernels.matmul import BoundWeight

# The other groups take each of the kernels' paths: multiples of 32, multiples of 16, and the rest.
LAYOUTS = [layout(kind) for kind in KINDS] + [layout(k, g) for k in ("int4", "mx4") for g in (2, 6, 16, 48, 96, 128)]

# Where each GGML block holds its float16 values.
HALVES_AT = {
    "q2_k": (80, 82),
    "q3_k": (108,),
    "q4_k": (0, 2),
    "q5_k": (0, 2),
    "q6_k": (208,),
    "q4_0": (0,),
    "q4_1": (0, 2),
    "q5_0": (0,),
    "q5_1": (0, 2),
    "q8_0": (0,),
    "iq2_xxs": (0,),
    "iq2_xs": (0,),
    "iq2_s": (0,),
    "iq3_xxs": (0,),
    "iq3_s": (0,),
    "iq4_xs": (0,),
    "iq4_nl": (0,),
    "tq1_0": (52,),
    "tq2_0": (64,),
    "f16": (0,),
}


def ggml_type(kind: str) -> gguf.GGMLQuantizationType:
    return gguf.GGMLQuantizationType[kind.removeprefix("ggml_").upper()]


def layout_id(spec: Layout) -> str:
    return spec.kind if spec == layout(spec.kind) else f"{spec.kind}-{spec.block}"


def random_bytes(spec: Layout, rows: int, cols: int, seed: int = 0) -> dict[str, np.ndarray]:
    """Planes of arbitrary bytes: their scales include subnormals, infinities and NaN."""
    rng = np.random.default_rng(seed)
    return {name: rng.integers(0, 256, (rows, width), np.uint8) for name, width in spec.plane_bytes(cols).items()}


def random_planes(spec: Layout, rows: int, cols: int, seed: int = 0) -> dict[str, np.ndarray]:
    """Arbitrary codes under finite scales of similar size."""
    rng = np.random.default_rng(seed + 1)
    planes = random_bytes(spec, rows, cols, seed)
    data, blocks = planes["data"], cols // spec.block

    def scales(count, dtype):
        values = rng.uniform(0.002, 0.02, (rows, count)) * rng.choice([-1, 1], (rows, count))
        return values.astype(dtype).view(np.uint8).reshape(rows, count * np.dtype(dtype).itemsize)

    match spec.kind:
        case "int8":
            planes["scales"] = scales(1, np.float32)
        case "fp8":
            planes["scales"] = scales(1, np.float32)
            data[data & 0x7F == 0x7F] = 0
        case "int4":
            planes["scales"] = scales(blocks, np.float16)
        case "mxfp4":
            planes["scales"] = rng.integers(119, 124, (rows, blocks), np.uint8)
        case "mx4":
            data.reshape(rows, blocks, spec.block // 2 + 1)[..., -1] = rng.integers(119, 124, (rows, blocks))
        case "ggml_mxfp4":
            data.reshape(rows, blocks, 17)[..., 0] = rng.integers(119, 124, (rows, blocks))
        case "bf16":
            data.reshape(rows, cols, 2)[:] = scales(cols, np.float32).reshape(rows, cols, 4)[..., 2:]
        case kind:
            for at in HALVES_AT[kind]:
                halves = scales(blocks, np.float16).reshape(rows, blocks, 2)
                data.reshape(rows, blocks, GGML_BLOCKS[kind][1])[..., at : at + 2] = halves
    return planes


def bound(spec: Layout, planes: dict[str, np.ndarray], cols: int) -> BoundWeight:
    return BoundWeight(spec, {name: torch.from_numpy(plane) for name, plane in planes.items()}, cols)


def _nibbles(data):
    return np.stack([data & 15, data >> 4], axis=-1).reshape(len(data), -1).astype(np.int64)


def _microscaled(data, exponents, group):
    codes = _nibbles(data)
    exponent, mantissa = codes >> 1 & 3, codes & 1
    size = np.where(exponent == 0, mantissa / 2, (1 + mantissa / 2) * 2.0 ** (exponent - 1))
    scales = np.where(exponents == 255, np.nan, 2.0 ** (exponents.astype(np.int64) - 127))
    return np.where(codes & 8, -size, size) * scales.repeat(group, axis=1)


@np.errstate(all="ignore")
def expected_weights(spec: Layout, planes: dict[str, np.ndarray]) -> np.ndarray:
    """Float32 [rows, cols], from gguf's dequantizer, torch's FP8 cast, or the format's definition."""
    data, group = planes["data"], spec.block
    match spec.kind:
        case "int8":
            values = data.view(np.int8) * planes["scales"].view(np.float32)
        case "fp8":
            codes = torch.from_numpy(data).view(torch.float8_e4m3fn).float().numpy()
            values = codes * planes["scales"].view(np.float32)
        case "int4":
            scales = planes["scales"].view(np.float16).astype(np.float64)
            zeros = _nibbles(planes["zeros"])[:, : scales.shape[1]]
            values = (_nibbles(data) - zeros.repeat(group, axis=1)) * scales.repeat(group, axis=1)
        case "mxfp4":
            values = _microscaled(data, planes["scales"], group)
        case "mx4":
            groups = data.reshape(len(data), -1, group // 2 + 1)
            values = _microscaled(groups[..., :-1].reshape(len(data), -1), groups[..., -1], group)
        case kind:
            values = gguf.quants.dequantize(data, ggml_type(kind))
    return values.astype(np.float32)


def assert_same_bits(actual, expected) -> None:
    """Equal down to the sign of zero. NaN matches any NaN, as CPUs differ in the payload they produce."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (np.float32, expected.shape)
    np.testing.assert_array_equal(*(np.where(np.isnan(a), np.nan, a).view(np.uint32) for a in (actual, expected)))


def worst_row_error(actual: torch.Tensor, exact: torch.Tensor) -> float:
    """The largest relative L2 error among the output rows."""
    return ((actual.double() - exact).norm(dim=-1) / exact.norm(dim=-1)).max().item()

"""Random packed planes for every layout, and what they mean according to code that is not ours."""

import numpy as np
import torch

from qbench_kernels.layouts import GGML_BLOCKS, KINDS, Layout, layout
from qbench_kernels.matmul import BoundWeight

# The other groups take each of the kernels' paths: multiples of 32, multiples of 16, and the rest.
LAYOUTS = [layout(kind) for kind in KINDS] + [layout(k, g) for k in ("int4", "mx4") for g in (2, 6, 16, 48, 96, 128)]
LAYOUTS += [layout("mx4_e3m0", group) for group in (6, 16, 64)]
# Every width of code, and every way to find a scale.
INTEGER_LAYOUTS = [
    layout("uint3_group", 32),
    layout("int4_group", 96),
    layout("uint5_group", 7),
    layout("uint8_group", 64),
]
INTEGER_LAYOUTS += map(layout, ["uint2_channel", "int7_tensor", "uint6_128x64", "int5_3x32", "int8_5x12"])
CPU_LAYOUTS = LAYOUTS + INTEGER_LAYOUTS

# The magnitudes of the four-bit and six-bit floats, in the order of their codes.
LEVELS = {
    "e2m1": [0, 0.5, 1, 1.5, 2, 3, 4, 6],
    "e3m0": [0, 0.25, 0.5, 1, 2, 4, 8, 16],
    "e2m3": [*np.arange(0, 2, 0.125), *np.arange(2, 4, 0.25), *np.arange(4, 8, 0.5)],
    "e3m2": [
        0,
        0.0625,
        0.125,
        0.1875,
        *(low * step for low in (0.25, 0.5, 1, 2, 4, 8, 16) for step in (1, 1.25, 1.5, 1.75)),
    ],
}
FLOAT8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}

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
    "iq1_s": (0,),
    "iq2_xxs": (0,),
    "iq2_xs": (0,),
    "iq2_s": (0,),
    "iq3_xxs": (0,),
    "iq3_s": (0,),
    "iq4_xs": (0,),
    "iq4_nl": (0,),
    "tq1_0": (52,),
    "tq2_0": (64,),
    "q1_0": (0,),
    "q2_0": (0,),
    "f16": (0,),
}


def ggml_type(kind: str):
    import gguf  # The GPU tests use this file where gguf is missing.

    return gguf.GGMLQuantizationType[kind.removeprefix("ggml_").upper()]


def layout_id(spec: Layout) -> str:
    return spec.kind if spec == layout(spec.kind) else f"{spec.kind}-{spec.block}"


def random_bytes(spec: Layout, rows: int, cols: int, seed: int = 0, matrices: int = 1) -> dict[str, np.ndarray]:
    """Planes of arbitrary bytes: their scales include subnormals, infinities and NaN. `matrices` divides `rows`."""
    rng = np.random.default_rng(seed)
    shapes = spec.plane_shapes(rows // matrices, cols, matrices)
    return {name: rng.integers(0, 256, shape, np.uint8) for name, shape in shapes.items()}


def random_planes(spec: Layout, rows: int, cols: int, seed: int = 0, matrices: int = 1) -> dict[str, np.ndarray]:
    """Arbitrary finite codes under finite scales of similar size."""
    rng = np.random.default_rng(seed + 1)
    planes = random_bytes(spec, rows, cols, seed, matrices)
    data, blocks = planes["data"], -(-cols // spec.block)

    def scales(count, dtype, leading=(rows,), unit=1.0):
        values = unit * rng.uniform(0.002, 0.02, (*leading, count)) * rng.choice([-1, 1], (*leading, count))
        return values.astype(dtype).view(np.uint8).reshape(*leading, count * np.dtype(dtype).itemsize)

    if "fp8" in spec.kind:
        data[~np.isfinite(_elements(spec.element.name, data))] = 0
    # E5M2 reaches 2^7 times as far as E4M3, and its weights are to be no larger.
    lowered = 7 if "e5m2" in spec.kind else 0
    match spec.family:
        case "int8" | "fp8" | "fp8_tensor" | "fp8_block":
            *leading, width = planes["scales"].shape
            planes["scales"] = scales(width // 4, np.float32, leading, 2.0**-lowered)
        case "int4":
            planes["scales"] = scales(blocks, np.float16)
        case "intn":
            (*leading, width), form = planes["scales"].shape, spec.integers
            if form.grouped:
                planes["scales"] = scales(blocks, np.float16)
            else:
                planes["scales"] = scales(width // 4, np.float32, leading)
                if not form.symmetric:
                    planes["scales"].view(np.float32)[..., 1::2] = rng.integers(0, 2**form.bits, (*leading, width // 8))
        case "ocp":
            planes["scales"] = rng.integers(119 - lowered, 124 - lowered, (rows, blocks), np.uint8)
        case "nvfp4":
            planes["scales"] = rng.integers(0x28, 0x48, (rows, blocks), np.uint8)
            planes["tensor_scale"] = scales(1, np.float32, (matrices, 1))
        case "mx4":
            data.reshape(rows, blocks, spec.block // 2 + 1)[..., -1] = rng.integers(119, 124, (rows, blocks))
        case "ggml_mxfp4":
            data.reshape(rows, blocks, 17)[..., 0] = rng.integers(119, 124, (rows, blocks))
        case "ggml_nvfp4":
            data.reshape(rows, blocks, 36)[..., :4] = rng.integers(1, 16, (rows, blocks, 4))
        case "f8_e4m3":
            data &= 0xBF
        case "iq1_m":
            words = data.reshape(rows, blocks, 56)[..., 49::2]
            words[:] = words & 15 | _nibbles(scales(blocks, np.float16)).reshape(words.shape) << 4 if data.size else 0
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


def _elements(name, codes):
    if name in FLOAT8:
        return torch.tensor(codes).view(FLOAT8[name]).float().numpy()
    sizes = np.float32(LEVELS[name])
    return np.concatenate([sizes, -sizes])[codes]


def _microscaled(values, exponents, group):
    scales = np.where(exponents == 255, np.nan, 2.0 ** (exponents.astype(np.int64) - 127))
    return values * scales.repeat(group, axis=1)


def _for_each_row(shared, rows, band=None):
    """Float32 [rows, n], from a plane [matrices, bands, 4n]."""
    out = rows // len(shared)
    return shared.view(np.float32).repeat(band or out, axis=1)[:, :out].reshape(rows, -1)


def _bit_fields(stream, bits, count):
    digits = np.unpackbits(stream, axis=1, count=count * bits, bitorder="little")
    return (digits.reshape(len(stream), count, bits) @ 2 ** np.arange(bits)).astype(np.float32)


def _integers(form, planes, cols):
    rows, stored = len(planes["data"]), planes["scales"]
    if form.grouped:
        scales = stored.view(np.float16).astype(np.float32)
    else:
        scales = stored.view(np.float32) if form.rows == 1 else _for_each_row(stored, rows, form.rows)
    if form.symmetric:
        zeros = np.full_like(scales, 2 ** (form.bits - 1))
    elif form.grouped:
        zeros = _bit_fields(planes["zeros"], form.bits, scales.shape[1])
    else:
        scales, zeros = scales[:, 0::2], scales[:, 1::2]
    group = np.arange(cols) // (form.cols or cols)
    return (_bit_fields(planes["data"], form.bits, cols) - zeros[:, group]) * scales[:, group]


@np.errstate(all="ignore")
def expected_weights(spec: Layout, planes: dict[str, np.ndarray], cols: int | None = None) -> np.ndarray:
    """Float32 [rows, cols], from gguf's dequantizer, torch's FP8 cast, or the format's definition.

    Only ragged rows and the family intn need `cols`.
    """
    data, group = planes["data"], spec.block
    match spec.family:
        case "int8":
            values = data.view(np.int8) * planes["scales"].view(np.float32)
        case "fp8":
            values = _elements(spec.element.name, data) * planes["scales"].view(np.float32)
        case "fp8_tensor":
            values = _elements(spec.element.name, data) * _for_each_row(planes["scales"], len(data))
        case "fp8_block":
            scales = _for_each_row(planes["scales"], len(data), 128).repeat(128, axis=1)
            values = _elements(spec.element.name, data) * scales[:, : data.shape[1]]
        case "int4":
            scales = planes["scales"].view(np.float16).astype(np.float64)
            zeros = _nibbles(planes["zeros"])[:, : scales.shape[1]]
            values = (_nibbles(data) - zeros.repeat(group, axis=1)) * scales.repeat(group, axis=1)
        case "intn":
            values = _integers(spec.integers, planes, cols)
        case "ocp":
            codes = data if spec.element.name in FLOAT8 else _nibbles(data)
            if "high" in planes:
                codes |= (planes["high"][..., None] >> np.arange(0, 8, 2) & 3).reshape(codes.shape) << 4
            values = _microscaled(_elements(spec.element.name, codes), planes["scales"], group)
        case "nvfp4":
            scales = _elements("e4m3", planes["scales"]) * _for_each_row(planes["tensor_scale"], len(data))
            values = _elements("e2m1", _nibbles(data)) * scales.repeat(group, axis=1)
        case "mx4":
            groups = data.reshape(len(data), -1, group // 2 + 1)
            codes = _nibbles(groups[..., :-1].reshape(len(data), -1))
            values = _microscaled(_elements(spec.element.name, codes), groups[..., -1], group)[:, :cols]
        case "f8_e4m3":
            values = _elements("e4m3", data)
        case "q1_0" | "q2_0" as kind:  # which gguf cannot decode
            blocks, bits = data.reshape(-1, 18), int(kind[1])
            levels = np.float32([-1, 1] if bits == 1 else [-1, 0, 1, 2])[
                _bit_fields(blocks[:, 2:], bits, group).astype(int)
            ]
            values = (levels * blocks[:, :2].copy().view(np.float16)).reshape(len(data), -1)
        case kind:
            import gguf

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

"""The encoders and W8A8 compile for Ampere and Hopper, with no GPU, to the instructions that they depend on."""

import re

import pytest
import torch

from ahead_of_time import LEAST_SHARED_BYTES, compile_launches

pytest.importorskip("triton", reason="Triton is built for Linux only")


def launch_encoders():
    """Every kernel, and each branch that is taken when it is compiled."""
    from qbench_kernels.gpu.encoding import encode
    from qbench_kernels.layouts import layout
    from qbench_kernels.rounding import Rounding, resolve

    for stored, rounding, dtype, cols in (
        (layout("int8"), None, torch.bfloat16, 1),
        (layout("fp8"), None, torch.float16, 8192),
        (layout("fp8_e5m2_tensor"), None, torch.float32, 512),
        (layout("fp8_block"), None, torch.bfloat16, 512),
        (layout("int4"), None, torch.bfloat16, 512),
        (layout("int4", 600), None, torch.float32, 1200),
        (layout("mxfp4"), "ceil", torch.bfloat16, 512),
        (layout("mxfp6"), "even", torch.float16, 512),
        (layout("mxfp8"), "rceil", torch.float32, 512),
        (layout("nvfp4"), None, torch.bfloat16, 512),
        (layout("mx4"), None, torch.bfloat16, 512),
        (layout("mx4_e3m0", 2), "nearest", torch.float32, 33),
        (layout("mx4", 260), Rounding("stochastic", stochastic_casting=True), torch.float32, 512),
    ):
        encode.launch(stored, torch.zeros(16, cols, dtype=dtype), resolve(stored, rounding))
        yield stored.kind


def launch_w8a8(fp8=torch.uint8):
    from qbench_kernels.gpu.products import w8a8

    def operands(read_as, cols=512, dtype=torch.bfloat16):
        codes, scales = torch.zeros(32, cols, dtype=read_as), torch.zeros(32)
        return w8a8.Operands(codes, scales, codes, scales, scales.to(dtype), dtype)

    for kind, read_as in (("int8", torch.int8), ("fp8", fp8)):
        for first, *_ in w8a8.TILES.values():
            first(operands(read_as))
        yield kind
    w8a8.TILES[16][0](operands(torch.int8, 1 << 18, torch.float16))
    yield "int8"
    w8a8._rescaled(torch.zeros(32, 32, dtype=torch.int32), operands(torch.int8))
    yield "rescale"


def launch_w8a8_with_fp8_cores():
    yield from launch_w8a8(torch.float8_e4m3fn)


@pytest.mark.parametrize("capability", [80, 90])
def test_the_encoders_compile_to_exact_arithmetic(capability):
    launches = compile_launches(__file__, "launch_encoders", capability)
    assert len({launch.name for launch in launches}) == 8
    for launch in launches:
        # Rounding to a whole number may flush, as it never meets a subnormal.
        inexact = re.findall(r"\s(fma\.\S+|div\.(?:full|approx)\S+|(?!cvt\.r[mp]i)\S+\.ftz\S*)", launch.ptx)
        assert not inexact, (launch.label, set(inexact))


@pytest.mark.parametrize(
    ("capability", "function", "instructions"),
    [
        (80, "launch_w8a8", {"int8": r"mma\.sync\S+s32\.s8\.s8", "fp8": r"mma\.sync\S+f32\.f16\.f16"}),
        (90, "launch_w8a8_with_fp8_cores", {"int8": r"wgmma\S+s32\.s8\.s8", "fp8": r"wgmma\S+f32\.e4m3\.e4m3"}),
    ],
    ids=["sm_80", "sm_90"],
)
def test_w8a8_compiles_to_tensor_core_instructions(capability, function, instructions):
    launches = compile_launches(__file__, function, capability)
    assert [launch.name for launch in launches] == ["multiply"] * 7 + ["rescale"]
    for launch in launches[:-1]:
        assert re.search(instructions[launch.label], launch.ptx), launch.label
        assert launch.shared <= LEAST_SHARED_BYTES

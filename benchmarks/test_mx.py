"""Decoding straight to half precision beside decoding and casting, and the MX encoders beside FBGEMM and torchao."""

import functools
import re
from pathlib import Path

import pytest
import torch

from qbench_quantizers.packed import encode

pytestmark = pytest.mark.usefixtures("two_threads")

OCP_ELEMENTS = {"mxfp4": torch.float4_e2m1fn_x2, "mxfp6": "fp6_e2m3", "mxfp8": torch.float8_e4m3fn}


@functools.cache
def normal(rows, cols):
    return torch.randn(rows, cols, generator=torch.Generator().manual_seed(0))


def extra_peak_bytes(function):
    """How far a call raises this process's resident memory, at most. Linux only."""

    def status(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    function()
    return status("VmHWM") - before


def per_weight(weight):
    return {"ns a weight": lambda seconds: 1e9 * seconds / weight.numel()}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["mx4", "mxfp4", "mxfp6", "mxfp8", "nvfp4", "fp8:scale=block", "int8", "q4_k"])
def test_decode_64m_weights(against_peer, name, dtype):
    packed, dtype = encode(normal(8192, 8192), name), getattr(torch, dtype)
    size = packed.shape.numel() * dtype.itemsize
    memory = extra_peak_bytes(lambda: packed.decode(dtype)) / size
    assert torch.equal(packed.decode(dtype).view(torch.int16), packed.decode().to(dtype).view(torch.int16))
    notes = {"peak / output": memory, "GB/s written": lambda seconds: size / seconds / 1e9}
    against_peer(
        lambda: packed.decode(dtype), lambda: packed.decode().to(dtype), "float32 and a cast", rounds=5, **notes
    )


@pytest.mark.parametrize("case", ["even", "nearest", "floor", "ceil", "stochastic", "e3m0", "casting", "ragged"])
def test_mx4_encode(against_peer, case):
    fbgemm = pytest.importorskip("fbgemm_gpu.quantize_utils")
    weight = normal(2048, 4090 if case == "ragged" else 4096)
    rounding = case if case in fbgemm.RoundingMode.__members__ else "even"
    exponent_bits, casting = 3 if case == "e3m0" else 2, case == "casting"
    name = f"mx4:rounding={rounding},element=e{exponent_bits}m{3 - exponent_bits},stochastic_casting={casting}"

    def peer():
        return fbgemm.fp32_to_mx4(weight, 32, exponent_bits, 3 - exponent_bits, fbgemm.RoundingMode[rounding], casting)

    assert casting or rounding == "stochastic" or encode(weight, name).to_bytes() == peer().numpy().tobytes()
    against_peer(lambda: encode(weight, name), peer, "FBGEMM", rounds=3, **per_weight(weight))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_mx4_decode(against_peer, dtype):
    fbgemm = pytest.importorskip("fbgemm_gpu.quantize_utils")
    weight, dtype = normal(2048, 4096), getattr(torch, dtype)
    packed = encode(weight, "mx4")

    def peer():
        return fbgemm.mx4_to_fp32(packed.planes["data"]).to(dtype)

    assert torch.equal(packed.decode(dtype), peer())
    against_peer(lambda: packed.decode(dtype), peer, "FBGEMM", rounds=5, **per_weight(weight))


@pytest.mark.parametrize("name", [*OCP_ELEMENTS, "nvfp4", "fp8:scale=tensor", "fp8:scale=block"])
def test_encode_beside_torchao(against_peer, name):
    pytest.importorskip("torchao")
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale
    from torchao.quantization import Float8Tensor, PerBlock, PerTensor

    weight = normal(2048, 4096)

    def peer():
        if name in OCP_ELEMENTS:
            return to_mx(weight, OCP_ELEMENTS[name], 32)
        if name == "nvfp4":
            return nvfp4_quantize(weight, 16, per_tensor_amax_to_scale(weight.abs().max()))
        return Float8Tensor.from_hp(weight, granularity=PerBlock((128, 128)) if "block" in name else PerTensor())

    against_peer(lambda: encode(weight, name), peer, "torchao", rounds=3, **per_weight(weight))

"""Decoding and the products compile for Ampere and Hopper, with no GPU, in every layout and every variant."""

import math
import re
from unittest import mock

import pytest
import torch

from ahead_of_time import LEAST_SHARED_BYTES, compile_launches
from packed_planes import INTEGER_LAYOUTS, random_planes
from qbench_kernels.layouts import KINDS, layout

pytest.importorskip("triton", reason="Triton is built for Linux only")

LAYOUTS = [*map(layout, KINDS), *INTEGER_LAYOUTS[::2]]
HOPPER_SHARED_BYTES = 227 * 1024
TENSOR_CORES = {80: r"mma\.sync\.aligned", 90: r"wgmma\.mma_async"}


def operands(spec, cols=2048):
    from qbench_kernels.gpu.decoding.operands import Operands

    planes = random_planes(spec, 16, cols)
    return Operands(spec, {name: torch.from_numpy(plane).clone() for name, plane in planes.items()}, cols)


def products(weight, tokens, dtype):
    """What the GPU that is compiled for would be offered, as calls."""
    import triton

    from qbench_kernels.gpu.launch import Hardware
    from qbench_kernels.gpu.products import weight as dispatch

    major = triton.runtime.driver.active.get_current_target().arch // 10
    with mock.patch.object(dispatch, "hardware", return_value=Hardware(major, 100, 0)):
        offered = dispatch.variants(weight, tokens, dtype).values()
    x, bias = torch.zeros(tokens, weight.cols, dtype=dtype), torch.zeros(weight.rows, dtype=dtype)
    return [lambda product=product: product(weight, x.shape)(x, bias) for product in offered]


def launch_layouts():
    from qbench_kernels.gpu.products.decode import decode

    for spec in LAYOUTS:
        weight = operands(spec, math.lcm(spec.block, 2048))
        decode(weight, torch.bfloat16)
        for tokens in (1, 16):
            products(weight, tokens, torch.bfloat16)[0]()
        yield spec.kind


def launch_variants():
    from qbench_kernels.gpu.products.decode import decode

    int8, ragged = operands(layout("int8")), operands(layout("mx4", 6), 33)
    decode(int8, torch.float16, torch.arange(3))
    decode(ragged, torch.float32)
    yield "first"
    for weight, tokens, dtype in (
        (operands(layout("q4_k")), 512, torch.bfloat16),
        (int8, 4, torch.float16),
        (int8, 64, torch.float32),
        (ragged, 16, torch.float16),
    ):
        for index, call in enumerate(products(weight, tokens, dtype)):
            call()
            yield "later" if index else "first"


def launch_decode_step():
    from qbench_kernels.gpu import fused_step

    for dtype, length in ((torch.bfloat16, 288), (torch.float16, 4096), (torch.float32, 20)):
        x, cache = torch.zeros(1, 1024, dtype=dtype), torch.zeros(2, 1, 2, length, 128, dtype=dtype)
        fused_step.swiglu(x, fused_step.add_and_normalize(x, x, x[0], 1e-5))
        fused_step.advance(torch.tensor([0]), torch.tensor(3), x)
        norms, rotation = fused_step.HeadNorms(x[0], x[0], 1e-6), tuple(cache[0, 0])
        fused_step.Attention(tuple(cache), torch.tensor(3), rotation, norms, 0.1, None)(x, x[:, :256], x[:, :256])


def products_in_flight_at_a_loops_end(ptx):
    """Whether a branch is taken while a wgmma may not yet have read its registers."""
    pending = False
    for instruction in re.findall(r"wgmma\.mma_async|wgmma\.wait_group\.sync\.aligned 0|\bbra\b", ptx):
        if instruction == "bra" and pending:
            return True
        pending = instruction == "wgmma.mma_async"
    return False


def check_matmuls(launches, capability):
    for launch in (launch for launch in launches if launch.name == "_matmul"):
        assert re.search(TENSOR_CORES[capability], launch.ptx), launch.label
        assert not products_in_flight_at_a_loops_end(launch.ptx), launch.label


@pytest.mark.parametrize("capability", [80, 90])
def test_every_layout_compiles_and_multiplies_on_tensor_cores(capability):
    launches = compile_launches(__file__, "launch_layouts", capability)
    found = {(launch.label, launch.name) for launch in launches}
    assert found >= {(spec.kind, name) for spec in LAYOUTS for name in ("_decode", "_matvec", "_matmul")}
    check_matmuls(launches, capability)
    assert max(launch.shared for launch in launches) <= LEAST_SHARED_BYTES


@pytest.mark.parametrize("capability", [80, 90])
def test_every_variant_compiles_and_the_first_fits_any_gpu(capability):
    launches = compile_launches(__file__, "launch_variants", capability)
    assert {launch.name for launch in launches} == {"_decode", "_matvec", "_shuffle", "_matmul", "_add_parts"}
    check_matmuls(launches, capability)
    assert any("cp.async.bulk.tensor" in launch.ptx for launch in launches) == (capability == 90)
    for launch in launches:
        assert launch.shared <= (LEAST_SHARED_BYTES if launch.label == "first" else HOPPER_SHARED_BYTES)


@pytest.mark.parametrize("capability", [80, 90])
def test_the_decode_step_compiles_and_on_hopper_waits_for_the_previous_kernel_before_it_writes(capability):
    launches = compile_launches(__file__, "launch_decode_step", capability)
    assert {launch.name for launch in launches} == {"_add_and_normalize", "_swiglu", "_advance", "_attend", "_combine"}
    for launch in launches:
        assert launch.shared <= LEAST_SHARED_BYTES
        assert (0 < launch.ptx.find("griddepcontrol.wait") < launch.ptx.find("st.global")) == (capability == 90)

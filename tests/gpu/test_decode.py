"""The Triton decoders, against gguf's dequantizer, torch's casts and the formats' definitions."""

import numpy as np
import pytest
import torch

from gpu_weights import EVERY_LAYOUT, expected, on_device, same_bits, width
from packed_planes import layout_id, random_bytes, random_planes
from qbench_kernels.errors import QbenchError
from qbench_kernels.gpu.decoding.operands import READERS, Operands
from qbench_kernels.gpu.products.decode import decode
from qbench_kernels.layouts import KINDS, layout


def test_every_layout_has_a_tile_decoder():
    assert set(READERS) == set(KINDS)


@pytest.mark.parametrize("spec", EVERY_LAYOUT, ids=layout_id)
def test_arbitrary_bytes_decode_to_the_same_bits(device, spec):
    cols = width(spec, 1056)
    planes = random_bytes(spec, 10, cols, matrices=2)
    weight = on_device(spec, planes, cols, device)
    assert same_bits(weight.decode(), expected(spec, planes, cols))
    assert weight.path() == "triton"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", ["int8", "mx4", "q4_k"])
def test_half_precision_is_the_cast_of_float32(device, kind, dtype):
    planes = random_planes(layout(kind), 5, 512)
    assert same_bits(
        on_device(layout(kind), planes, 512, device).decode(dtype), expected(layout(kind), planes, 512, dtype)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["mx4", "mx4_e3m0", "mxfp4", "ggml_mxfp4"])
def test_every_scale_with_every_code(device, kind, dtype):
    codes = np.tile(np.uint8([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]), (256, 2))
    scales = np.arange(256, dtype=np.uint8)[:, None]
    if kind == "mxfp4":
        planes = {"data": codes.reshape(8, -1), "scales": scales.reshape(8, -1)}
    else:
        planes = {"data": np.hstack([scales, codes] if kind == "ggml_mxfp4" else [codes, scales]).reshape(8, -1)}
    weight = on_device(layout(kind), planes, 1024, device)
    assert same_bits(weight.decode(dtype), expected(layout(kind), planes, 1024, dtype))
    with pytest.raises(QbenchError, match="float16"):
        weight.decode(torch.float16)


@pytest.mark.parametrize(
    ("spec", "cols"),
    [
        (layout("int8"), 1),
        (layout("fp8"), 33),
        (layout("fp8_block"), 129),
        (layout("f16"), 45),
        (layout("nvfp4"), 48),
        (layout("int4", 16), 48),
        (layout("int4", 6), 42),
        (layout("mx4"), 45),
        (layout("mx4", 64), 96),
        (layout("mx4", 6), 64),
        (layout("uint3_group", 5), 45),
        (layout("int4_channel"), 33),
        (layout("uint7_2x16"), 50),
    ],
    ids=lambda value: str(value) if isinstance(value, int) else layout_id(value),
)
def test_rows_that_end_inside_a_unit_or_a_group(device, spec, cols):
    planes = random_planes(spec, 3, cols)
    weight = on_device(spec, planes, cols, device)
    assert same_bits(weight.decode(), expected(spec, planes, cols))
    assert weight.path() == "triton"


def test_blocks_of_scales_start_again_in_each_matrix(device):
    spec = layout("fp8_block")
    planes = random_planes(spec, 260, 160, matrices=2)
    assert same_bits(on_device(spec, planes, 160, device).decode(), expected(spec, planes, 160))


@pytest.mark.parametrize("kind", ["int4", "q4_k", "q6_k", "iq2_xs"])
def test_planes_at_odd_addresses(device, kind):
    if kind == "iq2_xs":
        pytest.importorskip("gguf")
    planes = random_planes(layout(kind), 3, 256)
    weight = on_device(layout(kind), planes, 256, device, offset=1)
    assert same_bits(weight.decode(), expected(layout(kind), planes, 256))
    assert weight.path() == "triton"


@pytest.mark.parametrize("kind", ["nvfp4", "q6_k"])
def test_a_lookup_gives_the_rows_asked_for(device, kind):
    planes = random_planes(layout(kind), 8, 256, matrices=2)
    weight, indices = on_device(layout(kind), planes, 256, device), torch.tensor([[7, 0, 7], [3, 4, 1]]).int()
    assert same_bits(weight.decode_rows(indices.to(device)), expected(layout(kind), planes, 256)[indices])
    assert weight.decode_rows(indices[:0].to(device)).shape == (0, 3, 256)
    with pytest.raises(QbenchError, match="no row 8"):
        weight.decode_rows(indices.to(device) + 1)


def test_the_kernel_gives_nan_for_an_index_that_the_host_never_saw(device):
    weight = on_device(layout("q6_k"), random_planes(layout("q6_k"), 8, 256), 256, device)
    indices = torch.tensor([-1, 2, 8, 2**32 + 2], device=device)
    rows = decode(Operands(weight.layout, weight.planes, 256), torch.float32, indices)
    assert rows.isnan().all(1).tolist() == [True, False, True, True]

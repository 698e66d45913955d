import numpy as np
import pytest
import torch

from packed_planes import (
    CPU_LAYOUTS,
    HALVES_AT,
    assert_same_bits,
    bound,
    expected_weights,
    layout_id,
    random_bytes,
    random_planes,
)
from qbench_kernels.decoding import decode
from qbench_kernels.errors import QbenchError
from qbench_kernels.ggml.codebooks import GRID_SHAPES
from qbench_kernels.layouts import KINDS, layout

pytestmark = pytest.mark.usefixtures("backend")
every_layout = pytest.mark.parametrize("spec", CPU_LAYOUTS, ids=layout_id)


@every_layout
def test_arbitrary_bytes_decode_as_the_independent_reference_does(spec):
    for blocks in (1, 2, 3, 15, 17, 63, 64, 65) if spec.block < 32 else (1, 2, 3, 9):
        cols = blocks * spec.block
        planes = random_bytes(spec, 37, cols, seed=blocks)
        assert_same_bits(decode(spec, planes, cols), expected_weights(spec, planes, cols))


@pytest.mark.parametrize("kind", HALVES_AT)
@pytest.mark.parametrize("bits", [0x0000, 0x8000, 0x0001, 0x83FF, 0x7BFF, 0x7C00], ids=hex)
def test_zero_subnormal_and_extreme_ggml_scales(kind, bits):
    spec = layout(kind)
    planes = random_planes(spec, 8, spec.block)
    for at in HALVES_AT[kind]:
        planes["data"][:, at : at + 2] = bits & 255, bits >> 8
    assert_same_bits(decode(spec, planes, spec.block), expected_weights(spec, planes))


@pytest.mark.parametrize("kind", ["mxfp8", "mxfp8_e5m2", "mxfp6", "mxfp6_e3m2", "nvfp4"])
def test_every_scale_with_every_code_of_the_wider_floats_and_nvfp4(kind):
    spec = layout(kind)
    codes = np.tile(np.arange(256, dtype=np.uint8), (256, 1))
    planes = random_planes(spec, 256, 256)
    planes["scales"][:] = np.arange(256)[:, None]
    planes["data"] = codes if "fp8" in kind else codes[:, ::2] & 15 | codes[:, 1::2] << 4
    if "high" in planes:
        planes["high"] = (codes[:, ::4] >> 4 & 3) * np.uint8(0b01010101)
    assert_same_bits(decode(spec, planes, 256), expected_weights(spec, planes))


@pytest.mark.parametrize("group", [6, 32])
def test_every_e3m0_scale_with_every_code(group):
    spec, groups = layout("mx4_e3m0", group), np.empty((256, 16, group // 2 + 1), np.uint8)
    groups[..., :-1], groups[..., -1] = 0x11 * np.arange(16)[:, None], np.arange(256)[:, None]
    planes = {"data": groups.reshape(256, -1)}
    decoded = decode(spec, planes, 16 * group)
    assert_same_bits(decoded, expected_weights(spec, planes))
    assert decoded[127, : 8 * group : group].tolist() == [0, 0.25, 0.5, 1, 2, 4, 8, 16]


@pytest.mark.parametrize("spec", [spec for spec in CPU_LAYOUTS if spec.pads], ids=layout_id)
def test_ragged_rows_lose_their_padding(spec):
    for cols in (1, 15, 33, 65, 255, 513):
        planes = random_bytes(spec, 3, cols)
        assert_same_bits(decode(spec, planes, cols), expected_weights(spec, planes, cols))


@pytest.mark.parametrize("spec", [spec for spec in CPU_LAYOUTS if spec.shared_plane], ids=layout_id)
@pytest.mark.parametrize(("matrices", "out"), [(1, 128), (1, 300), (3, 129), (4, 1)])
def test_shared_scales_reach_the_right_rows(spec, matrices, out, monkeypatch):
    monkeypatch.setattr("qbench_kernels.reference.decode._CHUNK", 50 * 272)
    planes = random_bytes(spec, matrices * out, 272, matrices=matrices)
    expected, indices = expected_weights(spec, planes, 272), np.random.default_rng(0).permutation(matrices * out)
    assert_same_bits(decode(spec, planes, 272), expected)
    assert_same_bits(decode(spec, planes, 272, indices), expected[indices])
    assert_same_bits(decode(spec, spec.take_rows(planes, indices), 272), expected[indices])


@pytest.mark.parametrize("spec", [layout("mxfp4"), layout("mx4"), layout("mx4", 16), layout("mx4", 18)], ids=layout_id)
def test_every_mx_scale_with_every_code(spec):
    exponents = np.arange(256, dtype=np.uint8)[:, None]
    codes = np.arange(spec.block, dtype=np.uint8) % 16
    data = np.tile(codes[::2] | codes[1::2] << 4, (256, 1))
    planes = {"data": data, "scales": exponents} if spec.kind == "mxfp4" else {"data": np.hstack([data, exponents])}
    decoded = decode(spec, planes, spec.block)
    assert_same_bits(decoded, expected_weights(spec, planes))
    assert decoded[129, 7] == 24.0


def test_every_ggml_mxfp4_scale_with_every_code():
    planes = {
        "data": np.uint8([[exponent, *(code | (15 - code) << 4 for code in range(16))] for exponent in range(256)])
    }
    decoded = decode(layout("ggml_mxfp4"), planes, 32)
    assert_same_bits(decoded, expected_weights(layout("ggml_mxfp4"), planes))
    assert decoded[129, 7] == 24.0


@pytest.mark.parametrize("kind", [*GRID_SHAPES, "tq1_0", "q1_0", "q2_0", "ggml_nvfp4", "f8_e4m3"])
def test_every_byte_in_every_place_of_a_block(kind):
    # The random rows hold each point of the largest grid over a hundred times.
    spec = layout(kind)
    planes = random_planes(spec, 256 * 16, 256)
    halves = [at + byte for at in HALVES_AT.get(kind, ()) for byte in (0, 1)]
    places = np.delete(np.arange(planes["data"].shape[1]), halves)
    planes["data"][:256, places] = np.arange(256)[:, None]
    assert_same_bits(decode(spec, planes, 256), expected_weights(spec, planes))


@pytest.mark.parametrize("scale", [1.0, 0.0123, 1e-42, 3e37])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.startswith("fp8")])
def test_every_fp8_code_matches_torchs_cast(kind, scale):
    spec = layout(kind)
    planes = random_bytes(spec, 1, 256) | {"data": np.arange(256, dtype=np.uint8)[None]}
    planes["scales"].view(np.float32)[:] = scale
    assert_same_bits(decode(spec, planes, 256), expected_weights(spec, planes))


def test_every_float16():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(64, -1)
    assert_same_bits(decode(layout("f16"), {"data": halves.view(np.uint8)}, 1024), halves.astype(np.float32))


def test_every_bfloat16():
    words = np.arange(1 << 16, dtype=np.uint16).reshape(64, -1)
    expected = torch.from_numpy(words).view(torch.bfloat16).float().numpy()
    assert_same_bits(decode(layout("bf16"), {"data": words.view(np.uint8)}, 1024), expected)


@every_layout
def test_gathered_rows_keep_the_shape_of_the_indices(spec):
    cols = 3 * spec.block
    planes = random_planes(spec, 9, cols)
    expected = expected_weights(spec, planes, cols)
    for indices in (np.int32([[8, 0, 8], [3, 3, 1]]).T, np.array(4), np.zeros((2, 0), np.int64), np.uint8([2, 1])):
        assert_same_bits(decode(spec, planes, cols, indices), expected[indices])
        assert_same_bits(bound(spec, planes, cols).decode_rows(torch.from_numpy(indices)), expected[indices])


@pytest.mark.parametrize("indices", [[0, 5], [-1], [1 << 40], [0.0], [True]], ids=str)
def test_a_bad_index_is_refused(indices):
    planes = random_planes(layout("int8"), 5, 8)
    with pytest.raises(QbenchError, match=r"no row|Pass integers"):
        decode(layout("int8"), planes, 8, indices)
    with pytest.raises(QbenchError, match=r"no row|Pass integers"):
        bound(layout("int8"), planes, 8).decode_rows(torch.tensor(indices))


@pytest.mark.parametrize("kind", ["int4", "q6_k"])
def test_any_number_of_threads_gives_the_same_bytes(kind, set_threads):
    planes = random_bytes(layout(kind), 301, 512)
    for threads in (1, 3):
        set_threads(threads)
        assert_same_bits(decode(layout(kind), planes, 512), expected_weights(layout(kind), planes))


@every_layout
def test_strided_and_empty_planes(spec):
    planes = random_planes(spec, 6, 2 * spec.block, matrices=6)
    strided = {name: plane[::2] for name, plane in planes.items()}
    assert_same_bits(decode(spec, strided, 2 * spec.block), expected_weights(spec, planes, 2 * spec.block)[::2])
    for rows, cols in [(0, spec.block), (3, 0)]:
        assert decode(spec, random_bytes(spec, rows, cols), cols).shape == (rows, cols)


def test_decoding_to_bfloat16_rounds_the_float32_weights():
    planes = random_planes(layout("q4_k"), 4, 256)
    expected = torch.from_numpy(expected_weights(layout("q4_k"), planes)).bfloat16()
    assert torch.equal(bound(layout("q4_k"), planes, 256).decode(torch.bfloat16), expected)

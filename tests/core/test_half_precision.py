"""Decoding straight to bfloat16 and float16, and the check of float16's range."""

import tracemalloc

import numpy as np
import pytest
import torch

import qbench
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
from qbench_kernels import float16_range
from qbench_kernels.errors import QbenchError
from qbench_kernels.layouts import KINDS, layout

every_layout = pytest.mark.parametrize("spec", CPU_LAYOUTS, ids=layout_id)


def overflows(weights):
    weights = torch.from_numpy(weights)
    return bool((weights.half().isinf() & weights.isfinite()).any())


@every_layout
@pytest.mark.usefixtures("backend")
def test_every_layout_decodes_to_the_bits_of_a_cast(spec):
    for cols in (1, 527, 1050):
        cols = cols if spec.pads else -(-cols // spec.block) * spec.block
        for dtype, make in ((torch.bfloat16, random_bytes), (torch.float16, random_planes)):
            planes, indices = make(spec, 6, cols, matrices=2), torch.tensor([[5, 0], [2, 5]])
            weight, expected = (
                bound(spec, planes, cols),
                torch.from_numpy(expected_weights(spec, planes, cols)).to(dtype),
            )
            for found, wanted in (
                (weight.decode(dtype), expected),
                (weight.decode_rows(indices, dtype), expected[indices]),
            ):
                assert found.dtype == dtype
                assert_same_bits(found.float(), wanted.float())


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(("dtype", "dropped"), [(torch.bfloat16, 16), (torch.float16, 13)])
def test_every_tie_and_its_neighbours_round_as_torch_rounds_them(dtype, dropped):
    # Multiples of half a step, subnormals and NaN among them, with the float32 on either side.
    bits = (np.arange(1 << (33 - dropped), dtype=np.int64)[:, None] << (dropped - 1)) + np.array([-1, 0, 1])
    values = bits.astype(np.uint32).view(np.float32).reshape(-1, 1)
    if dtype == torch.float16:
        values = values[~(np.abs(values) >= 65520) & ~(np.abs(values) < 2.0**-27) | np.isinf(values)].reshape(-1, 1)
    planes = {"data": np.ones(values.shape, np.uint8), "scales": values.view(np.uint8)}
    found = bound(layout("int8"), planes, 1).decode(dtype)
    assert_same_bits(found.float(), torch.from_numpy(values).to(dtype).float())


@pytest.mark.usefixtures("compiled")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_no_float32_copy_is_made(dtype):
    weight = bound(layout("mx4"), random_planes(layout("mx4"), 512, 2048), 2048)
    weight.decode(dtype)
    tracemalloc.start()
    try:
        # The core writes into numpy's memory, which is traced.
        size = weight.decode(dtype).nbytes
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size <= peak < 1.1 * size


@every_layout
def test_a_weight_fits_float16_exactly_when_its_values_do(spec):
    cols, verdicts = spec.block, set()
    for seed in range(60):
        planes = random_bytes(spec, 1, cols, seed)
        fits = bound(spec, planes, cols).fits_float16
        assert fits is not overflows(expected_weights(spec, planes, cols)), seed
        verdicts.add(fits)
    assert True in verdicts


@pytest.mark.parametrize("kind", [kind for kind in HALVES_AT if kind != "f16"])
def test_the_largest_ggml_codes_under_each_scale(kind):
    spec = layout(kind)
    for at in HALVES_AT[kind]:
        for upper in range(0x47, 0x7C, 4):
            planes = random_planes(spec, 64, spec.block, upper)
            planes["data"][:, at : at + 2] = 0xFF, upper | (upper & 4) << 5
            assert bound(spec, planes, spec.block).fits_float16 is not overflows(expected_weights(spec, planes))


@pytest.mark.parametrize("kind", KINDS)
def test_ordinary_weights_are_judged_by_their_scales_alone(kind, monkeypatch):
    monkeypatch.delattr(float16_range, "decode_chunks")
    assert bound(layout(kind), random_planes(layout(kind), 4, 256), 256).fits_float16


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("name", ["mx4", "mxfp8", "nvfp4", "fp8:scale=block", "int8", "q8_0", "bf16"])
def test_values_beyond_float16_are_refused_and_those_within_it_are_not(name):
    weight = torch.zeros(3, 64)
    weight[2, 40] = -49152.0
    assert qbench.encode(weight, name).decode(torch.float16)[2, 40] == pytest.approx(-49152, rel=1e-3)
    packed = qbench.encode(2 * weight, name)
    for decode in (lambda: packed.decode(torch.float16), lambda: packed.decode_rows(torch.tensor([0]), torch.float16)):
        with pytest.raises(QbenchError, match=r"beyond float16's largest.*bfloat16 or float32"):
            decode()
    assert packed.decode(torch.bfloat16).isfinite().all()


@pytest.mark.parametrize(("scale", "fits"), [(65519.996, True), (65520, False)])
def test_the_limit_is_where_a_cast_gives_infinity(scale, fits):
    planes = {"data": np.ones((1, 1), np.uint8), "scales": np.float32([[scale]]).view(np.uint8)}
    assert bound(layout("int8"), planes, 1).fits_float16 is fits
    assert bool(torch.tensor(scale).half().isfinite()) is fits


@pytest.mark.parametrize("compile", [False, True])
def test_loading_a_state_dict_checks_the_range_again(compile):
    def build(value):
        model = torch.nn.Sequential(torch.nn.Embedding.from_pretrained(torch.full((4, 32), value)))
        qbench.quantize(model, {"weights": "mx4", "rules": [{"match": "*", "weights": "mx4"}]})
        return model.half()

    model, ids = build(1.0), torch.tensor([1])
    run = torch.compile(model, fullgraph=True, backend="eager") if compile else model
    assert (run(ids) == 1).all()
    model.load_state_dict(build(1e6).state_dict())
    with pytest.raises(QbenchError, match="beyond float16"):
        run(ids)
    model.load_state_dict(build(2.0).state_dict())
    assert (run(ids) == 2).all()

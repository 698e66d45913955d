"""The IQ1, IQ2 and IQ3 encoders against llama.cpp's own library."""

import functools
import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors import safe_open

from llama_cpp_reference import GGML_TYPES, ggml_quantize
from qbench import QbenchError
from qbench.testing._format_checks import BACK_ENDS, threads
from qbench.testing._samples import IMPORTANCES, WEIGHTS, every_weight, sample_importance, sample_weight
from qbench_kernels import core, encoding
from qbench_kernels.ggml.codebooks import GRID_SHAPES, INDEX_SHIFT, IQ1_KINDS, SHELLS, grid, lattice
from qbench_kernels.layouts import layout
from qbench_kernels.reference import encode_grid

each_kind = pytest.mark.parametrize("kind", GRID_SHAPES)
needs_core = pytest.mark.skipif(core.compiled() is None, reason="needs the compiled core")


def blocks_of(kind, weight, importance):
    return encoding.encode(layout(kind), weight, importance)["data"]


def assert_equals_llama_cpp(kind, weight, importance, case="", back_ends=BACK_ENDS):
    """Passes over the types that ggml cannot encode without an importance."""
    if importance is None and kind in encoding.NEED_IMPORTANCE:
        return
    expected = ggml_quantize(kind, weight, importance)
    for back_end in back_ends:
        with core.use_isa(back_end):
            (wrong_rows,) = (blocks_of(kind, weight, importance) != expected).any(axis=1).nonzero()
        assert wrong_rows.tolist() == [], f"{case} on {back_end or 'torch'}"


def lattice_levels(kind):
    """[point, coordinate], in the order of the points' numbers."""
    levels, size = len(np.unique(grid(kind))), GRID_SHAPES[kind][1]
    return np.array(list(itertools.product(range(levels), repeat=size)))[:, ::-1]


@pytest.mark.slow
@each_kind
def test_bytes_equal_llama_cpp(kind):
    weight = every_weight(3, 512)
    for name in IMPORTANCES:
        assert_equals_llama_cpp(kind, weight, sample_importance(name, 512), name)


@pytest.mark.slow
@each_kind
def test_random_shapes_and_magnitudes_equal_llama_cpp(kind):
    """Far from 1, the searches' products underflow or overflow, and no trial or every trial seems to help."""
    for seed, weights in enumerate(2 * list(WEIGHTS)):
        rng = np.random.default_rng([seed, GGML_TYPES[kind]])
        rows, cols = rng.integers(1, 20), 256 * rng.integers(1, 3)
        weight = sample_weight(weights, rows, cols, seed) * np.float32(10 ** rng.uniform(-18, 1, (rows, 1)))
        importance = rng.lognormal(0, rng.choice([0, 1, 8]), cols) * 10 ** rng.uniform(-40, 15)
        back_ends = BACK_ENDS[:-1] if seed % 4 else BACK_ENDS  # the references are slow
        assert_equals_llama_cpp(kind, weight, np.float32(importance).clip(0, 2.0**64), f"seed {seed}", back_ends)


@each_kind
def test_every_lattice_point_and_its_tied_neighbours_equal_llama_cpp(kind):
    points = lattice_levels(kind) - 1 if kind in IQ1_KINDS else 2 * lattice_levels(kind) + 1
    # Each follows the largest point, which pins the scale. With equal importances, many candidates tie.
    pairs = np.stack([np.full_like(points, points.max()), points], axis=1)
    weight = np.resize(pairs, (-(-pairs.size // 256), 256)).astype(np.float32)
    assert_equals_llama_cpp(kind, weight, np.ones(256, np.float32), back_ends=BACK_ENDS[:-1])
    assert_equals_llama_cpp(kind, weight[::5], np.ones(256, np.float32), back_ends=[None])


@each_kind
def test_zero_and_negligible_sub_blocks_in_any_place_equal_llama_cpp(kind):
    rng = np.random.default_rng(0)
    limits = np.float32([1e-15, 1e-12, 1e-8, 1e-7])
    peaks = rng.choice([0, 0, 0, 1, 1, 1, *limits, *np.nextafter(limits, np.float32(0))], (40, 8, 1))
    values = rng.normal(size=(40, 8, 2, 16))
    weight = np.float32((values / np.abs(values).max(3, keepdims=True)).reshape(40, 8, 32) * peaks).reshape(40, 256)
    for name in ("none", "spread"):
        assert_equals_llama_cpp(kind, weight, sample_importance(name, 256), name)


@each_kind
def test_a_fit_with_a_negative_scale_equals_llama_cpp(kind):
    # The first of each eight is the cheapest to give the wrong sign, yet it outweighs the others in the scale.
    rng = np.random.default_rng(0)
    weight = np.float32(rng.uniform(0.5, 1, (17, 256)) * np.resize([-1e-3, 1, 1, 1, 1, 1, 1, 1], 256))
    importance = np.float32(np.resize([1e5, 1, 1, 1, 1, 1, 1, 1], 256))
    assert_equals_llama_cpp(kind, weight, importance)


@each_kind
def test_importances_of_minus_zero_equal_llama_cpp(kind):
    importance = np.float32(np.where(np.random.default_rng(0).random(256) < 0.9, -0.0, 1))
    assert_equals_llama_cpp(kind, sample_weight("normal", 5, 256), importance)


@each_kind
@pytest.mark.parametrize("count", [1, 3])
def test_rows_wider_than_one_task_equal_llama_cpp_on_any_threads(kind, count):
    with threads(count):
        weight, importance = sample_weight("heavy-tailed", 18, 2304), sample_importance("spread", 2304)
        assert_equals_llama_cpp(kind, weight, importance, back_ends=[core.isa()])


def test_the_reference_keeps_importances_in_step_across_its_batches(monkeypatch):
    monkeypatch.setattr(encode_grid, "BLOCKS_AT_ONCE", 4)
    assert_equals_llama_cpp("iq2_s", sample_weight("normal", 3, 768), sample_importance("spread", 768), "", [None])


@pytest.mark.hub
@pytest.mark.parametrize(
    ("model", "tensor"),
    [
        ("openai-community/gpt2", "h.0.attn.c_proj.weight"),
        ("HuggingFaceTB/SmolLM2-135M", "model.layers.28.mlp.down_proj.weight"),
    ],
)
def test_real_weights_equal_llama_cpp(model, tensor):
    with safe_open(hf_hub_download(model, "model.safetensors"), "pt") as checkpoint:
        weight = checkpoint.get_slice(tensor)[:48].float().numpy()
    for kind, importance in itertools.product(GRID_SHAPES, (None, np.square(weight).mean(0))):
        assert_equals_llama_cpp(kind, weight, importance, kind, BACK_ENDS[:-1])
        assert_equals_llama_cpp(kind, weight[:4], importance, kind, [None])


@pytest.mark.usefixtures("back_end")
@each_kind
@pytest.mark.parametrize(
    ("value", "importance", "cause"),
    [(np.nan, 1, "NaN"), (-np.inf, 1, "Inf"), (1e8, 1, "too large"), (1e9, 2.0**64, "too large"), (3e38, 1, "large")],
)
def test_what_no_scale_can_hold_is_an_error(kind, value, importance, cause):
    """On these ggml aborts, or stores a scale of 0 or infinity."""
    weight = sample_weight("normal", 2, 256)
    weight[1, 32:64] = value
    with pytest.raises(QbenchError, match=cause):
        blocks_of(kind, weight, np.full(256, importance, np.float32))


@each_kind
def test_candidates_are_the_nearest_shells_in_order(kind):
    points, tables = lattice_levels(kind), lattice(kind)
    codebook = np.unique(grid(kind), return_inverse=True)[1].reshape(GRID_SHAPES[kind])
    for number in range(0, len(points), 7):
        distances = np.square(codebook - points[number]).sum(1)
        radius = np.unique(distances)[SHELLS[kind] - 1] if distances.min() else 0
        start, count = tables.lists[number]
        found = tables.candidates[start : start + count] >> INDEX_SHIFT & 0x7FF
        assert found.tolist() == distances.argsort(kind="stable")[: (distances <= radius).sum()].tolist()


def test_threads_may_race_to_build_a_lattice():
    weight, importance = sample_weight("normal", 4, 256), sample_importance("spread", 256)
    lattice.cache_clear()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(functools.partial(blocks_of, "iq2_xs", weight), [importance] * 8))
    np.testing.assert_array_equal(results, [ggml_quantize("iq2_xs", weight, importance)] * 8)


@needs_core
def test_the_core_encodes_without_torch():
    script = """
import sys, numpy
from qbench_kernels import encoding, layouts
encoding.encode(layouts.layout("iq3_s"), numpy.ones((1, 256)))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@needs_core
@pytest.mark.parametrize(
    "wrong",
    [
        {"kind": "iq3_s"},
        {"kind": "q4_k"},
        {"lists": np.full((3**8, 2), [0, 0], np.int32)},
        {"lists": np.full((3**8, 2), [-16, 1], np.int32)},
        {"lists": np.full((3**8, 2), [16, 2**31 - 1], np.int32)},
        {"candidates": np.zeros(16, np.int32)},
        {"weight": np.zeros((1, 260), np.float32)},
        {"importance": np.ones(255, np.float32)},
        {"data": np.zeros((1, 81), np.uint8)},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_the_core_refuses_buffers_that_do_not_fit(wrong):
    tables = lattice("iq2_s")
    sound = {
        "kind": "iq2_s",
        "lists": tables.lists,
        "candidates": tables.candidates,
        "weight": np.zeros((1, 256), np.float32),
        "importance": None,
        "data": np.zeros((1, 82), np.uint8),
    }
    assert core.compiled().encode_grid(**sound)
    with pytest.raises(ValueError, match=r"fit|no grid encoder|whole number"):
        core.compiled().encode_grid(**sound | wrong)

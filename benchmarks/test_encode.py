"""Whole `encode` calls beside llama.cpp's `ggml_quantize_chunk`, both on one thread."""

import numpy as np
import pytest

from llama_cpp_reference import ggml_quantize, libggml
from qbench.testing._format_checks import threads
from qbench.testing._samples import sample_importance, sample_weight
from qbench_kernels import core
from qbench_kernels.ggml.codebooks import GRID_SHAPES, lattice
from qbench_kernels.layouts import GGML_BLOCKS
from qbench_quantizers.formats import get_format, needs_importance
from qbench_quantizers.packed import encode

COLS = 4096


def compare(against_peer, kind, importance_kind):
    rows = 32 if kind in GRID_SHAPES else 256  # ggml takes ten times as long for a weight of these
    weight, importance = sample_weight("normal", rows, COLS), sample_importance(importance_kind, COLS)
    with threads(1):
        assert encode(weight, kind, importance).to_bytes() == ggml_quantize(kind, weight, importance).tobytes()
        against_peer(
            lambda: encode(weight, kind, importance),
            lambda: ggml_quantize(kind, weight, importance),
            "ggml",
            rounds=5,
            **{"ns a weight": lambda seconds: 1e9 * seconds / weight.size},
        )


@pytest.mark.parametrize("kind", [kind for kind in GGML_BLOCKS if not needs_importance(get_format(kind))])
def test_encode(against_peer, kind):
    compare(against_peer, kind, "none")


@pytest.mark.parametrize("kind", [kind for kind in GGML_BLOCKS if get_format(kind).uses_importance])
def test_encode_with_importance(against_peer, kind):
    compare(against_peer, kind, "spread")


@pytest.mark.parametrize("isa", core.supported_isas())
@pytest.mark.parametrize("kind", ["q4_k", "iq3_s"])
def test_encode_by_instruction_set(against_peer, kind, isa):
    with core.use_isa(isa):
        compare(against_peer, kind, "none")


@pytest.mark.parametrize("kind", GRID_SHAPES)
def test_first_block(against_peer, kind):
    """Each side first derives its neighbour lists from the codebook, once in a process."""
    weight, importance = sample_weight("normal", 1, 256), np.ones(256, np.float32)

    def ours():
        lattice.cache_clear()
        encode(weight, kind, importance)

    def peer():
        libggml().ggml_quantize_free()
        ggml_quantize(kind, weight, importance)

    with threads(1):
        against_peer(ours, peer, "ggml", rounds=1, ms=lambda seconds: 1e3 * seconds)

"""Whole `encode` calls beside llama.cpp's `ggml_quantize_chunk`, both on one thread."""

import pytest

from llama_cpp_reference import GGML_TYPES, ggml_quantize
from qbench.testing._checks import threads
from qbench.testing._samples import sample_importance, sample_weight
from qbench_kernels import core
from qbench_quantizers.formats import get_format
from qbench_quantizers.packed import encode

ROWS, COLS = 256, 4096


def compare(against_peer, kind, importance_kind):
    weight, importance = sample_weight("normal", ROWS, COLS), sample_importance(importance_kind, COLS)
    with threads(1):
        assert encode(weight, kind, importance).to_bytes() == ggml_quantize(kind, weight, importance).tobytes()
        against_peer(
            lambda: encode(weight, kind, importance), lambda: ggml_quantize(kind, weight, importance), "ggml", rounds=5
        )


@pytest.mark.parametrize("kind", GGML_TYPES)
def test_encode(against_peer, kind):
    compare(against_peer, kind, "none")


@pytest.mark.parametrize("kind", [kind for kind in GGML_TYPES if get_format(kind).uses_importance])
def test_encode_with_importance(against_peer, kind):
    compare(against_peer, kind, "spread")


@pytest.mark.parametrize("isa", core.supported_isas())
def test_encode_q4_k_by_instruction_set(against_peer, isa):
    with core.use_isa(isa):
        compare(against_peer, "q4_k", "none")

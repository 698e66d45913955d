"""effort=high: the same storage, and never a worse block."""

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qbench
from packed_planes import ggml_type
from qbench.testing._format_checks import BACK_ENDS, threads
from qbench.testing._samples import IMPORTANCES, every_weight, sample_importance, sample_weight
from qbench_kernels import core
from qbench_kernels.ggml.blocks import BLOCK_TYPES
from qbench_quantizers.formats import get_format
from qbench_quantizers.planning.scheme import parse_scheme
from tiny_models import tiny_llama

each_kind = pytest.mark.parametrize("kind", BLOCK_TYPES)


def encoded(kind, weight, importance=None, effort="high"):
    return get_format(f"{kind}:effort={effort}").encode(weight, importance)["data"]


def block_errors(kind, data, weight, importance):
    """By the gguf package's decoder, in float64."""
    misses = gguf.dequantize(data, gguf.GGMLQuantizationType(ggml_type(kind))).astype(float) - weight
    return (misses**2 * (1 if importance is None else importance)).reshape(-1, get_format(kind).block).sum(1)


def both_errors(kind, weight, importance):
    return [
        block_errors(kind, encoded(kind, weight, importance, one), weight, importance) for one in ("normal", "high")
    ]


@each_kind
def test_no_block_is_worse_whatever_the_values(kind):
    weight = every_weight(3, 512)
    for name in IMPORTANCES:
        normal, high = both_errors(kind, weight, sample_importance(name, 512))
        assert (high <= normal).all(), name


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.sampled_from(list(BLOCK_TYPES)), st.integers(0, 2**32 - 1), st.integers(-30, 8), st.integers(0, 12))
def test_no_block_is_worse_at_any_scale_or_spread_of_importance(kind, seed, power, spread):
    generator = np.random.default_rng(seed)
    weight = np.float32(generator.standard_t(4, (5, 256)) * 2.0**power)
    normal, high = both_errors(kind, weight, np.float32(2.0 ** (spread * generator.normal(size=256).clip(-4, 4))))
    assert (high <= normal).all()


@each_kind
@pytest.mark.parametrize("steered", [False, True])
def test_ordinary_weights_gain(kind, steered):
    generator = np.random.default_rng(0)
    weight = np.float32(0.02 * generator.normal(size=(64, 512)))
    normal, high = both_errors(kind, weight, np.float32(np.exp(generator.normal(size=512))) if steered else None)
    assert high.sum() < 0.99 * normal.sum()


@each_kind
def test_every_back_end_and_thread_count_gives_the_same_bytes(kind):
    weight, importance = every_weight(1, 512), sample_importance("spread", 512)
    wide = sample_weight("heavy-tailed", 19, 2304)
    found = set()
    for isa in BACK_ENDS:
        with core.use_isa(isa), threads(1 if isa is None else 2):
            found.add(b"".join(encoded(kind, *one).tobytes() for one in ((weight, importance), (weight,), (wide,))))
    assert len(found) == 1


@each_kind
def test_fields_are_written_where_ggml_reads_them(kind):
    type, generator = BLOCK_TYPES[kind], np.random.default_rng(1)
    levels = np.arange(type.levels[0], type.levels[1] + 1) if type.table is None else type.table
    units = np.float16(generator.normal(size=(7, 2))) * [1, type.is_affine]
    parts = generator.integers(*type.scales, (7, 2, type.count), endpoint=True)
    parts[:, 1] = parts[:, 1] if type.is_affine else 1
    fields = np.float32(np.concatenate([units, parts.reshape(7, -1)], 1))
    codes = generator.integers(len(levels), size=(7, type.count, type.size), dtype=np.uint8)
    data = type.write(fields, codes)
    steps, drops = np.moveaxis(units[..., None] * parts, 1, 0)[..., None]
    decoded = gguf.dequantize(data, gguf.GGMLQuantizationType(ggml_type(kind)))
    np.testing.assert_allclose(decoded, (steps * levels[codes] - drops).reshape(7, -1), rtol=1e-6, atol=1e-4)
    np.testing.assert_array_equal(type.read_scales(data), fields)


def test_a_mix_takes_it_as_an_option_or_a_key_and_hands_it_to_its_fallbacks():
    spellings = ["Q4_K_M:effort=HIGH", "q4_k:effort=high", {"mix": "q4_k_m:effort=high"}]
    for spelling in spellings:
        assert parse_scheme(spelling).to_dict() == {"mix": "q4_k_m", "effort": "high"}
    assert parse_scheme("q4_k_m:effort=normal").to_dict() == {"mix": "q4_k_m"}
    plain = qbench.quantize(tiny_llama(), "q4_k_m")
    for scheme in (spellings[0], {"mix": "q4_k_m", "effort": "high"}):
        high = qbench.quantize(tiny_llama(), scheme)
        assert [one.format for one in high.entries] == [
            one.format and f"{one.format}:effort=high" for one in plain.entries
        ]
        assert (high.nbytes, len(high.fallbacks)) == (plain.nbytes, len(plain.fallbacks))
    fallen = qbench.quantize(tiny_llama(), {"weights": "q4_k:effort=high"})
    assert {one.format for one in fallen.fallbacks} == {"q5_0:effort=high"}


@pytest.mark.parametrize(
    ("scheme", "words"),
    [
        ("q4_k_m:effort=max", 'unknown effort "max"'),
        ("q4_k_m:group=3", 'unknown option "group"'),
        ({"weights": "q4_k:effort=hihg"}, 'Did you mean "high"'),
        ({"weights": "iq3_s:effort=high"}, "takes no options"),
        ({"weights": "q4_k_m:effort=high"}, "is a mix, not a format"),
        ({"weights": "int4", "effort": "high"}, "this model is packed as int4. Remove effort"),
        ({"weights": "q4_0", "effort": 3}, "^effort: expected"),
    ],
)
def test_a_faulty_effort_is_explained(scheme, words):
    with pytest.raises(qbench.QbenchError, match=words):
        qbench.quantize(tiny_llama(), scheme)

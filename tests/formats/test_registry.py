"""Names, options, fallbacks and plug-ins."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from llama_cpp_reference import GGML_TYPES, LATER_TYPES, libggml
from qbench.testing._format_checks import CHECKS
from qbench_kernels import core
from qbench_kernels.layouts import GGML_BLOCKS
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.formats import all_formats, fitting_format, format_names, get_format, needs_importance
from qbench_quantizers.packed import encode
from qbench_quantizers.planning.mixes import ModelFacts
from synthetic_gguf import llama_quantize_types, write_gguf

MANUAL = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
# The manual's example, so that it is known to work.
PLUG_IN = MANUAL.split("```python\n")[1].split("```")[0]
FAULTY_PLUG_INS = """
class Overflowing(Coarse):
    def decode(self, planes, cols):
        return np.full((len(planes["codes"]), cols), np.inf, np.float32)


INCOMPLETE = object()
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a package whose `qbench.formats` entry points are the given lines."""

    def install_with(*lines):
        (tmp_path / "coarse_format.py").write_text(PLUG_IN + FAULTY_PLUG_INS)
        info = tmp_path / "coarse_format-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: coarse-format\nVersion: 1\n")
        (info / "entry_points.txt").write_text("\n".join(["[qbench.formats]", *lines]))
        monkeypatch.syspath_prepend(tmp_path)

    yield install_with
    sys.modules.pop("coarse_format", None)


@pytest.mark.parametrize(
    ("spec", "name"),
    [
        ("Q4_K", "q4_k"),
        (" int4 : Group = 64 ", "int4:group=64"),
        ("int4:group=32", "int4"),
        ("int4:scale=1x64,symmetric=false", "int4:group=64"),
        ("int8:scale=channel,symmetric=true", "int8"),
        ("int8:scale=32", "int8:group=32"),
        ("INT3:scale=128X64,symmetric=True", "int3:symmetric=true,scale=128x64"),
        ("fp8:scale=128x128", "fp8:scale=block"),
        ("MX4:rounding=CEIL,group=16", "mx4:group=16,rounding=ceil"),
        ("mx4:rounding=even", "mx4"),
        ("mx4:seed=3", "mx4"),
        ("mx4:seed=3,stochastic_casting=True,element=E3M0", "mx4:element=e3m0,stochastic_casting=true,seed=3"),
        ("fp8:scale=block,element=e5m2", "fp8:element=e5m2,scale=block"),
        ("fp8:scale=channel,element=e4m3", "fp8"),
        ("mxfp6:scale=rceil,element=e2m3", "mxfp6:scale=rceil"),
    ],
)
def test_names_are_canonical(spec, name):
    assert get_format(spec).name == name
    assert get_format(spec) == get_format(name)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("q4k", 'unknown format "q4k". Did you mean "q4_k"'),
        ("", "unknown format"),
        ("int4:groups=64", 'unknown option "groups". Did you mean "group"'),
        ("int4:", "Its options are: symmetric, scale, group"),
        ("int4:group", "Give a whole number"),
        ("int4:group=big", 'group is "big". Give a whole number'),
        ("int4:group=33", "positive even number"),
        ("mx4:group=0", "positive even number"),
        ("int4:group=64,group=16", "given twice"),
        ("mx4:rounding=ciel", 'Did you mean "ceil"'),
        ("mx4:rounding=rceil", 'mx4: unknown rounding "rceil"'),
        ("mx4:rounding=stochastic,seed=-1", "the seed is -1. Give a whole number from 0"),
        ("mx4:fallback=f16", "Use one of: int8, pad"),
        ("mxfp4:scale=nearest", "Use one of: floor, ceil, even, rceil"),
        ("mxfp8:element=e2m3", "Use one of: e4m3, e5m2"),
        ("fp8:scale=blocks", 'Did you mean "block"'),
        ("tq1_0:group=32", "tq1_0 takes no options"),
        ("int3:group=0", "above 0"),
        ("int3:group=32,scale=channel", "Keep one"),
        ("int8:scale=0x8", 'int8: unknown scale "0x8". Use tensor, channel'),
        ("int2:symmetric=yes", "Give true or false"),
        ("int9", "unknown format"),
        (None, "None is not a format"),
    ],
)
def test_mistakes_are_explained(spec, message):
    with pytest.raises(QbenchError, match=message):
        get_format(spec)


def test_fallbacks_are_llama_quantizes():
    names = ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "mxfp4"]
    fitted = {cols: [fitting_format(get_format(name), cols).name for name in names] for cols in (768, 576, 33)}
    assert fitted == {
        768: names,
        576: ["q4_0", "q4_0", "q5_0", "q5_1", "q8_0", "mxfp4"],
        33: ["f16", "f16", "f16", "f16", "f16", "int8"],
    }


@pytest.mark.parametrize("name", [name for name in GGML_BLOCKS if get_format(name).block == 256])
def test_fallbacks_of_every_type_of_256_are_what_llama_quantize_chooses(tmp_path, name):
    shapes = {f"blk.0.ffn_{role}.weight": (2, cols) for role, cols in (("down", 256), ("up", 576), ("gate", 33))}
    path = write_gguf(tmp_path / "model.gguf", shapes, ModelFacts("llama", layers=1))
    chosen = llama_quantize_types(path, "q4_k_m", "--tensor-type", f"ffn={name}")
    assert chosen == {tensor: fitting_format(get_format(name), cols).name for tensor, (_, cols) in shapes.items()}


def test_the_formats_that_need_an_importance_are_ggmls():
    for name in GGML_BLOCKS:
        needed = libggml(name in LATER_TYPES).ggml_quantize_requires_imatrix(GGML_TYPES[name]) & 0xFF  # a C bool
        assert needs_importance(get_format(name)) == bool(needed), name


def test_formats_encode_and_decode_without_torch():
    if core.compiled() is None:
        pytest.skip("without the compiled core, the torch references run")
    program = """
import sys, numpy
from qbench_quantizers.formats import registry
for format in map(registry.get_format, registry.BUILT_IN):
    planes = format.encode(numpy.ones((2, 256), "f4"), numpy.ones(256, "f4"))
    error = format.decode(planes, 256) - 1
    # A grid's points are not flat. llama.cpp raises IQ1's scale by an eighth, and NVFP4's nearest to 1/6 is 11/64.
    limit = {"iq1_s": 0.13, "iq1_m": 0.12, "ggml_nvfp4": 0.04}.get(format.name, 0.01)
    assert abs(error.mean()) < 0.1 if format.name.startswith(("iq2", "iq3")) else abs(error).max() < limit
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_plug_in_is_listed_and_takes_options(install):
    install("Coarse = coarse_format:Coarse")
    assert "coarse" in [format.name for format in all_formats()]
    packed = encode(torch.tensor([[4.0, 1.9, -0.9, -3.1]]), "COARSE:levels=2")
    assert packed.decode().tolist() == [[4, 2, 0, -4]]
    assert packed.kernel_path() == "decode + matmul (no kernel)"


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__.removeprefix("check_"))
def test_a_plug_in_without_a_kernel_conforms(install, check):
    install("coarse = coarse_format:Coarse")
    check(get_format("coarse"))


def test_a_plug_in_cannot_replace_a_built_in_format(install):
    install("int8 = coarse_format:Coarse")
    assert get_format("int8").layout.kind == "int8"
    assert format_names().count("int8") == 1


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("absent_module:Format", "failed to load: ModuleNotFoundError"),
        ("coarse_format:INCOMPLETE", "lacks name, summary"),
        ("coarse_format:Overflowing", "would decode to NaN or Inf"),
    ],
)
def test_a_faulty_plug_in_fails_alone(install, target, message):
    install(f"faulty = {target}", "coarse = coarse_format:Coarse")
    with pytest.raises(QbenchError, match=message):
        encode(torch.ones(1, 4), "faulty")
    assert get_format("coarse").name == "coarse"

import sys

import pytest
import torch
from torch import nn

import qbench
from qbench import QbenchError
from qbench_quantizers.planning import methods
from qbench_quantizers.planning.scheme import parse_scheme

PLUG_IN = """
import qbench

class Clipped:
    needs_data = False

    def __init__(self, share=0.5):
        self.share = share

    def encode(self, weight, format, hessian):
        limit = self.share * weight.abs().max()
        return qbench.encode(weight.clamp(-limit, limit), format)

class Peaks:
    def scales(self, weights, inputs):
        return [inputs.peaks]

class Floats:
    def encode(self, weight, format, hessian):
        return weight

class Idle:
    pass
"""


@pytest.fixture
def _installed(tmp_path, monkeypatch):
    (tmp_path / "outside_methods.py").write_text(PLUG_IN)
    info = tmp_path / "outside_methods-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: outside-methods\nVersion: 1\n")
    points = [f"{name.lower()} = outside_methods:{name}" for name in ("Clipped", "Peaks", "Floats", "Idle", "Missing")]
    (info / "entry_points.txt").write_text("\n".join(["[qbench.methods]", *points]))
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("outside_methods", None)
    methods.steps_of.cache_clear()


@pytest.mark.parametrize(
    ("written", "canonical"),
    [
        (" GPTQ ", "gptq"),
        ("gptq:damp=1e-2,actorder=true", "gptq"),
        ("gptq: actorder=False, damp=1e+0", "gptq:damp=1.0,actorder=false"),
        ("SmoothQuant:alpha=.8 + gptq", "smoothquant:alpha=0.8+gptq"),
        (["awq", "hadamard:block=32", "gptq"], "awq+hadamard:block=32+gptq"),
        ("awq+rtn", "awq"),
    ],
)
def test_spellings_of_one_method_are_one_scheme(written, canonical):
    scheme = parse_scheme({"weights": "int4", "method": written})
    assert scheme.method == canonical
    assert parse_scheme(scheme.to_dict()) == scheme


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"method": "gtpq"}, '^method: unknown method "gtpq". Did you mean "gptq"'),
        ({"method": "gptq+"}, 'unknown method ""'),
        ({"method": []}, "^method: expected a name"),
        ({"method": ["gptq", 3]}, "^method: expected a name"),
        ({"method": "gptq:dampp=1"}, 'Did you mean "damp"'),
        ({"method": "gptq:damp=nan"}, "damp is nan. Give a number from 0"),
        ({"method": "smoothquant:alpha=2"}, "alpha is 2.0"),
        ({"method": "awq:fold=yes"}, "auto, only, never"),
        ({"method": "hadamard:block=48"}, "a power of two"),
        ({"method": "rtn:damp=1"}, "takes no options"),
        ({"method": "gptq+awq"}, 'Write "awq\\+gptq"'),
        ({"method": "awq+smoothquant"}, "do the same job"),
        ({"method": "rtn+gptq"}, "do the same job"),
        ({"method": "awq+imatrix"}, "Name it alone"),
        ({"method": "awq+gptq", "weights": "tq2_0"}, "cannot choose codes for tq2_0.* remove method"),
        ({"method": "omniquant+yaqa"}, "both choose each group's range"),
        ({"method": "yaqa:tokens=-1"}, "yaqa: tokens is -1"),
        ({"method": "awq", "weights": "iq2_xs"}, "needs an importance matrix"),
    ],
)
def test_a_faulty_method_is_explained(keys, words):
    with pytest.raises(QbenchError, match=words):
        parse_scheme({"weights": "int4"} | keys)


def test_hadamard_takes_no_data_and_the_others_need_it():
    with pytest.raises(QbenchError, match='"hadamard" needs none'):
        qbench.quantize(nn.Linear(32, 8), {"weights": "int4", "method": "hadamard"}, calibration=[torch.ones(32)])
    with pytest.raises(QbenchError, match="needs data"):
        qbench.quantize(nn.Linear(32, 8), {"weights": "int4", "method": "hadamard+gptq"})


def test_a_format_that_gptq_does_not_serve_is_rounded_to_nearest_with_a_notice():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 8))
    scheme = {"weights": "int4", "method": "gptq", "rules": [{"match": "1", "weights": "ggml_mxfp4"}]}
    expected = qbench.encode(model[1].weight, "ggml_mxfp4").to_bytes()
    with pytest.warns(UserWarning, match="cannot choose codes for ggml_mxfp4, so 1 weights, such as 1.weight, are"):
        qbench.quantize(model, scheme, calibration=[torch.randn(64, 32)])
    assert model[1].weight_packed.tensor().to_bytes() == expected


@pytest.mark.usefixtures("_installed")
def test_installed_methods_take_options_and_combine_with_ours():
    layer, x = nn.Linear(32, 8), torch.randn(64, 32)
    peaks = x.abs().amax(0)
    scaled = layer.weight.detach() * (peaks / peaks.median())
    limit = 0.75 * scaled.abs().max()
    qbench.quantize(layer, {"weights": "f16", "method": "peaks+clipped:share=0.75"}, calibration=[x])
    torch.testing.assert_close(layer.weight_packed.tensor().decode(), scaled.clamp(-limit, limit), atol=1e-3, rtol=0)
    assert not parse_scheme({"weights": "int4", "method": "hadamard+clipped"}).needs_calibration
    assert parse_scheme({"weights": "int4", "method": "Peaks+gptq"}).method == "peaks+gptq"


@pytest.mark.usefixtures("_installed")
@pytest.mark.parametrize(
    ("method", "words"),
    [("missing", "failed to load"), ("idle", "either `scales` or `encode`"), ("floats", "packed as int4")],
)
def test_a_broken_plug_in_is_named(method, words):
    with pytest.raises(QbenchError, match=f'"{method}".*{words}'):
        qbench.quantize(nn.Linear(32, 8), {"weights": "int4", "method": method}, calibration=[torch.ones(2, 32)])

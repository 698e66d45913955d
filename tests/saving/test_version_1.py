"""Folders in format version 1 must load for ever.

version_1/ was written once, by running this file with tests/support on the path. Do not write it again: a failure here
means that users' folders break. A new format version gets a folder of its own.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

import qbench
from qbench_quantizers.formats import get_format, needs_importance, registry
from saved_models import NET_IDS, meta_net, net
from tiny_models import tiny_model

FOLDER = Path(__file__).with_name("version_1")
OPTIONS = ["int4:symmetric=true,scale=channel", "int3:scale=tensor", "fp8:scale=block", "fp8:scale=tensor"]
NET_SCHEME = {
    "weights": "int4",
    "head": "int8",
    "activations": "int8:static",
    "rules": [{"match": "mix", "weights": "fp8"}, {"match": "norm", "output": "fp8:static"}],
}
MIXTRAL_SCHEME = {"weights": "int4", "method": "hadamard", "kv_cache": "int8:static", "matmuls": "int8:static"}


def row_layers(count):
    return nn.ModuleList(nn.Linear(256, 1, bias=False) for _ in range(count))


def digests(layers):
    return [hashlib.sha256(layer.weight.clone().numpy().tobytes()).hexdigest()[:16] for layer in layers]


@pytest.fixture(scope="module")
def expected():
    return json.loads((FOLDER / "expected.json").read_text())


def assert_near(output, wanted):
    """Another processor may round an activation to the next code."""
    wanted = torch.tensor(wanted)
    assert (output.flatten() - wanted).norm() < 0.01 * wanted.norm()


def test_every_format_decodes_to_the_same_bits(expected):
    layers = qbench.load(FOLDER / "formats", row_layers(len(expected["formats"])))
    assert {
        layer.weight_packed.format.name: one for layer, one in zip(layers, digests(layers), strict=True)
    } == expected["formats"]


def test_a_module_of_ones_own(expected):
    assert_near(qbench.load(FOLDER / "net", meta_net())(NET_IDS), expected["net"])


def test_a_transformers_model(expected):
    assert_near(qbench.load(FOLDER / "mixtral")(NET_IDS).logits, expected["mixtral"])


def test_calibration_alone(expected):
    model = qbench.load(FOLDER / "net", meta_net())
    with qbench.estimate_ranges(model):
        model(NET_IDS[:1, :1])
    assert_near(qbench.load(FOLDER / "ranges", model)(NET_IDS), expected["net"])


def test_another_program_can_read_it_as_the_docs_say():
    manifest = json.loads((FOLDER / "formats" / "qbench.json").read_text())
    checksum = manifest.pop("checksum")
    assert hashlib.sha256(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode()).hexdigest() == checksum
    (name,) = manifest["weights"]
    tensors = load_file(FOLDER / "formats" / name)
    key = next(one["names"][0] for one in manifest["packed"] if one["format"] == "int8")
    weight = tensors[f"{key}/data"].view(np.int8) * tensors[f"{key}/scales"].view("<f4")
    layers = qbench.load(FOLDER / "formats", row_layers(len(manifest["packed"])))
    assert np.array_equal(weight, layers.get_parameter(key).clone().numpy())


def test_the_ranges_of_a_users_matmul_keep_their_keys(tmp_path):
    class Gram(nn.Module):
        def forward(self, x):
            y = x @ x.mT
            return y + 1

    model = nn.Sequential(nn.Linear(32, 32), Gram())
    qbench.quantize(model, {"weights": "int8", "matmuls": "int8:static"}, calibration=[torch.ones(2, 32)])
    qbench.save(model, tmp_path, only="calibration")
    assert load_file(next(tmp_path.glob("*.safetensors"))).keys() == {
        f"/quantizers/1:matmuls:1c24_{side}.{end}" for side in ("left", "right") for end in ("low", "high")
    }


@torch.no_grad()
def write_fixtures():
    torch.manual_seed(0)
    names = [get_format(name).name for name in (*registry.BUILT_IN, *OPTIONS)]
    layers = row_layers(len(names))
    for layer, name in zip(layers, names, strict=True):
        steered = needs_importance(get_format(name))
        scheme = {"weights": name, "method": "imatrix" if steered else "rtn"}
        qbench.quantize(layer, scheme, calibration=[torch.randn(4, 256)] if steered else None)
    qbench.save(layers, FOLDER / "formats")

    own = net()
    qbench.quantize(own, NET_SCHEME, calibration=[NET_IDS])
    qbench.save(own, FOLDER / "net")
    qbench.save(own, FOLDER / "ranges", only="calibration")

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_local_experts": 2}
    mixtral = tiny_model("mixtral", vocab_size=12, initializer_range=0.2, **sizes)
    qbench.quantize(mixtral, MIXTRAL_SCHEME, calibration=[NET_IDS])
    qbench.save(mixtral, FOLDER / "mixtral")

    outputs = {"net": own(NET_IDS), "mixtral": mixtral(NET_IDS).logits}
    expected = {name: [round(value, 5) for value in output.flatten().tolist()] for name, output in outputs.items()}
    expected["formats"] = dict(zip(names, digests(layers), strict=True))
    (FOLDER / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write_fixtures()

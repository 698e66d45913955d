"""A plug-in format in one file declares its own grid and exports."""

import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import torch
from torch import nn

import one_file_formats
import qbench
from exported import distance, loaded, logits, quantized
from qbench import QbenchError
from qbench_quantizers.export.api import export_model
from qbench_quantizers.onnx.quantizing.codes import opset_for


@pytest.fixture(autouse=True)
def _installed(tmp_path, monkeypatch):
    (info := tmp_path / "site" / "one_file_formats-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: one-file-formats\nVersion: 1\n")
    points = [f"{name} = one_file_formats:{name}" for name in ("Bytewise", "Unexported", "Doubled", "Clipped")]
    (info / "entry_points.txt").write_text("\n".join(["[qbench.formats]", *points]))
    monkeypatch.syspath_prepend(info.parent)


def layer_and_inputs():
    torch.manual_seed(0)
    return nn.Linear(64, 32, bias=False), torch.randn(512, 8) @ torch.randn(8, 64) + 0.1 * torch.randn(512, 64)


@pytest.mark.parametrize(("name", "nearest"), [("bytewise", "bytewise"), ("clipped", "int8")])
def test_gptq_halves_the_error_of_rounding_to_nearest(name, nearest):
    layer, x = layer_and_inputs()
    expected, rounded = layer(x).detach(), x @ qbench.encode(layer.weight, nearest).decode().T
    qbench.quantize(layer, {"weights": name, "method": "gptq"}, calibration=[x])
    assert layer.weight_packed.format.name == name
    assert distance(layer(x), expected) < distance(rounded, expected) / 2


def test_training_learns_its_scales_and_freezes_to_the_same_values():
    layer, x = layer_and_inputs()
    qbench.simulate(layer, "bytewise")
    layer(x).square().mean().backward()
    assert layer.weight_packed.log_scale.grad.any()
    torch.optim.SGD(layer.parameters(), 0.01).step()
    trained = layer.weight_packed.values().detach()
    qbench.freeze(layer)
    assert torch.equal(layer.weight_packed.decode(), trained)


@pytest.mark.parametrize("name", ["bytewise", "clipped"])
def test_transformers_loads_its_compressed_tensors_export(tmp_path, name):
    model = quantized(name)
    export_model(model, tmp_path / "out", "compressed-tensors", tokenizer=False)
    assert distance(logits(loaded(tmp_path / "out")), logits(model)) < 1e-5


def test_its_gguf_export_holds_its_values(tmp_path):
    model = quantized("bytewise")
    export_model(model, tmp_path / "model.gguf", "gguf", tokenizer=False)
    [tensor] = [one for one in gguf.GGUFReader(tmp_path / "model.gguf").tensors if one.name == "blk.0.ffn_up.weight"]
    assert tensor.tensor_type.name == "Q4_0"
    values = torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type))
    assert torch.equal(values, model.model.layers[0].mlp.up_proj.weight_packed.decode())


def test_onnx_takes_a_format_that_names_one_with_its_layout():
    assert opset_for("clipped") == 13
    with pytest.raises(QbenchError, match="no DequantizeLinear for bytewise"):
        opset_for("bytewise")


@pytest.mark.parametrize("target", ["gguf", "compressed-tensors"])
@pytest.mark.parametrize(("name", "words"), [("unexported", "cannot express"), ("doubled", "do not carry over")])
def test_an_undeclared_or_wrongly_declared_export_is_refused(tmp_path, name, words, target):
    with pytest.raises(QbenchError, match=words):
        export_model(quantized(name), tmp_path / "out.gguf", target, tokenizer=False)
    assert not (tmp_path / "out.gguf").exists()


def test_a_scheme_with_its_grid_is_checked_without_torch(tmp_path):
    code = (
        f"import sys; sys.path += {[str(tmp_path / 'site'), str(Path(one_file_formats.__file__).parent)]};"
        "from qbench_quantizers.planning.scheme import parse_scheme;"
        "parse_scheme({'weights': 'bytewise', 'method': 'gptq'}); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)

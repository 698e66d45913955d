"""Files that hold Q1_0, Q2_0, NVFP4 or F8_E4M3. The gguf package does not know them all, so it reads none here."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import qbench
from exported import IDS, distance, logits, quantized
from gguf_models import WIDE, converted, uneven_model
from gguf_references import edited
from llama_cpp_reference import ggml_quantize
from llama_cpp_runner import llama_logits
from qbench import QbenchError
from qbench_quantizers.export.api import export_model
from qbench_quantizers.gguf.container.header import open_model
from qbench_quantizers.gguf.container.tensors import TensorInfo
from qbench_quantizers.gguf.quantizing.quantize import quantize_file
from qbench_quantizers.planning.mixes import ModelFacts
from synthetic_gguf import assert_same_file, llama_quantize, transformer_shapes, write_gguf

UP = "blk.0.ffn_up.weight"
# In a process of its own, as b9222's library may be loaded in this one.
LATER_QUANTIZE = """
import ctypes, sys, llama_cpp
options = llama_cpp.llama_model_quantize_default_params()
options.ftype, options.nthread, options.allow_requantize = int(sys.argv[3]), 1, True
sys.exit(llama_cpp.llama_model_quantize(sys.argv[1].encode(), sys.argv[2].encode(), ctypes.byref(options)))
"""


def later_quantize(source, out, number):
    pytest.importorskip("llama_cpp")
    subprocess.run([sys.executable, "-c", LATER_QUANTIZE, source, out, str(number)], check=True, capture_output=True)
    return out


def synthetic(folder, **options):
    facts = ModelFacts("llama", 2, 8, 2)
    return write_gguf(folder / "in.gguf", transformer_shapes(facts, **options), facts, dtype="f16")


@pytest.mark.parametrize("tied", [True, False])
def test_q1_0_is_llama_quantizes_file(tmp_path, tied):
    source = synthetic(tmp_path, tied=tied)
    llama_quantize(source, tmp_path / "theirs.gguf", "Q1_0", 1)
    quantize_file(source, tmp_path / "ours.gguf", "q1_0")
    assert_same_file(tmp_path / "ours.gguf", tmp_path / "theirs.gguf")


def test_a_width_that_q1_0_does_not_fit_falls_back_where_llama_quantize_stops(tmp_path):
    source = synthetic(tmp_path, width=576)
    with pytest.raises(RuntimeError, match="no tensor type fallback"):
        llama_quantize(source, tmp_path / "theirs.gguf", "Q1_0", 1)
    quantize_file(source, tmp_path / "ours.gguf", "q1_0")
    assert open_model(tmp_path / "ours.gguf").tensors[UP].type == "q4_0"


@pytest.mark.parametrize("options", [{}, {"tied": True}, {"width": 96}])
def test_q2_0_has_the_types_and_blocks_of_a_later_llama_quantize(tmp_path, options):
    source = synthetic(tmp_path, **options)
    quantize_file(source, tmp_path / "ours.gguf", "q2_0")
    ours, theirs = open_model(tmp_path / "ours.gguf"), open_model(later_quantize(source, tmp_path / "theirs.gguf", 41))
    assert ours.metadata["general.file_type"] == theirs.metadata["general.file_type"]
    assert [one.type for one in ours.tensors.values()] == [one.type for one in theirs.tensors.values()]
    # That build fuses multiplies and adds, which moves the other types' codes.
    names = [name for name, one in ours.tensors.items() if one.type == "q2_0"]
    assert names
    assert all(np.array_equal(ours.tensors[name].read(), theirs.tensors[name].read()) for name in names)


@pytest.mark.parametrize(("word", "type"), [("NVFP4", "ggml_nvfp4"), ("f8_e4m3", "f8_e4m3"), ("q2_0", "q2_0")])
def test_tensor_type_writes_ggmls_blocks(tmp_path, cli, word, type):
    source = synthetic(tmp_path)
    assert cli("gguf", "quantize", "--tensor-type", f"ffn_up={word}", source, tmp_path / "out.gguf", "Q8_0").code == 0
    stored, weight = open_model(tmp_path / "out.gguf").tensors[UP], open_model(source).tensors[UP].read()
    assert (stored.type, stored.read().tobytes()) == (type, ggml_quantize(type, weight.view(np.float16)).tobytes())


@pytest.mark.parametrize("type", ["iq1_s", "iq1_m", "q1_0", "q2_0", "ggml_nvfp4", "f8_e4m3"])
def test_an_export_loads_back_and_means_the_same_to_llama_cpp(tmp_path, type):
    method = "gptq" if type.startswith("iq1") else "rtn"
    model, file = quantized({"weights": type, "method": method}, **WIDE), tmp_path / "model.gguf"
    export_model(model, file, "gguf", tokenizer=False)
    loaded = uneven_model(**WIDE)
    qbench.quantize(loaded, {"file": str(file)})
    assert torch.equal(logits(loaded), logits(model))
    decoded = later_quantize(file, tmp_path / "floats.gguf", 0)
    assert distance(llama_logits(decoded, IDS[0].tolist()), logits(model)) < 1e-4


def test_nvfp4_under_a_scale_for_each_matrix_loads_back_as_it_was(tmp_path):
    model, loaded = quantized("nvfp4", **WIDE), uneven_model(**WIDE)
    export_model(model, tmp_path / "model.gguf", "gguf", tokenizer=False)
    qbench.quantize(loaded, {"file": str(tmp_path / "model.gguf")})
    assert torch.equal(logits(loaded), logits(model))


def with_scaled_fp8(folder, model):
    packed = qbench.encode(model.model.layers[0].mlp.up_proj.weight, "fp8:scale=tensor")
    tensors = {UP: (TensorInfo(UP, tuple(packed.shape), "f8_e4m3"), packed.planes["data"].numpy())}
    for ending, value in (
        ("scale", packed.planes["scales"].numpy().view(np.float32)),
        ("input_scale", np.float32([9])),
    ):
        name = UP.replace("weight", ending)
        tensors[name] = TensorInfo(name, (1,), "f32"), value.ravel()
    return edited(converted(folder, model), "scaled.gguf", tensors=tensors), packed


def test_f8_e4m3_under_a_scale_loads_as_fp8(tmp_path):
    model = uneven_model(**WIDE)
    file, packed = with_scaled_fp8(tmp_path, model)
    qbench.quantize(model, {"file": str(file)})
    torch.testing.assert_close(model.model.layers[0].mlp.up_proj(torch.eye(packed.shape[1])), packed.decode().T)


def test_a_scale_that_llama_cpp_may_ignore_is_refused(tmp_path):
    model = uneven_model("qwen2", **WIDE)
    with pytest.raises(QbenchError, match=r"cannot apply blk\.0\.ffn_up\.scale"):
        qbench.quantize(model, {"file": str(with_scaled_fp8(tmp_path, model)[0])})

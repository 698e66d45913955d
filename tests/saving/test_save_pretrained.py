"""No call of `save_pretrained` replaces a float checkpoint with one that would load with random layers."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from huggingface_hub import PyTorchModelHubMixin
from torch import nn
from transformers import AutoModelForCausalLM

import qbench
from qbench import QbenchError
from tiny_models import tiny_llama, token_ids


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_refused(save, folder):
    before = files(folder)
    with pytest.raises(QbenchError, match="save_pretrained"):
        save(folder)
    assert files(folder) == before


def load_into(model, folder):
    qbench.quantize(body := tiny_llama().model, "int8")
    qbench.save(body, folder)
    qbench.load(folder, model.model)


CHANGES = {
    "body": lambda model, _: qbench.quantize(model.model, "int8"),
    "one layer": lambda model, _: qbench.quantize(model.model.layers[1].mlp.up_proj, "int4"),
    "activations": lambda model, _: qbench.quantize(model.model.layers[0], {"activations": "int8"}),
    "attached": lambda model, _: qbench.attach(model.model.norm, output="int8:static"),
    "simulated": lambda model, _: qbench.simulate(model.model, "int4"),
    "torchao": lambda model, _: qbench.quantize(model.model, {"torchao": "Int8WeightOnlyConfig()"}),
    "loaded": load_into,
}


@pytest.fixture
def checkpoint(tmp_path):
    """In shards, which `save_pretrained` deletes before it writes."""
    tiny_llama().save_pretrained(tmp_path / "float", max_shard_size="100KB")
    return tmp_path / "float"


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_with_a_quantized_part_is_refused(checkpoint, tmp_path, change):
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    CHANGES[change](model, tmp_path / "saved")
    assert_refused(model.save_pretrained, checkpoint)
    assert_refused(copy.deepcopy(model).save_pretrained, checkpoint)
    assert_refused(lambda folder: type(model).save_pretrained(model, folder, state_dict=model.state_dict()), checkpoint)


def test_float_models_still_save_and_so_does_one_whose_part_was_put_back(tmp_path):
    model = tiny_llama()
    original = copy.deepcopy(model.model.layers[0])
    qbench.quantize(model.model.layers[0], "int8")
    model.model.layers[0] = original
    model.save_pretrained(tmp_path)
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path)(token_ids()).logits, model(token_ids()).logits)


def test_a_module_with_the_hubs_mixin_is_refused(tmp_path):
    class Net(nn.Module, PyTorchModelHubMixin):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 8)

    (net := Net()).save_pretrained(tmp_path)
    qbench.quantize(net.layer, "int8")
    assert_refused(net.save_pretrained, tmp_path)


def test_float_adapters_are_saved_and_packed_ones_are_refused(tmp_path):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(tiny_llama(), LoraConfig(target_modules=["q_proj"]))
    layer = model.base_model.model.model.layers[0]
    qbench.quantize(layer.mlp, "int8")
    model.save_pretrained(tmp_path)
    assert "adapter_model.safetensors" in files(tmp_path)
    qbench.quantize(layer.self_attn, "int8")
    assert_refused(model.save_pretrained, tmp_path)


@pytest.mark.slow
def test_a_model_that_is_unpickled_in_a_new_process_is_refused(checkpoint):
    qbench.quantize((model := tiny_llama()).model, "int8")
    before, code = files(checkpoint), "import pickle, sys; pickle.load(sys.stdin.buffer).save_pretrained(sys.argv[1])"
    done = subprocess.run([sys.executable, "-c", code, checkpoint], input=pickle.dumps(model), capture_output=True)
    assert (b"QbenchError: save_pretrained" in done.stderr, files(checkpoint)) == (True, before)

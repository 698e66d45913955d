"""The private names of transformers, compressed-tensors and `re` that the quantizers use, and their one patch."""

import importlib
import inspect

import pytest
import torch
import transformers
from torch import nn

from qbench_quantizers.compat import model_building, save_pretrained
from qbench_quantizers.compat.re_parser import expanded_size
from qbench_quantizers.compat.tensor_subclasses import end_offloading
from tiny_models import tiny_model, token_ids


def test_a_settled_rwkv_changes_no_weight_on_its_first_forward():
    config = transformers.RwkvConfig(vocab_size=96, hidden_size=8, num_hidden_layers=2, rescale_every=1)
    model = transformers.RwkvModel(config).eval()
    model_building.settle_weights(model)
    assert model.layers_are_rescaled
    before = [one.clone() for one in model.parameters()]
    model(token_ids())
    assert all(map(torch.equal, before, model.parameters()))


def test_experts_name_their_implementation_and_apply_their_gate():
    model = tiny_model("qwen3_moe", experts_implementation="eager")
    experts, x = model.model.layers[0].mlp.experts, torch.randn(3, 8)
    assert model_building.experts_implementation(experts.config) == "eager"
    gated = model_building.experts_activation(experts, x, gated=True)
    torch.testing.assert_close(gated, nn.functional.silu(x[:, :4]) * x[:, 4:])
    assert model_building.post_expert_norm(experts, x, torch.zeros(3)) is x


def test_the_experts_registry_still_has_a_norm_after_the_experts():
    source = inspect.getsource(importlib.import_module("transformers.integrations.moe"))
    assert "has_post_expert_norm" in source
    assert "._apply_post_expert_norm(" in source


@pytest.mark.parametrize("module", [name for name in save_pretrained._SAVERS if not name.startswith("diffusers")])
def test_each_guarded_class_is_where_it_is_looked_for(module):
    assert callable(getattr(importlib.import_module(module), save_pretrained._SAVERS[module]).save_pretrained)


def test_offloading_is_ended():
    offload = pytest.importorskip("compressed_tensors.offload.module")
    offload.offload_module(layer := nn.Linear(2, 2), torch.device("cpu"), torch.device("cpu"))
    assert "forward" in vars(layer)
    end_offloading(layer)
    assert "forward" not in vars(layer)
    assert type(layer._parameters) is dict


@pytest.mark.parametrize("repeat", ["{100}", "{100,}?", "{100}+"])
def test_nested_repeats_multiply_an_expressions_size(repeat):
    assert 100 < expanded_size(f"a{repeat}") < 1_000
    assert expanded_size(f"(a{repeat}){repeat}") > 10_000

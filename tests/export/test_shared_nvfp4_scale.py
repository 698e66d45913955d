"""The projections that vLLM joins share NVFP4's global scale in the model that is measured."""

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

import qbench
from exported import quantized
from gguf_models import uneven_model
from qbench_quantizers.packed import encode


def decoded(layer):
    return layer.weight_packed.decode(torch.float32)


def torchao_values(weight):
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    scale = per_tensor_amax_to_scale(weight.abs().max())
    return NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=scale).dequantize(torch.float32)


@pytest.mark.parametrize(
    "names",
    [
        ("q_proj", "k_proj", "v_proj"),
        ("gate_proj", "up_proj"),
        ("w1", "w3"),
        ("query", "key", "value"),
        ("q_a_proj", "kv_a_proj_with_mqa"),
        ("in_proj_qkv", "in_proj_z"),
    ],
)
def test_a_set_has_torchaos_values_for_the_joined_matrix(names):
    pytest.importorskip("torchao")
    torch.manual_seed(0)
    block = nn.ModuleDict({name: nn.Linear(32, 16 * size) for size, name in enumerate((*names, "o_proj"), 1)})
    for gain, layer in enumerate(block.values(), 1):
        layer.weight.data *= 1.7**gain
    joined, alone = torch.cat([block[name].weight.detach() for name in names]), block.o_proj.weight.detach()
    qbench.quantize(block, "nvfp4")
    torch.testing.assert_close(torch.cat([decoded(block[name]) for name in names]), torchao_values(joined))
    torch.testing.assert_close(decoded(block.o_proj), torchao_values(alone))


def test_a_projection_in_another_format_has_no_say():
    attention = uneven_model().model.layers[0].self_attn
    attention.v_proj.weight.data *= 100
    joined = torch.cat([attention.q_proj.weight, attention.k_proj.weight]).detach()
    qbench.quantize(attention, {"weights": "nvfp4", "rules": [{"match": "v_proj", "weights": "int8"}]})
    assert torch.equal(
        torch.cat([decoded(attention.q_proj), decoded(attention.k_proj)]), encode(joined, "nvfp4").decode()
    )


def test_each_expert_has_one_scale_for_its_gate_and_up():
    stack = uneven_model("mixtral").model.layers[0].mlp.experts.gate_up_proj.detach()
    packed = quantized("nvfp4", "mixtral").model.layers[0].mlp.experts.gate_up_proj_packed.tensor()
    scales = packed.planes["tensor_scale"].view(torch.float32).flatten()
    torch.testing.assert_close(scales, stack.abs().amax((1, 2)) / (448 * 6))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_quantizing_while_loading_gives_the_same_bytes(tmp_path, dtype):
    uneven_model().to(dtype).save_pretrained(tmp_path, max_shard_size="20KB")
    whole = AutoModelForCausalLM.from_pretrained(tmp_path)
    qbench.quantize(whole, "nvfp4")
    streamed = qbench.load(tmp_path, scheme="nvfp4").state_dict()
    assert all(torch.equal(streamed[name], one) for name, one in whole.state_dict().items())
    assert torch.equal(
        *(streamed[f"model.layers.1.mlp.{one}_proj.weight_packed.nvfp4_tensor_scale"] for one in ("gate", "up"))
    )

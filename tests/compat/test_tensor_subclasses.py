"""What we read from torch's tensor subclasses, and from torchao's, must still be there."""

import pytest
import torch
from torch import nn

from qbench_quantizers.compat import tensor_subclasses as compat

quantization = pytest.importorskip("torchao.quantization")


def quantized(config):
    torch.manual_seed(0)
    floats = (layer := nn.Linear(64, 8, bias=False)).weight.detach().clone()
    quantization.quantize_(layer, config(set_inductor_config=False))
    return layer, floats


def test_a_subclass_shows_its_codes_its_scales_and_its_values():
    layer, floats = quantized(quantization.Int8WeightOnlyConfig)
    assert (compat.is_wrapper(layer.weight), compat.is_wrapper(floats)) == (True, False)
    assert 8 * 64 < compat.stored_bytes([layer.weight, layer.weight]) <= 8 * 64 + 8 * 12
    assert torch.allclose(compat.dequantized(layer.weight, (8, 64)), floats, atol=floats.abs().max() / 127)


def test_a_subclass_is_rebuilt_from_its_parts_in_inference_mode():
    layer, _ = quantized(quantization.Int8WeightOnlyConfig)
    before = compat.dequantized(layer.weight, (8, 64))
    compat.allow_views(layer)
    assert layer.weight.is_inference()
    assert torch.equal(compat.dequantized(layer.weight, (8, 64)), before)


def test_quantized_inputs_and_the_matmul_that_runs_are_found():
    plain, _ = quantized(quantization.Int8WeightOnlyConfig)
    dynamic, _ = quantized(quantization.Int8DynamicActivationInt8WeightConfig)
    assert [compat.activations_of(one.weight) for one in (plain, dynamic)] == [None, "int8 per token"]
    assert compat.matmul_of(plain.weight) == "mm, decoding at each call"

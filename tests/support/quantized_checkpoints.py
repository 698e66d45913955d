"""Checkpoints that compressed-tensors has quantized, rounding to nearest."""

import copy

import torch


def save_compressed(model, folder, preset="W8A8", targets=("Linear",), ignore=("lm_head",), **weights):
    """Returns each quantized weight's values, by the library's own fake quantization."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    model, scheme, values = copy.deepcopy(model), preset_name_to_scheme(preset, list(targets)), {}
    scheme.weights = scheme.weights.model_copy(update=weights)
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=list(ignore)))
    with torch.no_grad():
        for name, layer in model.named_modules():
            if hasattr(layer, "weight_scale"):
                groups = layer.weight.view(len(layer.weight), -1, scheme.weights.group_size or layer.weight.shape[1])
                scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
                layer.weight_scale.copy_(scale)
                if hasattr(layer, "weight_zero_point"):
                    layer.weight_zero_point.copy_(zero)
                values[f"{name}.weight"] = fake_quantize(layer.weight, scale, zero, scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return values

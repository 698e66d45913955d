"""Quantized checkpoints for tests: those that compressed-tensors writes, and layouts written from their definitions."""

import copy
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def library_model(
    model,
    preset="W8A8",
    targets=("Linear",),
    ignore=("lm_head",),
    kv_cache=None,
    inputs=None,
    outputs=None,
    attention=None,
    **weights,
):
    """A copy that compressed-tensors rounds as it runs, to nearest. Static ranges are set, each to its own value."""
    from compressed_tensors.quantization import (
        QuantizationArgs,
        QuantizationConfig,
        apply_quantization_config,
        preset_name_to_scheme,
    )
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, scheme = copy.deepcopy(model), preset_name_to_scheme(preset, list(targets))
    arguments = scheme.weights = scheme.weights.model_copy(update=weights)
    if inputs:
        scheme.input_activations = scheme.input_activations.model_copy(update=inputs)
    scheme.output_activations = outputs and QuantizationArgs(**outputs)
    groups = {"group_1": {"targets": ["LlamaAttention"], "input_activations": attention}} if attention else {}
    config = QuantizationConfig(
        config_groups={"group_0": scheme, **groups}, ignore=list(ignore), kv_cache_scheme=kv_cache
    )
    apply_quantization_config(model, config)
    for index, layer in enumerate(model.requires_grad_(False).modules()):
        found, reach = {}, torch.tensor([20.0 + index])
        if hasattr(layer, "weight_scale"):
            (rows, cols), whole = layer.weight.shape, None
            usual = rows if arguments.strategy == "tensor" else 1, arguments.group_size or cols
            height, width = arguments.block_structure or usual
            tiles = layer.weight.view(rows // height, height, cols // width, width)
            if hasattr(layer, "weight_global_scale"):
                whole = found["weight_global_scale"] = generate_gparam(layer.weight.min(), layer.weight.max())
            parts = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), arguments, whole)
            found |= dict(zip(("weight_scale", "weight_zero_point"), parts, strict=True))
            found["input_global_scale"] = generate_gparam(-reach, reach)
        if hasattr(layer, "input_scale"):
            parts = calculate_qparams(-reach, 2 * reach, scheme.input_activations)
            found |= dict(zip(("input_scale", "input_zero_point"), parts, strict=True))
        found |= {"k_scale": reach / 300, "v_scale": reach / 700, "q_scale": reach / 500, "output_scale": reach / 200}
        for name, value in found.items():
            if (held := getattr(layer, name, None)) is not None:
                if value.numel() < held.numel():  # one for each head
                    value = value * torch.arange(1, held.numel() + 1)
                held.copy_(value.reshape(held.shape))
    return model


def save_compressed(model, folder, *arguments, compress=True, **options):
    """Saves `library_model`. Returns each quantized weight's values, by the library's own fake quantization."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    model = library_model(model, *arguments, **options)
    values = {
        f"{name}.weight": forward_quantize(layer, layer.weight, "weight", layer.quantization_scheme.weights)
        for name, layer in model.named_modules()
        if hasattr(layer, "weight_scale")
    }
    compressor = ModelCompressor.from_pretrained_model(model, None if compress else "dense")
    if compress:
        compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return values


def edit_tensors(folder, change):
    tensors = load_file(path := Path(folder, "model.safetensors"))
    change(tensors := {name: one.clone() for name, one in tensors.items()})
    save_file({name: one.contiguous() for name, one in tensors.items()}, path, {"format": "pt"})


def edit_settings(folder, **settings):
    config = json.loads((path := Path(folder, "config.json")).read_text())
    path.write_text(json.dumps(config | {"quantization_config": config.get("quantization_config", {}) | settings}))


def _rewrite(model, folder, chosen, encode, settings):
    """Saves the model with `encode(name, weight)` in place of the chosen tensors, and its decoded twin beside it."""
    twin = Path(f"{folder}-twin")
    for place in (folder, twin):
        model.save_pretrained(place)
    floats, coded, values = load_file(twin / "model.safetensors"), {}, {}
    for name in filter(chosen, floats):
        own, values[name] = encode(name, floats[name].float())
        coded |= own

    def replace(tensors):
        for name in values:
            del tensors[name]
        tensors |= coded

    edit_tensors(folder, replace)
    edit_tensors(twin, lambda tensors: tensors.update(values))
    edit_settings(folder, **settings)
    return twin


def _is_projection(name):
    return name.endswith(tuple(f"{end}.weight" for end in ("_proj", "w1", "w2", "w3", "c_attn", "c_fc")))


def save_fp8(model, folder, tile=(128, 128), scale="weight_scale_inv", input_scale=None, **settings):
    """`tile` shares a scale, and None in it is a whole axis. Returns the folder of the decoded twin."""

    def encode(name, weight):
        height, width = (side or size for side, size in zip(tile, weight.shape, strict=True))
        scales = torch.tensor(
            [[one.abs().max() / 448 for one in band.split(width, 1)] for band in weight.split(height)]
        )
        wide = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(weight), : weight.shape[1]]
        codes, module = (weight / wide).clamp(-448, 448).to(torch.float8_e4m3fn), name.removesuffix("weight")
        found = {name: codes, module + scale: scales if any(tile) else scales.view(())}
        return found | ({module + input_scale: weight.abs().max()} if input_scale else {}), codes.float() * wide

    usual = {"quant_method": "fp8", "activation_scheme": "static" if input_scale else "dynamic"}
    return _rewrite(
        model, folder, _is_projection, encode, usual | {"weight_block_size": tile if all(tile) else None} | settings
    )


def save_mxfp4(model, folder):
    """As gpt-oss is released. Returns the folder of the decoded twin."""

    def encode(name, weight):
        blocks = weight.mT.unflatten(-1, (-1, 32))
        powers = blocks.abs().amax(-1, keepdim=True).log2().floor() - 2
        codes = ((blocks / 2**powers)[..., None] - E2M1).abs().argmin(-1)
        found = {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": powers[..., 0] + 127}
        return {key: one.byte() for key, one in found.items()}, (E2M1[codes] * 2**powers).flatten(-2).mT

    return _rewrite(model, folder, lambda name: name.endswith("_proj"), encode, {"quant_method": "mxfp4"})


def words(rows, bits):
    """Each row of whole numbers as one long number, the first lowest, cut into 32-bit words."""
    longs = [sum(code << bits * place for place, code in enumerate(row)) for row in rows.long().tolist()]
    data = b"".join(one.to_bytes(rows.shape[1] * bits // 8, "little") for one in longs)
    return torch.frombuffer(bytearray(data), dtype=torch.int32).view(len(rows), -1)


def save_gptq(model, folder, bits=4, group=32, act_order=False, version="gptq", lowest_zero=1):
    """Random codes, scales and zero points, so that each code is used. Returns the folder of the decoded twin."""

    def encode(name, weight):
        is_conv = ".c_" in name
        (rows, cols), module = weight.shape[:: -1 if is_conv else 1], name.removesuffix("weight")
        groups = torch.arange(cols) // (cols if group == -1 else group)
        # An expert's gate and up projections have one input, and so one order.
        same_input = torch.Generator().manual_seed(sum(map(int, filter(str.isdigit, name.rsplit(".", 2)[0]))))
        groups = groups[torch.randperm(cols, generator=same_input)] if act_order else groups
        shape, top = (int(groups.max()) + 1, rows), 1 << bits
        codes = torch.randint(top, (rows, cols), generator=draws)
        zeros = torch.randint(lowest_zero, top, shape, generator=draws)
        scales = ((torch.rand(shape, generator=draws) - 0.3) / (2 * top)).half()
        if version == "gptq_v2":
            qzeros = words(zeros, bits)
        else:  # GPTQModel subtracts from whole words
            qzeros = words(zeros - 1, bits) if lowest_zero else words(zeros, bits) - words(zeros * 0 + 1, bits)
        found = {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales, "g_idx": groups.int()}
        values = (codes - zeros[groups].T) * scales[groups].T.float()
        return {module + key: one for key, one in found.items()}, values.T if is_conv else values

    draws = torch.Generator().manual_seed(bits)
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": act_order, "sym": False}
    return _rewrite(model, folder, _is_projection, encode, settings | {"checkpoint_format": version})

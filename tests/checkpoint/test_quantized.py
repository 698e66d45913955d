"""Quantized checkpoints that qbench decodes itself, against their libraries and against their layouts' definitions."""

import copy
import json
import sys
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

import qbench
from auto_round_peer import peer_checkpoints
from qbench import QbenchError
from qbench.backends.torch.kernel_log import paths_of
from qbench.backends.torch.loading import checkpoints, quantized
from qbench.store.results import DECODED
from qbench_quantizers.checkpoint.tensors import RowReader, read_tensors
from qbench_quantizers.layers.parameters import parameter_ref
from quantized_checkpoints import (
    edit_settings,
    edit_tensors,
    library_model,
    save_compressed,
    save_fp8,
    save_gptq,
    save_mxfp4,
)
from suite_files import language_model
from tiny_models import meta_model, token_ids

CPU = torch.device("cpu")
UP = "model.layers.0.mlp.up_proj"
WIDE = {"hidden_size": 256, "intermediate_size": 128, "moe_intermediate_size": 128, "num_local_experts": 2}
FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}
ATTENTION = {"config_groups": {"group_0": {"targets": ["LlamaAttention"], "input_activations": FP8_CACHE}}}


def small(architecture="llama", **overrides):
    return language_model(
        architecture, **{"n_layer" if architecture == "gpt2" else "num_hidden_layers": 1}, **overrides
    )


def load(folder):
    return quantized.load_checkpoint(folder, None, CPU, False)


def floats(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def weights(model, plan):
    """Each quantized parameter's values, in the float model's shape."""
    refs = (parameter_ref(model, entry) for entry in plan.entries if entry.format)
    return {
        ref.entry.name: ref.form.restore(ref.installed().decode() if ref.installed() else ref.weight()) for ref in refs
    }


@torch.no_grad()
def distance(model, other):
    """The median, over tokens, of the logits' relative distance: a rounding that flips moves a few by much."""
    ours, theirs = (one(token_ids(4, 6)).logits for one in (model, other))
    return float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).median())


def assert_is(folder, twin, *, packed=True):
    """The same weights to the bit, on our kernels, and counted as the files' bytes."""
    model, plan = load(folder)
    found = weights(model, plan)
    assert found
    for name, values in found.items():
        assert torch.equal(values, twin.get_parameter(name)), name
    assert plan.nbytes == sum(one.nbytes for one in load_file(folder / "model.safetensors").values())
    assert any(DECODED in path for path in paths_of(model).values()) != packed
    if not any(entry.activations for entry in plan.entries):
        for length in (1, 7, 20):  # each takes another kernel
            ids = token_ids(1, length)
            torch.testing.assert_close(model(ids).logits, twin(ids).logits.detach(), atol=2e-4, rtol=1e-4)
    return model, plan


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {}),
        ("llama", {"bits": 2, "group": 16, "version": "gptq_v2", "lowest_zero": 0}),
        ("llama", {"bits": 3, "act_order": True}),
        ("llama", {"bits": 8, "group": -1}),
        ("llama", {"group": 64, "act_order": True}),  # 96 columns leave a short last group
        ("qwen3_moe", {"group": 16, "act_order": True}),
        ("gpt2", {"act_order": True}),
    ],
)
def test_gptq_is_what_its_layout_defines(tmp_path, architecture, options):
    twin = floats(save_gptq(small(architecture), tmp_path / "q", **options))
    assert assert_is(tmp_path / "q", twin)[1].notices == ()


def test_zero_points_that_gptqs_first_format_cannot_hold_are_read_as_gptqmodel_does_and_noted(tmp_path):
    twin = floats(save_gptq(small(), tmp_path / "q", lowest_zero=0))
    assert "runtimes read those differently" in assert_is(tmp_path / "q", twin)[1].notices[0]


def test_an_old_pickled_checkpoint_with_biases_of_zeros_loads(tmp_path):
    twin = floats(save_gptq(small(), folder := tmp_path / "q"))
    torch.save(load_file(folder / "model.safetensors") | {f"{UP}.bias": torch.zeros(96)}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert distance(load(folder)[0], twin) < 1e-5


@pytest.mark.slow
def test_auto_rounds_checkpoints_have_the_weights_of_its_own_layers(tmp_path):
    small().bfloat16().save_pretrained(tmp_path / "floats")
    mixed = {"layer_config": {UP: {"bits": 8, "group_size": 64}}}
    variants = {
        "gptq": {"format": "auto_gptq", "bits": 4, "group_size": 32, "sym": True},
        "gptq3": {"format": "auto_gptq", "bits": 3, "group_size": 32, "sym": False},
        "awq": {"format": "auto_awq", "bits": 4, "group_size": 32, "sym": False},
        "own": {"format": "auto_round", "bits": 2, "group_size": 32, "sym": False, **mixed},
        "own-awq": {"format": "auto_round", "bits": 4, "group_size": 32, "sym": False},
    }
    for name, (folder, theirs) in peer_checkpoints(tmp_path / "floats", variants, tmp_path).items():
        model, plan = load(folder)
        torch.testing.assert_close(weights(model, plan), theirs, atol=0, rtol=0, msg=name)
        assert DECODED not in str(paths_of(model))


def test_mxfp4_is_what_transformers_decodes(tmp_path):
    twin = floats(save_mxfp4(small("gpt_oss"), folder := tmp_path / "q"))
    assert_is(folder, twin)
    assert_is(folder, floats(folder, quantization_config=Mxfp4Config(dequantize=True)).float())


@pytest.mark.parametrize("architecture", ["qwen3_moe", "mixtral"])
def test_blocks_of_fp8_are_what_transformers_decodes(tmp_path, architecture):
    sizes = WIDE | {"head_dim": 64} | ({"num_experts": 2} if architecture == "qwen3_moe" else {})
    save_fp8(small(architecture, **sizes), folder := tmp_path / "q")
    _, plan = assert_is(folder, floats(folder, quantization_config=FineGrainedFP8Config(dequantize=True)))
    assert {(one.format, one.activations) for one in plan.entries if one.format} == {
        ("fp8:scale=block", "fp8:scale=128")
    }


def rounded_to_fp8(x, scale):
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def by_peak(x, width=None, step=lambda scale: scale):
    groups = x.split(width or x.shape[-1], -1)
    return torch.cat([rounded_to_fp8(one, step(one.abs().amax(-1, keepdim=True) / 448)) for one in groups], -1)


@pytest.mark.parametrize(
    ("options", "rounding", "packed"),
    [
        ({}, lambda x, _: by_peak(x, 128), True),  # no block is whole
        ({"scale_fmt": "ue8m0"}, lambda x, _: by_peak(x, 128, lambda scale: 2 ** scale.log2().ceil()), True),
        ({"tile": (32, 32)}, lambda x, _: by_peak(x, 32), False),
        ({"tile": (None, None), "input_scale": "activation_scale"}, rounded_to_fp8, True),
        ({"tile": (None, None), "scale": "weight_scale", "input_scale": "input_scale"}, rounded_to_fp8, True),
        ({"tile": (1, None), "scale": "weight_scale"}, lambda x, _: by_peak(x), True),
        (
            {"tile": (1, None), "scale": "weight_scale", "quant_method": "fbgemm_fp8", "activation_scale_ub": 1.5},
            lambda x, _: by_peak(x.clamp(-1.5, 1.5)),
            True,
        ),
    ],
)
def test_fp8_rounds_each_input_as_its_config_says(tmp_path, options, rounding, packed):
    twin = floats(save_fp8(original := small(), tmp_path / "q", **options))
    model, _ = assert_is(tmp_path / "q", twin, packed=packed)
    assert distance(model, twin) > 0.01
    for name, layer in twin.named_modules():
        if name.endswith("_proj"):
            scale = original.get_submodule(name).weight.abs().max()
            layer.register_forward_pre_hook(partial(lambda scale, _, inputs: rounding(inputs[0], scale), scale))
    assert distance(model, twin) < 1e-5


def test_experts_with_a_scale_for_each_matrix_stay_packed_and_share_the_largest_input_scale(tmp_path):
    twin = floats(save_fp8(original := small("qwen3_moe"), tmp_path / "q", (None, None), input_scale="input_scale"))
    model, plan = assert_is(tmp_path / "q", twin)
    scale = model.model.layers[0].mlp.experts.down_proj_packed.activations.scales().scale
    assert float(scale) == pytest.approx(original.model.layers[0].mlp.experts.down_proj.abs().max().item())
    assert "take the largest" in plan.notices[0]


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss"])  # the second stores its experts [in, out]
def test_a_stack_of_experts_in_fp8_stays_packed(tmp_path, architecture):
    twin, scales = small(architecture).requires_grad_(False), 2.0 ** -torch.arange(8.0, 12.0).view(4, 1, 1)
    twin.save_pretrained(tmp_path, save_original_format=False)
    codes = (twin.get_parameter(STACK) / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    twin.get_parameter(STACK).copy_(codes.float() * scales)
    edit_tensors(tmp_path, lambda tensors: tensors.update({STACK: codes, f"{STACK}_scale_inv": scales}))
    edit_settings(tmp_path, quant_method="fp8")
    assert_is(tmp_path, twin)


def test_experts_that_no_format_holds_still_round_their_inputs(tmp_path):
    twin = floats(save_fp8(small("qwen3_moe"), tmp_path / "q"))  # gate and up are each a part of a block
    experts, theirs = (
        one.model.layers[0].mlp.experts for one in (assert_is(tmp_path / "q", twin, packed=False)[0], twin)
    )
    x = torch.randn(5, 64, generator=torch.Generator().manual_seed(0))
    gate, up = (by_peak(x) @ theirs.gate_up_proj[2].T).chunk(2, -1)
    expected = by_peak(torch.nn.functional.silu(gate) * up) @ theirs.down_proj[2].T
    torch.testing.assert_close(experts(x, torch.full((5, 1), 2), torch.ones(5, 1)), expected.detach())


def test_a_release_is_a_float_checkpoint_to_every_reader(tmp_path):
    twin = save_fp8(small().bfloat16(), folder := tmp_path / "q", (1, None))
    expected, name = load_file(twin / "model.safetensors"), f"{UP}.weight"
    assert RowReader(folder).shapes == RowReader(twin).shapes
    assert torch.equal(torch.cat(list(RowReader(folder).chunks(name, transposed=True))), expected[name].T)
    torch.testing.assert_close(dict(read_tensors(folder, expected)), expected, atol=0, rtol=0)
    model, stored = checkpoints.load_model(folder, None, CPU, False)
    assert (stored, torch.equal(model.get_parameter(name), expected[name])) == (torch.bfloat16, True)


@pytest.mark.parametrize(
    ("preset", "options", "packed"),
    [
        ("W4A16", {"group_size": 32}, False),  # float32 scales
        ("W4A16_ASYM", {"num_bits": 3, "strategy": "channel", "group_size": None}, True),
        ("W8A16", {"strategy": "tensor", "group_size": None}, True),
        ("W8A8", {"inputs": {"symmetric": False}}, True),
        ("W8A8", {"inputs": {"dynamic": False, "strategy": "tensor"}}, True),
        ("W8A8", {"inputs": {"dynamic": False, "strategy": "tensor", "symmetric": False}}, True),
        ("FP8", {"kv_cache": FP8_CACHE}, True),
        ("FP8_DYNAMIC", {}, True),
        ("NVFP4", {}, True),
        ("MXFP4", {}, True),
        ("MXFP8", {}, True),
    ],
)
def test_compressed_tensors_computes_what_the_library_does(tmp_path, monkeypatch, preset, options, packed):
    pytest.importorskip("compressed_tensors")
    values, theirs = save_compressed(small(), tmp_path, preset, **options), library_model(small(), preset, **options)
    with monkeypatch.context() as patch:
        for name in [name for name in sys.modules if name.startswith("compressed_tensors")]:
            patch.setitem(sys.modules, name, None)
        model, plan = load(tmp_path)
    # The library divides by NVFP4's second scale, and vLLM multiplies by its inverse.
    torch.testing.assert_close(weights(model, plan), values, atol=0, rtol=3e-7 * (preset == "NVFP4"))
    assert (distance(model, theirs) < 1e-5, DECODED in str(paths_of(model))) == (True, not packed)
    assert plan.nbytes == sum(one.nbytes for one in load_file(tmp_path / "model.safetensors").values())
    assert [one.format for one in plan.quantizers] == ["fp8:static=true"] * ("kv_cache" in options)


def test_the_act_order_groups_of_older_compressed_tensors_are_read(tmp_path):
    pytest.importorskip("compressed_tensors")
    save_compressed(small().bfloat16(), tmp_path, "W4A16", group_size=16)
    plain, groups = weights(*load(tmp_path))[f"{UP}.weight"], (torch.arange(64) * 7 % 4).int()
    edit_tensors(tmp_path, lambda tensors: tensors.update({f"{UP}.weight_g_idx": groups}))
    scales, (model, plan) = load_file(tmp_path / "model.safetensors")[f"{UP}.weight_scale"].float(), load(tmp_path)
    codes = (plain / scales.repeat_interleave(16, 1)).round()
    assert torch.equal(weights(model, plan)[f"{UP}.weight"], codes * scales[:, groups])
    assert DECODED not in str(paths_of(model))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("architecture", "scheme"),
    [
        ("llama", {"weights": "mxfp6", "kv_cache": "int8"}),
        ("llama", {"weights": "int5", "rules": [{"match": "*mlp*", "weights": "fp8", "activations": "fp8"}]}),
        ("gemma2", {"weights": "int8", "activations": "int8", "head": "int8"}),
        ("mixtral", {"weights": "int4:symmetric=true"}),
        ("llama", {"activations": "fp8"}),
    ],
)
def test_what_qbench_exports_reads_back_as_the_same_model(tmp_path, architecture, scheme):
    qbench.quantize(model := copy.deepcopy(small(architecture)), scheme)
    qbench.save(model, tmp_path / "q", to="transformers", tokenizer=False)
    assert distance(load(tmp_path / "q")[0], model) < 1e-6


def group(**changes):
    weights = {"num_bits": 8, "type": "int", "strategy": "channel"} | changes.pop("weights", {})
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, **changes}}}


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("gptq", {"checkpoint_format": "marlin"}, "gptq checkpoints with checkpoint_format = 'marlin'"),
        ("gptq", {"bits": 5}, "bits = 5"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype = 'int16'"),
        ("gptq", {"group_size": "32"}, "group_size = '32'"),
        ("gptq", {"adapter": {"name": "lora"}}, "the setting adapter"),
        ("gptq", {"bits": 3, "meta": {"quantizer": ["gptqmodel:2.2.0"]}}, "GPTQModel's 3-bit zero points"),
        ("awq", {"version": "GEMV"}, "awq checkpoints with version = 'gemv'"),
        ("auto-round", {"data_type": "mx_fp"}, "data_type = 'mx_fp'"),
        ("fp8", {"expert_dtype": "fp4"}, "expert_dtype = 'fp4'"),
        ("fp8", {"weight_block_size": [128]}, r"weight_block_size = \[128\]"),
        ("fbgemm_fp8", {"activation_scale_ub": "high"}, "activation_scale_ub = 'high'"),
        ("compressed-tensors", {"format": "marlin-24"}, "format = 'marlin-24'"),
        ("compressed-tensors", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("compressed-tensors", {"kv_cache_scheme": FP8_CACHE | {"strategy": "attn_head"}}, "attn_head"),
        (
            "compressed-tensors",
            {"transform_config": {"config_groups": {"u": {"apply": [{"location": "input"}]}}}},
            "rotates the input",
        ),
        ("compressed-tensors", group(weights={"type": "codebook"}), "type = 'codebook'"),
        ("compressed-tensors", group(output_activations=FP8_CACHE), "output_activations"),
        ("compressed-tensors", group(input_activations=FP8_CACHE | {"dynamic": True}), "dynamic activations under"),
        ("compressed-tensors", ATTENTION, "rounded queries, keys and values of a LlamaAttention"),
        ("compressed-tensors", {"config_groups": ["W4A16"]}, "not laid out as compressed-tensors"),
    ],
)
def test_an_unknown_variant_without_its_library_is_refused_by_name(tmp_path, monkeypatch, method, settings, message):
    for library in ("compressed_tensors", "gptqmodel", "auto_round", "kernels"):
        monkeypatch.setitem(sys.modules, library, None)
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": method, **settings}}))
    with pytest.raises(QbenchError, match=message):
        quantized.check_checkpoint(meta_model("llama"), tmp_path, False)


def without(*names):
    return partial(edit_tensors, change=lambda tensors: [tensors.pop(name) for name in names])


def changing(name, change):
    return partial(edit_tensors, change=lambda tensors: tensors.update({name: change(tensors.get(name))}))


def nan_code(codes):
    return codes.view(torch.uint8).index_fill(1, torch.tensor([3]), 0x7F).view(codes.dtype)


EXPERT, STACK = "model.layers.0.mlp.experts.1.up_proj", "model.layers.0.mlp.experts.down_proj"
WRITERS = {
    "gptq": lambda folder: save_gptq(small(), folder, act_order=True),
    "fp8": lambda folder: save_fp8(small(), folder, (32, 32), input_scale="input_scale"),
    "experts": lambda folder: save_fp8(small("qwen3_moe"), folder, (1, None)),
    "mxfp4": lambda folder: save_mxfp4(small("gpt_oss"), folder),
    "compressed": lambda folder: pytest.importorskip("compressed_tensors") and save_compressed(small(), folder, "W8A8"),
}


@pytest.mark.parametrize(
    ("kind", "spoil", "message"),
    [
        ("gptq", without(f"{UP}.qzeros"), f"lacks {UP}.qzeros"),
        ("gptq", without(f"{UP}.g_idx"), f"lacks {UP}.g_idx"),
        ("gptq", without(f"{UP}.qweight"), f"lacks 1 of the model's weights, such as {UP}.weight"),
        ("gptq", partial(edit_settings, bits=8), "qzeros has the shape"),
        ("gptq", partial(edit_settings, group_size=16), "scales has the shape"),
        ("gptq", partial(edit_settings, sym=True), "not those of the symmetric weights"),
        ("gptq", partial(edit_settings, quant_method="awq"), "qweight has the shape"),
        ("gptq", changing(f"{UP}.g_idx", lambda groups: groups + 1), "g_idx names a group beyond its 2"),
        ("gptq", changing(f"{UP}.scales", lambda scales: scales / 0), f"{UP}.weight: .* NaN or Inf"),
        ("gptq", changing(f"{UP}.bias", lambda _: torch.ones(96)), f"no place for, such as {UP}.bias"),
        ("gptq", changing(f"{UP}.weight", lambda _: torch.ones(96, 64)), "both as floats and as codes"),
        ("fp8", without(f"{UP}.weight_scale_inv"), f"lacks {UP}.weight_scale_inv"),
        ("fp8", without(f"{UP}.input_scale"), f"lacks {UP}.input_scale"),
        ("fp8", partial(edit_settings, kv_cache_scheme="static"), "lacks model.layers.0.self_attn.k_scale"),
        ("fp8", partial(edit_settings, weight_block_size=[128, 128]), "weight_scale_inv has the shape"),
        ("fp8", changing(f"{UP}.weight_scale_inv", lambda scales: scales.T), "weight_scale_inv has the shape"),
        ("fp8", changing(f"{UP}.weight", lambda codes: codes.float()), f"no place for, such as {UP}.weight_scale_inv"),
        ("fp8", changing(f"{UP}.input_scale", lambda scale: -scale), "input_scale is not a positive number"),
        ("experts", changing(f"{EXPERT}.weight", nan_code), f"{EXPERT}.weight: .* NaN or Inf"),
        ("experts", without(f"{EXPERT}.weight", f"{EXPERT}.weight_scale_inv"), "Some are missing"),
        ("mxfp4", changing(f"{STACK}_scales", lambda scales: scales * 0 + 255), "down_proj_scales holds NaN"),
        ("mxfp4", changing(f"{STACK}_scales", lambda scales: scales[1:]), "down_proj_scales has the shape"),
        ("compressed", partial(edit_settings, **group(weights={"num_bits": 4})), "more than the 4 bits"),
        ("compressed", partial(edit_settings, **group(weights={"symmetric": False})), "lacks .*weight_zero_point"),
        ("compressed", partial(edit_settings, **group(weights={"type": "float"})), "weight is stored as I8"),
        ("compressed", changing(f"{UP}.weight", lambda codes: codes.float()), "float weights beside their scales"),
    ],
)
def test_a_damaged_or_mismatched_checkpoint_is_refused_with_the_tensors_name(tmp_path, kind, spoil, message):
    WRITERS[kind](folder := tmp_path / "q")
    spoil(folder)
    with pytest.raises(QbenchError, match=message):
        load(folder)

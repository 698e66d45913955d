"""Every scheme is either refused, or exported as vLLM reads it. `vllm_rules` stands in for its loader."""

import functools
import json
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file

import qbench
import vllm_rules
from exported import distance, loaded, logits, quantized
from gguf_models import uneven_model
from qbench import QbenchError
from qbench_quantizers.compat.checkpoint_loading import as_stored
from qbench_quantizers.export.api import export_model
from qbench_quantizers.export.compressed.config import CompressedConfig
from qbench_quantizers.export.compressed.formats import CheckpointNames
from qbench_quantizers.export.contents import outline_of
from qbench_quantizers.formats.registry import BUILT_IN
from qbench_quantizers.planning.scheme import parse_scheme
from vllm_rules import WrongInVllmError

WEIGHTS = [
    *BUILT_IN,
    *(f"int{bits}:{options}" for bits in (3, 4, 8) for options in ("scale=tensor", "scale=16x32", "group=32")),
    *(f"int{bits}:scale=channel,symmetric=true" for bits in (3, 4)),
    *("int4:symmetric=true", "int4:symmetric=true,group=128", "int8:symmetric=false"),
    *("fp8:scale=tensor", "fp8:scale=block", None),
]
ACTIVATIONS = [
    *(None, "int8", "int8:static", "int8:symmetric=false", "int8:scale=32", "int6", "int4", "int4:symmetric=true"),
    *("fp8", "fp8:static", "fp8:scale=32", "fp8:scale=128", "mxfp4", "mxfp6", "mxfp8"),
]
MODELS = {
    "llama": ("llama", {"hidden_size": 128, "intermediate_size": 128, "num_key_value_heads": 4, "head_dim": 32}),
    "narrow llama": ("llama", {}),
    "mixtral": ("mixtral", {"hidden_size": 128, "intermediate_size": 128, "num_key_value_heads": 4, "head_dim": 32}),
}


def shapes_of(model):
    stored = as_stored(model, model.state_dict())
    return {name.removesuffix(".weight"): one.shape for name, one in stored.items() if one.ndim == 2}


def configs(skeleton, table):
    """The scheme's quantization_config for vLLM, and for transformers alone. None where it is refused."""
    found = [None, None]
    with suppress(QbenchError):
        outline = outline_of(skeleton, parse_scheme({key: value for key, value in table.items() if value}))
        found[1] = CompressedConfig(outline, for_vllm=False).to_dict()
        found[0] = CompressedConfig(outline, for_vllm=True).to_dict()
    return found


def assert_refused_only_if_wrong(skeleton, tables):
    """Returns how many were exported, and how many refused for vLLM's sake."""
    shapes, exported, refused = shapes_of(skeleton), 0, 0
    for table in tables:
        ours, for_transformers = configs(skeleton, table)
        try:
            if ours or for_transformers:
                vllm_rules.check_config(ours or for_transformers, shapes)
        except WrongInVllmError as error:
            assert ours is None, f"{table} is exported, but in vLLM {error}"  # noqa: PT017
            refused += 1
        else:
            assert ours or not for_transformers, f"{table} is refused, and vLLM would serve it"
            exported += bool(ours)
    return exported, refused


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_weights_and_activations_are_refused_just_where_vllm_gets_them_wrong(name, monkeypatch):
    # The names depend on the model alone, and finding them runs its initializers.
    monkeypatch.setattr("qbench_quantizers.export.compressed.config.CheckpointNames", functools.cache(CheckpointNames))
    architecture, sizes = MODELS[name]
    skeleton = uneven_model(architecture, num_hidden_layers=1, **sizes).to("meta")
    known = [weights for weights in WEIGHTS if weights is None or configs(skeleton, {"weights": weights})[1]]
    activations = (None, "int8", "fp8:scale=128") if name == "narrow llama" else ACTIVATIONS
    tables = [{"weights": weights, "activations": inputs} for weights in known for inputs in activations]
    exported, refused = assert_refused_only_if_wrong(skeleton, tables)
    assert min(exported, refused) > 15


@pytest.mark.slow
def test_caches_heads_and_rules_are_refused_just_where_vllm_gets_them_wrong():
    caches = ("fp8", "fp8:static", "int8", "int8:static", "int4", "fp8:scale=8")
    layers = ("*.q_proj", "*.v_proj", "*.up_proj", "*.down_proj", "*.o_proj", "*.0.self_attn", "*.mlp")
    tables = [
        *({"weights": "int4", "kv_cache": cache} for cache in caches),
        *({"weights": weights, "head": head} for weights in ("int8", "fp8") for head in ("int8", "fp8")),
        *({"weights": "int4", "rules": [{"match": one, "weights": to}]} for one in layers for to in ("keep", "fp8")),
    ]
    assert assert_refused_only_if_wrong(uneven_model().to("meta"), tables) == (15, 9)


def exported_tensors(model, folder):
    notices = export_model(model, folder, "compressed-tensors", tokenizer=False).notices
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    tensors, shapes = load_file(folder / "model.safetensors"), shapes_of(uneven_model(model.config.model_type))
    shapes = {name: shape for name, shape in shapes.items() if any(key.startswith(name) for key in tensors)}
    vllm_rules.check_config(config, shapes)
    vllm_rules.check_tensors(config, shapes, tensors)
    return tensors, "\n".join(notices)


@pytest.mark.parametrize(
    ("scheme", "architecture"),
    [
        ({"weights": "int8", "head": "int8"}, "llama"),
        ({"weights": "int4", "head": "int4"}, "llama"),
        ({"weights": "int8:group=32", "activations": "int8"}, "llama"),
        ({"weights": "int8", "activations": "int8:static,symmetric=false", "method": "smoothquant"}, "llama"),
        ({"weights": "fp8", "activations": "fp8:static", "kv_cache": "fp8:static"}, "llama"),
        ("int4:symmetric=true", "mixtral"),
    ],
    ids=str,
)
def test_both_loaders_get_the_model_that_was_measured(tmp_path, scheme, architecture):
    model = quantized(scheme, architecture)
    exported_tensors(model, tmp_path)
    # An input on the edge between two codes may fall either way.
    assert distance(logits(loaded(tmp_path)), logits(model)) < (0.05 if "activations" in scheme else 1e-5)


def test_a_cache_with_a_scale_for_each_token_is_left_to_vllms_flag(tmp_path):
    _, notices = exported_tensors(quantized({"weights": "fp8", "kv_cache": "fp8"}), tmp_path)
    assert "--kv-cache-dtype fp8_per_token_head" in notices


@pytest.mark.parametrize("method", [None, "gptq", "awq", "smoothquant+gptq", "finetune:steps=2"])
def test_vllm_multiplies_by_the_nvfp4_weights_that_were_measured(tmp_path, method):
    model = quantized({"weights": "nvfp4", "method": method} if method else "nvfp4")
    tensors, _ = exported_tensors(model, tmp_path)
    sets = vllm_rules.joined_sets(shapes_of(uneven_model()))
    assert len(sets) == 2 * model.config.num_hidden_layers
    for members in sets:
        ours = torch.cat([model.get_submodule(module).weight_packed.decode() for module in members])
        torch.testing.assert_close(vllm_rules.nvfp4_weight(tensors, members), ours, rtol=1e-6, atol=0)


def test_scales_that_a_joined_matrix_cannot_keep_apart_are_refused(tmp_path):
    apart, other = quantized("nvfp4"), quantized({"rules": [{"match": "*.q_proj", "weights": "nvfp4"}]})
    for ours, theirs in zip(apart.model.layers, other.model.layers, strict=True):
        ours.self_attn.q_proj = theirs.self_attn.q_proj
        ours.self_attn.q_proj.weight_packed.nvfp4_tensor_scale.view(torch.float32).mul_(2)
    with pytest.raises(QbenchError, match=r'under one NVFP4 scale.*to="transformers"'):
        qbench.save(apart, tmp_path / "out", to="compressed-tensors", tokenizer=False)

    learnt = quantized({"weights": "fp8", "activations": "fp8:static"})
    layer = learnt.model.layers[0].self_attn.k_proj
    with qbench.estimate_ranges(layer):
        layer(torch.full((1, 64), 100.0))
    with pytest.raises(QbenchError, match="in one range"):
        qbench.save(learnt, tmp_path / "out", to="compressed-tensors", tokenizer=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("architecture", "is_known"), [("mixtral", False), ("qwen3_moe", True)])
def test_float_experts_need_a_name_that_vllm_knows(architecture, is_known):
    table = {"rules": [{"match": "*.self_attn", "weights": "int4"}]}
    assert [bool(one) for one in configs(uneven_model(architecture).to("meta"), table)] == [is_known, True]

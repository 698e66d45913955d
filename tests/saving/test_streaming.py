"""Quantizing while loading, and device maps."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM, RwkvConfig, RwkvForCausalLM

import qbench
from qbench import QbenchError
from qbench.backends.torch.loading import checkpoints as loading
from qbench.system.errors import OutOfMemoryError
from qbench_quantizers.planning.scheme import parse_scheme
from saved_models import assert_same_state, watching_floats
from tiny_models import tiny_llama, tiny_model, tiny_qwen3_vl_moe, token_ids

CPU = torch.device("cpu")


def assert_as_load_then_quantize(folder, scheme, kind=AutoModelForCausalLM, dtype="auto", **options):
    wanted = kind.from_pretrained(folder, dtype=dtype)
    qbench.quantize(wanted, scheme)
    model = qbench.load(folder, scheme=scheme, dtype=dtype, **options)
    assert (type(model), model.training) == (type(wanted), False)
    assert_same_state(model, wanted)
    assert torch.equal(model(token_ids()).logits, wanted(token_ids()).logits)
    return model


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    save_file(
        change({key: one.clone() for key, one in tensors.items()}), folder / "model.safetensors", {"format": "pt"}
    )


@pytest.fixture
def llama(tmp_path):
    tiny_llama(tied=True).save_pretrained(tmp_path / "llama")
    return tmp_path / "llama"


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "mamba", "mixtral", "qwen3_moe", "gpt_oss"])
def test_the_bytes_are_those_of_loading_then_quantizing(tmp_path, architecture):
    tiny_model(architecture).to(torch.bfloat16).save_pretrained(tmp_path, max_shard_size="60KB")
    assert assert_as_load_then_quantize(tmp_path, {"weights": "int4", "head": "int8"}).dtype == torch.bfloat16


@pytest.mark.parametrize(
    "scheme", ["q4_k_m", "int8-w8a8", {"weights": "mxfp4", "method": "hadamard"}, {"kv_cache": "int8"}], ids=str
)
def test_any_scheme_that_needs_no_data(llama, scheme):
    assert_as_load_then_quantize(llama, scheme, dtype=torch.float16)


def test_experts_that_are_stored_one_by_one_are_packed_as_a_stack(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    assert "model.layers.0.block_sparse_moe.experts.3.w1.weight" in load_file(tmp_path / "model.safetensors")
    model = assert_as_load_then_quantize(tmp_path, "int8")
    assert model.model.layers[0].mlp.experts.gate_up_proj_packed.shape == (8, 192, 64)


def test_keys_without_the_base_models_prefix(tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: {key.removeprefix("transformer."): one for key, one in tensors.items()})
    assert_as_load_then_quantize(tmp_path, "fp8")


def test_a_model_that_is_no_causal_lm_and_one_that_rescales_itself(tmp_path):
    rwkv = RwkvForCausalLM(RwkvConfig(vocab_size=96, hidden_size=32, num_hidden_layers=3, rescale_every=1))
    for model in (tiny_qwen3_vl_moe(), rwkv):
        model.save_pretrained(tmp_path / model.config.model_type)
        assert_as_load_then_quantize(tmp_path / model.config.model_type, "int8", type(model))


@pytest.mark.parametrize("offset", [0.0, 1.0], ids=["equal", "different"])
def test_a_tied_head_that_is_stored_too(llama, offset):
    rewrite(llama, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] + offset})
    model = assert_as_load_then_quantize(llama, {"weights": "int4", "head": "int8"})
    assert (model.lm_head.weight_packed is model.model.embed_tokens.weight_packed) == (not offset)


def test_the_float_weights_are_never_alive_together(tmp_path):
    model = tiny_llama(num_hidden_layers=8)
    model.save_pretrained(tmp_path)
    with watching_floats() as streamed:
        qbench.load(tmp_path, scheme={"weights": "int8", "head": "int8"})
    with watching_floats() as whole:
        [parameter.sum() for parameter in AutoModelForCausalLM.from_pretrained(tmp_path).parameters()]
    assert whole.peak >= model.num_parameters() > 40 * 96 * 64
    assert 96 * 64 <= streamed.peak < 4 * 96 * 64


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, key: {name: one for name, one in tensors.items() if name != key}, "lacks 1 .*up_proj"),
        (lambda tensors, key: tensors | {key: tensors[key] * torch.nan}, "layers.1.mlp.up_proj.weight: .*NaN"),
        (lambda tensors, key: tensors | {key: tensors[key][:5].clone()}, "weights cannot be loaded"),
    ],
    ids=["missing", "nan", "shape"],
)
def test_a_faulty_checkpoint_is_refused_and_transformers_is_left_as_it_was(llama, change, message):
    from transformers import core_model_loading

    before = core_model_loading.set_param_for_module
    rewrite(llama, lambda tensors: change(tensors, "model.layers.1.mlp.up_proj.weight"))
    with pytest.raises(QbenchError, match=message):
        qbench.load(llama, scheme="int8")
    assert core_model_loading.set_param_for_module is before


def test_what_cannot_be_done_while_loading(llama):
    with pytest.raises(QbenchError, match="needs calibration"):
        qbench.load(llama, scheme={"weights": "int4", "method": "gptq"})
    with pytest.raises(QbenchError, match=r"call qbench\.quantize"):
        qbench.load(llama, tiny_llama(), scheme="int8")
    config = json.loads((llama / "config.json").read_text())
    (llama / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "gptq"}}))
    with pytest.raises(QbenchError, match="already quantized"):
        qbench.load(llama, scheme="int8")


@pytest.mark.parametrize("device_map", ["cpu", CPU, "auto", "sequential", {"model": "cpu", "lm_head": CPU}], ids=str)
def test_device_maps(llama, device_map):
    model = assert_as_load_then_quantize(llama, "int8", device_map=device_map, **cpu_only(device_map, "1GB"))
    assert set(model.hf_device_map.values()) == {"cpu"}


def cpu_only(device_map, room):
    return {"max_memory": {"cpu": room}} if device_map in ("auto", "sequential") else {}


def test_auto_goes_by_packed_sizes_and_spills_the_rest_to_disk(tmp_path):
    model = tiny_llama(num_hidden_layers=8)
    model.save_pretrained(tmp_path / "float")
    room = {"device_map": "auto", "max_memory": {"cpu": model.num_parameters() * 2}}
    assert qbench.load(tmp_path / "float", scheme="int8", **room).hf_device_map == {"": "cpu"}
    room["max_memory"] = {"cpu": model.num_parameters() * 3 // 4}
    with pytest.raises(QbenchError, match="Pass offload_folder"):
        qbench.load(tmp_path / "float", scheme="int8", **room)
    spilt = assert_as_load_then_quantize(tmp_path / "float", "int8", **room, offload_folder=tmp_path / "offload")
    qbench.save(spilt, tmp_path / "saved")
    again = qbench.load(tmp_path / "saved", **room, offload_folder=tmp_path / "offload")
    for one in (spilt, again):
        assert set(one.hf_device_map.values()) == {"cpu", "disk"}
        files = [plane.untyped_storage().filename for plane in one.model.layers[7].mlp.buffers()]
        assert all(file.startswith(str(tmp_path / "offload")) for file in files)
    assert torch.equal(again(token_ids()).logits, spilt(token_ids()).logits)
    assert not list((tmp_path / "offload").iterdir())


def test_each_part_of_a_split_model_gets_its_inputs_on_its_own_device(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(32, 32), nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 4)))

    model = build()
    qbench.quantize(model, {"weights": "int8", "rules": [{"match": "1.1", "weights": "keep"}]})
    qbench.save(model, tmp_path)
    split = qbench.load(tmp_path, build(), device_map={"0": "cpu", "1": "meta"})
    assert [{one.device.type for one in part.state_dict().values()} for part in split] == [{"cpu"}, {"meta"}]
    assert split[1](split[0](torch.randn(2, 32))).is_meta


@pytest.mark.parametrize(
    ("device_map", "message"),
    [
        ("gpu", "no device 'gpu'"),
        ("cuda:99", "no device 'cuda:99'"),
        ({"": "cpu", "model.layer.0": "cpu"}, 'no "model.layer.0". Did you mean "model.layers.0"'),
        ({"model.layers": "cpu"}, 'gives "model.embed_tokens.weight" no device'),
        ({"": "cpu", "lm_head": "meta"}, "are tied"),
    ],
)
def test_a_wrong_device_map(llama, device_map, message):
    with pytest.raises(QbenchError, match=message):
        qbench.load(llama, scheme="int8", device_map=device_map)


def test_the_harness_gets_the_same_plan_and_sees_every_weight(llama):
    scheme, seen = parse_scheme({"weights": "int4", "head": "int8"}), {}
    wanted, _ = loading.load_model(llama, None, CPU, False, {"": "cpu"})
    floats = {name: parameter.clone() for name, parameter in wanted.named_parameters()}
    plan = qbench.quantize(wanted, scheme.to_dict())
    model, stored, streamed, seconds = loading.load_packed(
        llama, None, CPU, False, scheme, observe=lambda entry, weight, _: seen.update({entry.name: weight.clone()})
    )
    assert (stored, streamed, seconds > 0) == (torch.float32, plan, True)
    assert seen.keys() == {entry.name for entry in plan.entries if entry.format}
    assert all(torch.equal(weight, floats[name]) for name, weight in seen.items())
    assert_same_state(model, wanted)
    with pytest.raises(OutOfMemoryError, match="on disk"):
        loading.load_packed(llama, None, CPU, False, scheme, {"": "disk"})


def test_the_harness_loads_a_saved_folder_but_not_as_a_baseline(tmp_path):
    model = tiny_llama()
    plan = qbench.quantize(model, "int4")
    qbench.save(model, tmp_path)
    assert loading.load_saved(tmp_path, "float32", CPU, False)[1] == plan
    with pytest.raises(QbenchError, match="`checkpoint`"):
        loading.load_model(tmp_path, None, CPU, False)

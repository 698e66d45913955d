"""The private members of transformers' models that we read or call must still exist, and mean the same."""

import inspect

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from qbench_quantizers.compat import model_building as compat
from tiny_models import tiny_config, tiny_llama, tiny_model


def test_a_class_and_an_auto_class_build_the_same_model_without_weights():
    for kind in (LlamaForCausalLM, AutoModelForCausalLM):
        model = compat.meta_model(kind, tiny_config("llama"), torch.bfloat16)
        assert {(one.device.type, one.dtype) for one in model.parameters()} == {("meta", torch.bfloat16)}
        assert (type(model), compat.is_transformers(model)) == (LlamaForCausalLM, True)
    assert not compat.is_transformers(model.lm_head)


def test_buffers_are_computed_as_in_a_real_model():
    model = compat.meta_model(LlamaForCausalLM, tiny_config("llama"), torch.float32)
    compat.compute_buffers(model, ())
    assert torch.equal(model.model.rotary_emb.inv_freq, tiny_llama().model.rotary_emb.inv_freq)


def test_initializers_run_again_on_every_module(monkeypatch):
    model, seen = compat.meta_model(LlamaForCausalLM, tiny_config("llama"), torch.float32), []
    model.initialize_weights()
    monkeypatch.setattr(transformers.PreTrainedModel, "_init_weights", lambda _, module: seen.append(module))
    compat.initialize_again(model)
    assert set(seen) == set(model.modules())


def test_the_chosen_implementations_are_read_and_set():
    model = AutoModelForCausalLM.from_config(
        tiny_config("qwen3_moe"), attn_implementation="eager", experts_implementation="batched_mm"
    )
    chosen = {kind: compat.implementations(model.config, kind) for kind in ("attention", "experts")}
    assert chosen == {"attention": {"": "eager"}, "experts": {"": "batched_mm"}}
    config = tiny_config("qwen3_moe")
    for kind, names in chosen.items():
        compat.set_implementations(config, kind, names)
    assert (config._attn_implementation, config._experts_implementation) == ("eager", "batched_mm")


def test_no_key_by_which_a_config_chooses_an_implementation_is_kept():
    kind = type(tiny_config("qwen3_moe"))
    for name in ("attn", "experts"):
        for key in (f"{name}_implementation", f"_{name}_implementation", f"_{name}_implementation_internal"):
            config = kind.from_dict(compat.without_code({key: "someone/kernel", "vocab_size": 9}))
            assert (getattr(config, f"_{name}_implementation"), config.vocab_size) == (None, 9)


def test_a_checkpoints_own_class_is_told_from_those_of_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (folder := tmp_path / "compat_own").mkdir()
    (folder / "own.py").write_text("class Own: ...\n")
    assert compat.is_own_code(get_class_from_dynamic_module("own.Own", str(folder)))
    assert not compat.is_own_code(LlamaForCausalLM)


def test_what_a_class_declares_of_itself():
    whole, kept = compat.device_map_hints(tiny_llama())
    assert (whole, set(kept)) == (["LlamaDecoderLayer"], {"cache"})
    assert compat.is_declared_extra(tiny_model("gpt2"), "transformer.h.0.attn.bias")
    assert not compat.is_declared_extra(tiny_model("gpt2"), "transformer.h.0.stray.weight")


def test_rwkv_is_seen_to_rescale_its_weights():
    config = AutoConfig.for_model("rwkv", hidden_size=8, num_hidden_layers=2, vocab_size=8)
    assert compat.rescales_weights(compat.meta_model(transformers.RwkvModel, config, torch.float32))
    assert not any(map(compat.rescales_weights, tiny_llama().modules()))


def test_llama_4s_experts_are_seen_to_be_rebuilt():
    from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

    experts = Llama4TextExperts(transformers.Llama4TextConfig(hidden_size=4, intermediate_size=4))
    assert compat.is_rebuilt_by("compressed-tensors", experts)
    assert not compat.is_rebuilt_by("compressed-tensors", torch.nn.Linear(1, 1))


def test_the_commit_is_recorded_under_the_name_that_we_read_or_not_at_all():
    config = transformers.LlamaConfig.from_dict({"_commit_hash": "abc"})
    holders = [name for name, value in vars(config).items() if value == "abc"]
    assert compat.loaded_commit(config) == ("abc" if holders else None)
    assert "_commit_hash" in inspect.getsource(transformers.configuration_utils)

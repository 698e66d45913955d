"""Each patch of `from_pretrained` must still take effect, and each internal must still do what we ask of it."""

import inspect
import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, PreTrainedModel, core_model_loading, modeling_utils

from qbench_quantizers.compat import checkpoint_loading as compat
from tiny_models import tiny_llama, tiny_model


@pytest.fixture
def folder(tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    return tmp_path


@pytest.fixture
def experts(tmp_path):
    """A model whose checkpoint keeps apart the experts that it stacks."""
    (model := tiny_model("qwen3_moe")).save_pretrained(tmp_path)
    return model, load_file(tmp_path / "model.safetensors")


def test_weights_are_opened_without_a_mapping(folder, monkeypatch):
    backends, safe_open = [], compat.safe_open
    monkeypatch.setattr(compat, "safe_open", lambda *a, **k: backends.append(k["backend"]) or safe_open(*a, **k))
    with compat.reading_unmapped(threads=True):
        model = AutoModelForCausalLM.from_pretrained(folder)
    assert set(backends) == {"pread"}
    assert torch.equal(model.lm_head.weight, tiny_llama().lm_head.weight)


def test_the_warm_up_of_the_allocator_is_replaced(folder, monkeypatch):
    calls = []
    monkeypatch.setattr(compat, "_reserve_nothing", lambda *args: calls.append(args))
    with compat.reading_unmapped(threads=True):
        AutoModelForCausalLM.from_pretrained(folder, device_map={"": "cpu"})
    assert len(calls) == 1


@pytest.mark.parametrize("threads", [True, False])
def test_reading_ahead_can_be_switched_off(folder, monkeypatch, threads):
    pools, pool = [], core_model_loading.ThreadPoolExecutor
    monkeypatch.delenv("HF_DEACTIVATE_ASYNC_LOAD", raising=False)
    monkeypatch.setattr(core_model_loading, "ThreadPoolExecutor", lambda **k: pools.append(k) or pool(**k))
    with compat.reading_unmapped(threads=threads):
        AutoModelForCausalLM.from_pretrained(folder)
    assert (bool(pools), "HF_DEACTIVATE_ASYNC_LOAD" in os.environ) == (threads, False)


def test_each_tensor_is_seen_as_it_arrives(folder):
    loaded = {}

    def take(model, name):
        assert not model.get_parameter(name).is_meta
        loaded[name] = sum(not one.is_meta for one in model.parameters())

    with compat.on_each_tensor(take):
        AutoModelForCausalLM.from_pretrained(folder)
    assert loaded.keys() == load_file(folder / "model.safetensors").keys()
    assert list(loaded.values()) == list(range(1, len(loaded) + 1))


def test_the_choice_of_kernels_waits_for_the_caller(folder, monkeypatch):
    calls = []
    assert inspect.isfunction(PreTrainedModel.set_use_kernels)
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda model, *_, **__: calls.append(model))
    with compat.on_each_tensor(lambda *_: None) as postponed:
        model = AutoModelForCausalLM.from_pretrained(folder)
    assert not calls
    postponed.close()
    assert calls == [model]


def test_the_report_names_a_tensor_of_the_wrong_shape(folder):
    path, reports, log = folder / "model.safetensors", [], modeling_utils.log_state_dict_report
    save_file(load_file(path) | {"model.norm.weight": torch.ones(3)}, path, {"format": "pt"})
    with compat.on_load_report(lambda *found: reports.append(found)):
        model = AutoModelForCausalLM.from_pretrained(folder, ignore_mismatched_sizes=True)
    assert reports == [({("model.norm.weight", (3,), (model.config.hidden_size,))}, {})]
    assert modeling_utils.log_state_dict_report is log


def test_names_convert_both_ways_as_transformers_saves_and_loads_them(experts):
    model, stored = experts
    state = model.state_dict()
    assert compat.as_stored(model, state).keys() == stored.keys() != state.keys()
    loaded = compat.loaded_names(model, [*stored, "stray.weight"], state)
    assert (loaded.keys(), set(loaded.values())) == (stored.keys(), state.keys())


def test_matrices_are_left_for_later_and_then_merged_as_on_loading(experts, tmp_path):
    original, stored = experts
    later = compat.reading_later({name: one.detach for name, one in stored.items()}, {})
    with later as reads, compat.on_each_tensor(lambda *_: None):
        model = AutoModelForCausalLM.from_pretrained(tmp_path)
    for name, expected in original.named_parameters():
        assert model.get_parameter(name).is_meta == (expected.ndim > 1)
        assert all(torch.equal(reads[name](), expected) for _ in range(2))

"""The private names and patches of torch, transformers, datasets and lm-eval that the harness uses."""

import inspect
from pathlib import Path

import datasets
import pytest
import torch
from lm_eval.api import task
from lm_eval.tasks import TaskManager
from transformers import RwkvConfig, RwkvForCausalLM

from qbench.compat import datasets as patches
from qbench.compat import lm_eval, transformers
from qbench.compat import torch as private
from tiny_models import tiny_model


def test_a_traced_graph_is_compiled_and_forgotten():
    traced = []

    def backend(module, examples):
        traced.append(module)
        return private.compile_graph(module, examples, "eager", {})

    def double(x):
        return x * 2

    for _ in range(2):
        assert torch.compile(double, backend=backend)(torch.ones(1)) == 2
        private.forget_compilations(double)
    assert len(traced) == 2
    assert "config_patches: " in Path(torch.__file__).with_name("_inductor").joinpath("compile_fx.py").read_text()


def test_tensors_are_cloned_and_found_in_trees():
    layer = torch.nn.Linear(2, 2)
    before = layer.weight.data
    private.clone_tensors(layer)
    assert (layer.weight.data_ptr() != before.data_ptr(), torch.equal(layer.weight, before)) == (True, True)
    assert private.tree_leaves(({"a": [1]}, 2)) == [1, 2]


@pytest.mark.parametrize("name", ["_cuda_clearCublasWorkspaces", "_cuda_endAllocateToPool"])
def test_torch_declares_its_private_cuda_calls(name):
    """A build for the CPU lacks the functions, but ships their declarations."""
    assert f"def {name}(" in Path(torch.__file__).with_name("_C").joinpath("__init__.pyi").read_text()


def test_models_say_what_their_caches_hold():
    llama, rwkv = tiny_model("llama"), RwkvForCausalLM(RwkvConfig(vocab_size=8, hidden_size=8, num_hidden_layers=2))
    assert (transformers.compiles_whole(llama), transformers.has_plain_cache(llama)) == (True, True)
    assert not transformers.has_plain_cache(rwkv)
    assert [transformers.attention_implementation(one.config) for one in (llama, rwkv)] == ["sdpa", "eager"]


def test_the_patched_settings_of_datasets_are_still_read():
    source = inspect.getsource(datasets.load)
    with patches.offline_if(True), patches.not_counting_downloads():
        assert (datasets.config.HF_HUB_OFFLINE, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS) == (True, False)
    assert all(f"config.{name}" in source for name in ("HF_HUB_OFFLINE", "HF_UPDATE_DOWNLOAD_COUNTS"))


def test_an_indexed_task_loads_its_data_through_the_patch(tmp_path):
    (file := tmp_path / "own.yaml").write_text(
        "task: own\ndataset_path: local\ntest_split: test\noutput_type: loglikelihood\ndoc_to_text: a\ndoc_to_target: b"
    )
    assert lm_eval.read_task_file(file)["task"] == "own"
    manager, asked = TaskManager(include_defaults=False), []
    manager.task_index["own"] = lm_eval.index_entry("own", "TASK", file, ())

    def load(path, **_):
        asked.append(path)
        return {"test": datasets.Dataset.from_list([{"a": "x", "b": "y"}])}

    with patches.loading_through(load):
        assert isinstance(manager.load("own")["tasks"]["own"], task.Task)
    assert asked == ["local"]

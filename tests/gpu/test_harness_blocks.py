"""A model that goes through a GPU block by block. Without one, the same runs on the CPU."""

import pytest
import torch

from gpu_device import ON_GPU, needs_gpu

pytest.importorskip("pydantic")
pytest.importorskip("transformers")
pytest.importorskip("greenlet")

from split_models import fidelity, load, record
from tiny_models import tiny_model

DEVICE = "cuda:0" if ON_GPU else "cpu"
GPTQ = {"weights": "int4", "method": "gptq"}


def saved(folder, architecture, **sizes):
    tiny_model(architecture, initializer_range=0.1, **sizes).bfloat16().save_pretrained(folder / "model")
    return folder / "model"


@pytest.mark.parametrize(("architecture", "scheme"), [("qwen3_moe", "int8"), ("llama", GPTQ)])
def test_a_split_model_has_the_whole_ones_kl(tmp_path, architecture, scheme):
    folder, found = saved(tmp_path, architecture), []
    for split in (False, True):
        reference, head, _ = record(load(folder, split=split, device=DEVICE, dtype="bfloat16"), tmp_path)
        cell = load(folder, scheme, split=split, device=DEVICE, dtype="bfloat16")
        assert cell.module.device == torch.device(DEVICE)
        found.append(fidelity(cell, reference, head).kl)
    assert found[1] == pytest.approx(found[0], rel=0.02)  # some GPU kernels add in no fixed order


@needs_gpu
def test_the_gpu_holds_a_few_blocks_at_most(tmp_path):
    folder = saved(tmp_path, "llama", num_hidden_layers=32, hidden_size=512, intermediate_size=2048)
    record(load(folder, split=True, device=DEVICE), tmp_path)  # libraries take their workspaces
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    record(load(folder, split=True, device=DEVICE), tmp_path)
    assert torch.cuda.max_memory_allocated() - before < (folder / "model.safetensors").stat().st_size / 8

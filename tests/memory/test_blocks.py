"""What a split model keeps in memory, how often it reads a block, and what it refuses."""

import errno
from collections import Counter
from functools import partial
from itertools import groupby
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaModel

from qbench.backends.torch.scoring import reference
from qbench.backends.torch.scoring.generation import generate, limit_cache
from qbench.measurements import divergence
from qbench.store.suite_schema import Speed
from qbench.system.errors import OutOfMemoryError, TooLargeError
from qbench_kernels.errors import QbenchError
from qbench_quantizers.layers import blocks as blocks_module
from qbench_quantizers.layers.blocks import blocks_of, is_loaded, matrices
from qbench_quantizers.layers.mapped import Scratch
from qbench_quantizers.layers.passes import together
from split_models import WINDOWS, fidelity, load, record, sequences, weights
from tiny_models import tiny_config, tiny_model


@pytest.fixture
def folder(tmp_path):
    tiny_model("llama", num_hidden_layers=3, initializer_range=0.1).bfloat16().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def reads(monkeypatch):
    """The block of each matrix that is loaded, in order."""
    found, load = [], blocks_module.Home.load
    monkeypatch.setattr(blocks_module.Home, "load", lambda home, **k: found.append(home.block) or load(home, **k))
    return found


def visits(model, reads):
    """The numbers of the blocks as they were loaded."""
    layers = list(model.module.model.layers)
    return [layers.index(block) for block, _ in groupby(reads) if block in layers]


def test_all_windows_pass_a_block_before_the_next_is_read(folder, tmp_path, reads):
    stored = record(load(folder, split=False), tmp_path)[:2]
    cell = load(folder, "int4", split=True)
    reads.clear()
    together_, once = fidelity(cell, *stored), visits(cell, reads)
    reads.clear()
    blocks_of(cell.module).spare_bytes = 0
    assert fidelity(cell, *stored) == together_
    assert (once, visits(cell, reads)) == ([0, 1, 2], [0, 1, 2] * len(WINDOWS.ids))


def test_loading_a_baseline_reads_only_its_first_blocks(tmp_path, reads):
    tiny_model("llama", num_hidden_layers=12).save_pretrained(tmp_path / "model")
    assert set(visits(load(tmp_path / "model", split=True), reads)) == set(range(8))


def test_only_one_block_is_ever_loaded(folder, monkeypatch):
    most, load_one = Counter(), blocks_module.Home.load

    def counting(home, **options):
        load_one(home, **options)
        most[sum(any(map(is_loaded, matrices(block))) for block in home.blocks.stacked if block is not home.block)] += 1

    monkeypatch.setattr(blocks_module.Home, "load", counting)
    load(folder, {"weights": "int4", "method": "gptq"}, split=True)
    assert list(most) == [0]


def test_a_model_with_no_head_of_its_own_replays_the_reference_without_a_block(folder, tmp_path, reads):
    baseline = load(folder, split=False)
    path = record(baseline, tmp_path)[0]
    with path.open("rb") as file, torch.inference_mode():
        replayed = list(reference.replayed(file, None, None, baseline.options, 3))
        expected = [next(baseline.logits(ids, at[0])) for ids, at in zip(WINDOWS.ids, WINDOWS.scored, strict=True)]
    assert list(map(torch.equal, replayed, expected)) == [True] * 3
    assert {type(block).__name__ for block in reads} == {"PackedEmbedding", "PackedLinear"}


def test_long_windows_are_scored_in_slices(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("qbench.backends.torch.scoring.logits._SLICE_ELEMENTS", 5 * 96)
    stored = record(load(folder, split=True), tmp_path)[:2]
    assert fidelity(load(folder, "int4", split=True), *stored) == fidelity(load(folder, "int4", split=False), *stored)


def test_a_split_model_writes_the_whole_ones_replies(folder):
    whole, split = (load(folder, "int8", split=split).module for split in (False, True))
    assert generate(split, sequences(5, 9), 4) == (expected := generate(whole, sequences(5, 9), 4))
    limit_cache(split, 0)
    rows = []
    with split.register_forward_hook(lambda _, args, output: rows.append(len(output.logits))):
        assert generate(split, sequences(5, 9), 4) == expected
    assert rows[-6:] == [1] * 6


def test_a_packed_model_that_fits_ends_whole_and_can_be_timed(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(Scratch, "put", lambda *_: pytest.fail("nothing needs the disk"))
    floats = 4 * sum(one.numel() for one in tiny_model("llama", num_hidden_layers=3).parameters())
    joined, whole = load(folder, "int4", split=lambda _, nbytes: nbytes < floats), load(folder, "int4", split=False)
    stored = record(load(folder, split=False), tmp_path)[:2]
    assert (weights(joined), fidelity(joined, *stored)) == (weights(whole), fidelity(whole, *stored))
    assert (blocks_of(joined.module), joined.weights().notices) == (None, whole.weights().notices)
    assert joined.time_round(Speed(prompt=4, generate=2), 1, 2).decode > 0
    with pytest.raises(TooLargeError, match="does not fit in memory"):
        load(folder, split=True).time_round(Speed(prompt=4, generate=2), 1, 2)


def test_random_weights_are_drawn_block_by_block_and_alike_each_time(tmp_path):
    tiny_config("qwen3_moe", dtype="bfloat16").save_pretrained(folder := tmp_path / "model")
    whole, split, again = (load(folder, "int4", split=split, random=True) for split in (False, True, True))
    assert weights(split) == weights(again)
    for own, other in zip(split.weights().weights.plan, whole.weights().weights.plan, strict=True):
        assert (own.name, own.format, own.nbytes) == (other.name, other.format, other.nbytes)
        assert (own.squared_error or 0) == pytest.approx(other.squared_error or 0, rel=0.2)
    assert split.weights().is_provisional
    assert divergence.measure_losses(split, WINDOWS, lambda _: None).samples.losses.nll[0] == pytest.approx(4.56, 0.05)


def test_a_failed_pass_ends_the_others_and_leaves_the_model_usable(folder):
    model, ended = load(folder, split=True).module, []

    def run(*ids):
        try:
            return model(torch.tensor([ids]), use_cache=False).logits
        finally:
            ended.append(ids)

    with pytest.raises(QbenchError, match="500"):
        list(together(model, [partial(run, 3, 4), partial(run, 500)]))
    assert ended == [(500,), (3, 4)]
    assert torch.equal(run(3, 4), load(folder, split=False).module(torch.tensor([[3, 4]]), use_cache=False).logits)


def reading_a_block_from_outside(self, forward, **inputs):
    output = forward(self, **inputs)
    output.last_hidden_state += self.layers[0].mlp.up_proj.weight[0]
    return output


def keeping_its_input(self, forward, **inputs):
    self.ids = inputs["input_ids"]
    output = forward(self, **inputs)
    output.last_hidden_state += self.ids[..., None]
    return output


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(reading_a_block_from_outside, "reads a block's weights from outside"), (keeping_its_input, "keeps the state")],
)
def test_an_architecture_that_splitting_would_change_is_refused(folder, monkeypatch, fault, cause):
    forward = LlamaModel.forward
    monkeypatch.setattr(LlamaModel, "forward", lambda self, **inputs: fault(self, forward, **inputs))
    with pytest.raises(OutOfMemoryError, match=f'cannot go block by block, because "llama" {cause}'):
        load(folder, "int8", split=True)


def test_what_needs_the_whole_model_is_refused_before_any_work(folder, tmp_path):
    config = AutoConfig.for_model("rwkv", vocab_size=96, hidden_size=32, num_hidden_layers=2)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "rwkv")
    with pytest.raises(OutOfMemoryError, match='"rwkv" rewrites its weights as it runs'):
        load(tmp_path / "rwkv", split=True)
    with pytest.raises(OutOfMemoryError, match="fine-tuning trains all the blocks"):
        load(folder, {"weights": "int4", "method": "finetune"}, split=True)
    with pytest.raises(OutOfMemoryError, match='"yaqa" takes gradients through all the blocks'):
        load(folder, {"weights": "int4", "method": "yaqa"}, split=True)


def test_a_checkpoint_that_is_written_to_meanwhile_gives_no_figure(folder, tmp_path):
    baseline = load(folder, split=True)
    tiny_model("llama", 1, num_hidden_layers=3).bfloat16().save_pretrained(folder)
    with pytest.raises(QbenchError, match="changed while it was being read"):
        record(baseline, tmp_path)


def test_a_checkpoint_that_lacks_a_block_is_refused_as_a_whole_one_is(folder):
    tiny_config("llama", num_hidden_layers=4).save_pretrained(folder)
    with pytest.raises(QbenchError, match="lacks 9 of the model's weights"):
        load(folder, split=True)


def test_a_full_disk_is_named_with_its_remedy(folder, monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("qbench_quantizers.layers.mapped.tempfile.TemporaryFile", full)
    with pytest.raises(QbenchError, match=r"No space left on device\. Free some space, or set QBENCH_CACHE"):
        load(folder, "int8", split=True)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(QbenchError, match=r"GB are free\. Free some space"):
        load(folder, "int8", split=True)


@pytest.mark.parametrize("seed", range(3))
def test_the_scratch_file_gives_back_the_last_tensor_of_each_slot(tmp_path, seed):
    scratch, expected, generator = Scratch(tmp_path), {}, torch.Generator().manual_seed(seed)
    for step, (slot, rows, kind) in enumerate(torch.randint(3, (60, 3), generator=generator).tolist()):
        tensor = (99 * torch.rand(5, rows + 1, generator=generator)).to(
            (torch.uint8, torch.bfloat16, torch.float32)[kind]
        )
        expected[slot or -step] = scratch.put(tensor.T, slot or None), tensor.T
        assert all(torch.equal(read(), wanted) for read, wanted in expected.values())
    assert not list(tmp_path.iterdir())

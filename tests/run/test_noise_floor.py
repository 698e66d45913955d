"""The KL that bfloat16 alone causes, on the baseline's cell."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import qbench
from chat_models import conversations, save_chat_model, write_records
from qbench.data.python_docs import evaluation_text
from qbench.protocols.pool import WorkerPool
from qbench.system.errors import shortage
from suite_files import language_model, save_checkpoint, tiny_tokenizer, write_fake_suite, write_suite

FLOOR = "[fidelity]\ntokens = 384\ncontext = 32\nnoise_floor = true\n"


@pytest.mark.slow
@pytest.mark.parametrize("stored", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_it_equals_a_plain_computation_on_the_first_windows(project, monkeypatch, stored):
    save_checkpoint("floats", language_model().to(stored))
    baseline, cell = qbench.run(suite := write_suite(".", FLOOR, models=["./floats"])).cells
    models = [AutoModelForCausalLM.from_pretrained("floats", dtype=one) for one in (torch.float32, torch.bfloat16)]
    windows = torch.tensor(tiny_tokenizer().encode(evaluation_text()[:5000])[:256]).view(8, 1, 32)
    with torch.no_grad():
        p, q = (torch.cat([one(ids).logits[0, :-1] for ids in windows]).double().log_softmax(1) for one in models)
    floor = baseline.metrics["kl_noise_floor"]
    assert floor.value == pytest.approx(float((p.exp() * (p - q)).sum(1).mean()), rel=0.01)
    assert 0 < floor.low < floor.value < floor.high
    assert baseline.protocol["noise floor"] == {"dtype": "bfloat16", "tokens": 256, "windows": 8}
    assert "kl_noise_floor" not in cell.metrics
    assert "KL of bfloat16 alone" in Path("results/suite/report.md").read_text()
    monkeypatch.delattr(WorkerPool, "load")  # it is cached
    assert qbench.run(suite).cells[0].metrics["kl_noise_floor"] == floor


@pytest.mark.slow
def test_records_have_it_unless_it_is_switched_off_and_plain_text_does_not(project):
    chat, records = save_chat_model(), f'text = "{write_records("chats.jsonl", conversations())}"'
    floors = [
        qbench.run(write_suite(".", "[fidelity]\ntokens = 512", keys, models=[chat], schemes=["baseline"]))
        .cells[0]
        .value("kl_noise_floor")
        for keys in (records, f"{records}\nnoise_floor = false", "")
    ]
    assert (floors[0] > 0, *floors[1:]) == (True, None, None)


@pytest.mark.slow
def test_it_is_null_where_the_baseline_is_in_bfloat16(project):
    save_checkpoint("floats")
    suite = write_suite(".", FLOOR, models=['{ path = "./floats", dtype = "bfloat16" }'], schemes=["baseline"])
    floor = qbench.run(suite).cells[0].metrics["kl_noise_floor"]
    assert (floor.value, floor.reason) == (None, "the baseline already runs in bfloat16")


@pytest.mark.slow
def test_a_lack_of_memory_leaves_it_null_until_there_is_room(project, monkeypatch):
    def load(pool, job, artifact, real=WorkerPool.load):
        if job.source.ref.dtype == "bfloat16":
            raise shortage("memory", "")
        return real(pool, job, artifact)

    save_checkpoint("floats")
    suite = write_suite(".", FLOOR, models=["./floats"], schemes=["baseline"])
    with monkeypatch.context() as patch:
        patch.setattr(WorkerPool, "load", load)
        results = qbench.run(suite)
    assert (results.passed, "does not fit" in results.cells[0].metrics["kl_noise_floor"].reason) == (True, True)
    assert qbench.run(suite).cells[0].value("kl_noise_floor") > 0


def test_a_model_in_memory_is_checked_without_it(request):
    fidelity = {"tokens": 64, "context": 32, "noise_floor": True}
    check = request.getfixturevalue("qbench").check
    cell = check(language_model(), tiny_tokenizer(), "int8", gates={"metric": "coverage", "min": 0}, fidelity=fidelity)
    assert cell.value("kl") > 0


def test_another_backend_says_why_it_has_none_and_no_gate_takes_it(project):
    floor = qbench.run(write_fake_suite(project, FLOOR)).cells[0].metrics["kl_noise_floor"]
    assert (floor.value, floor.reason) == (None, "fake cannot run the model in bfloat16")
    with pytest.raises(qbench.QbenchError, match="no scheme changes"):
        qbench.run(write_fake_suite(project, FLOOR, '[[gates]]\nmetric = "kl_noise_floor"\nmax = 1'))

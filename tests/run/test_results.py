"""What a run measures and writes."""

import csv
import json
import sys
import threading

import pytest
import torch
import transformers

import qbench
from qbench.backends.torch.loading import checkpoints as loading
from suite_files import (
    CLOZE,
    FIDELITY,
    SPEED,
    language_model,
    save_checkpoint,
    stored_cells,
    write_fake_suite,
    write_suite,
)
from worker_requests import before_request

METRICS = [
    "weight_bytes",
    "bits_per_weight",
    "coverage",
    "weight_mse",
    "weight_sqnr_db",
    "quantize_seconds",
    "kl",
    "kl_p99",
    "top1_agreement",
    "perplexity",
    "perplexity_ratio",
    "prefill_tps",
    "decode_tps",
    "ttft_ms",
    "prefill_speedup",
    "decode_speedup",
    "decode_tps@2",
    "decode_speedup@2",
    "builtin_cloze.acc",
    "builtin_cloze.acc.delta",
    "builtin_cloze.perplexity.recovery",
    "builtin_cloze.flips",
]


@pytest.mark.slow
def test_a_run_measures_everything_and_writes_every_report(project, cli):
    result = cli("run", write_suite(project, FIDELITY, CLOZE, SPEED + "batch = [1, 2]", schemes=["int8", "mxfp4"]))
    assert result.code == 0, result.output
    assert "3 passed" in result.output
    assert "left]" in result.output
    assert "\x1b" not in result.output
    cells = stored_cells()
    assert list(cells) == ["tiny::baseline", "tiny::int8", "tiny::mxfp4"]
    baseline, int8, mxfp4 = ({name: one["value"] for name, one in cell["metrics"].items()} for cell in cells.values())
    assert [name for name in METRICS if int8[name] is None] == []
    assert (baseline["kl"], baseline["perplexity_ratio"], baseline["bits_per_weight"]) == (0, 1, 32)
    assert 0 < 10 * int8["kl"] < mxfp4["kl"]
    assert mxfp4["perplexity_ratio"] == pytest.approx(mxfp4["perplexity"] / baseline["perplexity"])
    samples = cells["tiny::int8"]["samples"]
    assert len(samples["fidelity"]["kl"]) == len(samples["tasks"]["builtin_cloze"]["scores"]["acc"]["items"]) == 8
    assert [(one["batch"], len(one["baseline"]["decode"])) for one in samples["speed"]] == [(1, 4), (2, 4)]
    folder = project / "results/suite"
    assert [row["id"] for row in csv.DictReader((folder / "results.csv").open(encoding="utf-8-sig"))] == list(cells)
    for report in ("report.md", "report.html"):
        before = (folder / report).read_text()
        assert "float32" in before
        (folder / report).unlink()
        assert cli("report", folder).code == 0
        assert (folder / report).read_text() == before


def test_size_and_error_follow_from_int8s_definition(project):
    model = language_model("gpt2")
    save_checkpoint(project / "gpt", model)
    results = qbench.run(write_suite(project, models=["./gpt"]))
    weights = [tensor.detach().T for name, tensor in model.named_parameters() if ".c_" in name and "weight" in name]
    scales = [weight.abs().amax(1, keepdim=True) / 127 for weight in weights]
    error = sum(((w / s).round() * s - w).double().square().sum() for w, s in zip(weights, scales, strict=True))
    packed, total = sum(map(torch.numel, weights)), sum(map(torch.numel, model.parameters()))
    row = results.to_pandas().set_index("id").loc["gpt::int8"]
    assert row.weight_bytes == packed + 4 * sum(map(len, weights)) + 4 * (total - packed)
    assert row.coverage == packed / total
    assert row.weight_mse == pytest.approx(float(error / packed), rel=1e-4)
    assert results.passed
    assert "kl" not in row


@pytest.mark.slow
def test_a_half_precision_checkpoint_keeps_its_size_and_computes_in_float32_unless_told(project):
    save_checkpoint(project / "half", language_model().bfloat16())
    models = ["./half", '{ path = "./half", name = "as-is", dtype = "bfloat16" }']
    default, _, as_is, packed = qbench.run(write_suite(project, FIDELITY, models=models)).cells
    assert (default.dtype, default.checkpoint_dtype, as_is.dtype) == ("float32", "bfloat16", "bfloat16")
    assert (default.float_dtype, default.value("file_bytes")) == (
        "bfloat16",
        (project / "half/model.safetensors").stat().st_size,
    )
    assert default.value("weight_bytes") == default.checkpoint_bytes == as_is.value("weight_bytes")
    assert 0 < packed.value("kl") < 0.01


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_falls_by_the_bytes_saved(project):
    save_checkpoint(project / "wide", language_model(hidden_size=1024, intermediate_size=4096, vocab_size=8192))
    sections = ['[scheme.all]\nweights = "int4"\nhead = "int4"', FIDELITY, SPEED]
    baseline, packed = qbench.run(write_suite(project, *sections, models=["./wide"], schemes=["all"])).cells
    saved = baseline.value("weight_bytes") - packed.value("weight_bytes")
    assert baseline.value("peak_memory_bytes") - packed.value("peak_memory_bytes") == pytest.approx(saved, rel=0.1)


def test_no_other_thread_reads_weights_for_a_cpu_since_its_heap_would_keep_them(project, monkeypatch):
    started, start, cpu = [], threading.Thread.start, torch.device("cpu")
    monkeypatch.setattr(threading.Thread, "start", lambda thread: started.append(thread.name) or start(thread))
    loading.load_model(project / "tiny", None, cpu, False)
    loading.load_as(transformers.AutoModelForCausalLM, project / "tiny", None, cpu, False, None)
    assert [name for name in started if name.startswith("ThreadPoolExecutor")] == []


def test_a_cell_too_large_to_sit_beside_its_baseline_is_timed_in_turn(project, monkeypatch):
    before_request(monkeypatch, lambda request: False if request.name == "has_room" else None)
    cell = qbench.run(write_suite(project, FIDELITY, SPEED)).cells[1]
    assert (cell.status, cell.samples.speed[0].alternated) == ("passed", False)
    assert "timed in turn" in cell.notices[0]
    assert cell.metrics["decode_speedup"].low > 0


def test_without_a_tokenizer_only_size_and_speed_can_be_measured(project, cli):
    language_model().save_pretrained(project / "bare")
    assert cli("run", write_suite(project, SPEED, models=["./bare"])).code == 0
    refused = cli("run", write_suite(project, FIDELITY, models=["./bare"]))
    assert refused.code == 4
    assert "tokenizer" in refused.output


def test_an_unreadable_results_file_is_kept_and_a_newer_one_is_left_alone(project, cli):
    suite, file = write_fake_suite(project), project / "results/suite/results.json"
    file.parent.mkdir(parents=True)
    file.write_text('{"format_version": 2}')
    refused = cli("run", suite)
    assert (refused.code, file.read_text()) == (4, '{"format_version": 2}')
    assert "newer than this qbench" in refused.output
    file.write_text('{"another": "program"}')
    assert cli("run", suite).code == 0
    assert json.loads(file.with_suffix(".1.old").read_text()) == {"another": "program"}


@pytest.mark.parametrize(("bos", "policy"), [("added", "one BOS"), ("none", "no BOS")])
def test_both_cells_record_one_bos_policy(project, bos, policy):
    save_checkpoint(project / "own", bos=bos)
    baseline, cell = qbench.run(write_suite(project, FIDELITY, CLOZE, models=["./own"])).cells
    assert cell.protocol["tasks"]["bos"] == baseline.protocol["tasks"]["bos"]
    assert cell.protocol["tasks"]["bos"].startswith(policy)
    assert cell.protocol["fidelity"]["special_tokens"] == (
        "BOS first in each window" if bos == "added" else "none added"
    )
    assert cell.samples.fidelity.fingerprint == baseline.samples.fidelity.fingerprint

"""Whole runs whose model was released in MXFP4 or FP8."""

import json
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import qbench
from qbench.backends.gguf.conversion import lossless_type
from qbench.backends.torch.loading.room import Room
from qbench.backends.torch.loading.weighing import weigh_checkpoint
from qbench.protocols.inputs import QUANTIZED, Artifact
from qbench_quantizers.inference.narrowing import widened
from qbench_quantizers.layers.blocks import blocks_of
from quantized_checkpoints import edit_settings, save_fp8, save_gptq, save_mxfp4
from split_models import load
from suite_files import FIDELITY, SPEED, language_model, tiny_tokenizer, write_suite
from tiny_models import token_ids


def stored_bytes(folder):
    return sum(one.nbytes for one in load_file(Path(folder, "model.safetensors")).values())


@pytest.mark.slow
def test_a_release_is_the_baseline_at_its_own_size_and_is_called_one_everywhere(project, cli):
    twin = save_mxfp4(language_model("gpt_oss", num_hidden_layers=1).bfloat16(), Path("release"))
    for folder in ("release", twin):
        tiny_tokenizer().save_pretrained(folder)
    itself = '[scheme.itself]\ncheckpoint = "./release"\nmodels = "release"\n'
    suite = write_suite(project, itself, FIDELITY, SPEED, models=["./release", f"./{twin}"], schemes=["int8", "itself"])
    result, cells = cli("run", suite), {cell.id: cell for cell in qbench.run(suite).cells}
    baseline, int8, itself = (cells[f"release::{name}"] for name in ("baseline", "int8", "itself"))
    assert result.code == 0
    for cell in (baseline, int8):
        for name in ("perplexity", "kl"):
            assert cell.value(name) == pytest.approx(cells[f"{twin}::{cell.scheme}"].value(name), rel=1e-3)
    assert (itself.value("kl"), itself.value("weight_mse"), baseline.value("weight_mse")) == (0, 0, 0)
    assert baseline.value("weight_bytes") == itself.value("weight_bytes") == stored_bytes("release")
    assert {(cell.checkpoint_format, cell.checkpoint_bytes) for cell in (baseline, int8, itself)} == {
        ("mxfp4", stored_bytes("release"))
    }
    assert (cells[f"{twin}::int8"].checkpoint_format, "fused" in baseline.kernels["mxfp4"]) == (None, True)

    said = " ".join(result.output.split())
    assert "The baseline is itself quantized: release (MXFP4 release)" in said
    assert "against the MXFP4 release and not a float model" in said
    assert "(100% of the MXFP4 release)" in said
    assert "The MXFP4 release itself is no larger, and loses nothing" in said
    assert "The reference is the MXFP4 release" in Path("results/suite/report.html").read_text()
    assert cli("leaderboard", "results/suite", "--out", "board").code == 0
    assert "against its MXFP4 release" in Path("board/leaderboard.md").read_text()
    rows = json.loads(Path("board/leaderboard.json").read_text())["rows"]
    assert {row["model"] for row in rows if row.get("checkpoint_format") == "mxfp4"} == {"release"}


def test_a_reference_runs_with_float_activations_and_stays_packed_after_it_is_watched(tmp_path):
    twin = save_fp8(language_model(num_hidden_layers=1).bfloat16(), folder := tmp_path / "q", (1, None))
    baseline, expected = load(folder, split=False), AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32)
    model, result = baseline.module, baseline.weights()
    torch.testing.assert_close(model(token_ids()).logits, expected(token_ids()).logits.detach())
    assert (result.weights.activations, result.weights.checkpoint_format, lossless_type(folder)) == (None, "fp8", "f32")
    assert "float activations, though its config asks for fp8" in result.notices[0]
    before = str(model)
    with widened(model):
        assert "fp8" not in str(model)
    assert str(model) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "write", "schemes"),
    [
        ("qwen3_moe", partial(save_fp8, tile=(1, None)), [None, "int4"]),
        ("gpt_oss", save_mxfp4, [None]),
        ("qwen3_moe", partial(save_gptq, group=16, act_order=True), []),
    ],
)
def test_block_by_block_gives_the_whole_models_logits_and_errors(tmp_path, architecture, write, schemes):
    write(model := language_model(architecture).bfloat16(), folder := tmp_path / "q")
    model.save_pretrained(original := tmp_path / "floats")

    def figures(split):
        cells = [load(original, split=split, artifact=Artifact(QUANTIZED, folder))]
        cells += [load(folder, scheme, split=split) for scheme in schemes]
        assert {blocks_of(cell.module) is not None for cell in cells} == {split}
        with mock.patch.object(Room, "fits", return_value=not split), torch.no_grad():
            plan = weigh_checkpoint(folder, cells[0].options).weights.plan
            return [cell.module(token_ids()).logits.tolist() for cell in cells], plan

    assert (found := figures(split=True)) == figures(split=False)
    assert not schemes or all(row.squared_error for row in found[1] if row.format)


def test_a_variant_that_cannot_be_read_stops_the_run_before_any_work(project, cli, measured):
    save_fp8(language_model(), Path("release"))
    edit_settings("release", expert_dtype="fp4")
    result = cli("run", write_suite(project, models=["./release"]))
    assert (result.code, measured, "expert_dtype = 'fp4'" in result.output) == (4, [], True)

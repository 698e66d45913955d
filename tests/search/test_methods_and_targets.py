"""Searches under a method, for a target, and with estimates that are wrong."""

import json
import tomllib
from pathlib import Path

import pytest

from gguf_models import WIDE, uneven_model
from qbench.data.python_docs import calibration_text
from qbench.search.language import LanguageModel
from qbench.search.subject import Trials
from qbench.workers.client import ProcessWorker
from suite_files import language_model, save_checkpoint, stored_cells
from synthetic_gguf import read_tensors

SMALL = ("--tokens", 512, "--held-out-tokens", 512, "-c", 64)
QUICK = (*SMALL, "--no-compare")


def searched(cli, *arguments):
    done = cli("search", *arguments)
    assert done.code == 0, done.output
    return json.loads(Path("recipe.json").read_text()), done.output


@pytest.mark.slow
def test_a_gguf_recipe_under_gptq_is_measured_as_it_is_exported_and_packs_positions(cli, project):
    save_checkpoint(project / "wide", uneven_model("gpt2", **WIDE))
    options = "--to", "gguf", "--formats", "q3_k,q4_0,q4_k,q6_k", "--method", "gptq", "--runs", 0
    found, output = searched(cli, "wide", "--bits", 4.5, *options, *QUICK)
    assert tomllib.loads(Path("recipe.toml").read_text())["scheme"]["searched"]["method"] == "gptq"
    assert (found["formats"]["transformer.wpe.weight"], Path("recipe.sh").exists()) == ("q4_0", False)
    [command] = (line.split() for line in output.splitlines() if "qbench export" in line)
    assert cli(*command[1:]).code == 0
    ours = found["measured"]["searched"]
    assert sum(len(data) for _, data in read_tensors(Path("model-searched.gguf")).values()) == ours["weight_bytes"]
    lines = 'models = ["./wide"]', 'schemes = ["file"]', 'scheme.file.file = "model-searched.gguf"'
    Path("file.toml").write_text("\n".join([*lines, "fidelity = { tokens = 512, context = 64 }"]))
    assert cli("run", "file.toml").code == 0
    kl = stored_cells("results/file")["wide::file"]["metrics"]["kl"]["value"]
    assert kl == pytest.approx(ours["kl"]["value"], rel=1e-3)
    assert ours["estimated_kl"] == pytest.approx(kl, rel=0.4)


@pytest.mark.slow
def test_a_recipe_for_vllm_keeps_fused_projections_and_experts_alike_and_exports(cli, project):
    model = language_model("mixtral", tie_word_embeddings=True).requires_grad_(False)
    model.model.layers[0].self_attn.v_proj.weight *= 4
    save_checkpoint(project / "moe", model)
    options = "--to", "compressed-tensors", "--formats", "int3,int4:symmetric=true,int6,int8", "--runs", 0
    found, _ = searched(cli, "moe", "--bits", 8, *options, *QUICK)
    formats = found["formats"]
    for layer in (0, 1):
        assert len({formats[f"model.layers.{layer}.self_attn.{one}_proj.weight"] for one in "qkv"}) == 1
    [experts] = {format for name, format in formats.items() if "experts" in name}
    assert experts in ("int4:symmetric=true", "int8")  # their zero points would not be read
    assert formats["model.embed_tokens.weight"] == "keep"
    assert cli("export", "moe", "recipe.toml::searched", "--to", "compressed-tensors", "-o", "out").code == 0


@pytest.mark.slow
def test_misleading_estimates_end_in_the_stock_scheme_with_the_rest_spent_on_it(cli, project, monkeypatch):
    costs = LanguageModel.costs

    def misleading(*arguments):
        """One layer is said not to matter."""
        found = costs(*arguments)
        for name in (name for name in found.options if "layers.0" in name):
            found.options[name] = [one._replace(kl=one.kl / 1e6) for one in found.options[name]]
        return found

    monkeypatch.setattr(LanguageModel, "costs", misleading)
    options = "tiny", "--bits", 5, "--formats", "int2,int4,int5,int8", *QUICK
    unchecked, (found, output) = searched(cli, *options, "--runs", 0)[0], searched(cli, *options)
    assert "int2" in unchecked["formats"].values()
    assert "all int4 measured better" in output.lower()
    assert {*found["formats"].values()} - {"int8"} == {"int4", "int5"}
    assert found["measured"]["searched"]["kl"]["value"] < unchecked["measured"]["searched"]["kl"]["value"]
    assert found["measured"]["searched"]["weight_bytes"] >= 0.99 * unchecked["measured"]["searched"]["weight_bytes"]


@pytest.mark.slow
def test_experts_that_no_token_reaches_keep_the_stock_format(cli, project):
    model = language_model("mixtral").requires_grad_(False)
    layer = model.model.layers[1]
    layer.mlp.gate.weight.zero_()  # every token then goes to the same two experts
    layer.mlp.experts.down_proj *= 1e-3  # and those hardly matter
    save_checkpoint(project / "moe", model)
    found, output = searched(cli, "moe", "--bits", 5, "--formats", "int2,int4,int8", "--runs", 0, *QUICK)
    assert {format for name, format in found["formats"].items() if "1.mlp.experts" in name} == {"int4"}
    assert "tokens reached an expert in 2 weights" in output


@pytest.mark.slow
def test_importance_is_collected_once(cli, project, monkeypatch):
    targets, request = [], ProcessWorker.request

    def spy(worker, target, *arguments, **options):
        targets.append(target)
        return request(worker, target, *arguments, **options)

    monkeypatch.setattr(ProcessWorker, "request", spy)
    Path("text.txt").write_text(calibration_text()[:9000])
    searched(cli, "tiny", "--bits", 5.5, "--formats", "gguf", "--method", "imatrix", "--text", "text.txt", *QUICK)
    assert Path("recipe.imatrix.gguf").exists()
    assert [one for one in targets if "record" in one and "reference" not in one and "head" not in one] == ["record"]


@pytest.mark.slow
@pytest.mark.parametrize("budget", [("--bits", 5), ("--max-kl", 0.02)])
def test_runs_under_a_method_correct_estimates_that_are_far_off(cli, project, monkeypatch, budget):
    costs, measure, tried, calibrated = LanguageModel.costs, Trials.measure, [], []

    def misleading(*arguments):
        found = costs(*arguments)
        for name in ("lm_head.weight", "model.embed_tokens.weight"):
            found.options[name] = [one._replace(kl=one.kl / 30) for one in found.options[name]]
        return found

    def spy(trials, schemes, *, held_out=True):
        tried.extend([*schemes] * (not held_out))
        cells = measure(trials, schemes, held_out=held_out)
        calibrated.extend(cells[name].protocol["calibration"]["fingerprint"] for name in schemes)
        return cells

    monkeypatch.setattr(LanguageModel, "costs", misleading)
    monkeypatch.setattr(Trials, "measure", spy)
    found, _ = searched(cli, "tiny", *budget, "--formats", "int2,int3,int4,int6", "--method", "gptq", *QUICK)
    ours = found["measured"]["searched"]
    assert found["formats"]["lm_head.weight"] in ("int4", "int6")
    assert ours["estimated_kl"] == pytest.approx(ours["kl"]["value"], rel=0.4)
    assert (len(tried) <= 6, len(set(calibrated))) == (True, 1)
    assert budget[0] == "--bits" or 0.01 < ours["kl"]["high"] <= 0.02

"""Models that are built from a config alone."""

import csv
import json
import math
import shutil
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest

import qbench
from qbench.artifacts.models import ModelRef, locate
from qbench.backends.torch.loading import checkpoints as loading
from qbench.data.hub import Listing
from qbench.execute.engine import Options, Run
from qbench.store.cache import Cache
from qbench.suite.load import load_suite, shipped_suites
from qbench_quantizers.dispatch import plan_model
from suite_files import CLOZE, FIDELITY, SPEED, language_model, stored_cells, write_suite

CONFIG = (
    'model_type = "llama", vocab_size = 96, hidden_size = 64, intermediate_size = 128, num_hidden_layers = 1, '
    "num_attention_heads = 4, rope_theta = 1e4"
)
PARAMETERS = 2 * 96 * 64 + 4 * 64 * 64 + 3 * 64 * 128 + 3 * 64


def inline(config=CONFIG, more=""):
    return f'{{ name = "shape", weights = "random", config = {{ {config} }}{more} }}'


@pytest.mark.slow
def test_random_weights_are_labelled_everywhere_and_never_show_quality(project, cli):
    gate = '[[gates]]\nmetric = "kl"\nmax = 100\n[[gates]]\nmetric = "builtin_cloze.acc"\nmin = -1'
    suite = write_suite(project, FIDELITY, CLOZE, SPEED, gate, models=[inline(), "./tiny"])
    result = cli("run", suite, "--junit-xml", "cells.xml", "-v")
    cells = stored_cells()
    assert (result.code, [cell["status"] for cell in cells.values()]) == (1, ["passed", "failed", "passed", "passed"])
    assert [gate["status"] for gate in cells["shape::int8"]["gates"]] == ["failed", "failed"]
    assert cells["shape::baseline"]["metrics"]["weight_bytes"]["value"] == 4 * PARAMETERS
    for cell in (cells["shape::baseline"], cells["shape::int8"]):
        assert cell["protocol"]["model"]["weights"] == "random"
        assert cell["metrics"]["decode_tps"]["value"] > 0 < cell["metrics"]["peak_memory_bytes"]["value"]
        for name in ("kl", "perplexity", "top1_agreement", "builtin_cloze.acc", "builtin_cloze.flips"):
            assert cell["metrics"][name] == {
                "value": None,
                "reason": "the weights are random, so it would mean nothing",
            }
    assert "weights" not in cells["tiny::int8"]["protocol"]["model"]
    for words in (result.output, *(Path("results/suite", name).read_text() for name in ("report.md", "report.html"))):
        assert "Random weights: shape." in words
        assert "no Pareto front: the weights are random" in words
    assert "No answer: the weights are random" in cli("report", "results/suite").output
    assert "The weights are random" in Path("results/suite/results.csv").read_text()
    labelled = ElementTree.parse("cells.xml").iterfind(".//property[@name='weights'][@value='random']/../..")
    assert [case.get("name") for case in labelled] == ["shape::baseline", "shape::int8"]
    assert cli("gate", "results/suite").code == 1

    assert cli("leaderboard", "results/suite", "--out", "board").code == 0
    board = json.loads(Path("board/leaderboard.json").read_text())
    row = next(row for row in board["rows"] if row["id"] == "shape::int8")
    ranked = {key: place for key, place in row["ranks"].items() if place["rank"]}
    assert ranked.keys() == {"decode_speedup", "decode_tps", "weight_bytes"}
    for place in ranked.values():
        group = board["groups"][place["group"] - 1]
        assert (group["model"], "random weights" in group["conditions"]) == ("shape", True)
    assert "int8 (random weights, failed)" in Path("board/leaderboard.md").read_text()
    assert "random weights" in Path("board/index.html").read_text()
    labels = {
        row["model"]: row["weights"] for row in csv.DictReader(Path("board/leaderboard.csv").read_text().splitlines())
    }
    assert labels == {"shape": "random", "tiny": "checkpoint"}
    recipe = tomllib.loads(row["command"].partition("\n")[2].partition("\nSUITE")[0])
    assert recipe["models"][0]["config"] == tomllib.loads(CONFIG.replace(", ", "\n"))


@pytest.mark.slow
def test_a_folder_needs_only_its_config_and_the_weights_are_seeded(project, measured):
    language_model(seed=1).save_pretrained(project / "tiny")
    (project / "bare").mkdir()
    shutil.copy(project / "tiny/config.json", project / "bare")
    models = [f'{{ path = "./{folder}", weights = "Random" }}' for folder in ("bare", "tiny")]
    suite = write_suite(project, models=[*models, '{ path = "./tiny", name = "real" }'])
    with Run(suite, Options(use_cache=False)) as run:
        errors = {cell.model: cell.value("weight_mse") for cell in run.execute().cells}
    assert errors["bare"] == errors["tiny"] != errors["real"]
    measured.clear()
    (project / "tiny/model.safetensors").write_bytes(b"never read")
    assert qbench.run(suite, keyword="tiny").passed
    assert measured == []


def test_only_the_config_of_a_hub_model_is_wanted(tmp_path):
    class Hub:
        def listing(self, *_, **__):
            return Listing("c" * 40, ("config.json", "model.safetensors", "tokenizer.json"))

    real, random = (locate(ModelRef("b", "a/b", None, random=flag), Cache(tmp_path), Hub()) for flag in (False, True))
    assert (len(real.files), random.files) == (3, ("config.json",))
    assert real.fingerprint != random.fingerprint


def test_a_calibrated_scheme_runs_on_random_ids_and_no_data_is_fetched(project):
    scheme = '[scheme.steered]\nweights = "q4_0"\nmethod = "imatrix"'
    data = '[calibration]\ntext = { dataset = "no/where" }\ntokens = 64\n[fidelity]\ntext = { dataset = "no/where" }'
    results = qbench.run(write_suite(project, scheme, data, models=[inline()], schemes=["steered"]))
    assert results.passed
    assert results.cells[1].protocol["calibration"]["text"] == "random ids"
    assert results.to_pandas()["random_weights"].all()


def test_a_run_on_random_weights_is_no_baseline_for_a_checkpoint(project):
    gate = '[[gates]]\nmetric = "weight_bytes"\nmax_regression = "1%"'
    suite = write_suite(project, gate, models=['{ path = "./tiny", weights = "random" }'])
    qbench.run(suite, out="earlier", first_baseline=True)
    cell = qbench.run(write_suite(project, gate), baseline="earlier").cells[1]
    assert (cell.status, "random in only one of the two runs" in cell.reason) == ("failed", True)


@pytest.mark.parametrize(
    ("model", "section", "expected"),
    [
        (inline(CONFIG.replace("hidden_size", "hiden_size")), "", 'no such key. Did you mean "hidden_size"?'),
        (inline('model_type = "lama"'), "", 'config.model_type: transformers has no "lama". Did you mean "llama"?'),
        (inline('model_type = "gemma3", text_config = { layers = 1 }'), "", "config.text_config.layers: "),
        (inline('model_type = "bert"'), "", "not a causal language model"),
        (inline(CONFIG.replace("= 64", '= "64"')), "", "hidden_size"),
        (inline(CONFIG.replace("= 128", "= -1")), "", "config: no model can be built from it"),
        (inline("hidden_size = 64"), "", 'as in model_type = "llama"'),
        (inline(CONFIG + ", rms_norm_eps = nan"), "", "a date, nan or inf"),
        (inline(more=', path = "./tiny"'), "", "Remove it, or `path`"),
        (inline().replace('weights = "random", ', ""), "", 'Add weights = "random"'),
        ('{ weights = "random" }', "", "path: this key is required"),
        ('{ path = "./tiny", weights = "zeros" }', "", "'checkpoint' or 'random'"),
        (inline(), '[scheme.int8]\nmix = "q8_0"\nruntime = "llama.cpp"', "`runtime` needs a checkpoint"),
    ],
)
def test_a_mistake_in_the_entry_stops_the_run(project, cli, measured, model, section, expected):
    result = cli("run", write_suite(project, section, models=[model]))
    assert (result.code, measured) == (4, [])
    assert expected in result.output


def test_the_shipped_gpu_suite_has_llama_8bs_parameters_and_needs_no_hub(tmp_path):
    suite, cache = load_suite("gpu", Cache(tmp_path)), Cache(tmp_path)
    model = loading.load_skeleton(locate(suite.cells[0].model, cache, None).fetch(), "bfloat16", False)
    assert sum(math.prod(parameter.shape) for parameter in model.parameters()) == 8_030_261_248
    assert (suite.document.fidelity, suite.tasks) == (None, ())
    for cell in suite.cells[1:]:
        plan = plan_model(model, cell.scheme)
        assert (plan.coverage > 0.85, plan.fallbacks) == (True, ()), cell.id


def test_the_shipped_gpu_suite_runs_with_its_shape_shrunk(project):
    text = shipped_suites()["gpu"].read_text()
    for large, small in {
        "128256": 96,
        "4096": 256,
        "14336": 256,
        "layers = 32": "layers = 1",
        "t = 256": "t = 4",
    }.items():
        text = text.replace(large, str(small))
    (project / "small.toml").write_text(
        text.replace("generate = 32", "generate = 2").replace("rounds = 4", "rounds = 1")
    )
    results = qbench.run("small.toml", keyword="int4")
    assert [(cell.id, cell.status, cell.dtype) for cell in results.cells] == [
        (f"llama-8b-random::{scheme}", "passed", "bfloat16") for scheme in ("baseline", "int4")
    ]
    assert results.cells[1].value("decode_speedup@16") > 0 < results.cells[1].value("peak_memory_bytes@16")

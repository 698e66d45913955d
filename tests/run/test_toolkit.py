"""Methods, activations, the KV cache, experts and models that are too large, in suites."""

import copy
import csv
import json
import shutil
import tomllib
from pathlib import Path

import pytest
import torch
from transformers import PaliGemmaConfig, PaliGemmaForConditionalGeneration

import qbench
from qbench.backends.torch.decode import loops
from qbench.backends.torch.decode.graph_loop import GraphLoop
from qbench.backends.torch.decode.traffic import weight_bytes_per_step
from qbench.backends.torch.scoring.continuations import score_continuations
from qbench.backends.torch.weights import quantize_and_weigh
from qbench.data.python_docs import evaluation_text
from qbench.execute.inputs import Inputs
from qbench.store.cache import Cache
from qbench.store.suite_schema import Calibration
from qbench.suite.load import load_suite
from qbench.system.errors import shortage
from qbench.workloads.text.windows import calibration_windows
from qbench_quantizers.planning.scheme import parse_scheme
from suite_files import CLOZE, FIDELITY, SPEED, language_model, save_checkpoint, tiny_tokenizer, write_suite
from tiny_models import tiny_config, tiny_qwen3_vl_moe, token_ids
from worker_requests import before_request, record_requests

pytestmark = pytest.mark.slow

TEXT = evaluation_text()[:20_000]
CALIBRATION = '[calibration]\ntext = "text.txt"\ntokens = 256\ncontext = 64\n'
FIDELITY_ON_TEXT = FIDELITY + 'text = "text.txt"\n'
SCHEMES = """
[scheme.gptq]
weights = "int4"
method = "hadamard+gptq"
[scheme.smooth]
weights = "int8"
head = "int8"
method = "smoothquant"
activations = "int8:static"
kv_cache = "fp8:static"
[scheme.kv]
kv_cache = "int4"
"""


@pytest.fixture
def calls(monkeypatch):
    return record_requests(monkeypatch)


def quantizing(calls):
    """The requests that load a float model and apply a scheme to it."""
    return [one for one in calls if one.artifact and one.artifact.scheme]


def kl_by_definition(floats, model):
    ids = torch.tensor(tiny_tokenizer()(TEXT, add_special_tokens=False).input_ids[:512]).view(8, 1, 64)
    with torch.no_grad():
        log_p, log_q = (
            torch.cat([one(row).logits[0, :-1] for row in ids]).double().log_softmax(1) for one in (floats, model)
        )
    return (log_p.exp() * (log_p - log_q)).sum(1).mean().item()


def test_a_suite_of_everything_scores_the_models_that_python_makes(project, cli, calls):
    Path("text.txt").write_text(TEXT)
    models = {"tiny": language_model, "moe": lambda: language_model("mixtral", num_hidden_layers=1)}
    save_checkpoint("moe", models["moe"]())
    names = ["int8-w8a8", "gptq", "smooth", "kv"]
    sections = [SCHEMES, CALIBRATION, FIDELITY_ON_TEXT, SPEED.replace("rounds = 4", "rounds = 1")]
    result = cli("run", write_suite(project, *sections, models=["./tiny", "./moe"], schemes=names), "-v")
    assert result.code == 0, result.output[-2000:]

    def calibrations():
        return [one.worker for one in quantizing(calls) if one.artifact.calibration is not None]

    assert len(calibrations()) == 4
    weighed = {one.worker for one in calls if one.name == "peak_memory"}
    assert (len(weighed), weighed & {*calibrations()}) == (10, set())
    calls.clear()
    results = qbench.run(
        write_suite(project, *sections, CLOZE, models=["./tiny", "./moe"], schemes=names), keyword="tiny"
    )
    assert (results.passed, calibrations()) == (True, [])

    cells, tables = {cell.id: cell for cell in results.cells}, tomllib.loads(SCHEMES)["scheme"]
    stored = {cell["id"]: cell for cell in json.loads(Path("results/suite/results.json").read_text())["cells"]}
    assert stored["tiny::smooth"]["plan"][1]["activations"] == "int8:static=true"
    for name in names:
        scheme, cell, model = tables.get(name, name), cells[f"tiny::{name}"], language_model()
        unscored = tiny_tokenizer().decode(tiny_tokenizer().encode(TEXT)[512:])
        windows = calibration_windows(tiny_tokenizer(), unscored, Calibration(tokens=256, context=64), model)
        calibrated = parse_scheme(scheme).takes_calibration
        plan = qbench.quantize(
            model, scheme, calibration=[torch.tensor([ids]) for ids in windows.ids] if calibrated else None
        )
        assert cell.value("weight_bytes") == plan.nbytes
        assert cell.value("kl") == pytest.approx(kl_by_definition(language_model(), model), rel=0.05)
        assert cell.value("kl") > 1e-5
        assert any("overlap" in notice for notice in cell.notices) == calibrated
        assert cell.value("builtin_cloze.perplexity.delta") != 0
    flows = {name: (cells[f"tiny::{name}"].activations, cells[f"tiny::{name}"].kv_cache) for name in names}
    assert flows == {
        "int8-w8a8": ("int8", None),
        "gptq": (None, None),
        "smooth": ("int8:static=true", "fp8:static=true"),
        "kv": (None, "int4"),
    }

    for words in (result.output, *(Path("results/suite", name).read_text() for name in ("report.md", "report.html"))):
        assert all(word in words for word in ("hadamard+gptq", "int8:static=true", "fp8:static=true"))
    rows = {row["id"]: row for row in csv.DictReader(Path("results/suite/results.csv").read_text().splitlines())}
    assert (rows["tiny::kv"]["kv_cache"], rows["tiny::int8-w8a8"]["activations"]) == ("int4", "int8")
    printed = cli("plan", "./moe", "suite.toml::smooth").output
    assert "  int8:static=true  " in printed
    assert "kv_cache = fp8:static=true: model.layers.0.self_attn." in printed
    assert cli("leaderboard", "results/suite", "--out", "board").code == 0
    assert "kv (KV cache int4)" in Path("board/leaderboard.md").read_text()
    board = {row["id"]: row for row in json.loads(Path("board/leaderboard.json").read_text())["rows"]}
    assert ["[calibration]" in board[f"tiny::{name}"]["command"] for name in names] == [False, True, True, False]


def test_calibration_is_repeated_when_its_text_changes_or_its_cached_model_is_damaged(project, calls, tmp_path):
    def calibrates(*sections):
        calls.clear()
        assert qbench.run(write_suite(project, SCHEMES, CALIBRATION, *sections, schemes=["gptq", "kv"])).passed
        return [one.artifact.scheme.name for one in quantizing(calls)]

    Path("text.txt").write_text(TEXT)
    assert calibrates() == ["gptq", "kv"]
    Path("text.txt").write_text(TEXT[500:])
    shutil.rmtree(tmp_path / "cache/calibrated")
    assert calibrates() == ["gptq"]
    next((tmp_path / "cache/calibrated").glob("*/*.safetensors")).write_bytes(b"cut short")
    assert calibrates(FIDELITY) == ["gptq", "kv"]


def test_a_cell_whose_baseline_cannot_be_loaded_has_every_figure_that_needs_none(project, cli, monkeypatch, measured):
    gate = '[[gates]]\nschemes = "fp8"\nmetric = "decode_speedup"\nmin = 0'
    table = '[scheme.own]\nweights = "int4"\nhead = "int8"'
    suite = write_suite(project, table, FIDELITY, CLOZE, SPEED, gate, schemes=["own", "fp8"])

    def cramped(request):
        if request.artifact and request.artifact.scheme is None:
            raise shortage("memory", "the weights take 1.0 GB")

    with monkeypatch.context() as patch:
        before_request(patch, cramped)
        results = qbench.run(suite)
    baseline, alone, *_ = results.cells
    assert [cell.status for cell in results.cells] == ["error", "passed", "failed"]
    assert baseline.reason.startswith("out of memory: the weights take")
    assert min(alone.value(name) for name in ("decode_tps", "peak_memory_bytes", "quantize_seconds")) > 0
    for name in ("kl", "perplexity_ratio", "decode_speedup"):
        assert (alone.value(name), "baseline does not fit" in alone.metrics[name].reason) == (None, True)
    assert (alone.value("builtin_cloze.flips"), "baseline" in alone.metrics["builtin_cloze.flips"].reason) == (
        None,
        True,
    )
    assert cli("report", "results/suite").code in (0, 1)
    assert cli("leaderboard", "results/suite", "--out", "board").code == 0

    measured.clear()
    shutil.rmtree("results")
    paired = qbench.run(suite, keyword="own").cells[1]
    assert {step for cell, step in measured if cell == "tiny::own"} == {"fidelity", "speed"}
    assert (paired.value("kl") > 0, paired.value("perplexity")) == (True, alone.value("perplexity"))
    whole = quantize_and_weigh(language_model(), parse_scheme({"weights": "int4", "head": "int8"}), None)
    assert alone.plan == whole.weights.plan


def test_with_a_device_map_cells_are_packed_as_they_load_to_the_same_figures(project):
    table = '{ path = "./tiny", name = "table", device_map = { "model" = "cpu", "lm_head" = "CPU" } }'
    models = ["./tiny", '{ path = "./tiny", name = "auto", device_map = "Auto" }', table]
    results = qbench.run(write_suite(project, FIDELITY, models=models))
    assert results.passed, [cell.reason for cell in results.cells]
    plain, auto, placed = results.cells[1::2]
    for name in ("kl", "weight_bytes", "weight_mse"):
        assert auto.value(name) == placed.value(name) == plain.value(name)
    assert auto.protocol["model"]["device_map"] == "auto"


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ('device_map = "everywhere"', 'expected "auto"'),
        ("device_map = { model.layers = 0 }", 'needs quotes, as in "model.layers"'),
        ('device_map = { "" = "gpu" }', "is put on 'gpu'"),
        ('device_map = { "" = 0 }', "is put on cuda, and this run is on cpu"),
        ('device_map = "auto", weights = "random"', "Remove `device_map`"),
    ],
)
def test_a_mistaken_device_map_stops_the_run(project, cli, keys, expected):
    result = cli("run", write_suite(project, models=[f'{{ path = "./tiny", {keys} }}']), "--device", "cpu")
    assert (result.code, expected in result.output) == (4, True), result.output


@pytest.mark.parametrize("architecture", ["mixtral", "gpt_oss"])
def test_packed_experts_have_their_error_and_are_read_only_when_chosen(architecture):
    floats, model = (language_model(architecture, num_hidden_layers=1) for _ in range(2))
    rows = quantize_and_weigh(model, parse_scheme("int4"), None).weights.plan
    experts = [row for row in rows if row.role == "experts" and row.format]
    assert len(experts) == 2
    for row in experts:
        difference = model.get_parameter(row.name).decode().double() - floats.get_parameter(row.name)
        assert row.squared_error == pytest.approx(difference.square().sum().item())
    unread = model.config.num_local_experts - model.config.num_experts_per_tok
    idle = sum(row.nbytes for row in rows if ".experts." in row.name) * unread / model.config.num_local_experts
    table = rows[0].nbytes * (1 - 1 / rows[0].shape[0])
    read = weight_bytes_per_step(model, lambda: loops.eager_loop(model).run(token_ids(batch=1), 2))
    assert read == pytest.approx(sum(row.nbytes for row in rows) - idle - table, abs=1)


def test_a_packed_convolution_has_its_error_and_is_read():
    floats, model = language_model("mamba"), language_model("mamba")
    scheme = parse_scheme({"rules": [{"match": "*.conv1d", "weights": "int8"}]})
    rows = quantize_and_weigh(model, scheme, None).weights.plan
    row = next(row for row in rows if row.format)
    difference = model.get_parameter(row.name).decode().double() - floats.get_parameter(row.name)
    assert row.squared_error == pytest.approx(difference.square().sum().item())
    read, whole = (
        weight_bytes_per_step(one, lambda one=one: loops.eager_loop(one).run(token_ids(batch=1), 2))
        for one in (model, floats)
    )
    assert whole - read == sum(4 * row.numel - row.nbytes for row in rows if row.format)


@pytest.mark.parametrize("scheme", [{"kv_cache": "int2"}, {"weights": "int8", "activations": "int3"}], ids=str)
def test_every_loop_and_every_way_of_scoring_goes_through_the_quantizers(scheme):
    """The formats are so coarse that a path which missed them would give the float model's results."""
    floats, model, ids = language_model(), language_model(), token_ids(length=9)
    qbench.quantize(model, scheme)
    expected = ids
    with torch.no_grad():
        for _ in range(6):
            expected = torch.cat([expected, model(expected, use_cache=False).logits[:, -1:].argmax(-1)], 1)
    assert not torch.equal(loops.eager_loop(floats).run(ids, 5).tokens, expected[:, 9:])
    fixed = GraphLoop(model, ids, 5, record=lambda step, _: step)
    compiled = loops.CompiledLoop(model, ids, 5, backend="eager")
    for loop in (loops.StaticLoop(model), loops.GenerateLoop(model), fixed, compiled):
        assert torch.equal(loop.run(ids, 5).tokens, expected[:, 9:]), loop.name

    requests = [([*range(3, 43), first], [7, 8]) for first in range(50, 62)]
    with torch.no_grad():
        logits = torch.stack([model(torch.tensor([[*context, 7]])).logits[0, -2:] for context, _ in requests])
    alone = logits.log_softmax(-1)[:, [0, 1], [7, 8]].sum(1)
    own, plain = (
        torch.tensor(score_continuations(one, requests, 128, lambda _: None))[:, 0] for one in (model, floats)
    )
    assert (own - alone).abs().median() < 1e-3 < (plain - alone).abs().median()


def save_vision_language(folder, model):
    """Its vocabulary is widened to the tokenizer's."""
    model.resize_token_embeddings(len(tiny_tokenizer()), mean_resizing=False)
    return save_checkpoint(folder, model)


def test_a_vision_language_model_is_loaded_whole_and_measured_on_text(project):
    Path("text.txt").write_text(TEXT)
    torch.manual_seed(0)
    save_vision_language("vl", floats := tiny_qwen3_vl_moe())
    table = """
    [scheme.text]
    rules = [{ match = 're:.*language_model.*(experts.(gate_up|down)|[qkv])_proj', weights = "int4" }]
    """
    suite = write_suite(project, table, FIDELITY_ON_TEXT, CLOZE, SPEED, models=["./vl"], schemes=["text"])
    baseline, cell = qbench.run(suite).cells
    assert (baseline.status, cell.status) == ("passed", "passed"), cell.reason
    plan = qbench.quantize(model := copy.deepcopy(floats), tomllib.loads(table)["scheme"]["text"])
    assert (baseline.value("weight_bytes"), cell.value("weight_bytes")) == (4 * floats.num_parameters(), plan.nbytes)
    assert cell.value("kl") == pytest.approx(kl_by_definition(floats, model), rel=0.01)
    assert None not in (cell.value("decode_speedup"), cell.value("builtin_cloze.flips"))


def test_a_vision_language_model_whose_prompt_sees_ahead_is_refused(project):
    text = tiny_config("gemma2", use_bidirectional_attention=True).to_dict()
    text |= {"model_type": "gemma", "sliding_window": None, "layer_types": None}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = PaliGemmaConfig(text_config=text, vision_config=vision | {"projection_dim": 64}, projection_dim=64)
    torch.manual_seed(0)
    save_vision_language("pali", PaliGemmaForConditionalGeneration(config))
    with pytest.raises(qbench.QbenchError, match="lets a token see the text after it"):
        qbench.run(write_suite(project, FIDELITY, models=["./pali"]))


def test_every_key_of_a_scheme_and_of_calibration_changes_every_cache_key(project):
    static = 'weights = "int8"\nactivations = "int8:static"\n'
    flows = ("activations", "kv_cache", "matmuls", "input", "output")
    calibrating = [
        *(static + key for key in ("", "strict = false", 'kv_cache = "int8"', 'kv_cache = "fp8"', 'matmuls = "keep"')),
        *(f'{static}ranges = "{name}"' for name in ("percentile", "mse", "entropy")),
        *(f'{static}method = "{name}"' for name in ("gptq", "gptq:damp=0.1", "awq", "smoothquant", "hadamard+gptq")),
        *(f'{static}rules = [{{ match = "{one}", {key} = "fp8" }}]' for key in flows for one in ("*.mlp", "*.0")),
    ]
    others = [
        *('weights = "int8"\n' + key for key in ("", 'activations = "int8"', 'method = "hadamard"')),
        'torchao = "Int8WeightOnlyConfig"',
        'torchao = "Int8WeightOnlyConfig"\nmatch = "*.mlp"',
        'torchao = "Int8WeightOnlyConfig(granularity=PerGroup(32))"',
    ]
    tables = {f"s{index}": keys for index, keys in enumerate(calibrating + others)}

    def keys(calibration=CALIBRATION, text=TEXT):
        Path("text.txt").write_text(text)
        sections = [f"[scheme.{name}]\n{keys}" for name, keys in tables.items()]
        suite = load_suite(write_suite(project, *sections, calibration, FIDELITY, SPEED, schemes=tables), Cache())
        runtime = {"device": "cpu"} | dict.fromkeys(("cpu", "cores", "threads", "device_name"))
        inputs = Inputs(suite, Cache(), pytest.fail, "code", runtime, None)
        return [set(inputs.keys(cell).values()) for cell in suite.cells[1:]]

    first = keys()
    assert len(set().union(*first)) == 4 * len(tables)
    for changed in (keys(text=TEXT[1:]), *(keys(CALIBRATION.replace(size, "32")) for size in ("256", "64"))):
        shared = [len(before & after) for before, after in zip(first, changed, strict=True)]
        assert shared == [0] * len(calibrating) + [4] * len(others)

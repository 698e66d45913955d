"""torchao configs and quantized checkpoints as cells."""

import copy
import json
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import qbench
from qbench.artifacts.models import ModelRef
from qbench.backends.torch.loading.weighing import weigh_checkpoint
from qbench.backends.torch.scoring.continuations import score_continuations
from qbench.backends.torch.scoring.generation import generate
from qbench.backends.torch.weights import quantize_and_weigh
from qbench.execute import inputs
from qbench.execute.cluster.shipping import FileSender, NodeFileCache
from qbench.execute.runner import Runner
from qbench.protocols.inputs import LoadOptions
from qbench.store.cache import Cache
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.planning.scheme import parse_scheme
from qbench_quantizers.save import save
from qbench_quantizers.third_party.checkpoints import Stored, plan_checkpoint
from quantized_checkpoints import save_compressed
from suite_files import CLOZE, FIDELITY, SPEED, language_model, save_checkpoint, write_suite
from tiny_models import meta_model, token_ids

pytestmark = pytest.mark.slow

pytest.importorskip("compressed_tensors")
pytest.importorskip("torchao")

CHECKPOINT = '[scheme.theirs]\ncheckpoint = "./packed"\n'
TORCHAO = '[scheme.ao]\ntorchao = "Int8WeightOnlyConfig"\n'


def stored_bytes(folder):
    return sum(tensor.nbytes for tensor in load_file(Path(folder, "model.safetensors")).values())


def test_a_checkpoint_has_its_files_size_and_the_figures_of_its_decoded_weights(project, cli):
    floats = language_model()
    values = save_compressed(floats, "packed", "W4A16_ASYM", group_size=32)
    error = sum((floats.get_parameter(name) - value).double().square().sum().item() for name, value in values.items())
    packed = sum(value.numel() for value in values.values())
    twin = language_model()
    twin.load_state_dict(values, strict=False)
    save_checkpoint("twin", twin)
    only = 'models = "tiny"\n'
    suite = write_suite(project, CHECKPOINT + only, FIDELITY, SPEED, models=["./tiny", "./twin"], schemes=["theirs"])
    result = cli("run", suite)
    baseline, cell, decoded = qbench.run(suite).cells
    assert (result.code, cell.value("weight_bytes")) == (0, stored_bytes("packed"))
    assert cell.value("coverage") == packed / floats.num_parameters()
    assert cell.value("weight_mse") == pytest.approx(error / packed, rel=1e-5)
    assert cell.value("perplexity") == pytest.approx(decoded.value("perplexity"), rel=1e-5)
    assert cell.metrics["kl"].low > 0 < cell.metrics["decode_speedup"].low
    assert cell.kernels == {"compressed-tensors int4": "float32, decoded on loading"}
    assert cell.samples.speed[0].step_bytes == baseline.samples.speed[0].step_bytes
    assert "Decoded to floats on loading: tiny::theirs." in result.output
    for scheme in ("suite.toml::theirs", "./packed"):
        assert f"{stored_bytes('packed'):,}" in cli("plan", "./tiny", scheme).output

    assert cli("leaderboard", "results/suite", "--out", "board").code == 0
    assert "theirs (runs as floats)" in Path("board/leaderboard.md").read_text()
    row = next(
        row for row in json.loads(Path("board/leaderboard.json").read_text())["rows"] if row["scheme"] == "theirs"
    )
    assert "./packed" in row["command_note"]
    assert f"compressed-tensors {cell.protocol['libraries']['compressed-tensors']}" in row["command_note"]
    subprocess.run(["sh", "-c", row["command"].rpartition("\n")[0]], check=True)
    again = qbench.run(next(Path().glob("reproduce-*.toml")), out="again").cells[1]
    assert again.value("kl") == cell.value("kl")


def test_torchao_is_paired_with_the_baseline_and_timed_on_its_own_tensors(project, cli):
    table = '[scheme.a8]\ntorchao = { config = "Int8DynamicActivationInt8WeightConfig" }\nmatch = "*"\n'
    suite = write_suite(project, TORCHAO, table, FIDELITY, CLOZE, SPEED, schemes=["int8", "ao", "a8"])
    baseline, ours, theirs, both = qbench.run(suite).cells
    # Both round each row to 8 bits, torchao over 127.5 steps.
    assert theirs.value("weight_mse") == pytest.approx(ours.value("weight_mse"), rel=0.05)
    assert (theirs.value("coverage"), theirs.status) == (ours.value("coverage"), "passed")
    for name in ("weight_bytes", "kl"):
        assert theirs.value(name) == pytest.approx(ours.value(name), rel=0.02 if name == "weight_bytes" else 0.5)
    unread = baseline.value("weight_bytes") - baseline.samples.speed[0].step_bytes
    assert theirs.samples.speed[0].step_bytes == theirs.value("weight_bytes") - unread
    assert theirs.kernels == {"torchao Int8Tensor": "torchao: mm, decoding at each call"}
    assert "_int_mm" in both.kernels["torchao Int8Tensor"]
    assert (both.activations, both.head, both.value("kl") > theirs.value("kl")) == (
        "int8 per token",
        "torchao Int8Tensor",
        True,
    )
    assert both.value("builtin_cloze.acc.delta") is not None
    assert f"{theirs.value('weight_bytes'):,}" in cli("plan", "./tiny", "torchao:Int8WeightOnlyConfig").output
    cli("leaderboard", "results/suite", "--out", "board")
    row = next(row for row in json.loads(Path("board/leaderboard.json").read_text())["rows"] if row["scheme"] == "a8")
    recipe = tomllib.loads(row["command"].partition("\n")[2].partition("\nSUITE")[0])
    assert recipe["scheme"] == tomllib.loads(table)["scheme"]


def test_a_folder_that_qbench_saved_scores_as_the_scheme_does(project):
    qbench.quantize(model := language_model(), {"weights": "int4", "head": "int8", "kv_cache": "int8"})
    save(model, "packed")
    table = '[scheme.ours]\nweights = "int4"\nhead = "int8"\nkv_cache = "int8"\n[scheme.theirs]\nfile = "packed"'
    _, ours, saved = qbench.run(write_suite(project, table, FIDELITY, schemes=["ours", "theirs"])).cells
    for name in ("weight_bytes", "coverage", "weight_mse", "kl"):
        assert saved.value(name) == pytest.approx(ours.value(name), rel=1e-9)
    assert (saved.kernels, saved.kv_cache, saved.value("quantize_seconds")) == (ours.kernels, "int8", None)


def test_weights_that_were_rescaled_have_no_error_and_pass_no_gate_on_it(project):
    model = language_model().requires_grad_(False)
    block = model.model.layers[0]
    block.post_attention_layernorm.weight.mul_(2)
    block.mlp.up_proj.weight.div_(2)
    block.mlp.gate_proj.weight.div_(2)
    save_compressed(model, "packed", "W8A8")
    gate = '[[gates]]\nmetric = "weight_mse"\nmax = 1'
    cell = qbench.run(write_suite(project, CHECKPOINT, FIDELITY, gate, schemes=["theirs"])).cells[1]
    assert (cell.status, cell.value("weight_mse"), cell.value("weight_sqnr_db")) == ("failed", None, None)
    assert "post_attention_layernorm.weight is not the model's" in cell.metrics["weight_mse"].reason
    assert (cell.value("kl") < 0.01, cell.activations) == (True, "int8")


def test_cells_are_cached_by_content_and_library_version_and_travel_to_a_node(project, measured, monkeypatch, tmp_path):
    def measured_again(path="./packed"):
        measured.clear()
        results = qbench.run(
            write_suite(project, CHECKPOINT.replace("./packed", path), TORCHAO, schemes=["theirs", "ao"])
        )
        return {cell.partition("::")[2] for cell, _ in measured}, results

    jobs, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda runner, job, sink: jobs.append(job) or run(runner, job, sink))
    save_compressed(language_model(), "packed")
    assert measured_again()[0] == {"baseline", "theirs", "ao"}
    job_files, node_files = (
        FileSender(Cache(), None, project).files_of(jobs[1]),
        NodeFileCache(Cache(tmp_path / "node")),
    )
    for file_set in job_files.file_sets:
        for name in node_files.missing(file_set):
            for chunk in file_set.chunks(name):
                node_files.receive(file_set.key, name, file_set.files[name], chunk)
    arrived = node_files.relocate(jobs[1], job_files).checkpoint.fetch()
    assert arrived.is_relative_to(tmp_path / "node")
    assert measured_again(str(arrived))[0] == set()
    save_compressed(language_model(), "packed", "FP8_DYNAMIC")
    again, results = measured_again()
    assert (again, list(results.cells[1].kernels)) == ({"theirs"}, ["fp8"])
    versions = inputs.library_versions
    monkeypatch.setattr(inputs, "library_versions", lambda names: versions(names) | {"torchao": "99"})
    again, results = measured_again()
    assert (again, "and 99 where the run started" in results.cells[2].reason) == ({"theirs", "ao"}, True)


def test_a_checkpoint_that_lacks_a_tensor_fails_its_own_cell(project):
    save_compressed(language_model(), "packed")
    tensors = load_file("packed/model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight_scale"]
    save_file(tensors, "packed/model.safetensors", {"format": "pt"})
    cells = qbench.run(write_suite(project, CHECKPOINT, schemes=["theirs", "int8"])).cells
    assert [cell.status for cell in cells] == ["passed", "error", "passed"]
    assert "up_proj.weight_scale" in cells[1].reason


@pytest.mark.parametrize(
    ("table", "models", "expected"),
    [
        ('checkpoint = "./paked"', ["./tiny"], 'Did you mean "packed"?'),
        ('checkpoint = "./tiny"', ["./tiny"], "it is not quantized"),
        ('checkpoint = "./packed"', ["./tiny"], "gate_proj.weight is 128 x 64 there, and 96 x 64 here"),
        ('checkpoint = "./packed"', ["./tiny", '{ path = "./tiny", name = "b" }'], "Say which it was made from"),
        ('checkpoint = "./packed"', ['{ path = "./tiny", weights = "random" }'], "has random weights"),
        ('checkpoint = "./packed"\nhead = "int8"', ["./tiny"], "head: checkpoint decides"),
        ('torchao = "Int8WeightOnlyConfig(bits=3)"', ["./tiny"], 'no option "bits"'),
    ],
)
def test_a_mistake_stops_the_run_before_any_work(project, cli, measured, table, models, expected):
    shutil.copytree("tiny", "packed")
    config = json.loads(Path("tiny/config.json").read_text())
    quantized = {"intermediate_size": 128, "quantization_config": {"quant_method": "compressed-tensors"}}
    Path("packed/config.json").write_text(json.dumps(config | quantized))
    result = cli("run", write_suite(project, f"[scheme.theirs]\n{table}", models=models, schemes=["theirs"]))
    assert (result.code, measured) == (4, [])
    assert expected in result.output


def test_experts_that_the_files_keep_apart_count_towards_their_stack():
    floats, tensors = plan_model(meta_model("mixtral", num_hidden_layers=1), None), {}
    for expert in range(8):
        for name in ("w1", "w2", "w3"):
            prefix = f"model.layers.0.block_sparse_moe.experts.{expert}.{name}"
            tensors |= {f"{prefix}.qweight": Stored("I32", 768, 3072), f"{prefix}.scales": Stored("F16", 192, 384)}
    tensors["model.layers.0.self_attn.k_scale"] = Stored("F32", 1, 4)
    tensors["model.layers.1.mlp.up_proj.qweight"] = Stored("I32", 768, 3072)  # a layer that is never loaded
    plan = plan_checkpoint(floats, tensors, {"quant_method": "gptq"})
    assert [(entry.format, entry.bits_per_weight) for entry in plan.entries if entry.format] == [
        ("gptq 4-bit", 4.5)
    ] * 2
    assert plan.nbytes == floats.nbytes - 24 * (4 * 96 * 64 - 3456) + 4


def test_scores_do_not_depend_on_their_batch_where_tokens_share_a_scale():
    model = language_model()
    config = "Int8DynamicActivationInt8WeightConfig(granularity=PerTensor())"
    quantize_and_weigh(model, parse_scheme({"torchao": config}), None)
    rows = torch.randint(3, 300, (6, 12), generator=torch.Generator().manual_seed(0)).tolist()
    requests = [([5] * 20 + row[: 2 + number], row[-2:]) for number, row in enumerate(rows)]
    alone = [score_continuations(model, [request], 128, lambda _: None)[0] for request in requests]
    assert score_continuations(model, requests, 128, lambda _: None) == alone
    prompts = [context for context, _ in requests]
    assert generate(model, prompts, 8) == [generate(model, [prompt], 8)[0] for prompt in prompts]


def test_a_checkpoint_of_torchao_tensors_is_the_cell_that_its_config_gives(project):
    from torchao.quantization import Int8WeightOnlyConfig
    from transformers import AutoModelForCausalLM, TorchAoConfig

    config = TorchAoConfig(Int8WeightOnlyConfig(set_inductor_config=False))
    AutoModelForCausalLM.from_pretrained("tiny", quantization_config=config).save_pretrained("packed")
    _, saved, direct = qbench.run(write_suite(project, CHECKPOINT, TORCHAO, FIDELITY, schemes=["theirs", "ao"])).cells
    assert saved.status == "passed", saved.reason
    for name in ("weight_bytes", "coverage", "weight_mse", "kl"):
        assert saved.value(name) == pytest.approx(direct.value(name), rel=1e-6)
    assert (list(saved.kernels.values()), saved.notices) == (list(direct.kernels.values()), [])


def test_codes_are_known_by_their_size_and_not_only_by_their_dtype():
    floats = plan_model(meta_model("llama"), None)
    up, down = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"
    tensors = {
        f"{up}.weight": Stored("BF16", 1536, 3072),  # as bitsandbytes stores 96 x 64 nibbles for FSDP
        f"{up}.weight.absmax": Stored("F32", 96, 384),
        f"{up}.weight.quant_state.bitsandbytes__nf4": Stored("U8", 80, 80),
        f"{down}.weight": Stored("F32", 6144, 24576),  # saved without compression
        f"{down}.weight_zero_point": Stored("I8", 192, 192),
    }
    entries = plan_checkpoint(floats, tensors, {}).entries
    assert [(one.name, one.format, one.nbytes) for one in entries if one.format] == [
        (f"{up}.weight", "bitsandbytes 4-bit", 3072 + 384 + 80)
    ]


def weigh_packed(floats):
    options = LoadOptions(ModelRef("", "", floats), floats, None, "cpu", False, None, None)
    return weigh_checkpoint(Path("packed"), options)


def test_weights_that_torchao_packs_and_cannot_multiply_by_are_blamed_on_it():
    scheme = parse_scheme({"torchao": "FqnToConfig({'re:.*experts.down_proj': Float8WeightOnlyConfig()})"})
    assert quantize_and_weigh(language_model("mixtral", num_hidden_layers=1), scheme, None).weights.kernels
    with pytest.raises(qbench.QbenchError, match="torchao: it packed this model, and cannot run it in float32 on cpu"):
        quantize_and_weigh(language_model("gpt_oss", num_hidden_layers=1), scheme, None)


def weighed(floats, scheme, to="compressed-tensors", calibration=None):
    """The measurement of a quantized copy that `save` wrote."""
    floats.save_pretrained("floats")
    qbench.quantize(model := copy.deepcopy(floats), scheme, calibration=calibration)
    save(model, "packed", to=to, tokenizer=False)
    return weigh_packed(Path("floats")).weights


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("to", "cause"), [(None, "folded into the checkpoint's weights"), ("compressed-tensors", "v_proj.weight is not")]
)
def test_scales_that_were_folded_between_packed_layers_are_no_weight_error(project, to, cause):
    scheme = {"weights": "int8", "method": "smoothquant:fold=only"}  # OLMo's norms have no weights to show them
    weights = weighed(language_model("olmo"), scheme, to, [token_ids(4, 32)])
    assert cause in weights.unknown_error
    assert all(row.squared_error is None for row in weights.plan)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("format", "method"), [("int2", "gptq"), ("int8", "awq:fold=never"), ("mxfp4", "hadamard")])
def test_rounding_and_held_scales_are_not_taken_for_folded_ones(project, format, method):
    calibration = None if method == "hadamard" else [token_ids(4, 32)]
    assert weighed(language_model(), {"weights": format, "method": method}, None, calibration).unknown_error is None


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_a_checkpoint_in_mxfp4_runs_packed_in_the_baselines_dtype(project, architecture):
    floats = language_model(architecture)
    weights = weighed(floats, "mxfp4")
    assert (weights.dtype, list(weights.kernels)) == ("float32", ["mxfp4"])
    for row in (one for one in weights.plan if one.format):
        weight = floats.get_parameter(row.name).detach()
        error = (qbench.encode(weight, "mxfp4").decode() - weight).square().sum()
        assert row.squared_error == pytest.approx(float(error), rel=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tied_table_that_a_checkpoint_stores_twice_is_one_parameter(project, cli):
    floats = language_model("gemma2")  # whose embedding has a constant that the library makes persistent
    weights = weighed(floats, {"weights": "int4", "head": "int8"}, "transformers")
    assert sum(row.numel for row in weights.plan) == floats.num_parameters()
    assert sum(row.nbytes for row in weights.plan) == stored_bytes("packed")
    table = floats.lm_head.weight.detach()
    error = float((qbench.encode(table, "int8").decode() - table).square().sum())
    assert (weights.head, weights.plan[0].squared_error) == ("compressed-tensors int8", pytest.approx(error, rel=1e-4))
    assert f"{floats.num_parameters():,} parameters" in cli("plan", project / "floats", "./packed").output


@pytest.mark.parametrize("key", ["kv_cache", "activations"])
def test_a_checkpoint_may_leave_every_weight_float(project, key):
    weights = weighed(language_model(), {key: "fp8:static"}, "transformers", calibration=[token_ids(4, 32)])
    assert getattr(weights, key).endswith("fp8:static=true")
    assert not any(row.format for row in weights.plan)


def test_experts_that_torchao_packs_are_scored_and_timed(project):
    save_checkpoint("moe", language_model("qwen3_moe", num_hidden_layers=1))
    config = "FqnToConfig({'re:.*experts.(gate_up|down)_proj': Float8WeightOnlyConfig()})"
    table = f'[scheme.ao]\ntorchao = "{config}"\n'
    cell = qbench.run(write_suite(project, table, FIDELITY, SPEED, models=["./moe"], schemes=["ao"])).cells[1]
    assert cell.status == "passed", cell.reason
    assert 0 < cell.value("kl") < 0.01

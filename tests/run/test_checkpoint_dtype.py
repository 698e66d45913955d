"""On a CPU, what stays unquantized is counted, held and timed in the checkpoint's dtype, and computes in float32."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import qbench
from mock_hub import serving
from qbench.artifacts.models import ModelRef
from qbench.backends.torch.decode.loops import CompiledLoop, eager_loop
from qbench.backends.torch.loading import checkpoints as loading
from qbench.backends.torch.loading import quantized as outside
from qbench.backends.torch.loading import random_models
from qbench.backends.torch.loading.weighing import weigh_checkpoint
from qbench.backends.torch.weights import load_and_weigh, quantize_and_weigh
from qbench.protocols.inputs import LoadOptions
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.inference.narrowing import widened
from qbench_quantizers.planning.scheme import parse_scheme
from quantized_checkpoints import save_compressed
from suite_files import FIDELITY, SPEED, language_model, save_checkpoint, write_suite
from tiny_models import ARCHITECTURES, tiny_config, token_ids
from workload_files import entry, save_bert, save_resnet, save_t5

CPU = torch.device("cpu")
HALVES = [torch.bfloat16, torch.float16]


def stored_bytes(folder, keep=lambda name: True):
    return sum(one.nbytes for name, one in load_file(Path(folder, "model.safetensors")).items() if keep(name))


def held_bytes(model):
    """Of the model's weights in memory, without the tables that it computes."""
    return sum({one.data_ptr(): one.nbytes for one in model.state_dict().values()}.values())


def in_float32(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


@torch.no_grad()
def logits(model):
    return model(input_ids=token_ids(2, 9), use_cache=False).logits


def assert_computes_as(model, expected):
    assert logits(model).dtype == torch.float32
    # bfloat16 activations would be a thousand times further off.
    assert (logits(model) - logits(expected)).norm() < 1e-5 * logits(expected).norm()


def size(measurement):
    return sum(row.nbytes for row in measurement.weights.plan)


def weighed(folder, scheme, dtype=None, calibration=None):
    model, stored = loading.load_model(folder, dtype, CPU, False)
    return model, quantize_and_weigh(model, scheme and parse_scheme(scheme), stored, calibration)


@pytest.fixture
def half(tmp_path):
    """A bfloat16 checkpoint with a tied head."""
    return save_checkpoint(tmp_path / "half", language_model(tie_word_embeddings=True).bfloat16())


@pytest.mark.parametrize(("index", "architecture"), list(enumerate(ARCHITECTURES)))
def test_the_baseline_has_its_checkpoints_size_and_the_float32_models_outputs(tmp_path, index, architecture):
    language_model(architecture).to(HALVES[index % 2]).save_pretrained(tmp_path)
    model, plan = loading.load_narrow(tmp_path, False)
    assert (plan.nbytes, plan.bits_per_weight, plan.coverage) == (stored_bytes(tmp_path), 16, 0)
    assert held_bytes(model) < 1.05 * stored_bytes(tmp_path)
    assert_computes_as(model, expected := in_float32(tmp_path))
    with widened(model):
        assert torch.equal(logits(model), logits(expected))
    assert torch.equal(logits(model), logits(weighed(tmp_path, None)[0]))


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen3_moe", "gpt_oss"])
def test_a_cell_keeps_its_floats_narrow_whether_it_is_streamed_or_not(tmp_path, architecture):
    scheme = {"weights": "int4", "rules": [{"match": "re:.*\\.0\\.mlp\\..*", "weights": "keep"}]}
    language_model(architecture).bfloat16().save_pretrained(tmp_path)
    wide = qbench.quantize(expected := in_float32(tmp_path), scheme)
    wanted = sum(one.nbytes if one.format else 2 * one.numel for one in wide.entries)
    streamed = load_and_weigh(tmp_path, None, CPU, False, parse_scheme(scheme), None, None)
    for model, measurement in (weighed(tmp_path, scheme), streamed):
        assert size(measurement) == wanted < held_bytes(model) < 1.05 * wanted
        assert (measurement.weights.dtype, measurement.weights.head) == ("float32", "bfloat16")
        assert_computes_as(model, expected)
    assert plan_model(loading.load_skeleton(tmp_path, None, False), parse_scheme(scheme)).nbytes == wanted


@pytest.mark.parametrize(("dtype", "width"), [("float32", 4), ("float16", 2)])
def test_an_explicit_dtype_is_that_of_activations_and_floats_alike(half, dtype, width):
    model, measurement = weighed(half, None, dtype)
    assert size(measurement) == held_bytes(model) == stored_bytes(half) // 2 * width
    assert (logits(model).dtype, type(model.lm_head)) == (getattr(torch, dtype), torch.nn.Linear)
    assert (measurement.weights.float_dtype, measurement.weights.checkpoint_bytes) == (None, stored_bytes(half))


def test_each_tensor_of_a_mixed_checkpoint_keeps_its_own_dtype(tmp_path):
    """Mixtral's files name routers and experts otherwise than the model does."""
    language_model("mixtral").save_pretrained(tmp_path)
    tensors = load_file(path := tmp_path / "model.safetensors")
    dtypes = {"norm": torch.float32, "moe.gate": torch.float32, "lm_head": torch.float32, ".w2.": torch.float16}
    for name, tensor in tensors.items():
        tensors[name] = tensor.to(next((one for part, one in dtypes.items() if part in name), torch.bfloat16))
    save_file(tensors, path, {"format": "pt"})
    model, measurement = weighed(tmp_path, None)
    narrow, plan = loading.load_narrow(tmp_path, False)
    planned = plan_model(loading.load_skeleton(tmp_path, None, False), None)
    assert size(measurement) == plan.nbytes == planned.nbytes == stored_bytes(tmp_path)
    assert held_bytes(model) == held_bytes(narrow) == measurement.weights.checkpoint_bytes == stored_bytes(tmp_path)
    assert (measurement.weights.head, sorted(measurement.weights.kernels)) == ("float32", ["bf16", "f16"])
    for one in (model, narrow):
        assert_computes_as(one, in_float32(tmp_path))


def test_the_files_say_the_dtype_and_the_config_only_until_they_are_downloaded(half):
    config = json.loads((half / "config.json").read_text())
    (half / "config.json").write_text(json.dumps(config | {"dtype": "float32"}))
    assert plan_model(loading.load_skeleton(half, None, False), None).bits_per_weight == 16
    (half / "model.safetensors").unlink()
    assert plan_model(loading.load_skeleton(half, None, False), None).bits_per_weight == 32
    (half / "config.json").write_text(json.dumps(config))
    assert plan_model(loading.load_skeleton(half, None, False), None).bits_per_weight == 16


def test_random_weights_are_held_in_the_configs_dtype(tmp_path):
    tiny_config("llama", dtype="bfloat16").save_pretrained(tmp_path)
    model = random_models.build_model(tmp_path, None, CPU, False)
    parameters, before = model.num_parameters(), logits(model)
    assert size(quantize_and_weigh(model, None, None)) == 2 * parameters < held_bytes(model) < 2.05 * parameters
    assert torch.allclose(logits(model), before, atol=1e-5)


def test_norms_that_took_a_methods_scales_are_rounded_to_what_would_ship(half):
    scheme, calibration = {"weights": "int4", "method": "awq"}, [token_ids(2, 24)]
    model, measurement = weighed(half, scheme, None, calibration)
    qbench.quantize(wide := in_float32(half), scheme, calibration=calibration)
    ours, theirs = (one.model.layers[0].input_layernorm.weight for one in (model, wide))
    assert (torch.equal(ours, theirs), torch.equal(ours, theirs.bfloat16().float())) == (False, True)
    assert {row.dtype for row in measurement.weights.plan} == {"bfloat16"}
    assert torch.equal(*(one.model.layers[1].mlp.up_proj.weight.decode() for one in (model, wide)))


def test_a_norm_that_outgrows_float16_stays_float32_and_is_counted_so(tmp_path):
    language_model().half().save_pretrained(tmp_path)
    model, _ = loading.load_model(tmp_path, None, CPU, False)
    model.model.norm.weight.data[0] = 1e6
    plan = qbench.quantize(model, {"weights": "int8", "method": "smoothquant"}, calibration=[token_ids(2, 24)])
    (wide,) = (one for one in plan.entries if one.dtype != "float16")
    assert (wide.name, wide.nbytes, model.model.norm.weight[0]) == ("model.norm.weight", 4 * 64, 1e6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("library", ["qbench", "compressed-tensors"])
def test_a_quantized_checkpoint_counts_and_holds_its_floats_as_its_own_files_do(half, tmp_path, library, dtype):
    model, folder = in_float32(half).to(dtype), tmp_path / "theirs"
    if library == "qbench":
        wanted = qbench.quantize(model, "int8").nbytes
        qbench.save(model, folder)
    else:
        save_compressed(model, folder, "W8A8")
        wanted = stored_bytes(folder)
    measurement = weigh_checkpoint(folder, LoadOptions(ModelRef("", "", half), half, None, "cpu", False, None, None))
    assert (size(measurement), measurement.weights.checkpoint_bytes) == (wanted, stored_bytes(half))
    assert (measurement.weights.head, measurement.weights.float_dtype) == (loading.dtype_name(dtype), "bfloat16")
    narrow, wide = (outside.load_checkpoint(folder, one, CPU, False)[0] for one in (None, "float32"))
    assert held_bytes(narrow.lm_head) == 384 * 64 * dtype.itemsize
    assert_computes_as(narrow, wide)


def test_torchao_leaves_its_floats_in_the_checkpoints_dtype(half):
    scheme = {"torchao": "Int8WeightOnlyConfig()"}
    (model, narrow), (expected, wide) = (weighed(half, scheme, dtype) for dtype in (None, "float32"))
    assert size(wide) - size(narrow) == stored_bytes(half, lambda name: "_proj" not in name)
    assert_computes_as(model, expected)


@pytest.mark.slow
def test_a_suite_gives_the_float32_models_quality_at_the_checkpoints_size(project, half, cli):
    tables = {"gptq": 'weights = "int4"\nmethod = "gptq"', "steered": 'mix = "q4_0"\nmethod = "imatrix"'}
    sections = [f"[scheme.{name}]\n{keys}\n" for name, keys in tables.items()]
    sections.append("[calibration]\ntokens = 128\ncontext = 64\n")
    models = [half, f'{{ path = "{half}", name = "wide", dtype = "float32" }}']
    results = qbench.run(write_suite(project, FIDELITY, *sections, models=models, schemes=["int4", "bf16", *tables]))
    assert results.passed, [cell.reason for cell in results.cells]
    cells, wide = ({cell.scheme: cell for cell in results.cells if cell.model == name} for name in ("half", "wide"))
    assert cells["baseline"].value("weight_bytes") == cells["bf16"].value("weight_bytes") == stored_bytes(half)
    assert wide["baseline"].value("weight_bytes") == 2 * stored_bytes(half)
    assert (cells["bf16"].value("kl"), cells["bf16"].value("top1_agreement")) == (0, 1)
    for scheme in ("int4", *tables):
        for metric in ("kl", "perplexity", "weight_mse"):
            assert cells[scheme].value(metric) == pytest.approx(wide[scheme].value(metric), rel=1e-4)
    assert cells["gptq"].value("weight_bytes") == cells["int4"].value("weight_bytes")
    assert "bf16" in cells["gptq"].kernels  # also once it is loaded from the cache
    assert f"{cells['int4'].value('weight_bytes'):,.0f}" in cli("plan", half, "int4").output


def test_the_baseline_is_timed_on_its_checkpoints_bytes(project, half):
    baseline, _ = qbench.run(write_suite(project, SPEED, models=[half])).cells
    assert list(baseline.kernels) == ["bf16"]
    assert baseline.samples.speed[0].step_bytes == pytest.approx(stored_bytes(half), rel=0.01)


@pytest.mark.parametrize("architecture", ["llama", "falcon", "mixtral", "gpt_oss"])
def test_a_compiled_step_reads_the_narrow_weights(tmp_path, architecture):
    language_model(architecture).bfloat16().save_pretrained(tmp_path)
    model, others = loading.load_narrow(tmp_path, False)[0], token_ids(2, 5, seed=1)
    loop = CompiledLoop(model, token_ids(2, 5), 6, "aot_eager")
    assert torch.equal(loop.run(others, 6).tokens, eager_loop(in_float32(tmp_path)).run(others, 6).tokens)
    assert held_bytes(model) < 1.05 * stored_bytes(tmp_path)


@pytest.mark.parametrize(
    "scheme", [{"activations": "int8"}, {"matmuls": "int8", "kv_cache": "int8"}, {"activations": "int8:static"}]
)
def test_quantizers_still_act_on_the_inputs_of_narrow_weights(half, scheme):
    calibration = [token_ids(2, 9)] if "static" in str(scheme) else None
    model, measurement = weighed(half, scheme, None, calibration)
    exact = logits(expected := in_float32(half))
    qbench.quantize(expected, scheme, calibration=calibration)
    assert size(measurement) == stored_bytes(half) < held_bytes(model) < 1.05 * stored_bytes(half)
    # The last bit of a sum can tip a code, so the typical position is compared.
    distance, effect = ((logits(model) - one).norm(dim=-1).median() for one in (logits(expected), exact))
    assert distance < 0.01 * effect


@pytest.mark.slow
@pytest.mark.parametrize(
    ("save", "workload"),
    [(save_bert, "text-classification"), (save_resnet, "image-classification"), (save_t5, "seq2seq")],
)
def test_other_workloads_keep_their_checkpoints_dtype(project, save, workload):
    save("model")
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained("model").architectures[0])
    (floats := kind.from_pretrained("model", dtype=torch.float32).bfloat16()).save_pretrained("model")
    baseline, cell = qbench.run(write_suite(project, SPEED, models=[entry("./model", workload)])).cells
    assert (baseline.status, cell.status) == ("passed", "passed"), (baseline.reason, cell.reason)
    assert baseline.value("weight_bytes") == baseline.checkpoint_bytes == 2 * floats.num_parameters()
    assert ("bf16" in baseline.kernels, {row.dtype for row in cell.plan}) == (True, {"bfloat16"})


def test_a_plan_follows_a_suites_dtype_and_a_hub_models_headers(project, half, cli, monkeypatch, tmp_path):
    suite = write_suite(project, models=[f'{{ path = "{half}", dtype = "float32" }}'])
    assert "bfloat16" not in cli("plan", half, f"{suite}::int8").output
    config = json.loads((half / "config.json").read_text())
    (half / "config.json").write_text(json.dumps(config | {"dtype": "float32"}))
    headers = SimpleNamespace(parameter_count={"F32": 320, "BF16": 86016})
    monkeypatch.setattr("huggingface_hub.HfApi.get_safetensors_metadata", lambda *_, **__: headers)
    with serving(monkeypatch, tmp_path / "hub") as hub:
        hub.push("org/half", half)
        result = cli("plan", "org/half", "int8")
    assert (result.code, "bfloat16" in result.output, "float32" in result.output) == (0, True, False)
    assert not list(tmp_path.glob("hub/**/*.safetensors"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    ("call", "share"),
    [("load_narrow(folder, False)", 1), ("load_packed(folder, None, cpu, False, parse_scheme('int8'))", 0.5)],
)
def test_loading_reserves_no_room_for_the_float32_model(tmp_path, call, share):
    """VmData is what `ulimit -d` limits. It includes memory that is never touched."""
    language_model(hidden_size=1024, intermediate_size=2048, num_hidden_layers=8).half().save_pretrained(tmp_path)
    code = f"""
import pathlib, psutil, sys, torch
from qbench.backends.torch.loading import checkpoints as loading
from qbench_quantizers.planning.scheme import parse_scheme
folder, cpu = pathlib.Path(sys.argv[1]), torch.device("cpu")
torch.set_num_threads(1)
loading.load_skeleton(folder, None, False)
before = psutil.Process().memory_info().data
model = loading.{call}
print(psutil.Process().memory_info().data - before)
"""
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True, check=True)
    assert int(done.stdout) < (share + 0.3) * stored_bytes(tmp_path)

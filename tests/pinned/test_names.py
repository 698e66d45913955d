"""Every name that the manual has promised. A name may be added here, and none may go.

test_figures.py holds the names of the metrics, and ../store the stored files.
"""

import importlib
import inspect
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import qbench
from suite_files import write_suite

SIGNATURES = {
    "qbench:attach": "model, layers=None, *, input=None, output=None",
    "qbench:compare": "reference, *candidates, data=None, tokens=None, context=None, precision=None, tasks=(), "
    "speed=False, runtime=None, kv_cache=None, max_size=None, drop_downloads=False, served_model=None, "
    "api_key_env=None, show=None, memory=None, out=None, revision=None, data_dir=None, device='auto', cache=True, "
    "trust_remote_code=False",
    "qbench:disable_quantization": "model, layers=None, *, weights=True",
    "qbench:encode": "weight, format, importance=None, *, name=None",
    "qbench:estimate_ranges": "model, estimator='minmax', *, layers=None",
    "qbench:find": "model, pattern",
    "qbench:freeze": "model",
    "qbench:linear": "x, packed, bias=None, *, activations=None, scale=None",
    "qbench:load": "folder, model=None, *, scheme=None, device_map=None, dtype=None, max_memory=None, "
    "offload_folder=None, revision=None, trust_remote_code=False",
    "qbench:quantize": "model, scheme, *, calibration=None, keep_float=False",
    "qbench:register_kernel": "op, format, kernel=None, *, predicate=None, priority=0, name=None",
    "qbench:run": "suite, *, keyword='', out=None, data_dir=None, device='auto', cache=True, baseline=None, "
    "first_baseline=False, executor='local', trust_remote_code=False",
    "qbench:save": "model, folder, *, only=None, tokenizer=None, to=None, overwrite=None, partial=False",
    "qbench:ship": "model, out, *, size=None, bits=None, max_kl=None, to=None, data=None, time=None, memory=None, "
    "held_out=None, method=None, tokens=None, held_out_tokens=None, context=None, workload=None, partial=False, "
    "overwrite=False, revision=None, data_dir=None, device='auto', cache=True, trust_remote_code=False",
    "qbench:simulate": "model, scheme=None, *, calibration=None, keep_float=False",
    "qbench:strict": "enabled=True",
    "qbench.onnx:benchmark": "original, quantized, *, inputs=None, rounds=12, threads=None, image_mean=None, "
    "image_std=None",
    "qbench.onnx:info": "model",
    "qbench.onnx:quantize": "model, output=None, *, bits=8, per_channel=False, symmetric=False, block_size=None, "
    "exclude=(), min_elements=0, layer_bits=None, calibrate=None, method=None, inputs=None, image_mean=None, "
    "image_std=None",
    "qbench.testing:format_conformance": "*formats",
    "qbench.runtimes:Build": "version, files=(), settings=()",
    "qbench.runtimes:Runtime.build": "self",
    "qbench.runtimes:Runtime.load": "self, file, threads",
    "qbench.runtimes:Model.session": "self, sequences, positions",
    "qbench.runtimes:Session.run": "self, ids, start, outputs",
    "qbench.runtimes:Session.close": "self",
    "qbench.workloads:Processor.pixels": "self, image",
    "qbench.workloads:Processor.tokens": "self, text",
    "qbench.workloads:Processor.random_tokens": "self, count, rng",
    "qbench.workloads:Workload.inputs": "self, item, processor",
    "qbench.workloads:Workload.made_up": "self, processor, tokens, rng",
    "qbench.workloads:Workload.vectors": "self, output, feed",
    "qbench.workloads:Workload.score": "self, vectors, baseline, labels",
    "qbench_kernels.decoding:decode": "layout, planes, cols, indices=None",
    "qbench_kernels.layouts:layout": "kind, group=None",
    "qbench_kernels.matmul:BoundWeight": "layout, planes, cols",
    "qbench_kernels.matmul:BoundWeight.linear": "self, x, bias=None",
}

LOADING = "--device --revision --trust-remote-code"
IMAGES = "--inputs --image-mean --image-std --format"
COMMANDS = {
    "": "--version",
    "init": "--model",
    "run": "-k -x --lf --collect-only --out --data-dir --device --no-cache --baseline --first-baseline --junit-xml "
    "--executor --trust-remote-code --show",
    "plan": "--trust-remote-code",
    "compare": "--data --tokens -c --context --precision --tasks --speed --runtime --kv-cache --max-size --show "
    "--memory --out -v --drop-downloads --served-model --api-key-env --collect-only --revision --data-dir --device",
    "ship": "-o --out --size --bits --max-kl --to --data --time --memory --held-out --method --tokens "
    f"--held-out-tokens -c --context --workload --overwrite --data-dir --no-cache {LOADING}",
    "explain": f"--method --text --tokens -c --context --tasks --limit --top --ablate -o --out --data-dir --dtype "
    f"{LOADING}",
    "search": "-o --out --bits --size --max-kl --formats --text --held-out --tokens --held-out-tokens -c --context "
    f"--method --effort --no-compare --no-cache --overwrite {LOADING}",
    "export": "--to -o --out --method --text --tokens -c --context --data-dir --dtype --workload --no-tokenizer "
    f"--partial --overwrite {LOADING}",
    "formats": "",
    "report": "--show",
    "gate": "--baseline",
    "leaderboard": "--out",
    "gguf convert": "-o --out --outtype --no-tokenizer --partial --revision",
    "gguf imatrix": "--text -o --out -c --context --chunks --process-output --device --revision",
    "gguf quantize": "--allow-requantize --device --dry-run --effort --exclude-weights --imatrix --include-weights "
    "--keep-split --leave-output-tensor --mem --output-tensor-type --override-kv --prune-layers --pure --tensor-type "
    "--tensor-type-file --token-embedding-type",
    "gguf info": "--json",
    "onnx quantize": "-o --output -b --bits --per-channel --symmetric --block-size --exclude --min-elements "
    f"--layer-bits --calibrate --method {IMAGES}",
    "onnx benchmark": f"--rounds --threads {IMAGES}",
    "onnx info": "--format",
    "cache show": "",
    "cache clear": "",
}

EVERY_KEY = """
schemes = ["plain", "mixed", "shipped", "ao", "theirs"]

[[models]]
path = "./tiny"
name = "lm"
dtype = "float32"
weights = "checkpoint"

[[models]]
name = "shape"
weights = "random"
config = { model_type = "llama", hidden_size = 64, num_attention_heads = 4, num_hidden_layers = 1 }

[[models]]
path = "./tiny"
name = "embedder"
workload = "embeddings"
processor = "./tiny"

[models.data]
dataset = "notes"
config = "default"
split = "test"
column = "text"
label = "label"
limit = 4
name = "notes"
calibration_split = "train"
calibration_items = 4

[scheme.plain]
models = "lm"
weights = "int8"
head = "int8"
method = "gptq"
activations = "int8:static"
kv_cache = "int8"
matmuls = "int8"
ranges = "mse"
strict = false
rules = [
  { match = "*.mlp", weights = "fp8", activations = "fp8", input = "int8", output = "int8" },
  { match = "*.self_attn", kv_cache = "int4", matmuls = "fp8" },
]

[scheme.mixed]
mix = "q4_k_m"
effort = "high"

[scheme.shipped]
models = "lm"
file = "tiny.gguf"

[scheme.ao]
models = "lm"
torchao = "Int8WeightOnlyConfig"

[scheme.theirs]
models = "lm"
checkpoint = "./packed"

[fidelity]
text = { dataset = "notes", config = "default", split = "test", column = "text" }
tokens = 128
context = 64
protocol = "consecutive-windows"

[calibration]
text = "builtin:python-docs"
tokens = 128
context = 64

[tasks]
names = ["builtin_cloze"]
limit = 4
fewshot = 0
chat_template = false
include_path = "tasks"

[speed]
batch = [1, 2]
prompt = 8
generate = 2
rounds = 4
compile = false
cuda_graph = true
fused_step = true
max_seconds = 10

[[gates]]
metric = "kl"
models = "lm"
schemes = "plain"
max = 1
min = 0
max_regression = "10%"
inconclusive = "warn"
"""

PLUG_INS = """
from qbench.runtimes import Build


class Method:
    def encode(self, weight, format, hessian): ...


class Estimator:
    def observe(self, values): ...
    def range(self, format): ...


class Runtime:
    def build(self):
        return Build("mine 1")

    def load(self, file, threads): ...


class Workload:
    model_class, output, unit, column, scores = "AutoModel", "last_hidden_state", "texts", "text", ["close"]

    def inputs(self, item, processor): ...
    def made_up(self, processor, tokens, rng): ...
    def vectors(self, output, feed): ...
    def score(self, vectors, baseline, labels): ...
"""


def resolved(target):
    module, name = target.split(":")
    found = importlib.import_module(module)
    for part in name.split("."):
        found = getattr(found, part)
    return found


def assert_takes(function, promised):
    """Every call that `promised` allows means the same. New parameters come last or are keywords, with defaults."""
    old = inspect.signature(eval(f"lambda {promised}: None")).parameters
    new = inspect.signature(function).parameters
    assert {name: (new[name].kind, new[name].default) for name in old.keys() & new.keys()} == {
        name: (one.kind, one.default) for name, one in old.items()
    }
    positional = [name for name, one in old.items() if one.kind is one.POSITIONAL_OR_KEYWORD]
    assert list(new)[: len(positional)] == positional
    assert [name for name, one in new.items() if name not in old and one.default is one.empty] == []


def missing(value, names):
    return [name for name in names.split() if not hasattr(value, name)]


@pytest.mark.parametrize("target", SIGNATURES)
def test_a_function_keeps_its_parameters(target):
    assert_takes(resolved(target), SIGNATURES[target])


def test_the_package_lists_its_names():
    promised = {"QbenchError", *(target.removeprefix("qbench:") for target in SIGNATURES if "qbench:" in target)}
    assert promised <= set(qbench.__all__) <= set(dir(qbench))
    assert issubclass(qbench.QbenchError, Exception)
    assert qbench.onnx.info is resolved("qbench.onnx:info")


def test_the_protocols_keep_their_attributes():
    workload = resolved("qbench.workloads:Workload")
    assert {"model_class", "output", "unit", "column", "scores"} <= {*dir(workload), *workload.__annotations__}
    assert missing(resolved("qbench.workloads:Processor"), "folder") == []
    assert resolved("qbench.workloads:Feed")(pixels=1) == {"pixels": 1}


def test_the_fixture_and_its_options(qbench, pytestconfig):
    assert_takes(
        qbench.check, "model, tokenizer, scheme, *, gates, fidelity=None, calibration=None, tasks=None, speed=None"
    )
    assert callable(qbench.quantize)
    for option in ("baseline", "first-baseline", "out", "data-dir", "device", "no-cache", "trust-remote-code"):
        assert pytestconfig.getoption(f"--qbench-{option}", "absent") != "absent", option
    assert pytestconfig.getini("qbench_suites") == []
    assert pytestconfig.pluginmanager.has_plugin("qbench")  # the name in `-p no:qbench`


def test_what_the_functions_return_keeps_its_members():
    model = nn.Sequential(nn.Linear(32, 8))
    plan = qbench.quantize(model, {"weights": "int8", "activations": "int8:static"}, calibration=[torch.ones(1, 32)])
    packed = qbench.encode(torch.ones(2, 32), "int8")
    with qbench.register_kernel("decode", "int8", print) as registration:
        assert missing(registration, "remove") == []
    assert missing(packed, "nbytes to_bytes decode kernel_path planes") == []
    assert missing(model[0].weight_packed, "activations format") == []
    totals = "nbytes numel bits_per_weight coverage head_format fallbacks fallback_share"
    assert missing(plan, f"entries quantizers notices summary to_pandas {totals}") == []
    entry = "name aliases shape numel role layer format requested dtype nbytes reason activations"
    assert missing(plan.entries[0], entry) == []
    operators = "__len__ __iter__ __getitem__ __setitem__ __contains__ __or__ __and__ __sub__"
    members = "names modules parameters parameter_names packed_weights covers replace"
    assert missing(qbench.find(model, "0"), f"{members} {operators}") == []


def test_state_dicts_keep_their_keys():
    scheme = {"weights": "int4", "activations": "int8:static"}
    packed, simulated = (nn.Sequential(nn.Linear(32, 8)) for _ in range(2))
    qbench.quantize(packed, scheme, calibration=[torch.ones(1, 32)])
    qbench.simulate(simulated, scheme, calibration=[torch.ones(1, 32)])
    common = {"0.bias", "activations.low", "activations.high", "placeholder"}
    assert [{key.removeprefix("0.weight_packed.") for key in one.state_dict()} for one in (packed, simulated)] == [
        common | {"int4_data", "int4_scales", "int4_zeros"},
        common | {"latent", "log_scale", "zero_point", "first_step", "activations.log_gain"},
    ]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_keeps_its_options(cli, command):
    shown = cli(*command.split(), "--help")
    assert shown.code == 0
    assert set(COMMANDS[command].split()) <= set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", shown.output))


def test_a_suite_may_have_every_key(project, cli):
    assert cli("gguf", "convert", "tiny", "-o", "tiny.gguf").code == 0
    config = json.loads((shutil.copytree(project / "tiny", project / "packed") / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "compressed-tensors"}
    Path("packed/config.json").write_text(json.dumps(config))
    Path("tasks").mkdir()
    Path("suite.toml").write_text(EVERY_KEY)
    listed = cli("run", "suite.toml", "--collect-only")
    assert listed.code == 0, listed.output
    assert {"lm::plain", "shape::mixed", "embedder::baseline"} <= set(listed.output.split())


@pytest.mark.parametrize(("key", "refusal"), [("revision = 'v1'", "revision"), ("device_map = 'nowhere'", "balanced")])
def test_the_keys_that_need_a_hub_or_gpus_are_known(project, cli, key, refusal):
    refused = cli("run", write_suite(project, models=[f"{{ path = './tiny', {key} }}"]), "--collect-only")
    assert (refused.code, refusal in refused.output, "unknown key" in refused.output) == (4, True, False)


def test_exit_codes_results_and_variables(project, cli, monkeypatch, tmp_path):
    """tests/run has the codes 2 and 3, which take a signal and a fault."""
    (tmp_path / "data/org/notes").mkdir(parents=True)
    (tmp_path / "data/org/notes/test.jsonl").write_text(json.dumps({"text": "A few words. " * 40}))
    monkeypatch.setenv("QBENCH_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("QBENCH_CACHE", str(tmp_path / "own-cache"))
    fidelity = "[fidelity]\ntext = { dataset = 'org/notes' }\ntokens = 128\ncontext = 32"
    suite = write_suite(project, fidelity, "[[gates]]\nmetric = 'kl'\nmax = 0")
    selections = [["-k", "baseline"], [], ["-k", "("], ["-k", "nothing"]]
    assert [cli("run", suite, *selection).code for selection in selections] == [0, 1, 4, 5]
    assert any((tmp_path / "own-cache").iterdir())
    results = qbench.run(suite)
    assert not results.passed
    assert {"kl", "kl.low", "kl.high"} <= set(results.to_pandas())
    assert missing(results.cells[1].metrics["kl"], "value low high reason") == []
    written = {file.name for file in Path("results/suite").iterdir()}
    assert written >= {"results.json", "results.csv", "report.md", "report.html"}


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_schema_is_printed_by_its_module():
    assert "format_version" in json.loads(python("-m", "qbench.store.json_schema"))["properties"]


@pytest.mark.slow
def test_each_entry_point_group_is_read(project, site, monkeypatch):
    """In a new process, since a process looks for plug-ins once. `site` has the format nf4."""
    (info := site / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
    points = [
        f"[qbench.{kind.lower()}s]\nmine = mine:{kind}" for kind in ("Method", "Estimator", "Runtime", "Workload")
    ]
    (info / "entry_points.txt").write_text("\n".join([*points, "[qbench.kernels]\nmine = my_kernels"]))
    (site / "mine.py").write_text(PLUG_INS)
    (site / "my_kernels.py").write_text("import qbench\nqbench.register_kernel('linear', 'int8', print, name='mine')")
    schemes = """
        [scheme.a]
        models = 'tiny'
        weights = 'nf4'
        method = 'mine'
        activations = 'int8:static'
        ranges = 'mine'
        [scheme.b]
        models = 'tiny'
        mix = 'q8_0'
        runtime = 'mine'
    """
    models = ["./tiny", "{ path = './tiny', name = 'other', workload = 'mine' }"]
    write_suite(project, schemes, models=models, schemes="ab")
    assert {"tiny::a", "tiny::b"} <= set(python("-m", "qbench", "run", "suite.toml", "--collect-only").split())
    monkeypatch.setenv("QBENCH_ISA", "baseline")
    code = "import qbench, torch; print(*(qbench.encode(torch.ones(1, 32), f).kernel_path() for f in ('int8', 'int4')))"
    assert re.fullmatch(r"user kernel mine.* fused baseline\n", python("-c", code))

"""A suite whose model is a GGUF file: both sides run in llama.cpp, and there is no checkpoint."""

import importlib.util
import json
import shutil
import struct

import gguf
import numpy as np
import pytest

import qbench
from chat_models import conversations, write_records
from gguf_models import llama_quantized, run_llama
from gguf_references import chat_file, edited
from packed_planes import expected_weights
from qbench.artifacts.gguf_models import gguf_ref
from qbench.backends.gguf.model import RuntimeModel
from qbench.backends.gguf.weights import describe_file
from qbench.data.python_docs import evaluation_text
from qbench.protocols.inputs import LoadOptions
from qbench.runtimes.llama import LlamaCpp
from qbench_kernels.layouts import layout
from qbench_quantizers.gguf.container.header import open_model
from qbench_quantizers.gguf.container.importance import read_imatrix
from qbench_quantizers.gguf.container.tensors import TensorInfo
from runtime_suites import scheme_table
from suite_files import CLOZE, FIDELITY, SPEED, language_model, write_suite
from worker_requests import record_requests

MODEL = ["ref.gguf"]
DOWN = "blk.0.ffn_down.weight"


def files(*names):
    return "".join(scheme_table(name, file=f"{name}.gguf") for name in names)


def decoded(path):
    tensors = gguf.GGUFReader(path).tensors
    return {one.name: gguf.dequantize(one.data, one.tensor_type).astype(np.float64) for one in tensors}


@pytest.mark.slow
def test_every_measurement_is_taken_with_no_checkpoint(project, cli, monkeypatch):
    source, requests = chat_file(project), record_requests(monkeypatch)
    shutil.rmtree("ref")
    shutil.copy(source, "same.gguf")
    packed = llama_quantized(source, "Q4_0").rename("packed.gguf")
    # It belongs to no GGUF file, and would end every reply at once.
    (project / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(300))}))
    sections = files("same", "packed"), '[fidelity]\ntext = "self:chat"\ntokens = 96\n', CLOZE, SPEED
    suite = write_suite(project, *sections, models=MODEL, schemes=["same", "packed", "q4_0"])
    done = cli("run", suite, "--show", "1")
    assert done.code == 0, done.output
    assert sum(one.name == "record_reference" for one in requests) == 1
    baseline, same, theirs, ours = qbench.run(suite).cells
    assert {cell.runtime for cell in (baseline, same, theirs, ours)} == {"llama.cpp"}
    assert (same.value("kl"), same.value("builtin_cloze.flips"), same.value("weight_mse")) == (0, 0, 0)
    assert ours.value("kl") == theirs.value("kl") > 1e-3
    assert min(baseline.samples.fidelity.positions) > 1
    floats, rounded = decoded(source), decoded(packed)
    errors = {row.name: row.squared_error for row in theirs.plan if row.format}
    assert errors == pytest.approx({name: ((rounded[name] - floats[name]) ** 2).sum() for name in errors}, rel=1e-5)
    assert theirs.value("weight_bytes") == sum(int(one.n_bytes) for one in gguf.GGUFReader(packed).tensors)
    assert (theirs.value("file_bytes"), theirs.checkpoint_dtype) == (packed.stat().st_size, "float32")
    assert min(theirs.value(name) for name in ("decode_speedup", "peak_memory_bytes", "decode_bandwidth")) > 0
    assert (theirs.timed_against, "runtime_kl" in theirs.metrics) == ("the baseline", False)
    assert "What changed: ref::packed" in done.output


def test_conversations_are_scored_on_the_checkpoints_tokens(project):
    chat_file(project)
    section = f'[fidelity]\ntext = "{write_records("chats.jsonl", conversations(6))}"\n'
    torch, llama = qbench.run(
        write_suite(project, section, models=["./ref", '{ path = "ref.gguf", name = "file" }'], schemes=["baseline"])
    ).cells
    assert llama.samples.fidelity.fingerprint == torch.samples.fidelity.fingerprint
    assert llama.value("perplexity") == pytest.approx(torch.value("perplexity"), rel=1e-3)


@pytest.mark.slow
def test_a_file_of_another_model_is_its_own_error_and_wrong_metadata_fails(project):
    source = chat_file(project)
    tokens = open_model(source).metadata["tokenizer.ggml.tokens"]
    chat_file(project, name="wider", intermediate_size=128)
    chat_file(project, name="deeper", num_hidden_layers=3)
    edited(source, "respelt.gguf", {"tokenizer.ggml.tokens": [*tokens[:9], tokens[10], tokens[9], *tokens[11:]]})
    edited(source, "unstopped.gguf", {"tokenizer.ggml.eos_token_id": 0, "tokenizer.chat_template": None})
    words = {
        "wider": "shape of blk.0.ffn_",
        "deeper": "number of layers is 3, and the reference's is 2",
        "respelt": "vocabulary is not the reference's: token 9",
        "unstopped": "it has no chat template",
    }
    _, *cells = qbench.run(write_suite(project, files(*words), FIDELITY, models=MODEL, schemes=words)).cells
    for cell in cells:
        assert words[cell.scheme] in cell.reason
    assert [(cell.status, cell.value("kl")) for cell in cells] == [("error", None)] * 3 + [("failed", 0)]


@pytest.mark.slow
def test_no_tensor_type_blocks_scoring_against_a_file_or_a_checkpoint(project):
    source, random = chat_file(project, intermediate_size=256), np.random.default_rng(0)
    for type, size in (("iq1_s", 50), ("q1_0", 18), ("q2_0", 18)):  # each block starts with a float16 scale
        info = TensorInfo(DOWN, (64, 256), type)
        blocks = random.integers(256, size=(info.nbytes // size, size), dtype=np.uint8)
        blocks[:, :2] = np.float16([0.01]).view(np.uint8)
        edited(source, f"{type}.gguf", tensors={DOWN: (info, blocks)})
    names = ["iq1_s", "q1_0", "q2_0"]
    _, grid, *others = qbench.run(write_suite(project, files(*names), FIDELITY, models=MODEL, schemes=names)).cells
    assert [cell.status for cell in (grid, *others)] == ["passed"] * 3
    assert min(cell.value("kl") for cell in (grid, *others)) > 0
    assert grid.value("weight_mse") == pytest.approx(
        ((decoded("iq1_s.gguf")[DOWN] - decoded(source)[DOWN]) ** 2).mean()
    )
    for cell, bits in zip(others, (1.125, 2.25), strict=True):
        assert [8 * row.nbytes / row.numel for row in cell.plan if row.format] == [bits]
        info, data = open_model(f"{cell.scheme}.gguf").tensors[DOWN], decoded(source)[DOWN]
        theirs = expected_weights(layout(cell.scheme), {"data": info.read()})
        assert cell.value("weight_mse") == pytest.approx(((theirs - data) ** 2).mean())

    table = scheme_table("grid", file="iq1_s.gguf", runtime="llama.cpp")
    _, cell = qbench.run(write_suite(project, table, FIDELITY, models=["./ref"], schemes=["grid"])).cells
    assert (cell.status, cell.value("weight_bytes")) == ("passed", grid.value("weight_bytes"))
    assert cell.value("kl") == pytest.approx(grid.value("kl"), rel=0.01)
    assert cell.value("weight_mse") == pytest.approx(grid.value("weight_mse"))
    assert 0 <= cell.value("runtime_kl") < cell.value("kl")


def test_a_type_from_the_future_has_the_size_that_the_header_leaves_it(project):
    content = chat_file(project).read_bytes()
    known = open_model("ref.gguf").tensors
    for name in (DOWN, list(known)[-1]):
        at = (
            content.index(struct.pack("<Q", len(name)) + name.encode()) + 8 + len(name) + 4 + 8 * len(known[name].shape)
        )
        content = content[:at] + struct.pack("<I", 99) + content[at + 4 :]
    (project / "future.gguf").write_bytes(content)
    found = open_model("future.gguf", any_type=True).tensors
    assert found[DOWN].type == "type_99"
    assert [one.nbytes for one in found.values()] == [one.nbytes for one in known.values()]
    _, cell = qbench.run(write_suite(project, files("future"), models=MODEL, schemes=["future"])).cells
    assert (cell.status, "llama.cpp cannot load future.gguf" in cell.reason) == ("error", True), cell.reason


def test_a_sharded_q8_0_reference_is_labelled_wherever_its_figures_are(project, cli):
    run_llama(
        "llama-gguf-split", "--split-max-tensors", 8, llama_quantized(chat_file(project), "Q8_0"), project / "big"
    )
    done = cli("run", write_suite(project, FIDELITY, models=["big-00001-of-00003.gguf"], schemes=["q4_0"]))
    assert done.code == 0, done.output
    for shown in (done.output, *((project / f"results/suite/report.{end}").read_text() for end in ("md", "html"))):
        assert "against a Q8_0 file and not the float model" in " ".join(shown.split())
    cells = json.loads((project / "results/suite/results.json").read_text())["cells"]
    assert [(cell["id"], cell["checkpoint_dtype"]) for cell in cells] == [
        ("big::baseline", "q8_0"),
        ("big::q4_0", "q8_0"),
    ]
    assert any("rounded twice" in notice for notice in cells[1]["notices"])


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_a_mix_has_llama_imatrixs_importance_and_llama_quantizes_blocks(project, architecture):
    source = chat_file(project, architecture=architecture)
    (project / "text.txt").write_text(evaluation_text()[:3000])
    calibration = '[calibration]\ntext = "text.txt"\ntokens = 256\ncontext = 64\n'
    table = scheme_table("steered", mix="q4_0", method="imatrix")
    _, cell = qbench.run(write_suite(project, table, calibration, models=MODEL, schemes=["steered"])).cells
    assert cell.status == "passed", cell.reason
    run_llama("llama-imatrix", "-m", source, "-f", "text.txt", "-c", 64, "--chunks", 4, "-t", 1, "-o", "theirs.gguf")
    (recorded,), (made,) = (list((project.parent / "cache" / name).iterdir()) for name in ("importance", "gguf"))
    ours, theirs = read_imatrix(recorded).entries, read_imatrix("theirs.gguf").entries
    assert ours.keys() == theirs.keys()
    for name, entry in theirs.items():
        np.testing.assert_allclose(ours[name].read(), entry.read(), rtol=0.01)
    np.testing.assert_equal(decoded(made), decoded(llama_quantized(source, "Q4_0", "--imatrix", recorded)))


@pytest.mark.slow
def test_a_cache_type_adds_its_own_error_beside_any_weights(project):
    llama_quantized(chat_file(project, num_attention_heads=2), "Q8_0").rename("packed.gguf")
    caches = {"half": "f16", "fine": "q8_0", "mixed": "Q8_0 / q4_0", "coarse": "q4_0"}
    tables = [scheme_table(name, kv_cache=type) for name, type in caches.items()]
    tables.append(scheme_table("both", file="packed.gguf", kv_cache="q4_0"))
    _, *cells, both = qbench.run(write_suite(project, *tables, FIDELITY, models=MODEL, schemes=[*caches, "both"])).cells
    assert [cell.kv_cache for cell in cells] == ["f16", "q8_0", "q8_0/q4_0", "q4_0"]
    half, fine, mixed, coarse = (cell.value("kl") for cell in cells)
    assert 0 == half < fine < mixed < coarse == pytest.approx(both.value("kl"), rel=0.2)

    hosted = {"kv_cache": "q4_0", "runtime": "llama.cpp"}
    tables = scheme_table("alone", **hosted), scheme_table("mixed", mix="q8_0", **hosted)
    _, alone, mix = qbench.run(
        write_suite(project, *tables, FIDELITY, models=["./ref"], schemes=["alone", "mixed"])
    ).cells
    assert [alone.value("kl"), mix.value("kl")] == pytest.approx([coarse, both.value("kl")], rel=0.02)
    assert "KV cache" in mix.metrics["runtime_kl"].reason


@pytest.mark.parametrize(
    ("model", "scheme", "words"),
    [
        ("Q4_0.gguf", {"mix": "q4_0"}, "holds Q4_0"),
        ("rfe.gguf", {"mix": "q4_0"}, 'Did you mean "ref.gguf"'),
        ('{ path = "ref.gguf", dtype = "float16" }', {"mix": "q4_0"}, "dtype: llama.cpp runs a GGUF file as it is"),
        ("ref.gguf", {"weights": "int8"}, "runs a file or a whole mix"),
        ("ref.gguf", {"mix": "q4_0", "method": "gptq"}, "name the model's checkpoint"),
        ("ref.gguf", {"mix": "q4_0", "runtime": "torch"}, "runs in llama.cpp"),
        ("ref.gguf", {"kv_cache": "int8"}, "keeps its cache in one of f32"),
        ("ref.gguf", {"kv_cache": "q4_k"}, 'no cache of type "q4_k"'),
        ("./ref", {"kv_cache": "q8_0"}, 'Add runtime = "llama.cpp"'),
    ],
)
def test_mistakes_name_their_remedy_before_any_work(project, cli, measured, model, scheme, words):
    source = chat_file(project)
    if model == "Q4_0.gguf":
        llama_quantized(source, "Q4_0").rename(model)
    refused = cli("run", write_suite(project, scheme_table("one", **scheme), models=[model], schemes=["one"]))
    assert (refused.code, words in " ".join(refused.output.split()), measured) == (4, True, []), refused.output


def test_without_the_package_the_command_that_installs_it_is_given(project, cli, monkeypatch):
    chat_file(project)
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "llama_cpp" else find(name))
    refused = cli("run", write_suite(project, models=MODEL, schemes=["q4_0"]))
    assert (refused.code, "pip install 'llama-cpp-python" in " ".join(refused.output.split())) == (4, True)


def test_plan_lists_a_mix_of_a_file(project, cli):
    chat_file(project)
    done = cli("plan", "ref.gguf", "q4_0")
    assert (done.code, "ffn_down" in done.output, "q4_0" in done.output) == (0, True, True), done.output


def test_quantizing_in_torch_never_ignores_a_type_of_llama_cpps_cache():
    with pytest.raises(qbench.QbenchError, match="is a type of llama"):
        qbench.quantize(language_model(), {"file": "any.gguf", "kv_cache": "q8_0"})


@pytest.mark.parametrize("type", ["iq1_m", "ggml_nvfp4", "tq2_0"])
def test_weight_error_applies_the_scale_that_a_matrix_has_in_a_tensor_of_its_own(tmp_path, type):
    source, info = chat_file(tmp_path, intermediate_size=256), TensorInfo(DOWN, (64, 256), type)
    blocks = np.random.default_rng(0).integers(0x38, size=(info.rows, info.row_bytes), dtype=np.uint8)  # all finite
    scale = TensorInfo(DOWN.replace("weight", "scale"), (1,), "f32")
    file = edited(source, "scaled.gguf", tensors={DOWN: (info, blocks), scale.name: (scale, np.float32([0.25]))})
    (row,) = (row for row in describe_file(open_model(file), open_model(source), "").weights.plan if row.format)
    assert row.squared_error == pytest.approx(((0.25 * decoded(file)[DOWN] - decoded(source)[DOWN]) ** 2).sum(), 1e-5)


def test_a_file_that_outgrows_the_memory_is_mapped_and_gives_the_same_logits(tmp_path, monkeypatch):
    file = chat_file(tmp_path)
    options = LoadOptions(gguf_ref(file.name, tmp_path), tmp_path, None, "cpu", False, None, None)
    read = RuntimeModel("llama.cpp", LlamaCpp(), file, options)
    monkeypatch.setattr("qbench.system.memory.free_bytes", lambda _: 1000)
    mapped = RuntimeModel("llama.cpp", LlamaCpp(), file, options)
    np.testing.assert_equal(*(list(model.logits([1, 40, 50], 0)) for model in (read, mapped)))
    assert "it was mapped" in mapped.peak_memory(None, "").unpaired

"""`runtime = "llama.cpp"`, against torch on the same weights."""

import ctypes
import importlib.util
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import qbench
from gguf_models import converted
from qbench.artifacts.models import model_ref
from qbench.backends.gguf.model import RuntimeModel
from qbench.backends.torch.scoring import logits
from qbench.backends.torch.scoring.continuations import LogitsModel
from qbench.execute.identity import backend_build
from qbench.measurements.harness.lm import ScoredModel
from qbench.protocols.inputs import LoadOptions
from qbench.runtimes import llama_library
from qbench.runtimes.llama import LlamaCpp
from qbench.store.cache import Cache
from qbench.workers.client import ProcessWorker
from qbench_quantizers.gguf.container.header import open_model
from qbench_quantizers.gguf.container.tensors import TENSOR_TYPES
from qbench_quantizers.gguf.container.writer import write_file
from runtime_suites import gguf_of, require_llama_cpp_python, scheme_table
from suite_files import FIDELITY, VOCABULARY, language_model, save_checkpoint, tiny_tokenizer, write_suite
from task_kinds import tasks_section, write_data, write_tasks

HOSTED = scheme_table("hosted", mix="q8_0", runtime="llama.cpp")
CLOSE = 0.02  # of logits: llama.cpp's cache is float16


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    require_llama_cpp_python()
    folder, model = tmp_path_factory.mktemp("pair"), language_model().requires_grad_(False)
    file, options = (
        converted(folder, model),
        LoadOptions(model_ref("model", folder), folder / "model", None, "cpu", False, None, None),
    )
    loaded = LogitsModel(RuntimeModel("llama.cpp", LlamaCpp(), file, options))
    return SimpleNamespace(torch=model, llama=LlamaCpp().load(file, 1), loaded=loaded, folder=options.folder)


@pytest.mark.parametrize("sequences", [1, 3])
def test_a_session_gives_torchs_logits_however_it_is_fed_and_rewound(pair, sequences):
    random, ids = np.random.default_rng(sequences), np.empty((sequences, 0), np.int32)
    with closing(pair.llama.session(sequences, 128)) as session:
        session._most_tokens = 10
        for _ in range(12):
            start, count = int(random.integers(min(ids.shape[1], 100) + 1)), int(random.integers(1, 25))
            ids = np.hstack([ids[:, :start], random.integers(VOCABULARY, size=(sequences, count), dtype=np.int32)])
            outputs = int(random.integers(1, count + 1))
            expected = pair.torch(torch.from_numpy(ids).long()).logits[:, -outputs:]
            np.testing.assert_allclose(session.run(ids[:, start:], start, outputs), expected, atol=CLOSE)


def test_scores_are_torchs_across_slices_and_shared_prefixes(pair, monkeypatch):
    monkeypatch.setattr(logits, "_SLICE_ELEMENTS", 3 * VOCABULARY)
    texts = [("The name", " is bound"), ("The name", " is"), ("The name is", " bound to an object"), ("", "A list")]
    requests, long = [SimpleNamespace(args=one) for one in texts], [SimpleNamespace(args=("a b c d " * 50,))]
    ours, theirs = (ScoredModel(model, tiny_tokenizer("added"), lambda _: None) for model in (pair.loaded, pair.torch))
    np.testing.assert_allclose(ours.loglikelihood(requests), theirs.loglikelihood(requests), atol=CLOSE)
    assert ours.loglikelihood_rolling(long) == pytest.approx(theirs.loglikelihood_rolling(long), rel=1e-4)


@pytest.mark.parametrize(
    "settings", [{}, {"repetition_penalty": 3.0}, {"num_beams": 2}, {"do_sample": True, "temperature": 0.7, "top_k": 4}]
)
def test_generation_follows_the_tasks_settings_as_in_torch(pair, settings):
    requests = [
        SimpleNamespace(args=(text, {"until": ["."], "max_gen_toks": 8, **settings})) for text in ("If a", "If")
    ]
    ours, theirs = (ScoredModel(model, tiny_tokenizer(), lambda _: None) for model in (pair.loaded, pair.torch))
    assert ours.generate_until(requests) == theirs.generate_until(requests) != ["", ""]


@pytest.mark.slow
def test_a_float_file_has_every_measurement_and_the_baselines_figures(project, cli):
    require_llama_cpp_python()
    write_data(project / "org/set")
    write_tasks(project / "tasks", "org/set")
    table = scheme_table("hosted", file=gguf_of(project / "tiny", "f32").name, runtime="llama.cpp")
    speed = "[speed]\nbatch = [1, 3]\nprompt = 8\ngenerate = 3\nrounds = 4\n"
    tasks = tasks_section("pick", "write", "roll", extra="limit = 6\n")
    suite = write_suite(project, table, FIDELITY + 'protocol = "llama-perplexity"', tasks, speed, schemes=["hosted"])
    done = cli("run", suite)
    assert (done.code, "llama_" in done.output, "LARGE" in done.output) == (0, False, False), done.output
    baseline, cell = qbench.run(suite).cells
    assert 0 < cell.value("kl") < 1e-5
    assert cell.value("runtime_kl") == pytest.approx(cell.value("kl"), rel=1e-3)
    for name in ("perplexity", "pick.acc", "roll.bits_per_byte", "write.exact_match,first-word"):
        assert cell.value(name) == pytest.approx(baseline.value(name), rel=1e-3), name
    for name in ("decode_speedup", "prefill_speedup", "decode_tps", "peak_memory_bytes", "decode_bandwidth"):
        assert min(cell.value(name), cell.value(f"{name}@3")) > 0, name
    assert [(one.loop, len(one.baseline.decode)) for one in cell.samples.speed] == [("llama.cpp", 4)] * 2
    assert cell.samples.speed[0].step_bytes == baseline.samples.speed[0].step_bytes
    assert cell.protocol["runtime"]["version"].startswith("llama-cpp-python 0.")


@pytest.mark.slow
def test_a_mix_has_the_blocks_of_its_torch_cell_and_is_converted_once(project, monkeypatch):
    require_llama_cpp_python()
    calls, call = [], ProcessWorker.request
    monkeypatch.setattr(
        ProcessWorker, "request", lambda self, target, *a, **k: calls.append(target) or call(self, target, *a, **k)
    )
    steered = {"mix": "q4_0", "method": "imatrix"}
    tables = HOSTED, scheme_table("steered", **steered), scheme_table("both", **steered, runtime="llama.cpp")
    suite = write_suite(project, *tables, "[calibration]\ntokens = 256", schemes=["q8_0", "hosted", "steered", "both"])
    _, *cells = qbench.run(suite).cells
    for inside, outside in (cells[:2], cells[2:]):
        assert {row.name: (row.format, row.squared_error) for row in outside.plan} == {
            row.name: (row.format, row.squared_error) for row in inside.plan
        }
        assert 0 < outside.value("runtime_kl") < 0.01
        assert outside.value("quantize_seconds") > 0
        assert set(outside.kernels.values()) == {"llama.cpp"}
    assert [sum(target.endswith(name) for target in calls) for name in ("convert_checkpoint", "record_importance")] == [
        1,
        1,
    ]


def test_llama_cpps_switches_are_in_its_keys(tmp_path, monkeypatch):
    require_llama_cpp_python()
    plain = backend_build("llama.cpp", cache := Cache(tmp_path))
    monkeypatch.setenv("LLAMA_ARG_THREADS", "3")
    assert backend_build("llama.cpp", cache) == plain
    monkeypatch.setenv("GGML_CPU_DISABLE_FUSION", "1")
    assert backend_build("llama.cpp", cache)["fingerprint"] != plain["fingerprint"]


@pytest.mark.slow
def test_a_file_that_llama_cpp_refuses_is_that_cells_error_with_its_reason(project):
    require_llama_cpp_python()
    file = open_model(gguf_of(project / "tiny", "f32"))
    metadata = dict(file.metadata.raw) | {"tokenizer.ggml.pre": "from-the-future"}
    write_file(project / "odd.gguf", metadata, list(file.tensors.values()), lambda tensor: [tensor.read()])
    table = scheme_table("odd", file="odd.gguf", runtime="llama.cpp")
    _, odd, after = qbench.run(write_suite(project, table, schemes=["odd", "int8"])).cells
    assert (odd.status, after.status) == ("error", "passed")
    assert "llama.cpp cannot load odd.gguf" in odd.reason
    assert "from-the-future" in odd.reason


def test_an_architecture_with_no_gguf_form_is_refused_before_any_work(project, cli, measured):
    require_llama_cpp_python()
    save_checkpoint(project / "phi", language_model("phi"))
    refused = cli("run", write_suite(project, HOSTED, models=["./phi"], schemes=["hosted"]))
    assert (refused.code, '"phi"' in refused.output, measured) == (4, True, []), refused.output


def test_without_the_package_the_remedy_comes_before_any_work(project, cli, measured, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "llama_cpp" else find(name))
    suite = write_suite(project, HOSTED, schemes=["int8", "hosted"])
    refused = cli("run", suite)
    assert (refused.code, measured) == (4, [])
    assert "scheme.hosted: runtime: llama.cpp runs through llama-cpp-python" in refused.output
    assert "pip install 'llama-cpp-python" in refused.output
    assert cli("run", suite, "-k", "int8").code == 0


def test_a_build_with_a_gpu_names_it_in_its_keys_unless_the_cpu_is_asked_for(tmp_path, monkeypatch):
    require_llama_cpp_python()
    found = [llama_library.Gpu(f"CUDA{number}", name) for number, name in enumerate(["Big", "Big", "Small"])]
    monkeypatch.setattr(llama_library, "gpus_from_outside", lambda: found)
    builds = [backend_build("llama.cpp", Cache(tmp_path), device) for device in ("auto", "cuda:2", "cpu")]
    assert [build.get("device") for build in builds] == ["2 x Big, Small", "Small", None]


@pytest.mark.slow
def test_a_process_apart_lists_the_gpus_where_the_build_has_a_library_for_one(monkeypatch):
    require_llama_cpp_python()
    version, libraries = llama_library.installed()
    expected = [gpu.name for gpu in llama_library.gpus()]
    assert bool(expected) == llama_library.api().llama_supports_gpu_offload()
    monkeypatch.setattr(llama_library, "installed", lambda: (version, [*libraries, Path("libggml-cuda.so")]))
    assert [gpu.name for gpu in llama_library.gpus_from_outside()] == expected
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", "nowhere")
    with pytest.raises(qbench.QbenchError, match=r"cannot list its GPUs: .*--device cpu"):
        llama_library.gpus_from_outside()


def test_the_newest_tensor_types_have_the_librarys_sizes():
    require_llama_cpp_python()
    ggml = ctypes.CDLL(str(next(path for path in llama_library.installed()[1] if "ggml-base" in path.name)))
    for number, block, block_bytes in TENSOR_TYPES.values():
        assert (ggml.ggml_blck_size(number), ggml.ggml_type_size(number)) == (block, block_bytes)

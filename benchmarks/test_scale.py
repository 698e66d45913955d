"""Time and peak memory as the work grows tenfold, and while loading and quantizing. Each step has a fresh process.

The first two tests use a random GPT-2 cut down to one layer of width 128. Its vocabulary, which decides the memory of
logits, stays whole.
"""

import shutil
import sys
import time
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from qbench.artifacts.models import ModelRef, locate, model_ref
from qbench.backends.torch.models.causal_lm import CausalLM
from qbench.backends.torch.preflight import TorchInspector
from qbench.data.hub import Hub
from qbench.data.python_docs import evaluation_text
from qbench.data.sources import DataRoots
from qbench.data.task_index import CLOZE, TaskIndex
from qbench.execute.prepare_data import prepare_data
from qbench.measurements import divergence
from qbench.measurements.harness.tasks import score_task
from qbench.protocols.inputs import FLOAT, Artifact, DataAccess, LoadOptions, PreparedTask, TaskRequest
from qbench.store.cache import Cache
from qbench.store.suite_schema import Fidelity
from qbench.workers.client import ForkServer
from qbench_quantizers.planning.scheme import parse_scheme

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from Linux's /proc")

MB = 1e6
ITEMS = 50  # as in suites/llm.toml
ALLOWANCE = 60 * MB  # what the allocator and the libraries' first calls move a peak by
SCHEME = parse_scheme({"weights": "int8", "head": "int8"})


@pytest.fixture(scope="module")
def server():
    started = ForkServer()
    yield started
    started.close()


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    config = AutoConfig.from_pretrained("openai-community/gpt2", n_layer=1, n_embd=128, n_head=2)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(folder)
    yield folder
    shutil.rmtree(folder)


def resident(worker, field):
    lines = Path(f"/proc/{worker.pid}/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


def observed(worker, function, *arguments, **options):
    """The call's result, then its seconds and the process's peak bytes."""
    Path(f"/proc/{worker.pid}/clear_refs").write_text("5")
    start = time.perf_counter()
    result = function(*arguments, **options)
    return result, (time.perf_counter() - start, resident(worker, "VmHWM"))


def options_for(folder, cache):
    access = DataAccess(DataRoots(()), cache.datasets, {})
    return LoadOptions(ModelRef("model", str(folder), folder), folder, None, "cpu", False, cache, access)


def load(worker, folder, cache, scheme):
    return worker.create(CausalLM, Artifact(FLOAT, folder, scheme=scheme), options_for(folder, cache))


def cell(server, folder, cache, scheme):
    model = load(worker := server.fork(), folder, cache, scheme)
    model.release()
    return worker, model


def assert_flat(figures, unit, capsys):
    """`figures` is step -> size -> (seconds, peak)."""
    with capsys.disabled():
        print()
        for step, sizes in figures.items():
            for size, (seconds, peak) in sizes.items():
                print(f"{step:<12}{size:>7} {unit}{seconds:8.1f} s{peak / MB:8.0f} MB")
    for step, sizes in figures.items():
        assert sizes[max(sizes)][1] < sizes[min(sizes)][1] + ALLOWANCE, step


def test_fidelity_memory_does_not_grow_with_the_tokens(server, one_layer, tmp_path, capsys):
    default, cache, path = Fidelity(), Cache(tmp_path), tmp_path / "reference"
    figures = {"tokenizing": {}, "reference": {}, "int8 cell": {}}
    for tokens in (default.tokens, 10 * default.tokens):
        worker = server.fork()
        cut = worker.create(TorchInspector, options_for(one_layer, cache)).windows
        windows, figures["tokenizing"][tokens] = observed(worker, cut, evaluation_text(), Fidelity(tokens=tokens), "")
        worker.close()
        assert sum(map(len, windows.ids)) == tokens
        for step, scheme, *call in (
            ("reference", None, divergence.record_reference, windows, path),
            ("int8 cell", SCHEME, divergence.compare_with_reference, windows, path, None),
        ):
            worker, model = cell(server, one_layer, cache, scheme)
            _, figures[step][tokens] = observed(worker, model.measure, *call, progress=lambda _: None)
            worker.close()
    assert_flat(figures, "tokens", capsys)


def test_task_memory_does_not_grow_with_the_items(server, one_layer, tmp_path, capsys):
    cache, access, figures = Cache(tmp_path), DataAccess(DataRoots(()), tmp_path / "datasets", {}), {}
    index = TaskIndex(cache, None)
    for items in (ITEMS, 10 * ITEMS):
        request = TaskRequest(index.closure(index.find(CLOZE)), items, None, trust_remote_code=False)
        worker, model = cell(server, one_layer, cache, SCHEME)
        task = PreparedTask(request, worker.call(prepare_data, request, access, cache)["content"], None, "")
        result, figures[items] = observed(worker, model.measure, score_task, task, progress=lambda _: None)
        worker.close()
        assert result.protocol["items"] == {CLOZE: items}
    assert_flat({CLOZE: figures}, "items", capsys)


@pytest.mark.parametrize("scheme", [SCHEME, parse_scheme("q4_k_m")], ids=["int8", "q4_k_m"])
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"], ids=["gpt2", "SmolLM2-135M"])
def test_loading_and_quantizing_need_the_float_model_plus_one_layer(server, tmp_path, capsys, name, scheme):
    """GPT-2 is stored in float32, and SmolLM2 in bfloat16."""
    cache, worker = Cache(tmp_path), server.fork()
    folder = locate(model_ref(name, tmp_path), cache, Hub()).fetch()
    rows, *_ = worker.create(TorchInspector, options_for(folder, cache)).explain(None, None)
    sizes, idle = [row.numel * torch.float32.itemsize for row in rows], resident(worker, "VmRSS")
    _, (_, peak) = observed(worker, load, worker, folder, cache, scheme)
    worker.close()
    with capsys.disabled():
        print(
            f"\n{name}: float model {sum(sizes) / MB:.0f} MB, largest layer {max(sizes) / MB:.0f} MB; "
            f"peak while loading and quantizing {(peak - idle) / MB:.0f} MB"
        )
    assert peak - idle < sum(sizes) + max(sizes) + ALLOWANCE

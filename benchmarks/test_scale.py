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

from qbench.artifacts.models import locate, model_ref
from qbench.data.hub import Hub
from qbench.data.python_docs import evaluation_text
from qbench.data.sources import DataRoots
from qbench.data.task_index import CLOZE, TaskIndex
from qbench.protocols.inputs import DataAccess, TaskRequest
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


def observed(worker, *call, **options):
    """The call's result, then its seconds and the process's peak bytes."""
    Path(f"/proc/{worker.pid}/clear_refs").write_text("5")
    start = time.perf_counter()
    result = worker.request(*call, **options)
    return result, (time.perf_counter() - start, resident(worker, "VmHWM"))


def cell(server, folder, cache, scheme):
    worker = server.fork()
    worker.request("qbench.backends.torch.causal_lm:Subject", folder, None, "cpu", False, cache)
    worker.request("quantize", scheme)
    worker.request("free_bytes")  # returns freed memory to the system
    return worker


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
        worker.request("qbench.backends.torch.preflight:Inspector", one_layer, None, False)
        cut = (tokens, default.context, default.protocol)
        windows, figures["tokenizing"][tokens] = observed(worker, "windows", evaluation_text(), *cut)
        worker.close()
        assert sum(map(len, windows.ids)) == tokens
        for step, scheme, method in (("reference", None, "record_reference"), ("int8 cell", SCHEME, "fidelity")):
            worker = cell(server, one_layer, cache, scheme)
            _, figures[step][tokens] = observed(worker, method, windows, path, progress=lambda _: None)
            worker.close()
    assert_flat(figures, "tokens", capsys)


def test_task_memory_does_not_grow_with_the_items(server, one_layer, tmp_path, capsys):
    cache, access, figures = Cache(tmp_path), DataAccess(DataRoots(()), tmp_path / "datasets", {}), {}
    index = TaskIndex(cache, None)
    for items in (ITEMS, 10 * ITEMS):
        request = TaskRequest(index.closure(index.find(CLOZE)), items, None, trust_remote_code=False)
        worker = cell(server, one_layer, cache, SCHEME)
        fingerprint = worker.request("qbench.execute.prepare_data:prepare_data", request, access, cache)["content"]
        result, figures[items] = observed(worker, "task", request, access, fingerprint, None, progress=lambda _: None)
        worker.close()
        assert result.protocol["items"] == {CLOZE: items}
    assert_flat({CLOZE: figures}, "items", capsys)


@pytest.mark.parametrize("scheme", [SCHEME, parse_scheme("q4_k_m")], ids=["int8", "q4_k_m"])
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"], ids=["gpt2", "SmolLM2-135M"])
def test_loading_and_quantizing_need_the_float_model_plus_one_layer(server, tmp_path, capsys, name, scheme):
    """GPT-2 is stored in float32, and SmolLM2 in bfloat16."""
    cache, worker = Cache(tmp_path), server.fork()
    folder = locate(model_ref(name, tmp_path), cache, Hub()).fetch()
    worker.request("qbench.backends.torch.preflight:Inspector", folder, None, False)
    sizes = [row.numel * torch.float32.itemsize for row in worker.request("plan", None)]
    idle = resident(worker, "VmRSS")
    _, (_, loading) = observed(worker, "qbench.backends.torch.causal_lm:Subject", folder, None, "cpu", False, cache)
    _, (_, quantizing) = observed(worker, "quantize", scheme)
    worker.close()
    with capsys.disabled():
        print(
            f"\n{name}: float model {sum(sizes) / MB:.0f} MB, largest layer {max(sizes) / MB:.0f} MB; "
            f"peak while loading {(loading - idle) / MB:.0f} MB, while quantizing {(quantizing - idle) / MB:.0f} MB"
        )
    assert max(loading, quantizing) - idle < sum(sizes) + max(sizes) + ALLOWANCE

"""Runs that go block by block: their memory, their time beside the whole model's, and a model larger than the machine.

Memory is what no file backs, summed over all of a run's processes with shared pages counted once. It is sampled.
"""

import json
import math
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from Linux's /proc")

MODEL, GB = "HuggingFaceTB/SmolLM2-1.7B-Instruct", 1e9
ATTENTION = '[scheme.attention]\nweights = "int4"\nrules = [{ match = "*.mlp.*", weights = "keep" }]\n'
FILLED_ROWS, OF_ROWS = 16, 256


class Run(NamedTuple):
    cells: dict
    peak_bytes: int
    seconds: float
    cpu_seconds: float

    def figure(self, scheme, metric):
        return self.cells[scheme]["metrics"][metric]["value"]

    def __str__(self):
        kl = {scheme: self.figure(scheme, "kl") for scheme in self.cells}
        return f"{self.peak_bytes / GB:.2f} GB, {self.seconds:.0f} s, {self.cpu_seconds:.0f} s of CPU, KL {kl}"


def anonymous_bytes(pid):
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))


def family(pid):
    """The process and its descendants. psutil would read every process of the machine to find them."""
    found = [pid]
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            found += [one for child in (thread / "children").read_text().split() for one in family(int(child))]
    return found


def run(folder, model, schemes, tokens, context, memory=None, tables=""):
    """Runs the command with an empty cache."""
    folder.mkdir()
    suite = f'models = ["{model}"]\nschemes = {schemes}\n[fidelity]\ntokens = {tokens}\ncontext = {context}\n'
    (folder / "suite.toml").write_text(suite + tables)
    command = [sys.executable, "-m", "qbench", "run", "suite.toml", "--device", "cpu"]
    command += ["--memory", memory] if memory else []
    start, peak, cpu = time.monotonic(), 0, {}
    process = subprocess.Popen(command, cwd=folder, env=os.environ | {"QBENCH_CACHE": str(folder / "cache")})
    while process.poll() is None:
        total, began = 0, time.process_time()
        for pid in family(process.pid):
            with suppress(OSError, psutil.Error):  # it has ended
                total += anonymous_bytes(pid)
                cpu[pid] = sum(psutil.Process(pid).cpu_times()[:2])
        peak = max(peak, total)
        time.sleep(max(0.05, 20 * (time.process_time() - began)))  # a sample walks every mapped page
    assert process.returncode == 0
    cells = json.loads((folder / "results/suite/results.json").read_text())["cells"]
    shutil.rmtree(folder / "cache")
    return Run({cell["scheme"]: cell for cell in cells}, peak, time.monotonic() - start, sum(cpu.values()))


def test_a_model_of_3_4_gb_is_scored_within_1_5(tmp_path):
    """The run with no bound holds the model in float32, beside its baseline if there is room."""
    settings = MODEL, ["int4", "q4_k_m"], 1024, 512
    whole, split = run(tmp_path / "whole", *settings), run(tmp_path / "split", *settings, "1.5GB")
    print(f"\nwhole: {whole}\nsplit: {split}")
    for scheme in ("int4", "q4_k_m"):
        assert split.figure(scheme, "kl") == whole.figure(scheme, "kl")
    assert split.peak_bytes <= 1.5 * GB
    assert split.seconds <= 1.3 * whole.seconds


def write_sparse_llama(folder, least_bytes):
    """A bfloat16 checkpoint, a shard for each block, that takes a sixteenth of its size on disk. Returns its size.

    16 of every 256 rows of a block's matrices are random. The rest are holes in the file, which read as zeros.
    """
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = AutoConfig.from_pretrained(
        MODEL, **sizes, head_dim=128, num_hidden_layers=math.ceil(least_bytes / 436.2e6)
    )
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: one.shape for name, one in AutoModelForCausalLM.from_config(config).named_parameters()}
    homes = {name: f"{name.split('.')[2] if '.layers.' in name else 'rest'}.safetensors" for name in shapes}
    torch.manual_seed(0)
    for shard in dict.fromkeys(homes.values()):
        header, end = {}, 0
        for name in (name for name in shapes if homes[name] == shard):
            span = [end, end := end + 2 * shapes[name].numel()]
            header[name] = {"dtype": "BF16", "shape": list(shapes[name]), "data_offsets": span}
        text = json.dumps(header).encode().ljust(4088)
        with (folder / shard).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(4096 + end)
            for name, entry in header.items():
                rows, cols = (1, *shapes[name])[-2:]
                step, filled = (OF_ROWS, FILLED_ROWS) if rows > 1 and ".layers." in name else (rows, rows)
                for row in range(0, rows, step):
                    values = 0.02 * torch.randn(filled, cols) + (rows == 1)
                    file.seek(4096 + entry["data_offsets"][0] + 2 * row * cols)
                    file.write(values.bfloat16().view(torch.uint8).numpy())
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    return 2 * sum(shape.numel() for shape in shapes.values())


def test_a_model_of_three_times_the_machines_memory_completes(tmp_path):
    """To be quick, only the attention's weights are packed. Every block is still read for both cells."""
    memory = psutil.virtual_memory().total
    if shutil.disk_usage(tmp_path).free < memory / 2:
        pytest.skip(f"it needs {memory / 2 / GB:.0f} GB of disk")
    try:
        nbytes = write_sparse_llama(tmp_path / "model", 3 * memory)
        found = run(tmp_path / "run", tmp_path / "model", ["attention"], 16, 8, "3GB", ATTENTION)
    finally:
        shutil.rmtree(tmp_path / "model")
    print(f"\n{nbytes / GB:.1f} GB of weights, and {memory / GB:.1f} GB of memory: {found}")
    assert found.figure("attention", "kl") > 0
    assert found.peak_bytes <= 3 * GB

"""`qbench ship` beside llama-quantize and auto-round, at no more bytes and on the same calibration text.

All learn from the start of WikiText-2's validation split. They are scored in qbench's kernels on its test split, and on
Python code, which calibration does not hold. QBENCH_SHIP_TIME replaces the time that `ship` gets, for a shorter run.
QBENCH_SHIP_FOLDER keeps the files, so that a later run makes only what is missing.
"""

import argparse
import inspect
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pandas as pd
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

import qbench
from auto_round_peer import peer_tuned
from gguf_models import run_llama
from llama_cpp_reference import llama_program
from qbench.cli.app import invoke
from real_tasks import data_folder

pytestmark = pytest.mark.hub

MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
CALIBRATION_CHARACTERS, CONTEXT = 280_000, 512  # about 65,000 tokens
SCORED_TOKENS = {"prose": 8192, "code": 2048}
AUTO_ROUND = {
    "gguf": {"scheme": "GGUF:Q4_K_M", "format": "gguf:q4_k_m"},
    "int4": {"scheme": "W4A16", "group_size": 64, "format": "auto_gptq"},  # 128 does not divide the width of 576
}


def command(*words):
    assert invoke([str(word) for word in words]) == 0


def size_of(path):
    return sum(one.stat().st_size for one in path.rglob("*") if one.is_file()) if path.is_dir() else path.stat().st_size


def made(name, make):
    """Returns the path, and the seconds that `make(path)` took when it ran."""
    record = Path(f"{name}.seconds")
    if not record.exists():
        started = time.perf_counter()
        make(Path(name))
        record.write_text(f"{time.perf_counter() - started:.0f}")
    return Path(name), int(record.read_text())


class Bench:
    """One model's files and figures, in the working folder."""

    def __init__(self, model, capsys):
        self.model, self._capsys = model, capsys
        for name, split, length in (("calibration", "validation", CALIBRATION_CHARACTERS), ("prose", "test", None)):
            rows = pd.read_parquet(data_folder() / "Salesforce/wikitext/wikitext-2-raw-v1" / f"{split}.parquet")
            Path(f"{name}.txt").write_text("\n\n".join(rows["text"])[:length], encoding="utf-8")
        Path("code.txt").write_text(inspect.getsource(argparse), encoding="utf-8")

    def say(self, line):
        with self._capsys.disabled():
            print(line, flush=True)

    def floats(self):
        return made("float.gguf", lambda path: command("gguf", "convert", self.model, "-o", path))[0]

    def stock(self, mix):
        text = ("--text", "calibration.txt")
        imatrix, _ = made("imatrix.gguf", lambda path: command("gguf", "imatrix", self.model, *text, "-o", path))
        source = self.floats()
        return made(f"{mix}.gguf", lambda path: run_llama("llama-quantize", "--imatrix", imatrix, source, path, mix))[0]

    def auto_round(self, kind):
        def tune(path):
            ids = AutoTokenizer.from_pretrained(self.model)(
                Path("calibration.txt").read_text(encoding="utf-8")
            ).input_ids
            windows = torch.tensor(ids[: len(ids) // CONTEXT * CONTEXT]).view(-1, CONTEXT)
            checkpoint = snapshot_download(self.model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
            # Its default batches, of 8 x 2,048 tokens, would take hours on two cores.
            peer_tuned(checkpoint, windows, AUTO_ROUND[kind] | {"batch_size": 1}, ".").rename(path)
            shutil.rmtree("tuned", ignore_errors=True)

        return made("auto-round" + (".gguf" if kind == "gguf" else "-int4"), tune)

    def shipped(self, peer, duration, *options):
        """Returns the file or folder that `ship` writes in the peer's bytes, and its seconds."""
        duration = os.environ.get("QBENCH_SHIP_TIME", duration)
        name = re.sub(r"\W+", "-", " ".join(["ship", peer.stem, duration, *options])) + ".gguf" * peer.is_file()
        target = "gguf" if peer.is_file() else "compressed-tensors"
        words = ("--size", size_of(peer), "--to", target, "--data", "calibration.txt", "--time", duration, *options)

        def ship(path):
            with pytest.MonkeyPatch.context() as patch:  # so that no run gains from another's work
                patch.setenv("QBENCH_CACHE", str(Path("ship-cache").absolute()))
                command("ship", self.model, *words, "-o", path)
            shutil.rmtree("ship-cache")

        path, seconds = made(name, ship)
        self.say(f"\nship took {seconds} s of {duration}")
        assert 0.99 * size_of(peer) <= size_of(path) <= size_of(peer)
        return path, seconds

    def kl(self, path, text="prose"):
        key = "file" if path.is_file() else "checkpoint"
        lines = [f'models = ["{self.model}"]', 'schemes = ["one"]', f'scheme.one.{key} = "./{path}"']
        lines += ["[fidelity]", f'text = "{text}.txt"', f"tokens = {SCORED_TOKENS[text]}", f"context = {CONTEXT}"]
        lines.append("noise_floor = false")
        Path("score.toml").write_text("\n".join(lines))
        return qbench.run("score.toml", device="cpu", show=0).cells[-1].value("kl")

    def llama_kl(self, path):
        """llama-perplexity's figure, which scores the second half of each window and rounds activations."""

        def run(model, *options):
            # conda-forge's build multiplies prompts in floats, so a native one on PATH goes first.
            program = shutil.which("llama-perplexity") or llama_program("llama-perplexity")
            words = [program, "-m", model, "-c", CONTEXT, "-t", 2, "--kl-divergence-base", "logits", *options]
            return subprocess.run(list(map(str, words)), capture_output=True, text=True, check=True).stdout

        made("logits", lambda _: run(self.floats(), "-f", "prose.txt", "--chunks", 8))
        return float(re.search(r"Mean\s+KLD:\s*(\S+)", run(path, "--kl-divergence"))[1])

    def compared(self, ours, peer):
        """Prints the figures of both, and returns the ratio of their KL on prose."""
        figures = {text: (self.kl(ours, text), self.kl(peer, text)) for text in SCORED_TOKENS}
        figures |= {"llama-perplexity": (self.llama_kl(ours), self.llama_kl(peer))} if peer.is_file() else {}
        self.say(f"\n{self.model}: {ours} has {size_of(ours):,} bytes, and {peer} {size_of(peer):,}")
        for name, (own, theirs) in figures.items():
            self.say(f"  {name:<18}KL {own:.4f} against {theirs:.4f}: {own / theirs:.2f} times")
        return figures["prose"][0] / figures["prose"][1]


@pytest.fixture
def bench(model, tmp_path_factory, monkeypatch, capsys):
    folder = Path(os.environ.get("QBENCH_SHIP_FOLDER", tmp_path_factory.getbasetemp()), model).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("QBENCH_CACHE", str(folder / "cache"))
    return Bench(MODELS[model], capsys)


@pytest.mark.parametrize("mix", ["Q4_K_M", "Q3_K_M", "Q2_K"])
@pytest.mark.parametrize("model", ["smollm2", "gpt2"])
def test_small_models_have_a_fifth_of_llama_quantizes_kl(bench, mix):
    stock = bench.stock(mix)
    ours, seconds = bench.shipped(stock, "15m")
    assert bench.compared(ours, stock) <= 0.2
    assert seconds <= 15 * 60


@pytest.mark.parametrize("mix", ["Q4_K_M", "IQ3_XXS"])
@pytest.mark.parametrize("model", ["granite"])
def test_a_larger_model_has_half_of_it(bench, mix):
    stock = bench.stock(mix)
    ours, seconds = bench.shipped(stock, "2h")
    assert bench.compared(ours, stock) <= 0.5
    assert seconds <= 2 * 3600


@pytest.mark.parametrize("kind", AUTO_ROUND)
@pytest.mark.parametrize("model", ["smollm2"])
def test_half_of_auto_rounds_kl_in_its_time(bench, kind):
    """llm-compressor's GPTQ, in test_methods.py, is the other peer at INT4."""
    peer, allowed = bench.auto_round(kind)
    ours, seconds = bench.shipped(peer, f"{allowed}s")
    bench.say(f"\nauto-round took {allowed} s")
    assert bench.compared(ours, peer) <= 0.5
    assert seconds <= allowed

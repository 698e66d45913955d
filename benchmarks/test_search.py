"""`qbench explain`, `qbench search` and effort=high on real models.

They learn from WikiText-2's validation split, and are measured on its test split.
"""

import json
import time

import pandas as pd
import pytest

import qbench
from gguf_models import run_llama
from qbench.cli.app import invoke
from real_tasks import data_folder

pytestmark = [
    pytest.mark.hub,
    pytest.mark.parametrize("model", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"], ids=["gpt2", "smollm2"]),
]
MIXES = ("q3_k_m", "q4_k_m")


@pytest.fixture(autouse=True)
def _texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QBENCH_CACHE", str(tmp_path / "cache"))
    for split in ("validation", "test"):
        rows = pd.read_parquet(data_folder() / "Salesforce/wikitext/wikitext-2-raw-v1" / f"{split}.parquet")
        (tmp_path / f"{split}.txt").write_text("\n\n".join(rows["text"]), encoding="utf-8")


@pytest.fixture
def say(capsys, model):
    def print_line(line):
        with capsys.disabled():
            print(f"\n{model}: {line}", flush=True)

    return print_line


def command(*words):
    """Returns its seconds."""
    started = time.perf_counter()
    assert invoke([str(word) for word in words]) == 0
    return time.perf_counter() - started


def test_the_estimate_ranks_as_ablation_does_in_a_fifth_of_the_time(model, say, tmp_path):
    command(
        "explain", model, "q4_k_m", "--text", "test.txt", "--tokens", 1024, "--tasks", "none", "--ablate", "-o", "."
    )
    found = json.loads((tmp_path / "explain.json").read_text())
    correlation, share = found["ablation"]["rank_correlation"], found["estimate_seconds"] / found["ablation"]["seconds"]
    worst = found["parameters"][0]
    say(f"rank correlation {correlation:.3f}, in {share:.1%} of ablation's {found['ablation']['seconds']:.0f} s")
    say(f"{worst['name']} is estimated at {worst['kl']:.3g}, and ablated at {worst['ablated_kl']:.3g}")
    assert correlation >= 0.9
    assert share < 0.2


@pytest.mark.parametrize("method", ["rtn", "imatrix"])
def test_a_search_beats_the_fixed_mixes_at_their_size(model, method, say, tmp_path):
    options = ("--formats", "gguf", "--method", method, "--text", "validation.txt", "--held-out", "test.txt")
    first, second = (command("search", model, "--bits", bits, *options) for bits in (5, 6))
    measured = json.loads((tmp_path / "recipe.json").read_text())["measured"]
    say(f"{method}: the first search took {first:.0f} s, and a second budget {second:.0f} s")
    pairs = {mix: (measured[f"searched@{mix}"], measured[mix]) for mix in MIXES}
    for mix, (ours, fixed) in pairs.items():
        kl = ours["kl"]["value"], fixed["kl"]["value"]
        say(f"{method}: KL {kl[0]:.4f} against {mix}'s {kl[1]:.4f}: {kl[0] / kl[1] - 1:+.0%}")
    for ours, fixed in pairs.values():
        assert ours["weight_bytes"] <= fixed["weight_bytes"]
        assert ours["kl"]["value"] <= 0.8 * fixed["kl"]["value"]


@pytest.mark.parametrize("mix", ["q2_k", *MIXES])
def test_a_search_under_gptq_beats_the_stock_mix_under_gptq(model, mix, say, tmp_path):
    texts = ("--text", "validation.txt", "--held-out", "test.txt")
    lines = [f'models = ["{model}"]', f'schemes = ["{mix}"]', 'fidelity = { text = "test.txt", tokens = 512 }']
    (tmp_path / "stock.toml").write_text("\n".join(lines))
    plan = qbench.run("stock.toml", device="cpu").cells[1].plan
    size = sum(row.nbytes if row.format else 4 * row.numel for row in plan)  # a GGUF file's floats are float32
    seconds = command("search", model, "--size", size, "--to", "gguf", "--method", "gptq", *texts)
    measured = json.loads((tmp_path / "recipe.json").read_text())["measured"]
    ours = measured.pop("searched")
    [(name, stock)] = measured.items()
    kl = ours["kl"]["value"], stock["kl"]["value"]
    say(f"KL {kl[0]:.4f} against {name}'s {kl[1]:.4f}: {kl[0] / kl[1] - 1:+.0%}, in {seconds:.0f} s")
    assert 0.99 * size <= ours["weight_bytes"] <= size
    assert kl[0] <= 0.8 * kl[1]


def test_high_effort_with_gptq_beats_llama_quantize_with_an_imatrix(model, say, tmp_path):
    """Each is a GGUF file, calibrated on the same 8,192 tokens and scored by the same kernels."""
    command("gguf", "convert", model, "--outtype", "f32", "-o", "f32.gguf")
    command("gguf", "imatrix", model, "--text", "validation.txt", "--chunks", 16)
    for mix in MIXES:
        run_llama("llama-quantize", "--imatrix", "imatrix.gguf", "f32.gguf", f"{mix}-stock.gguf", mix)
        command(
            "gguf", "quantize", "--imatrix", "imatrix.gguf", "--effort", "high", "f32.gguf", f"{mix}-high.gguf", mix
        )
        calibrated = ("--method", "gptq", "--text", "validation.txt")
        command("export", model, f"{mix}:effort=high", *calibrated, "--to", "gguf", "-o", f"{mix}-gptq.gguf")
    names = [f"{mix}-{kind}" for mix in MIXES for kind in ("stock", "high", "gptq")]
    lines = [f'models = ["{model}"]', f"schemes = {names}", *(f'scheme.{one}.file = "{one}.gguf"' for one in names)]
    (tmp_path / "files.toml").write_text("\n".join([*lines, 'fidelity.text = "test.txt"']))
    kl = {cell.scheme: cell.value("kl") for cell in qbench.run("files.toml", device="cpu").cells}
    for name in names:
        say(f"{name}: KL {kl[name]:.4f}, {kl[name] / kl[name.partition('-')[0] + '-stock'] - 1:+.0%}")
    assert all(kl[f"{mix}-gptq"] <= 0.85 * kl[f"{mix}-stock"] for mix in MIXES)

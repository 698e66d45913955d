"""The `llama-perplexity` protocol, against the program itself."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qbench
from leaderboard_files import build
from llama_cpp_reference import llama_program
from qbench.data.python_docs import evaluation_text
from qbench.workloads.text.windows import text_windows
from runtime_suites import gguf_of, llama_perplexity, scheme_table
from suite_files import FIDELITY, language_model, save_checkpoint, tiny_tokenizer, write_suite

PRINTED = {
    "kl": "Mean    KLD",
    "kl_max": "Maximum KLD",
    "kl_p99_9": "99.9%   KLD",
    "kl_p99": "99.0%   KLD",
    "kl_p95": "95.0%   KLD",
    "kl_p90": "90.0%   KLD",
    "kl_median": "Median  KLD",
    "kl_p10": "10.0%   KLD",
    "kl_p5": " 5.0%   KLD",
    "kl_p1": " 1.0%   KLD",
    "kl_p0_1": " 0.1%   KLD",
    "kl_min": "Minimum KLD",
}
PROTOCOL = 'protocol = "llama-perplexity"\n'


@pytest.mark.slow
@pytest.mark.parametrize(("bos", "context"), [("added", 64), ("unused", 63)])
def test_perplexity_and_every_kl_percentile_are_the_programs(project, bos, context):
    save_checkpoint(project / "tiny", bos=bos)
    (project / "text.txt").write_text(
        evaluation_text()[:300] + "</s> is no special token here " + evaluation_text()[300:4000]
    )
    original, packed = gguf_of(project / "tiny", "f32"), gguf_of(project / "tiny", "Q4_0")
    # Decoded first, since llama.cpp rounds the activations that meet packed weights.
    subprocess.run(
        [llama_program("llama-quantize"), "--allow-requantize", packed, "decoded.gguf", "F32"],
        check=True,
        capture_output=True,
    )
    shared = ["-c", context, "--kl-divergence-base", "base.kld"]
    first = llama_perplexity("-m", original, "-f", "text.txt", "--chunks", 8, *shared)
    second = llama_perplexity("-m", "decoded.gguf", "--kl-divergence", *shared)

    section = f'[fidelity]\ntext = "text.txt"\ntokens = {8 * context + 20}\ncontext = {context}\n{PROTOCOL}'
    baseline, cell = qbench.run(write_suite(project, scheme_table("q", file=packed.name), section, schemes=["q"])).cells
    assert baseline.value("perplexity") == pytest.approx(first("Final estimate: PPL"), rel=1e-4)
    assert cell.value("perplexity") == pytest.approx(second("Mean PPL(Q)"), rel=1e-4)
    assert cell.value("top1_agreement") == pytest.approx(second("Same top p") / 100, abs=0.005)
    # It stores the baseline's log-probabilities in 16 bits.
    expected = {name: second(label) for name, label in PRINTED.items()}
    assert {name: cell.value(name) for name in PRINTED} == pytest.approx(expected, rel=2e-3, abs=3e-5)
    assert "KL percentiles" in (project / "results/suite/report.md").read_text()


@settings(derandomize=True, deadline=None, max_examples=20, database=None)
@given(st.integers(3, 40), st.integers(0, 200), st.booleans())
def test_windows_are_whole_and_hold_one_bos_at_most(context, spare, adds_bos):
    tokenizer, text = tiny_tokenizer("added" if adds_bos else "unused"), evaluation_text()[:2000]
    windows = text_windows(tokenizer, text, context + spare, context, "llama-perplexity", MODEL)
    stream = tokenizer.encode(text)
    assert len(windows.ids) == 1 + spare // context
    for number, ids in enumerate(windows.ids):
        assert list(ids[1:]) == stream[number * context + 1 : (number + 1) * context]
        assert ids[0] == (1 if adds_bos else stream[number * context])


MODEL = language_model()


@pytest.mark.slow
def test_protocols_are_never_compared_or_ranked_together(project, cli, tmp_path):
    gate = '[[gates]]\nmetric = "kl"\nmax_regression = "1000%"'
    papers = qbench.run(
        write_suite(project, FIDELITY + 'protocol = "consecutive-windows"', gate), out="papers", first_baseline=True
    )
    llama = qbench.run(write_suite(project, FIDELITY + PROTOCOL, gate), baseline="papers")
    assert "kl_median" not in papers.cells[1].metrics
    assert llama.cells[1].samples.fidelity.positions == [31] * 8
    assert (llama.cells[1].status, "differ in data or protocol" in llama.cells[1].reason) == ("failed", True)
    groups = [group["conditions"] for group in build(tmp_path, papers, llama)["groups"] if group["measure"] == "kl"]
    assert sorted("llama-perplexity" in words for words in groups) == [False, True]


@pytest.mark.parametrize(
    ("section", "words"),
    [
        (
            '[fidelity]\nprotocol = "llama"',
            "fidelity.protocol: must be 'prefixed-windows', 'consecutive-windows' or 'llama-perplexity'",
        ),
        (f"[fidelity]\ntokens = 60\ncontext = 64\n{PROTOCOL}", "whole windows only. Raise `tokens` to 64"),
        (f"[fidelity]\ncontext = 2\n{PROTOCOL}", "scores nothing"),
        (f'{FIDELITY}[[gates]]\nmetric = "kl_median"\nmax = 1', 'with protocol = "llama-perplexity"'),
    ],
)
def test_mistakes_name_their_remedy(project, cli, section, words):
    refused = cli("run", write_suite(project, section))
    assert (refused.code, words in refused.output) == (4, True), refused.output

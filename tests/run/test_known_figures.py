"""Figures that were measured independently, with other tools, on real models and data."""

import pytest

import qbench
from qbench.artifacts.models import locate, model_ref
from qbench.data.hub import Hub
from qbench.store.cache import Cache
from qbench_quantizers.gguf.conversion.convert import convert
from qbench_quantizers.gguf.quantizing.quantize import quantize_file
from runtime_suites import scheme_table
from suite_files import write_suite

pytestmark = pytest.mark.hub

WIKITEXT = """
[scheme.int8-head]
weights = "int8"
head = "int8"

[fidelity]
text = { dataset = "Salesforce/wikitext", config = "wikitext-2-raw-v1", split = "test" }
tokens = 2048
context = 512
"""
FIGURES = {
    "openai-community/gpt2": (
        39.217,
        {"int8": 0.00117, "int8-head": 0.0358, "fp8": 0.00480, "mxfp4": 0.161, "q4_k_m": 0.084},
    ),
    "HuggingFaceTB/SmolLM2-135M": (21.322, {"int8": 0.00522, "int8-head": 0.00627, "fp8": 0.0166, "mxfp4": 0.485}),
}


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QBENCH_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize("model", FIGURES)
def test_perplexity_and_kl_on_wikitext(tmp_path, real_data, model):
    perplexity, kls = FIGURES[model]
    suite = write_suite(tmp_path, WIKITEXT, models=[model], schemes=kls)
    baseline, *cells = qbench.run(suite, data_dir=real_data, device="cpu").cells
    assert baseline.value("perplexity") == pytest.approx(perplexity, rel=0.001)
    assert {cell.scheme: cell.value("kl") for cell in cells} == pytest.approx(kls, rel=0.03)


def test_gpt2s_files_have_llama_perplexitys_figures(tmp_path, real_data):
    model = "openai-community/gpt2"
    convert(locate(model_ref(model, tmp_path), Cache(), Hub()).fetch(), tmp_path / "f16.gguf", "f16")
    quantize_file(tmp_path / "f16.gguf", tmp_path / "q4km.gguf", "q4_k_m")
    tables = [scheme_table(f"{name}-file", file=f"{name}.gguf") for name in ("f16", "q4km")]
    section = WIKITEXT[WIKITEXT.index("[fidelity]") :] + 'protocol = "llama-perplexity"'
    suite = write_suite(tmp_path, *tables, section, models=[model], schemes=["f16-file", "q4km-file"])
    cells = qbench.run(suite, data_dir=real_data, device="cpu").cells
    assert [cell.value("perplexity") for cell in cells] == pytest.approx([28.19, 28.19, 30.07], abs=0.01)


def test_gpt2_on_arc_easy_scores_as_in_stock_lm_eval(tmp_path, real_data):
    suite = write_suite(tmp_path, '[tasks]\nnames = ["arc_easy"]\nlimit = 250', models=["openai-community/gpt2"])
    [baseline] = qbench.run(suite, keyword="baseline", data_dir=real_data, device="cpu").cells
    assert (baseline.value("arc_easy.acc"), baseline.value("arc_easy.acc_norm")) == (0.408, 0.372)


def test_the_report_shows_why_smollm2s_q4_k_m_takes_over_six_bits(tmp_path):
    suite = write_suite(tmp_path, models=["HuggingFaceTB/SmolLM2-135M"], schemes=["q4_k_m"])
    cell = qbench.run(suite, device="cpu").cells[1]
    # A GGUF file, at 6.17 bits, holds the 61 norms of 576 in float32. Here they keep the checkpoint's bfloat16.
    in_a_file = 8 * (cell.value("weight_bytes") + 2 * 61 * 576) / 134_515_008
    assert (round(in_a_file, 2), round(cell.value("bits_per_weight"), 2)) == (6.17, 6.16)
    assert sum(row.fell_back for row in cell.plan) == 180
    for report in ("report.md", "report.html"):
        text = (tmp_path / "results/suite" / report).read_text()
        assert "6.16" in text
        assert "180 tensors" in text

"""Calibrated schemes, GGUF files and outside runtimes under pytest."""

import pytest

from qbench import QbenchError, run
from qbench.data.python_docs import evaluation_text
from runtime_suites import gguf_of, install_runtime, scheme_table
from suite_files import FIDELITY, language_model, tiny_tokenizer, write_suite

LOOSE = [{"metric": "kl", "max": 10}]
WINDOWS = {"tokens": 512, "context": 64, "protocol": "llama-perplexity"}


@pytest.mark.slow
def test_the_fixture_gives_a_suites_figures_for_a_file_and_a_calibrated_mix(project, checker):
    (project / "seen.txt").write_text(evaluation_text()[:2000])
    file, steered = {"file": gguf_of(project / "tiny", "Q4_0").name}, {"mix": "q4_0", "method": "imatrix"}
    sections = FIDELITY + 'protocol = "llama-perplexity"', '[calibration]\ntext = "seen.txt"\ntokens = 256'
    tables = scheme_table("file", **file), scheme_table("steered", **steered)
    _, *expected = run(write_suite(project, *tables, *sections, schemes=["file", "steered"])).cells
    given = language_model(), tiny_tokenizer()
    cells = [checker.check(*given, file, gates=LOOSE, fidelity=WINDOWS)]
    calibration = {"text": "seen.txt", "tokens": 256}
    with pytest.warns(UserWarning, match="overlaps the fidelity text"):
        cells.append(checker.check(*given, steered, gates=LOOSE, fidelity=WINDOWS, calibration=calibration))
    for cell, other in zip(cells, expected, strict=True):
        for name in ("weight_mse", "kl", "kl_median", "perplexity"):
            assert cell.value(name) == pytest.approx(other.value(name), rel=1e-4), name
        assert cell.protocol.get("calibration") == other.protocol.get("calibration")


def test_a_file_whose_stop_token_is_not_the_models_fails_the_check(project, checker):
    file, model = {"file": gguf_of(project / "tiny", "f32").name}, language_model()
    model.generation_config.eos_token_id = [2, 0]
    with pytest.raises(pytest.fail.Exception, match='stop token 0 "<pad>"'):
        checker.check(model, tiny_tokenizer(), file, gates=LOOSE, fidelity=WINDOWS)


def test_the_fixture_refuses_what_it_would_otherwise_ignore(checker):
    given = language_model(), tiny_tokenizer()
    with pytest.raises(QbenchError, match="Put the scheme in a suite"):
        checker.check(*given, {"mix": "q4_0", "runtime": "llama.cpp"}, gates=LOOSE)
    with pytest.raises(QbenchError, match="calibration: the scheme has no method"):
        checker.check(*given, "q4_0", gates=LOOSE, calibration={})


@pytest.mark.slow
def test_a_cell_whose_runtime_disagrees_passes_with_a_warning(project, run_pytest, tmp_path, monkeypatch):
    install_runtime(tmp_path / "site", monkeypatch)
    done = run_pytest("-q", write_suite(project, scheme_table("out", mix="q8_0", runtime="uniform"), schemes=["out"]))
    assert done.outcomes["suite.toml::tiny::out"] == "passed"
    assert any("tiny::out: uniform disagrees with the exact decode" in warning for warning in done.warnings)

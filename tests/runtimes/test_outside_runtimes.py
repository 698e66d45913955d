"""Plug-in runtimes, and what gates, reports and the leaderboard say of any cell that ran outside torch."""

import re
import subprocess
from pathlib import Path

import pytest

import qbench
from leaderboard_files import build
from qbench.gates.judge import judge_cell
from qbench.report.content.document import Report
from qbench.report.content.tables import Comparison
from qbench.stats.pairs import difference
from qbench.store.cache import Cache
from qbench.store.results import load_results
from qbench.store.suite_schema import Gate
from qbench.suite.load import load_suite
from runtime_suites import gguf_of, install_runtime, scheme_table
from sample_results import RECIPES, results_of, sample_cells
from suite_files import FIDELITY, SPEED, language_model, retrain_before, save_checkpoint, write_suite

TABLE = scheme_table("outside", mix="q8_0", runtime="Uniform")


@pytest.fixture
def uniform(project, tmp_path, monkeypatch):
    return install_runtime(tmp_path / "site", monkeypatch)


@pytest.mark.slow
def test_a_runtime_that_disagrees_is_measured_gated_and_flagged_everywhere(project, uniform, cli, tmp_path):
    gate = '[[gates]]\nschemes = "outside"\nmetric = "Runtime_KL"\nmax = 0.05'
    done = cli("run", write_suite(project, TABLE, FIDELITY, SPEED, gate, schemes=["q8_0", "outside"]))
    results = load_results(Path("results/suite"))
    _, inside, cell = results.cells
    assert (done.code, cell.status, cell.gates[0].metric) == (1, "failed", "runtime_kl")
    assert cell.value("perplexity") == pytest.approx(384)
    assert cell.value("runtime_kl") == pytest.approx(cell.value("kl"), rel=0.02)
    assert cell.value("runtime_kl") != pytest.approx(cell.value("kl"), rel=1e-6)
    assert "runtime_kl" not in inside.metrics
    assert re.search(r"tiny::outside .* of uniform's F16  LARGE GAP", done.output)
    for text in (done.output, *(Path("results/suite", name).read_text() for name in ("report.md", "report.html"))):
        assert "Large gap between uniform and the exact decode" in text
    assert "disagrees with the exact decode" in Path("results/suite/results.csv").read_text()
    # The F16 that it was timed against ran in the runtime too, on as many threads.
    threads = results.environment["threads"]
    assert sorted((uniform / "loads").read_text().splitlines()) == [f"f16 {threads}", f"q8_0 {threads}"]

    [row] = [row for row in build(tmp_path, results)["rows"] if row["runtime"] == "uniform"]
    assert "large runtime gap" in (tmp_path / "site/leaderboard.md").read_text()
    assert "It needs uniform 1.0" in row["command_note"]


@pytest.mark.slow
def test_a_new_build_repeats_only_its_own_cells_and_a_damaged_file_is_made_again(project, uniform, measured):
    suite = write_suite(project, TABLE, schemes=["q8_0", "outside"])
    first = qbench.run(suite).cells[2]
    for file in Cache().folder.glob("gguf/*.gguf"):
        file.write_bytes(file.read_bytes()[:-50] + bytes(50))
    (uniform / "binary").write_text("another")
    measured.clear()
    assert qbench.run(suite).cells[2].value("weight_mse") == first.value("weight_mse")
    assert {cell for cell, _ in measured} == {"tiny::outside"}


@pytest.mark.slow
def test_another_machine_repeats_a_runtimes_fidelity_and_not_torchs(project, uniform, measured, monkeypatch):
    suite = write_suite(project, TABLE, FIDELITY, schemes=["q8_0", "outside"])
    qbench.run(suite)
    measured.clear()
    monkeypatch.setattr("qbench.execute.inputs.machine_fingerprint", lambda _: "another")
    qbench.run(suite)
    repeated = [(cell, step) for cell, step in measured if step != "weights"]
    assert repeated == [("tiny::outside", "fidelity"), ("tiny::outside", "runtime check")]


@pytest.mark.slow
def test_a_mix_keeps_its_fallbacks_and_its_files_size_whatever_the_baselines_dtype(project, uniform):
    table = scheme_table("outside", mix="q4_k_m", runtime="uniform")
    models = ["./tiny", '{ path = "./tiny", name = "half", dtype = "bfloat16" }']
    suite = write_suite(project, table, models=models, schemes=["q4_k_m", "outside"])
    cells = {cell.id: cell for cell in qbench.run(suite, keyword="tiny:: or outside").cells}
    inside, outside, half = cells["tiny::q4_k_m"], cells["tiny::outside"], cells["half::outside"]
    assert sum(row.fell_back for row in outside.plan) == 2 * 7 + 1  # the layers' matmuls, and the embedding
    packed = [[row for row in cell.plan if row.format] for cell in (inside, outside, half)]
    assert packed[0] == packed[1] == packed[2]
    assert half.value("weight_bytes") == inside.value("weight_bytes")
    assert (half.dtype, [notice for notice in half.notices if "rounded" in notice]) == ("bfloat16", [])


@pytest.mark.slow
def test_a_checkpoint_that_changes_before_its_late_reading_is_not_stored(project, uniform, monkeypatch):
    retrain_before("compare_with_reference", project / "tiny", monkeypatch)
    cell = qbench.run(write_suite(project, TABLE, FIDELITY, schemes=["outside"])).cells[1]
    assert (cell.status, cell.value("kl"), "changed during the run" in cell.reason) == ("error", None, True)


@pytest.mark.slow
def test_a_file_is_said_to_lack_its_models_sliding_window(project, uniform):
    save_checkpoint(project / "tiny", language_model("mistral", sliding_window=16))
    table = scheme_table("outside", file=gguf_of(project / "tiny", "f32").name, runtime="uniform")
    cell = qbench.run(write_suite(project, table, schemes=["outside"])).cells[1]
    assert any("sliding window is 16 tokens" in notice for notice in cell.notices)


def test_without_a_tokenizer_the_remedy_names_what_needs_one(project, uniform, cli):
    for file in (project / "tiny").glob("tokenizer*"):
        file.unlink()
    steered = scheme_table("outside", mix="q4_0", method="imatrix")
    for table, words in ((TABLE, "or remove `runtime`"), (steered, "or remove the schemes that calibrate on text")):
        refused = cli("run", write_suite(project, table, schemes=["outside"]))
        assert (refused.code, words in refused.output) == (4, True), refused.output


@pytest.mark.slow
def test_a_runtime_that_aborts_ends_only_its_own_cell(project, uniform):
    (uniform / "binary").write_text("abort")
    _, cell, after = qbench.run(write_suite(project, TABLE, schemes=["outside", "int8"])).cells
    assert (cell.status, after.status) == ("error", "passed")
    assert cell.reason == "runtime check: the worker process crashed: Aborted"


def test_a_gate_on_the_gap_of_a_torch_cell_is_refused(project, uniform, cli):
    refused = cli(
        "run", write_suite(project, TABLE, '[[gates]]\nmetric = "runtime_kl"\nmax = 1', schemes=["outside", "int8"])
    )
    assert (refused.code, '"int8" has none' in refused.output) == (4, True)


def test_a_rows_command_holds_its_file_and_its_calibration_alone(project, tmp_path):
    tables = {"file": {"file": "x.gguf", "runtime": "llama.cpp"}, "steered": {"mix": "q4_0", "method": "imatrix"}}
    cells = sample_cells(RECIPES[:2])
    for cell, (name, table) in zip(cells[1:], tables.items(), strict=True):
        cell.scheme, cell.protocol["scheme"] = name, table
    suite = {
        "models": [{"path": "./tiny", "name": cells[0].model}],
        "scheme": {name: table | {"models": "another"} for name, table in tables.items()},
        "calibration": {"text": "own.txt", "tokens": 64},
    }
    rows = {row["scheme"]: row for row in build(tmp_path, results_of(cells, resolved_suite=suite))["rows"]}
    assert rows["file"]["command_note"].endswith("./tiny, x.gguf. It needs llama.cpp.")
    assert "[calibration]" not in rows["file"]["command"]
    assert 'file = "x.gguf"\nruntime = "llama.cpp"' in rows["file"]["command"]
    (project / "own.txt").write_text("words")
    subprocess.run(rows["steered"]["command"].rpartition("\n")[0], shell=True, check=True)
    again = load_suite(next(project.glob("reproduce-*.toml")), Cache())
    assert (again.calibration_text, again.cells[1].scheme.to_dict()) == ("words", tables["steered"])


def mixed_cells():
    """The last two ran in llama.cpp."""
    cells = sample_cells(RECIPES)
    for cell in cells[-2:]:
        cell.protocol["scheme"] = {"runtime": "llama.cpp"}
        cell.protocol["speed"] = cell.protocol.get("speed", {}) | {"against": "llama.cpp's F16"}
    return cells


def test_speed_ups_of_two_runtimes_share_no_front_sentence_or_rank(tmp_path):
    cells = mixed_cells()
    inside, outside = {cell.scheme for cell in cells[:-2]}, {cell.scheme for cell in cells[-2:]}
    report = Report(results_of(cells))
    [model] = report.models
    assert [{cell.scheme for cell in front.measured} for front in model.fronts] == [inside | outside, inside, outside]
    assert "against llama.cpp's own F16" in report.cautions[0]
    about_speed = [line for finding in model.findings for line in finding.sentences if re.search("[Dd]ecod", line)]
    for line in about_speed:
        named = set(re.findall(r"[\w-]+", line))
        assert not (named & inside and named & outside), line
    assert any("llama.cpp's F16" in line for line in about_speed)
    [against] = [column for column in Comparison(cells).overview().columns if column.title == "against"]
    assert [entry.text for entry in against.entries][-3:] == ["the baseline", "llama.cpp's F16", "llama.cpp's F16"]
    assert difference(cells[-1], cells[1], "decode_speedup").value is None

    board = build(tmp_path, results_of(cells))
    groups = {(row["runtime"], row["ranks"]["decode_speedup"]["group"]) for row in board["rows"]}
    assert len(groups) == len({group for _, group in groups}) == 2
    assert "against llama.cpp's F16" in board["groups"][dict(groups)["llama.cpp"] - 1]["conditions"]
    assert "over llama.cpp's F16" in (tmp_path / "site/index.html").read_text()


def test_a_speed_gate_says_what_it_is_against_and_compares_no_two_runtimes():
    cells, earlier = mixed_cells(), results_of(sample_cells(RECIPES))
    gates = [Gate(metric="decode_speedup", min=0.01, max_regression="90%")]
    bound, regression = judge_cell(cells[-1], cells[0], gates, earlier, None).gates
    assert bound.message.endswith("the limit is min 0.01, against llama.cpp's F16.")
    assert regression.status == "failed"
    assert "it ran in llama.cpp here, and in torch in the baseline run" in regression.message

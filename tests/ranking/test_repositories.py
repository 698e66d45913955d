"""`qbench compare` on a repository of a mock hub."""

import shutil
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import qbench
from chat_models import write_records
from qbench.execute.runner import Runner
from qbench.leaderboard.site import write_leaderboard
from qbench.store.results import load_results
from qbench_quantizers.gguf.container.header import open_model
from quantized_checkpoints import save_compressed
from runtime_suites import require_llama_cpp_python
from suite_files import language_model

OUT = Path("results/compare")
FEW = ("--tokens", 128, "-c", 64)
SHARDS = ["m-Q5_0-00001-of-00002.gguf", "m-Q5_0-00002-of-00002.gguf"]


@pytest.fixture(autouse=True)
def _torch_takes_them(monkeypatch):
    monkeypatch.setattr("qbench.comparison.runtime._torch_takes_files", lambda *_: True)


def cells():
    return {cell.scheme: cell for cell in load_results(OUT).cells}


def on_disk():
    """The names of the downloaded GGUF files, wherever they are."""
    return sorted(one.name for folder in ("../hub", "../cache") for one in Path(folder).rglob("m-*.gguf"))


@pytest.mark.slow
def test_sizes_come_first_each_download_is_dropped_and_a_rerun_downloads_nothing(served, published, cli, measured):
    (published / "mmproj-F16.gguf").write_bytes(b"never read")
    (published / "m-cut.gguf").write_bytes((published / "m-Q4_0.gguf").read_bytes()[:-100])
    commit = served.push("org/m", published)
    mine, held = Path(hf_hub_download("org/m", "m-Q8_0.gguf")), {}
    served.downloaded.clear()
    served.on_download = lambda name: held.update({name: on_disk()})
    command = (
        "compare",
        "tiny",
        "org/m",
        "--max-size",
        (published / "m-Q8_0.gguf").stat().st_size,
        "--drop-downloads",
        *FEW,
    )
    listed = cli(*command, "--collect-only")
    assert (listed.code, served.downloaded, OUT.exists()) == (0, [], False)
    assert "left out: over the size limit" in next(line for line in listed.output.splitlines() if "m-F32" in line)

    done = cli(*command)
    found = cells()
    assert {name: cell.status for name, cell in found.items() if cell.status != "passed"} == {"m-cut": "error"}, (
        done.output
    )
    assert done.output.index("m-Q5_0 ") < done.output.index("Downloading 3 files") < done.output.index("tiny::baseline")
    assert served.downloaded == ["m-cut.gguf", "m-Q4_0.gguf", *SHARDS]
    assert held == {name: [mine.name] for name in served.downloaded[:3]} | {SHARDS[1]: [SHARDS[0], mine.name]}
    assert (on_disk(), mine.read_bytes()) == ([mine.name], (published / mine.name).read_bytes())
    assert found["m-Q5_0"].value("file_bytes") == sum((published / one).stat().st_size for one in SHARDS)
    assert "Ship m-Q8_0" in done.output
    write_leaderboard([OUT], Path("site"))
    assert f"org/m@{commit}:m-Q4_0.gguf" in Path("site/leaderboard.json").read_text()

    (published / "README.md").write_text("A new commit, with the same files.")
    served.push("org/m", published)
    served.downloaded.clear()
    measured.clear()
    cli(*command)
    assert {name: cell.metrics for name, cell in cells().items()} == {name: one.metrics for name, one in found.items()}
    local = qbench.compare("tiny", "pub/m-Q4_0.gguf", tokens=128, context=64, out="local").cells[1]
    assert (local.metrics, served.downloaded, measured) == (found["m-Q4_0"].metrics, [], [])

    served.status = 503
    assert "may be out of date" in cli(*command).output
    assert cells()["m-Q4_0"].unconfirmed == [f"org/m at commit {served.main['org/m'][:7]}"]


@pytest.mark.slow
def test_a_failed_or_interrupted_download_costs_only_its_own_cell(served, cli, monkeypatch):
    command, measure = ("compare", "tiny", "org/m:*Q[48]*", "--drop-downloads", *FEW), Runner._measure

    def interrupted(runner, job, sink):
        if job.file is not None:
            assert on_disk() == ["m-Q8_0.gguf"]
            raise KeyboardInterrupt
        measure(runner, job, sink)

    with monkeypatch.context() as patch:
        patch.setattr("huggingface_hub.file_download.time", namedtuple("Time", "sleep")(lambda _: None))
        patch.setattr(Runner, "_measure", interrupted)
        served.faults["m-Q4_0.gguf"] = [b""] * 6
        assert (cli(*command).code, on_disk()) == (2, [])
    assert cells()["m-Q4_0"].reason.startswith("cannot download org/m:m-Q4_0.gguf")
    assert (cli(*command).code, on_disk()) == (0, [])


def test_downloads_that_cannot_fit_are_refused_with_the_remedy(served, published, cli, monkeypatch):
    usage = shutil.disk_usage(published)._replace(free=(published / "m-F32.gguf").stat().st_size)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    refused = cli("compare", "tiny", "org/m", *FEW)
    assert (refused.code, "Pass --drop-downloads" in refused.output, served.downloaded) == (4, True, [])


def test_nothing_is_downloaded_for_a_baseline_that_does_not_load(served, cli):
    weights = Path("tiny/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-100])
    cli("compare", "tiny", "org/m", *FEW)
    assert (served.downloaded, "baseline did not load" in cells()["m-Q4_0"].reason) == ([], True)


def test_uploaders_are_kept_apart_and_a_large_checkpoint_is_not_downloaded(served, published, cli):
    served.push("other/m", published)
    save_compressed(language_model(), "w8")
    served.push("org/w8", Path("w8"))
    candidates = "org/m:Q4", "other/m:Q4", "org/w8"
    assert "  w8\n" in cli("compare", "tiny", *candidates, "--collect-only").output
    limit = (published / "m-Q4_0.gguf").stat().st_size
    listed = cli("compare", "tiny", *candidates, "--max-size", limit, "--collect-only").output
    assert [line.split()[0] for line in listed.splitlines() if line.startswith(" ")] == ["org/m-Q4_0", "other/m-Q4_0"]
    assert ("over the size limit" in listed, served.downloaded) == (True, [])


@pytest.mark.slow
def test_a_repository_gives_its_own_reference(served, cli):
    require_llama_cpp_python()
    shutil.rmtree("tiny")
    assert (cli("compare", "org/m", "org/m", "--collect-only").code, served.downloaded) == (0, [])
    done = cli("compare", "org/m", "org/m", "--drop-downloads", "--tokens", 600)
    assert (done.code, list(cells())) == (0, ["baseline", "m-Q4_0", "m-Q5_0", "m-Q8_0"]), done.output
    assert (on_disk(), "The reference is org/m:m-F32.gguf" in done.output) == (["m-F32.gguf"], True)
    shutil.rmtree("../hub")
    served.downloaded.clear()
    assert (cli("compare", "org/m", "org/m", "--drop-downloads", "--tokens", 600).code, served.downloaded) == (0, [])


@pytest.mark.slow
def test_checkpoints_are_ranked_with_files_on_a_data_set(served, published, cli):
    save_compressed(language_model(), "w8")
    served.push("org/w8", Path("w8"))
    qbench.quantize(model := language_model(), "int4")
    qbench.save(model, "saved")
    file = open_model(published / "m-Q8_0.gguf")
    with file.path.open("r+b") as damaged:  # its header is sound
        damaged.seek(file.tensors["blk.0.ffn_down.weight"].offset)
        damaged.write(np.float16("nan").tobytes())
    Path("set").mkdir()
    write_records("set/test.jsonl", [{"text": f"Some words, and the number {number}. " * 9} for number in range(30)])
    done = cli("compare", "tiny", "pub/*Q[48]*", "saved", "org/w8", "--data", "set", "--max-size", "1GB", *FEW)
    found = cells()
    assert {name for name, cell in found.items() if cell.value("kl")} == {"m-Q4_0", "saved", "w8"}, done.output
    assert ("holds NaN or Inf" in found["m-Q8_0"].reason, "Ship w8" in done.output) == (True, True), done.output
    assert found["w8"].value("file_bytes") == Path("w8/model.safetensors").stat().st_size

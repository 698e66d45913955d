"""After any of these faults nothing finished is lost, nothing stale is served, and a rerun gives the same figures."""

import errno
import itertools
import os
import random
import resource
import shutil
import time
from types import SimpleNamespace

import psutil
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils import are_progress_bars_disabled

import qbench
from qbench.data.hub import Hub, Listing, describe_failure
from qbench.data.sources import DataRoots
from qbench.protocols.inputs import DataAccess
from qbench.store.cache import Cache
from qbench.store.results import load_results
from qbench.workloads.datasets.loader import DataLoader
from suite_files import FIDELITY, running, start_cli, wait_until, write_fake_suite, write_suite
from task_kinds import tasks_section, write_data, write_tasks
from worker_requests import before_request

pytestmark = pytest.mark.slow

CALIBRATED = """
scheme.gptq = { weights = "int4", method = "gptq" }
scheme.steered = { mix = "q4_0", method = "imatrix" }
calibration.tokens = 256
"""


def figures(results):
    return {
        (cell.id, name): metric.value
        for cell in results.cells
        for name, metric in cell.metrics.items()
        if name != "quantize_seconds"
    }


def files_in(folder):
    return [file for file in folder.rglob("*") if file.is_file() and file.stat().st_size]


@pytest.mark.parametrize("records_too", [False, True])
def test_every_kind_of_cache_entry_may_be_damaged(project, tmp_path, records_too):
    write_data(project / "org/set")
    write_tasks(project / "tasks", "org/set")
    sections = FIDELITY, tasks_section("pick")
    expected = figures(qbench.run(write_suite(project, CALIBRATED, *sections, schemes=["gptq", "steered"])))
    cache = tmp_path / "cache"
    assert {"references", "heads", "importance", "calibrated", "datasets"} <= {one.name for one in cache.iterdir()}
    for file in files_in(cache):
        content = bytearray(file.read_bytes())
        # The measurements go, so that the files behind them are read again.
        if file.parent.name != "records" or records_too or b'"samples"' in content:
            content[len(content) // 2 :: 7] = bytes(byte ^ 1 for byte in content[len(content) // 2 :: 7])
            file.write_bytes(content)
    assert figures(qbench.run("suite.toml")) == expected


def test_a_damaged_file_of_a_tasks_own_processing_is_made_again(tmp_path):
    write_data(tmp_path / "org/set")
    cache = Cache(tmp_path / "cache")

    def questions():
        rows = DataLoader(DataAccess(DataRoots((tmp_path,)), cache.datasets, {}), cache).load("org/set", split="test")
        return rows.map(lambda row: {"question": "Q: " + row["question"]})["question"][:]

    expected = questions()
    (processed,) = cache.datasets.rglob("cache-*.arrow")
    written = processed.stat().st_mtime_ns
    assert (questions(), processed.stat().st_mtime_ns) == (expected, written)
    processed.write_bytes(processed.read_bytes().replace(b"Q: ", b"X: "))
    assert questions() == expected


def test_a_disk_that_fills_at_any_write_is_named_and_costs_only_the_rest(project, cli, tmp_path, monkeypatch, measured):
    suite, sync = write_fake_suite(project, FIDELITY), os.fsync
    expected = figures(qbench.run(suite, out="clean"))
    # Each run gets one write further than the last, since that one is kept.
    shutil.rmtree(tmp_path / "cache")
    for room in itertools.count():
        writes = itertools.count()

        def filling(descriptor, writes=writes, room=room):
            if next(writes) >= room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            sync(descriptor)

        monkeypatch.setattr(os, "fsync", filling)
        done = cli("run", suite)
        assert not list(tmp_path.rglob("*.partial"))
        if (project / "results/suite/results.json").exists():
            stored = {key: value for key, value in figures(load_results(project / "results/suite")).items() if value}
            assert stored.items() <= expected.items()
        if done.code == 0:
            break
        assert (done.code in (1, 4), "No space left" in done.output, "Traceback" in done.output) == (True, True, False)
    assert room > 3
    assert figures(load_results(project / "results/suite")) == expected


def test_a_worker_that_cannot_write_fails_its_cell_and_leaves_no_draft(project, cli, tmp_path, monkeypatch):
    suite = write_suite(project, FIDELITY)

    def without_room(request):
        if request.name == "record_reference":
            resource.prlimit(request.worker.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))

    with monkeypatch.context() as patch:
        before_request(patch, without_room)
        done = cli("run", suite)
    assert (done.code, "cannot write the file" in done.output, "Traceback" in done.output) == (1, True, False)
    assert not files_in(tmp_path / "cache/references")
    assert figures(qbench.run(suite)) == figures(qbench.run(suite, cache=False))


def test_a_download_that_the_client_wraps_is_named_by_its_cause():
    refusal = Exception("not found")
    refusal.response = SimpleNamespace(status_code=404)
    wrapped = LocalEntryNotFoundError("nothing on the disk")
    assert "cannot be reached" in describe_failure(wrapped)
    wrapped.__cause__ = refusal
    assert "HTTP 404" in describe_failure(wrapped)


def test_a_failed_download_fails_its_own_model_and_is_tried_again(project, cli, tmp_path, monkeypatch, measured):
    commit, names = "c" * 40, tuple(file.name for file in (project / "tiny").iterdir())
    snapshot, broken = tmp_path / "hub" / commit, [True]

    def download(repo, revision, allow_patterns):
        assert are_progress_bars_disabled()  # the output is no terminal
        snapshot.mkdir(parents=True, exist_ok=True)
        for name in allow_patterns:
            if broken and name.endswith(".safetensors"):
                raise ConnectionResetError(errno.ECONNRESET, "Connection reset by peer")
            shutil.copy(project / "tiny" / name, snapshot)
        return snapshot

    monkeypatch.setattr(Hub, "listing", lambda *_, **__: Listing(commit, names))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    suite = write_suite(project, FIDELITY, models=["org/remote", "./tiny"])
    done = cli("run", suite)
    assert (done.code, 'cannot download "org/remote": Connection reset by peer' in done.output) == (1, True)
    assert [cell.status for cell in load_results(project / "results/suite").cells] == ["error"] * 2 + ["passed"] * 2
    broken.clear(), measured.clear()
    remote, _, local, _ = (results := qbench.run(suite)).cells
    assert results.passed
    assert {cell for cell, _ in measured} == {"remote::baseline", "remote::int8"}
    assert remote.value("perplexity") == local.value("perplexity")


def test_kill_9_at_random_points(project, tmp_path, monkeypatch, measured):
    schemes = ["gptq", "steered", *(f"int{bits}:group={group}" for bits in (3, 5, 6) for group in (8, 16, 32))]
    suite, results = write_suite(project, CALIBRATED, FIDELITY, schemes=schemes), project / "results/suite"
    with monkeypatch.context() as patch:
        patch.setenv("QBENCH_CACHE", str(tmp_path / "other cache"))
        expected = figures(qbench.run(suite, out="clean"))
    generator, finished = random.Random(0), {}
    for _ in range(6):
        wanted = len(list((tmp_path / "cache").glob("records/*"))) + generator.randint(1, 3)
        with start_cli("run", suite) as process:
            wait_until(lambda wanted=wanted: len(list((tmp_path / "cache").glob("records/*"))) >= wanted)
            time.sleep(generator.random() / 4)
            children = psutil.Process(process.pid).children(recursive=True)
            process.kill()
        wait_until(lambda children=children: not running(children))
        # Until its first new cell ends, a run keeps the earlier results aside.
        files = [file for name in ("results.json", "results.json.previous") if (file := results / name).exists()]
        stored = figures(load_results(files[0])) if files else {}
        assert finished.items() <= stored.items() <= expected.items()
        finished = stored
    measured.clear()
    assert figures(qbench.run(suite)) == expected
    assert finished
    assert {cell for cell, _ in measured}.isdisjoint(cell for cell, _ in finished)

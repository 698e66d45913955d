"""`qbench ship` when its process dies, when memory is short, and when time is."""

import os
import signal
import time
from pathlib import Path

import pytest

from qbench.cli.progress import LoggedProgress
from qbench.data.python_docs import calibration_text
from qbench.shipping.plan import Speed
from split_models import ENOUGH, NOTHING_FITS
from worker_requests import before_request

SHIP = ("ship", "tiny", "--size", 110_000, "--data", "text.txt", "-o", "out.gguf", "--held-out-tokens", 256)
AGAIN = ("export", "tiny", "out.recipe.toml::shipped", "--to", "gguf", "-o", "again.gguf")
SLOW = Speed(0.1, 0.01, 0.1, 10, 100, 10, 10, 1, 96, 10**5, 2)


@pytest.fixture(autouse=True)
def _in_a_project(project):
    Path("text.txt").write_text(calibration_text()[:6000], encoding="utf-8")


def on_progress(monkeypatch, hook):
    """Calls `hook(worker, words)` whenever an export says how far it is. Returns the names of all requests."""
    names = []

    def watch(request):
        names.append(request.name)
        if request.name == "write":
            request.options["progress"] = lambda words: hook(request.worker, words)

    before_request(monkeypatch, watch)
    return names


@pytest.mark.slow
def test_after_a_kill_the_plan_and_the_finished_blocks_serve_again(cli, monkeypatch, tmp_path):
    def kept():
        return {file: file.stat().st_ino for file in (tmp_path / "cache" / "unfinished").rglob("*.pt")}

    on_progress(monkeypatch, lambda worker, _: kept() and os.kill(worker.pid, signal.SIGKILL))
    first = cli(*SHIP, "--method", "qronos")
    assert first.code == 4, first.output
    assert sorted(path.name for path in Path().iterdir()) == ["text.txt", "tiny"]
    before, after = kept(), {}
    assert before

    names = on_progress(monkeypatch, lambda *_: after.update(kept()))
    second = cli(*SHIP, "--method", "qronos")
    assert second.code == 0, second.output
    plans = [done.output.partition(": search on")[2].splitlines()[0] for done in (first, second)]
    assert plans[0] == plans[1]
    assert "Resuming" in second.output
    assert not {"speed", "costs"} & set(names)
    assert before.items() <= after.items()
    assert not kept()
    assert cli(*AGAIN).code == 0
    assert Path("again.gguf").read_bytes() == Path("out.gguf").read_bytes()


@pytest.mark.slow
def test_a_plan_that_distils_rounds_once_and_its_recipe_gives_the_same_file(cli, monkeypatch):
    def large(request):
        """So that the plan finds distillation worth its time."""
        if request.name == "write":
            request.options["progress"] = said.append
        return request.send()._replace(parameters=500_000) if request.name == "speed" else None

    said = []
    before_request(monkeypatch, large)
    done = cli(*SHIP, "--time", "1h")
    assert done.code == 0, done.output
    assert "rotated" not in done.output
    assert "spinquant+yaqa" in done.output
    assert "+finetune:steps=" in Path("out.recipe.toml").read_text()
    assert said.count("rounding 100%") == said.count("distilling 100%") == 1
    assert cli(*AGAIN).code == 0
    assert Path("again.gguf").read_bytes() == Path("out.gguf").read_bytes()


@pytest.mark.slow
def test_without_room_for_the_model_the_plan_keeps_to_what_goes_block_by_block(cli, monkeypatch):
    never_whole = f"{NOTHING_FITS}\nfrom qbench.backends.torch.loading import checkpoints\ndel checkpoints.load_model"
    cramped = set()

    def cramp(request):
        if request.worker not in cramped:
            cramped.add(request.worker)
            request.ask("builtins:exec", never_whole, {})

    before_request(monkeypatch, cramp)
    done = cli(*SHIP, "--memory", ENOUGH)
    assert done.code == 0, done.output
    assert "The plan leaves out" in done.output
    assert 108_900 <= Path("out.gguf").stat().st_size <= 110_000
    refused = cli(*SHIP, "--memory", ENOUGH, "--method", "yaqa", "--overwrite")
    assert refused.code == 4
    assert "cannot go block by block" in refused.output


def test_a_time_that_no_plan_comes_near_is_refused_with_one_that_would_do(cli, monkeypatch):
    before_request(monkeypatch, lambda request: SLOW if request.name == "speed" else None)
    done = cli(*SHIP, "--time", "1m")
    assert done.code == 4
    assert "--time is 1m 00s, and the quickest plan takes about" in done.output
    assert not Path("out.gguf").exists()


def test_a_log_gets_a_line_of_progress_now_and_then(capsys, monkeypatch):
    progress, start = LoggedProgress(), time.monotonic()
    for second in range(1, 61):
        monkeypatch.setattr(time, "monotonic", lambda second=second: start + second)
        progress.activity(f"rounding {second}%")
    assert capsys.readouterr().out.split("\n")[:2] == ["  rounding 15% (15s)", "  rounding 30% (30s)"]

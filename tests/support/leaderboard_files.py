"""Results files for the leaderboard, the built site read back, and a browser to open it in."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from qbench.leaderboard.site import write_leaderboard
from qbench.store.results import Results, save_results


def minimal_cell(scheme, kl=None, *, model="m", status="passed", metrics=None, **fields):
    """A cell with no samples and no protocol. A figure is a value, or (value, low, high)."""
    figures = ({} if kl is None else {"kl": kl}) | (metrics or {})
    stored = {
        name: figure
        if isinstance(figure, dict)
        else dict(zip(("value", "low", "high"), figure if isinstance(figure, tuple) else (figure,), strict=False))
        for name, figure in figures.items()
    }
    return {"id": f"{model}::{scheme}", "model": model, "scheme": scheme, "status": status, "metrics": stored, **fields}


def minimal_results(cells, **fields):
    return {"format_version": 1, "suite": "llm", "environment": {}, "cells": cells, **fields}


def store(results, folder) -> Path:
    folder = Path(folder)
    if isinstance(results, Results):
        save_results(results, folder)
    else:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "results.json").write_text(json.dumps(results), encoding="utf-8")
    return folder


def build(folder, *results):
    """Builds folder/site from the results, and returns its leaderboard.json."""
    write_leaderboard([store(one, folder / f"run-{index:04}") for index, one in enumerate(results)], folder / "site")
    return json.loads((folder / "site" / "leaderboard.json").read_text(encoding="utf-8"))


def follow(command, folder):
    """Runs the command with `qbench` as a shell function. Returns its OMP_NUM_THREADS and its arguments."""
    script = f'qbench() {{ printf \'%s\\0\' "$OMP_NUM_THREADS" "$@"; }}\n{command}\n'
    environment = {"PATH": os.environ["PATH"]}
    done = subprocess.run(["sh"], input=script.encode(), cwd=folder, env=environment, capture_output=True, check=True)
    threads, *arguments = done.stdout.decode().split("\0")[:-1]
    return threads, arguments


@contextmanager
def chromium():
    def missing(reason):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)

    names = ("chromium", "chromium-browser", "google-chrome")
    if (executable := next(filter(None, map(shutil.which, names)), None)) is None:
        missing("needs chromium on PATH")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        missing("needs playwright: install the dev extra")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable)
        yield browser
        browser.close()

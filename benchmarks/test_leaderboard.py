"""Building a leaderboard of 10,000 rows, beside merely parsing its inputs; and how soon its page answers."""

import copy
import functools
import json
import shutil
import time

import pytest

from leaderboard_files import chromium, minimal_cell
from qbench.leaderboard.site import write_leaderboard
from sample_results import GPT2, RECIPES, Recipe, results_of, sample_cells

ROWS = 10_000

# From an event to the frame that shows its effect.
ANSWER_MS = """async ([id, value]) => {
  const control = id ? document.getElementById(id) : [...document.querySelectorAll(".open")].at(-1);
  const start = performance.now();
  if (value === null) control.click();
  else (control.value = value), control.dispatchEvent(new Event("input", { bubbles: true }));
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  return performance.now() - start;
}"""


@functools.cache
def full_cells():
    """Cells with samples, two tasks, speed and a 12-layer plan. Each plan is apart, as text."""
    recipes = [Recipe(**vars(RECIPES[index % 5]) | {"name": f"s{index}"}) for index in range(200)]
    cells = [cell.model_dump(mode="json") for cell in sample_cells(recipes, GPT2)[1:]]
    return [(json.dumps(cell.pop("plan")), cell) for cell in cells]


def full_row(index, model, own_plan=False):
    plan, cell = full_cells()[index % 200]
    factor, windows = 1 + index / ROWS, cell["samples"]["fidelity"]
    cell = copy.copy(cell) | {"id": f"{model}::s{index}", "model": model, "scheme": f"s{index}"}
    cell["protocol"] = cell["protocol"] | {"model": {"path": f"org/{model}", "revision": "0" * 40}}
    cell["samples"] = cell["samples"] | {"fidelity": windows | {"kl": [factor * kl for kl in windows["kl"]]}}
    cell["metrics"] = cell["metrics"] | {"kl": {k: v and factor * v for k, v in cell["metrics"]["kl"].items()}}
    plan = plan.replace("a norm stays", f"norm {index} stays", 1) if own_plan else plan
    return f'{json.dumps(cell)[:-1]}, "plan": {plan}}}'


def minimal_row(index, model):
    kl = 0.001 * 1.001**index
    return json.dumps(minimal_cell(f"s{index}", (kl, 0.9 * kl, 1.1 * kl), model=model, metrics={"weight_bytes": index}))


def write_inputs(folder, row, files, group):
    paths, each = [], ROWS // files
    for number in range(files):
        indices = range(number * each, (number + 1) * each)
        models = [{"path": f"org/m{n}", "name": f"m{n}"} for n in sorted({index // group for index in indices})]
        head = results_of([], resolved_suite={"models": models}).model_dump_json(exclude={"cells"})
        paths.append(folder / f"{number}.json")
        paths[-1].write_text(f'{head[:-1]}, "cells": [{", ".join(row(i, f"m{i // group}") for i in indices)}]}}')
    return paths


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # hundreds of megabytes, which pytest would keep


@pytest.mark.parametrize(
    ("row", "files", "group"),
    [
        pytest.param(minimal_row, 1, ROWS, id="minimal-1file-1group"),
        pytest.param(full_row, 1, ROWS, id="full-1file-1group"),
        pytest.param(full_row, 1000, 5, id="full-1000files-2000groups"),
        pytest.param(functools.partial(full_row, own_plan=True), 100, 100, id="full-100files-no-plan-twice"),
    ],
)
def test_build(against_peer, folder, row, files, group):
    paths = write_inputs(folder, row, files, group)

    def parse():
        for path in paths:
            json.loads(path.read_bytes())

    notes = {"input_mb": sum(path.stat().st_size for path in paths) // 10**6, "seconds": lambda own: own}
    against_peer(lambda: write_leaderboard(paths, folder / "site"), parse, "json.loads", rounds=1, **notes)
    assert len(json.loads((folder / "site" / "leaderboard.json").read_bytes())["rows"]) == ROWS


def test_page(benchmark, folder, capsys):
    write_leaderboard(write_inputs(folder, full_row, 100, 100), folder / "site")
    file = folder / "site" / "index.html"
    actions = {
        "sort": ("sort", "scheme"),
        "rank by": ("by", "decode_speedup"),
        "next page": ("next", None),
        "open a row": (None, None),
        "filter": ("max", "300"),
        "search": ("search", "s99"),
    }
    with chromium() as browser:
        page = browser.new_page()
        start = time.perf_counter()
        page.goto(file.as_uri())
        notes = {"page_mb": file.stat().st_size / 1e6, "load_ms": 1000 * (time.perf_counter() - start)}
        notes |= {f"{name}_ms": page.evaluate(ANSWER_MS, action) for name, action in actions.items()}
        assert page.inner_text("#count").startswith("111 of 10,000 rows")
        page.click("#clear")
        benchmark.pedantic(page.evaluate, (ANSWER_MS, ("reverse", None)), rounds=9)
    benchmark.extra_info.update(notes)
    with capsys.disabled():
        print("\n" + "   ".join(f"{name} {value:.0f}" for name, value in notes.items()))

"""Copies a run of the leaderboard suite into results/published, and writes the README's table and plot from it."""

import re
import sys
from pathlib import Path

from qbench.leaderboard.site import write_leaderboard
from qbench.report import text
from qbench.report.content.fronts import KL, SIZE, find_front
from qbench.report.local_paths import without_local_paths
from qbench.report.plots.data import front_plot
from qbench.report.plots.drawing import render
from qbench.store.results import BASELINE, Cell, Results, load_results, save_results

ROOT = Path(__file__).parents[1]
PUBLISHED, README = ROOT / "results/published", ROOT / "README.md"
SHOWN = "SmolLM2-135M"  # the README's examples use it too
_TABLE = re.compile(r"^\| scheme \| size \|.*\n(\|.*\n)*", re.MULTILINE)


def table(cells: list[Cell]) -> str:
    columns = {
        "size": ("weight_bytes", text.size),
        "KL": ("kl", text.significant),
        "perplexity": ("perplexity", "{:.2f}".format),
        "ARC-Easy": ("arc_easy.acc", "{:.2f}".format),
        "PIQA": ("piqa.acc", "{:.2f}".format),
        "decode": ("decode_speedup", "{:.1f}x".format),
        "model memory": ("model_memory_bytes", text.size),
    }
    if all(cell.value("model_memory_bytes") is None for cell in cells):
        columns["peak memory"] = ("peak_memory_bytes", columns.pop("model memory")[1])
    rows = [["scheme", *columns]]
    for cell in sorted(cells, key=KL.cost):
        name = (cell.float_dtype or cell.dtype) if cell.scheme == BASELINE else f"`{cell.scheme}`"
        rows.append([name, *(show(cell.value(key)) for key, show in columns.values())])
    lines = [f"| {' | '.join(row)} |\n" for row in rows]
    return "".join([lines[0], "|---|" + "--:|" * len(columns) + "\n", *lines[1:]])


def plot(cells: list[Cell]) -> str:
    """The report's plot as a file of its own."""
    front = find_front(cells, KL, SIZE)
    return render(front_plot(front, width=7), "svg").decode()


def publish(results: Results, folder: Path) -> None:
    if not results.passed:
        sys.exit(f"{folder}: the run has cells that did not pass, or were not reached. Run it again.")
    cells = [cell for cell in results.cells if cell.model == SHOWN]
    readme, found = _TABLE.subn(table(cells), README.read_text(encoding="utf-8"))
    if found != 1:
        sys.exit(f"{README}: it has {found} tables that start with scheme and size, and should have one.")
    PUBLISHED.mkdir(exist_ok=True)
    if folder.resolve() != PUBLISHED.resolve() or without_local_paths(results) != results:
        save_results(without_local_paths(results), PUBLISHED)
    write_leaderboard([PUBLISHED], PUBLISHED)
    (PUBLISHED / "kl-by-size.svg").write_text(plot(cells), encoding="utf-8")
    README.write_text(readme, encoding="utf-8")


if __name__ == "__main__":
    source = Path(sys.argv[1])
    publish(load_results(source), source)

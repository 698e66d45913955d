"""Judges stored results by the gates that were stored with them."""

from pathlib import Path

from pydantic import ValidationError

from qbench.gates.judge import judge_cell
from qbench.gates.targets import applies, is_for
from qbench.store.results import BASELINE, Cell, Results, load_results, results_file
from qbench.store.suite_errors import explain
from qbench.store.suite_schema import Document
from qbench_kernels.errors import QbenchError


def judge_stored(path: Path, baseline: Path | None) -> Results:
    """A cell that a gate needs and the file lacks is added as a failure."""
    results, path = load_results(path), results_file(path)
    if not results.resolved_suite.get("gates"):
        raise QbenchError(f"{path}: its suite declares no gates. Add [[gates]] to the suite, and run it again.")
    try:
        document = Document.model_validate(
            {key: results.resolved_suite.get(key) for key in ("models", "schemes", "gates")}
            | {"scheme": results.resolved_suite.get("scheme", {})}
        )
    except ValidationError as error:
        raise QbenchError(f"{path}: resolved_suite: {explain(error)}") from None
    for position, gate in enumerate(document.gates):
        if gate.max_regression is not None and baseline is None:
            raise QbenchError(f"{path}: gates[{position}] has max_regression, so it needs --baseline RESULTS.")
    earlier = None if baseline is None else load_results(baseline)
    cells = {(cell.model, cell.scheme): cell for cell in results.cells}
    if len(cells) < len(results.cells):
        twice = next(cell for cell in results.cells if cells[cell.model, cell.scheme] is not cell)
        raise QbenchError(f"{path}: it holds the cell {twice.id} twice. Judge each run's own results.")
    tables, pending = {name.casefold(): table for name, table in document.scheme.items()}, results.pending
    for model in (entry.name or entry.path or "" for entry in document.models):
        own = (name for name in document.schemes if is_for(tables.get(name.casefold(), {}), model))
        for scheme in (BASELINE, *own):
            if (model, scheme) not in cells and any(applies(gate, model, scheme) for gate in document.gates):
                missing = "the cell is missing from the results"
                cells[model, scheme] = Cell(
                    id=f"{model}::{scheme}", model=model, scheme=scheme, status="failed", failure=missing
                )
                pending = [other for other in pending if other != cells[model, scheme].id]
    for position, gate in enumerate(document.gates):
        if not any(applies(gate, model, scheme) for model, scheme in cells):
            raise QbenchError(f"{path}: gates[{position}] matches no cell, so it checks nothing. Run the suite again.")
    machine = results.environment.get("machine")
    judged = [
        judge_cell(cell, cells.get((cell.model, BASELINE)), document.gates, earlier, machine) for cell in cells.values()
    ]
    return results.model_copy(update={"cells": judged, "pending": pending})

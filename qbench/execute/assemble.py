"""Puts a cell together from its measurements and its baseline's."""

from collections.abc import Mapping

from qbench.measurements.registry import measurements_of
from qbench.protocols.jobs import MEMORY, WEIGHTS, CellSpec, Job
from qbench.report.content.runtimes import runtime_notices
from qbench.store.measurement_result import MeasurementResult
from qbench.store.results import RULES, Cell

_NOT_REACHED = "it was not measured, because the cell ended in an error"
_RANDOM_WEIGHTS = "The weights are random: size, speed and memory hold for the shape, and nothing shows quality."

ByStep = Mapping[str, MeasurementResult]


def blank_cell(spec: CellSpec) -> Cell:
    return Cell(id=spec.id, model=spec.model.name, scheme=spec.scheme_name, status="passed", rules=RULES)


def assemble(cell: Cell, job: Job, own: ByStep, baseline: ByStep, crashes: Mapping[str, str]) -> Cell:
    """Fills in `cell`. For the baseline's own cell, `own` and `baseline` are one object."""
    steps = measurements_of(job)
    for step in sorted(steps, key=lambda step: step.name == MEMORY):  # its metrics follow those of speed
        result = own.get(step.name) or MeasurementResult(unavailable=crashes.get(step.name) or _NOT_REACHED)
        step.add_to(cell, result, result if own is baseline else baseline.get(step.name, MeasurementResult()))
    results = [own[step.name] for step in steps if step.name in own]
    if cell.plan:
        cell.kernels = _kernels_that_ran(own) or cell.kernels
    cell.notices += [*runtime_notices(cell), *(notice for result in results for notice in result.notices)]
    cell.notices += dict.fromkeys(fault for result in results for fault in result.kernel_faults)
    cell.notices += [_RANDOM_WEIGHTS] if job.cell.model.random else []
    cell.failure = next((result.failure for result in results if result.failure), None)
    if crashes:
        name, message = next(iter(crashes.items()))
        cell.status, cell.reason = "error", message if name == WEIGHTS else f"{name}: {message}"
    return cell


def _kernels_that_ran(own: ByStep) -> dict[str, str]:
    """The paths of the steps that ran the model. Packing alone can only say which path would be tried."""
    paths: dict[str, set[str]] = {}
    for step, result in own.items():
        for name, path in result.kernels.items() if step != WEIGHTS else ():
            paths.setdefault(name, set()).update(path.split(" and "))
    return {name: " and ".join(sorted(found)) for name, found in sorted(paths.items())}

"""The built-in measurements in the order that they run, and those that installed packages register."""

from qbench.measurements.examples import Replies
from qbench.measurements.fidelity import Fidelity, Items, RuntimeCheck
from qbench.measurements.noise_floor import NoiseFloor
from qbench.measurements.served.steps import ReplyAgreement, TopTokenFidelity
from qbench.measurements.speed import PairedSpeed, PeakMemory
from qbench.measurements.tasks import Task
from qbench.measurements.weights import Weights
from qbench.protocols.jobs import (
    EXAMPLES,
    FIDELITY,
    ITEMS,
    MEMORY,
    NOISE_FLOOR,
    RUNTIME_CHECK,
    SERVED_REPLIES,
    SPEED,
    WEIGHTS,
    Job,
)
from qbench.protocols.measurement import Measurement
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.common.plug_ins import Registry

# Memory comes before anything else has grown the process. Speed is last, since it may unload the cell.
_BUILT_IN: dict[str, type[Measurement]] = {
    WEIGHTS: Weights,
    MEMORY: PeakMemory,
    FIDELITY: Fidelity,
    NOISE_FLOOR: NoiseFloor,
    "top tokens": TopTokenFidelity,
    SERVED_REPLIES: ReplyAgreement,
    ITEMS: Items,
    RUNTIME_CHECK: RuntimeCheck,
    "tasks": Task,
    EXAMPLES: Replies,
    SPEED: PairedSpeed,
}
MEASUREMENTS = Registry[Measurement]("measurement", _BUILT_IN, hint="Install the package that provides it.")


def plug_in(name: str) -> type[Measurement]:
    """The class that a suite's `measurements` names."""
    if name in _BUILT_IN:
        raise QbenchError(f'"{name}" is built in, and the suite\'s sections ask for it. List only plug-ins here.')
    kind = MEASUREMENTS.entry(name)
    if not (isinstance(kind, type) and issubclass(kind, Measurement) and kind.metrics):
        raise MEASUREMENTS.broken(name, "is no subclass of qbench.measurements.Measurement with `metrics`")
    if not all(isinstance(one, tuple | list) for one in (kind.metrics, kind.needs)):
        raise MEASUREMENTS.broken(name, "must give `metrics` and `needs` as tuples, as in needs = (Logits,)")
    if kind.measure is Measurement.measure and kind.run is Measurement.run:
        raise MEASUREMENTS.broken(name, "has no `measure` method")
    return kind


def measurements_of(job: Job) -> list[Measurement]:
    """Every step that the suite asks of the job's cell, in order."""
    *first, last = _BUILT_IN.items()
    kinds = [*first, *((name, plug_in(name)) for name in job.suite.measurements or ()), last]
    return [step for name, kind in kinds for step in kind.for_job(name, job)]

"""What differs for a model that is no causal language model: its worker and its metrics."""

from collections.abc import Callable, Mapping

from qbench.artifacts.models import ModelRef
from qbench.execute.jobs import FIDELITY, Job
from qbench.protocols.inputs import Setup
from qbench.stats import metrics
from qbench.store.cache import Cache
from qbench.store.measurement_result import MeasurementResult
from qbench.store.results import Metric

_NOT_GIVEN = Metric(value=None, reason="the data has no labels, or too few items, for this score")

INSPECTOR, ONNX_SUBJECT = (
    "qbench.backends.torch.workload_preflight:Inspector",
    "qbench.backends.torch.single_pass:OnnxSubject",
)
WRITE_CELL, FINGERPRINT = "qbench.backends.onnxruntime.files:write_cell", "qbench.artifacts.functions:fingerprint"
CALIBRATION_BATCHES = "qbench.backends.torch.single_pass:calibration_batches"


def subject_class(model: ModelRef) -> str:
    if model.generates:
        return "qbench.backends.torch.seq2seq:Seq2seqSubject"
    return ONNX_SUBJECT if model.file else "qbench.backends.torch.single_pass:TorchSubject"


def setup_of(job: Job, device: str, cache: Cache, *, weights: bool = True) -> Setup:
    folder, processor = (
        job.source.fetch(weights=weights),
        job.processor.fetch(weights=False).absolute() if job.processor else None,
    )
    settings = (device, job.trust_remote_code, cache, job.access, job.items, job.source.fingerprint)
    return Setup(job.source.ref, folder.absolute(), processor, *settings)


def quality(
    names: list[str],
    own: Mapping[str, MeasurementResult],
    baseline: Mapping[str, MeasurementResult],
    missing: Callable[[str, list[str]], dict[str, Metric]],
) -> dict[str, Metric]:
    """KL and the scores, from the one step that runs the items."""
    if FIDELITY not in own or not (samples := own[FIDELITY].samples).tasks:
        return missing(FIDELITY, names)
    floats, found = baseline[FIDELITY].samples if FIDELITY in baseline else None, dict[str, Metric]()
    if samples.fidelity is not None:
        found |= metrics.fidelity_metrics(samples.fidelity, floats.fidelity if floats else None)
        if own is not baseline:
            found["top1_agreement"] = metrics.item_agreement(samples.fidelity)
    for name, task in samples.tasks.items():
        found |= metrics.task_metrics(name, task, floats.tasks.get(name) if floats else None)
        if own is baseline and samples.fidelity is None:  # it is compared with itself
            found |= {
                f"{name}.{key}": Metric(value=1.0, low=1.0, high=1.0)
                for key, one in task.scores.items()
                if one.value == 1
            }
    return {name: found.get(name, _NOT_GIVEN) for name in names}

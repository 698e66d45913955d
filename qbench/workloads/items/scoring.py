"""Scores a classifier or an embedder on its items, beside the baseline's stored outputs."""

from pathlib import Path

import numpy as np

from qbench.store.cache import digest
from qbench.store.measurement_result import MeasurementResult
from qbench.store.samples import Samples
from qbench.workers.calls import Progress
from qbench.workloads.items import passes
from qbench.workloads.items.division import Division
from qbench.workloads.items.model import SinglePassModel, load_items
from qbench_quantizers.common.atomic import atomic_file

_HELD_OUT = "{} items of the split calibrate, and so are not scored. To score them all, name a `calibration_split`."


def record_reference(model: SinglePassModel, path: Path, progress: Progress) -> MeasurementResult:
    vectors, items = _vectors(model, progress)
    with atomic_file(path) as partial, partial.open("wb") as file:
        np.save(file, vectors)
    return _compare(model, vectors, vectors, items)


def compare_with_reference(model: SinglePassModel, path: Path, progress: Progress) -> MeasurementResult:
    vectors, items = _vectors(model, progress)
    return _compare(model, vectors, np.load(path), items)


def _vectors(model: SinglePassModel, progress: Progress) -> tuple[passes.Vectors, Division]:
    workload, items = model.workload, load_items(model.options, model.workload)
    feeds = items.scored.feeds(workload, model.processor)
    return passes.vectors_of(model.forward, workload, feeds, len(items.scored), model.scoring_batch(), progress), items


def _compare(
    model: SinglePassModel, vectors: passes.Vectors, baseline: passes.Vectors, items: Division
) -> MeasurementResult:
    options, classes = model.options, model.classes
    assert options.items is not None
    assert options.ref.data is not None
    data, notices = options.ref.data, list(model.processor.notices)
    fingerprint, fidelity, labels = digest(options.ref.workload, options.items[0]), None, None
    if model.workload.output == "logits":
        vectors, baseline = passes.as_logits(vectors, baseline, classes)
        fidelity = passes.fidelity(vectors, baseline, fingerprint, classes.multi_label)
        labels = items.labels.numbered(vectors.shape[1], classes)
        notices += items.labels.notices
    if items.is_held_out and items.calibrating:
        notices.append(_HELD_OUT.format(len(items.calibrating)))
    scores = passes.scores(model.workload, vectors, baseline, labels, fingerprint)
    protocol = {"text": data.source(data.split), "items": len(items.scored), "fingerprint": fingerprint}
    samples = Samples(fidelity=fidelity, tasks={data.task: scores})
    return MeasurementResult(samples=samples, protocol=protocol, notices=notices)

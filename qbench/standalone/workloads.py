"""Sets up a model that may be a classifier or an embedder, for `qbench plan` and an ONNX export."""

from dataclasses import replace
from typing import TYPE_CHECKING

from qbench.artifacts.models import ModelRef, fetcher
from qbench.protocols.inputs import DataAccess, LoadOptions
from qbench.store.cache import Cache
from qbench.workers.calls import LazyModule, Worker

if TYPE_CHECKING:
    from qbench.standalone import worker as in_worker
else:
    in_worker = LazyModule("qbench.standalone.worker")


def with_workload(model: ModelRef, worker: Worker, trust_remote_code: bool) -> ModelRef:
    """Gives a checkpoint that has no workload the one that its class suggests."""
    if model.workload or model.file or model.function:
        return model
    folder = fetcher(model, trust_remote_code)(False)
    return replace(model, workload=worker.call(in_worker.guess_workload, folder, trust_remote_code))


def load_options(model: ModelRef, access: DataAccess, trust_remote_code: bool, weights: bool) -> LoadOptions:
    processor = fetcher(model.processor)(False) if model.processor else None
    folder = fetcher(model, trust_remote_code)(weights)
    return LoadOptions(model, folder, processor, "cpu", trust_remote_code, Cache(), access)

"""A model of any workload, as the command line names it."""

from dataclasses import replace
from pathlib import Path

from qbench.artifacts.models import ModelRef, fetcher, model_ref
from qbench.data.sources import DataRoots
from qbench.protocols.inputs import DataAccess, LoadOptions
from qbench.store.cache import Cache
from qbench.suite.load import Suite
from qbench.suite.messages import at
from qbench.suite.workloads import own_form
from qbench.workers.calls import Worker
from qbench.workloads.registry import workload_name
from qbench_quantizers.common.files import user_path


def find_model(model: str, revision: str | None, suite: Suite | None, trust_remote_code: bool) -> ModelRef:
    """As the suite declares it, if it does so with a workload."""
    for listed in (cell.model for cell in (suite.cells if suite else ()) if cell.model.workload):
        place = listed.folder and not listed.function and listed.folder / (listed.file or "")
        if model in (listed.name, listed.path) or (
            place and user_path(model).exists() and place.samefile(user_path(model))
        ):
            return replace(listed, revision=revision or listed.revision)
    return own_form(model, Path.cwd(), revision, trust_remote_code) or model_ref(model, Path(), revision=revision)


def with_workload(ref: ModelRef, named: str | None, worker: Worker, trust_remote_code: bool) -> ModelRef:
    """The one that is named, or else the suite's, or else what a checkpoint's class suggests."""
    if named is not None:
        with at("--workload"):
            return replace(ref, workload=workload_name(named))
    if ref.workload or ref.file or ref.function:
        return ref
    guess = "qbench.export.onnx:guess_workload"
    return replace(
        ref,
        workload=worker.request(
            guess, folder_of(ref, weights=False, trust_remote_code=trust_remote_code), trust_remote_code
        ),
    )


def setup_for(ref: ModelRef, roots: DataRoots, trust_remote_code: bool, *, weights: bool) -> LoadOptions:
    cache, processor = Cache(), folder_of(ref.processor, weights=False) if ref.processor else None
    access = DataAccess(roots, cache.datasets, {})
    folder = folder_of(ref, weights=weights, trust_remote_code=trust_remote_code)
    return LoadOptions(ref, folder, processor, "cpu", trust_remote_code, cache, access)


def folder_of(ref: ModelRef, *, weights: bool, trust_remote_code: bool = False) -> Path:
    return fetcher(ref, trust_remote_code)(weights)


def as_listed(model: str, suite: Suite | None) -> tuple[str | None, str | None]:
    """The dtype and the revision with which the suite scores this model, if it lists it."""
    folder = user_path(model)
    for listed in (cell.model for cell in (suite.cells if suite else ())):
        if folder.is_dir() and listed.folder.samefile(folder) if listed.folder else listed.path == model:
            return listed.dtype, listed.revision
    return None, None

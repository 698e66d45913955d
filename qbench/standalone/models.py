"""The model that a command line names, its workload, and the worker that loads it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from qbench.artifacts.models import ModelRef, fetcher, model_ref
from qbench.protocols.inputs import DataAccess, LoadOptions
from qbench.store.cache import Cache
from qbench.suite.load import Suite
from qbench.suite.workloads import own_form
from qbench.workers import client
from qbench.workers.calls import LazyModule, Worker
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.common.files import same_file, user_path

if TYPE_CHECKING:
    from qbench.standalone import worker as in_worker
else:
    in_worker = LazyModule("qbench.standalone.worker")

_DTYPES = ("float32", "bfloat16", "float16")


def find_model(
    name: str,
    suite: Suite | None = None,
    revision: str | None = None,
    dtype: str | None = None,
    *,
    any_workload: bool = False,
    trust_remote_code: bool = False,
) -> ModelRef:
    """Returns the model, by default with the revision and the dtype under which the suite lists it.

    With `any_workload` it may also be an ONNX file, a function, or a suite's classifier or embedder.
    """
    if dtype is not None and dtype.lower() not in _DTYPES:
        raise QbenchError(f'--dtype: "{dtype}" is not one of {", ".join(_DTYPES)}.')
    dtype, listed = dtype and dtype.lower(), [cell.model for cell in suite.cells] if suite else []
    for one in listed if any_workload else ():
        if one.workload and (name in (one.name, one.path) or _is_at(one, name)):
            return replace(one, revision=revision or one.revision, dtype=dtype or one.dtype)
    if same := next((one for one in listed if _is_at(one, name)), None):
        revision, dtype = revision or same.revision, dtype or same.dtype
    other = own_form(name, Path.cwd(), revision, trust_remote_code) if any_workload else None
    return replace(other or model_ref(name, Path(), revision=revision), dtype=dtype)


def _is_at(model: ModelRef, path: str) -> bool:
    if model.folder is None or model.function:
        return model.path == path
    return bool(same_file(user_path(path), [model.folder / (model.file or "")]))


@contextmanager
def start_worker(model: ModelRef) -> Iterator[Worker]:
    """Yields a worker process, which keeps torch out of this one. Errors inside the block name the model."""
    with client.ForkServer() as server, at(model.path):
        try:
            with server.fork() as worker:
                yield worker
        except client.WorkerDiedError as error:
            raise QbenchError(f"{error}. Nothing was written.") from None
        except client.WorkerError as error:
            error.add_note(error.detail)
            raise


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

"""`qbench plan`."""

from dataclasses import replace
from pathlib import Path

from qbench.artifacts.models import ModelRef, checkpoint_ref
from qbench.cli.progress import make_console
from qbench.cli.schemes import find_scheme
from qbench.cli.workloads import as_listed, find_model, folder_of, setup_for, with_workload
from qbench.data.hub import is_offline
from qbench.data.sources import DataRoots
from qbench.protocols.backend import inspect_cell
from qbench.report.text import listed, visible
from qbench.report.views.terminal import print_plan
from qbench.store.cache import Cache
from qbench.store.results import BASELINE
from qbench.suite.load import at
from qbench.suite.workloads import cell_of
from qbench.workers.client import ForkServer, WorkerError
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.planning.third_party import Checkpoint

_HUB_SECONDS = 10
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def show_plan(model: str, scheme_name: str, trust_remote_code: bool) -> None:
    scheme, suite = find_scheme(scheme_name, Cache(), trust_remote_code)
    dtype, revision = as_listed(model, suite)
    named = find_model(model, revision, suite, trust_remote_code)
    folder = folder_of(named, weights=False, trust_remote_code=trust_remote_code)  # so that the hub is asked once
    # A GGUF file or a quantized checkpoint brings its own floats.
    has_own_floats = scheme is not None and (scheme.file or isinstance(scheme.outside, Checkpoint))
    dtype = dtype or named.dtype or (None if has_own_floats else _hub_dtype(named, folder))
    ref = replace(named, folder=folder, dtype=dtype)
    checkpoint = None
    if scheme is not None and isinstance(scheme.outside, Checkpoint):
        with at("checkpoint"):
            checkpoint = folder_of(checkpoint_ref(scheme.outside), weights=True)
    # In a worker, as in a run, so that what the libraries print on import stays out of the table.
    with ForkServer() as server, at(model):
        try:
            worker = server.fork()
            ref = with_workload(ref, None, worker, trust_remote_code)
            if ref.workload or ref.file or ref.function:
                ref = replace(ref, workload=ref.workload or "embeddings")  # theirs does not change a plan
            cell = cell_of(ref, scheme_name, scheme)
            options = setup_for(ref, DataRoots(()), trust_remote_code, weights=False)
            rows, quantizers, notices = worker.create(inspect_cell, cell, options).explain(cell.scheme, checkpoint)
        except WorkerError as error:
            raise QbenchError(f"the model cannot be built: {error}") from None
    console = make_console()
    console.print(visible(f"{ref.name}::{scheme.name if scheme else BASELINE}"))
    print_plan(rows, console)
    for kind, modules in quantizers.items():
        console.print(visible(f"{kind}: {listed(modules, 3)}."))
    for notice in notices:
        console.print(visible(f"Notice: {notice}."), style="yellow")


def _hub_dtype(ref: ModelRef, folder: Path) -> str | None:
    """The dtype of most of a hub model's weights, from their headers. None: the files here, or the config, say."""
    if ref.folder is not None or is_offline() or any(folder.glob("*.safetensors")):
        return None
    from huggingface_hub import HfApi

    try:
        metadata = HfApi().get_safetensors_metadata(ref.path, revision=ref.revision, timeout=_HUB_SECONDS)
    except Exception:  # the weights are pickled, or the client raises one of its HTTP library's errors
        return None
    counts = metadata.parameter_count
    return _DTYPES.get(max(counts, key=counts.__getitem__, default=""))

"""Plans a scheme for a model without loading its weights, for `qbench plan`."""

from dataclasses import replace
from pathlib import Path

from qbench.artifacts.models import ModelRef, checkpoint_ref, fetcher
from qbench.data.hub import is_offline
from qbench.data.sources import DataRoots
from qbench.protocols.backend import inspect_cell
from qbench.protocols.inputs import DataAccess
from qbench.standalone.models import load_options, start_worker, with_workload
from qbench.store.cache import Cache
from qbench.store.results import BASELINE
from qbench.store.samples import PlanRow
from qbench.suite.workloads import cell_of
from qbench.workers.client import WorkerError
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.planning.scheme import Scheme
from qbench_quantizers.planning.third_party import Checkpoint

_HUB_SECONDS = 10
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def plan_scheme(
    model: ModelRef, scheme: Scheme | None, trust_remote_code: bool
) -> tuple[list[PlanRow], dict[str, list[str]], list[str]]:
    """Returns the plan's rows, the modules of each kind of quantizer that has no weight, and the notices."""
    folder, checkpoint, dtype = fetcher(model, trust_remote_code)(False), None, model.dtype
    # A quantized checkpoint or a GGUF file brings its own floats.
    if scheme is not None and isinstance(scheme.outside, Checkpoint):
        with at("checkpoint"):
            checkpoint = fetcher(checkpoint_ref(scheme.outside))(True)
    elif not (model.is_gguf or (scheme and scheme.file)):
        dtype = dtype or _hub_dtype(model, folder)
    model = replace(model, folder=folder, dtype=dtype)  # so that the hub is not asked again
    # In a worker, as in a run, so that what the libraries print on import stays out of the table.
    with start_worker(model) as worker:
        try:
            model = with_workload(model, worker, trust_remote_code)
            if (model.file or model.function) and not model.is_gguf:
                model = replace(model, workload=model.workload or "embeddings")  # theirs does not change a plan
            cell = cell_of(model, scheme.name if scheme else BASELINE, scheme)
            options = load_options(model, DataAccess(DataRoots(()), Cache().datasets, {}), trust_remote_code, False)
            return worker.create(inspect_cell, cell, options).explain(cell.scheme, checkpoint)
        except WorkerError as error:
            raise QbenchError(f"the model cannot be built: {error}") from None


def _hub_dtype(ref: ModelRef, folder: Path) -> str | None:
    """Returns the commonest dtype in a hub model's weight headers, or None to leave it to the downloaded files."""
    if ref.folder is not None or is_offline() or any(folder.glob("*.safetensors")):
        return None
    from huggingface_hub import HfApi

    try:
        metadata = HfApi().get_safetensors_metadata(ref.path, revision=ref.revision, timeout=_HUB_SECONDS)
    except Exception:  # the weights are pickled, or the client raises one of its HTTP library's errors
        return None
    counts = metadata.parameter_count
    return _DTYPES.get(max(counts, key=counts.__getitem__, default=""))

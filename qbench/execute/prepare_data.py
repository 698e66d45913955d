"""Reads a task, a text or a workload's items once, in a worker, to identify their content before any model loads."""

from typing import Any

from qbench.data.text import TextRequest
from qbench.protocols.inputs import DataAccess, DataUnavailableError, ItemsRequest, TaskRequest
from qbench.store.cache import Cache
from qbench.workloads.datasets.loader import DataLoader, dataset_text
from qbench.workloads.items.division import divide
from qbench_kernels.errors import QbenchError


def prepare_data(source: TaskRequest | TextRequest | ItemsRequest, access: DataAccess, cache: Cache) -> dict[str, Any]:
    """Fingerprints or a data set's text, or else why it is unavailable; and the stamps of what was read."""
    loader = DataLoader(access, cache)
    content: Any = None
    unavailable = None
    try:
        if isinstance(source, TextRequest):
            content = dataset_text(loader, source)
        elif isinstance(source, ItemsRequest):
            content = divide(loader, source).fingerprints()
        else:
            from qbench.measurements.harness.tasks import fingerprint_task  # lm-eval is slow to import

            content = fingerprint_task(source, loader)
    except DataUnavailableError as error:
        unavailable = str(error)
    except ImportError as error:
        unavailable, loader.volatile = f"it needs a package that is not installed: {error}", True
    except QbenchError:
        raise
    except Exception as error:  # a task file can fail in any way
        raise QbenchError(f"it cannot be loaded: {type(error).__name__}: {error}") from error
    return {"content": content, "unavailable": unavailable, "stamps": loader.used, "volatile": loader.volatile}

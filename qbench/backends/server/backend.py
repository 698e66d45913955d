"""The backend of a scheme that has a `url`. This module imports no torch."""

from typing import TYPE_CHECKING

from qbench.protocols.backend import Backend, cannot_run
from qbench.protocols.inputs import Artifact, LoadOptions
from qbench.protocols.jobs import CellSpec, Job
from qbench.protocols.models import LoadedModel, Logits, Replying, Timing, TopTokens
from qbench.protocols.pool import WorkerPool
from qbench.workers.calls import LazyModule
from qbench_kernels.errors import QbenchError
from qbench_quantizers.planning.endpoint import EXAMPLE_URL

if TYPE_CHECKING:
    from qbench.backends.server import model
else:
    model = LazyModule("qbench.backends.server.model")


class ServerBackend(Backend):
    """What a server really offers is known only once it is asked, so a capability may still give a null."""

    capabilities = frozenset({TopTokens, Replying, Timing})
    in_process, is_cached = True, False

    def check(self, cell: CellSpec) -> frozenset[type]:
        if cell.scheme is None or cell.scheme.endpoint is None:
            raise QbenchError(f'runtime: a server is named by its address alone, as in url = "{EXAMPLE_URL}".')
        if Logits not in cell.baseline.capabilities or cell.model.random:
            raise cannot_run(cell, "a server is compared with a causal language model that has its weights")
        return self.capabilities

    def prepare(self, job: Job, pool: WorkerPool) -> Artifact:
        return Artifact(self.name, pool.options(job).folder, scheme=job.scheme, reference=job.cell.baseline.backend)

    def load(self, artifact: Artifact, options: LoadOptions) -> LoadedModel:
        endpoint = artifact.scheme.endpoint if artifact.scheme else None
        assert endpoint is not None
        return model.ServedModel(endpoint, artifact.reference.inspect(options), options)

"""Says which GGUF file a runtime must load for a cell. This module imports no torch."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from qbench.backends.torch.backend import importance
from qbench.protocols.backend import Backend, Build, Inspector
from qbench.protocols.inputs import Artifact, LoadOptions
from qbench.protocols.jobs import WEIGHTS, CellSpec, Job
from qbench.protocols.models import ExactLogits, LoadedModel, Logits, Memory, Timing
from qbench.protocols.pool import WorkerPool
from qbench.runtimes import Runtime
from qbench.runtimes.llama import LlamaCpp
from qbench.store.cache import digest
from qbench.workers.calls import LazyModule
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.plug_ins import Registry
from qbench_quantizers.planning.methods import IMATRIX

if TYPE_CHECKING:
    from qbench.backends.gguf import conversion, model
else:
    conversion = LazyModule("qbench.backends.gguf.conversion")
    model = LazyModule("qbench.backends.gguf.model")

RUNTIMES = Registry[Runtime]("runtime", {"llama.cpp": LlamaCpp()}, ("build", "load"))
GGUF = "gguf"


class GgufBackend(Backend):
    """Runs a scheme's `file`, or its `mix` as llama-quantize would write it, in the runtime that has its name."""

    capabilities = frozenset({Logits, ExactLogits, Timing, Memory})
    float_type = "F16"

    def build(self) -> Build:
        return RUNTIMES.get(self.name).build()

    def check(self, cell: CellSpec) -> frozenset[type]:
        scheme = cell.scheme
        assert scheme is not None
        if scheme.method not in (None, IMATRIX):
            raise QbenchError(
                f'method: {self.name} runs a mix as its own tools make it, so the only method is "{IMATRIX}". '
                "Remove method or runtime."
            )
        if flow := next(iter(scheme.activation_formats), None):
            raise QbenchError(f"{flow}: {self.name} chooses how it rounds activations. Remove this key, or runtime.")
        formats = {"weights": scheme.weights, "head": scheme.head, "rules": any(one.weights for one in scheme.rules)}
        if key := next((key for key, given in formats.items() if given), None):
            raise QbenchError(
                f'runtime: {self.name} runs a file or a whole mix, not {key}. Write mix = "q4_k_m", say, or make a '
                "file with `qbench gguf quantize` and name it."
            )
        return super().check(cell)

    def inspect(self, options: LoadOptions) -> Inspector:
        return conversion.GgufInspector(options)

    def prepare(self, job: Job, pool: WorkerPool) -> Artifact:
        assert job.scheme is not None
        path, record = _mix_file(job, pool) if job.file is None else (job.file.shards[0], {})
        if WEIGHTS not in job.steps:
            return Artifact(GGUF, path)
        with pool.fork() as worker:  # a process apart leaves no trace in the runtime's peak memory
            weights = worker.call(conversion.weigh_file, path, job.scheme, pool.options(job))
        assert weights.weights is not None
        weights.weights.quantize_seconds, weights.weights.file_bytes = record.get("seconds"), path.stat().st_size
        weights.notices += record.get("notices", [])
        return Artifact(GGUF, path, weights)

    def speed_baseline(self, job: Job, pool: WorkerPool) -> Artifact:
        return Artifact(GGUF, _float_file(job, pool, "f16")[0])

    def load(self, artifact: Artifact, options: LoadOptions) -> LoadedModel:
        return model.RuntimeModel(self.name, RUNTIMES.get(self.name), artifact.path, options)


def _float_file(job: Job, pool: WorkerPool, type: str) -> tuple[Path, dict[str, Any]]:
    """The checkpoint as a GGUF file, converted once, and the conversion's notices."""

    def make(path: Path) -> dict[str, Any]:
        with pool.fork() as worker:
            record = worker.call(conversion.convert_checkpoint, job.source.fetch(), path, type)
        job.check_unchanged(pool.cache)
        return record

    return pool.cache.keep_file(GGUF, f"{digest(job.model_key, type)}.gguf", make)


def _mix_file(job: Job, pool: WorkerPool) -> tuple[Path, dict[str, Any]]:
    """The scheme's mix as a GGUF file, with its notices and the seconds that quantizing took."""
    assert job.scheme is not None
    scheme, folder = job.scheme, job.source.fetch()

    def make(path: Path) -> dict[str, Any]:
        recorded = importance(job, pool)
        with pool.fork() as worker:
            # Not from F16, which would round some checkpoints: the blocks are then those of the same mix in torch.
            source, converted = _float_file(job, pool, worker.call(conversion.lossless_type, folder))
            seconds = worker.call(conversion.quantize_mix, folder, source, path, scheme, recorded)
        return {"seconds": seconds, "notices": converted["notices"]}

    # The machine, for the time that is kept with it.
    key = digest(job.model_key, scheme.mix, scheme.effort, job.calibration and job.calibration.fingerprint, job.machine)
    return pool.cache.keep_file(GGUF, f"{key}.gguf", make)

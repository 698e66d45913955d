"""Says which ONNX file must be loaded for a cell. This module imports neither torch nor onnx."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from qbench.protocols.backend import Backend, Build, Inspector, cannot_run
from qbench.protocols.inputs import Artifact, LoadOptions
from qbench.protocols.jobs import CellSpec, Job
from qbench.protocols.models import Forward, LoadedModel, Memory, Timing
from qbench.protocols.pool import WorkerPool
from qbench.store.cache import digest
from qbench.store.measurement_result import MeasurementResult
from qbench.system.machine import library_versions
from qbench.workers.calls import LazyModule
from qbench_kernels.errors import QbenchError
from qbench_quantizers.planning.scheme import Scheme, for_onnx

if TYPE_CHECKING:
    from qbench.backends.onnxruntime import files, model, sizes
else:
    files = LazyModule("qbench.backends.onnxruntime.files")
    model = LazyModule("qbench.backends.onnxruntime.model")
    sizes = LazyModule("qbench.backends.onnxruntime.sizes")

ONNX = "onnx"


class OnnxBackend(Backend):
    """Runs a model that is an ONNX file, or a torch model that it exports to one. It uses the CPU."""

    capabilities = frozenset({Forward, Timing, Memory})
    suffix, float_type = ".onnx", "float32"

    def build(self) -> Build:
        versions = library_versions(("onnx", "onnxruntime", "onnxruntime-gpu"))
        version = versions.get("onnxruntime") or versions.get("onnxruntime-gpu", "of an unknown version")
        return Build(f"ONNX Runtime {version}", settings=[f"{name} {one}" for name, one in versions.items()])

    def check(self, cell: CellSpec) -> frozenset[type]:
        scheme, is_file = cell.scheme, cell.model.file is not None
        if is_file and cell.model.generates:
            raise QbenchError(
                'an ONNX file needs a workload of "image-classification", "text-classification" or "embeddings".'
            )
        if is_file and cell.model.dtype:
            raise QbenchError("an ONNX file runs in the types that it holds. Remove `dtype`.")
        if scheme is None:
            return self.capabilities
        if is_file and (scheme.file or scheme.outside):
            raise cannot_run(cell, "it is for causal language models in torch")
        if scheme.file and not scheme.file.lower().endswith(self.suffix):
            raise QbenchError(f"file: {self.name} runs no GGUF file. Name an ONNX file that qbench exported.")
        if is_file and scheme.method:
            raise cannot_run(cell, "`method` needs a torch model, and this is an ONNX file")
        if not scheme.file:
            for_onnx(scheme)
        if cell.model.generates:
            raise cannot_run(cell, f"in {self.name} it would generate without a KV cache, so its speed would mislead")
        return self.capabilities

    def inspect(self, options: LoadOptions) -> Inspector:
        return model.OnnxInspector(options)

    def prepare(self, job: Job, pool: WorkerPool) -> Artifact:
        if job.file is not None:
            with pool.fork() as worker:
                options, path = pool.options(job)._replace(device="cpu"), job.file.shards[0]
                return Artifact(ONNX, path, worker.call(sizes.weigh_export, options, path))
        return Artifact(ONNX, pool.options(job).file) if job.scheme is None else self._file(job, job.scheme, pool)

    def speed_baseline(self, job: Job, pool: WorkerPool) -> Artifact:
        return self._file(job, None, pool)

    def load(self, artifact: Artifact, options: LoadOptions) -> LoadedModel:
        return model.OnnxModel(artifact.path, options._replace(device="cpu"))

    def _file(self, job: Job, scheme: Scheme | None, pool: WorkerPool) -> Artifact:
        """The model under a scheme as an ONNX file, written once. With no scheme, it is the float export."""

        def make(folder: Path) -> dict[str, Any]:
            options = pool.options(job)._replace(device="cpu")
            with pool.fork() as worker:
                weights = worker.call(files.write_cell, options, scheme, folder / "model.onnx")
            job.check_unchanged(pool.cache)
            return {"weights": weights.model_dump(mode="json")}

        calibration = [job.items.fingerprints, job.data_key] if scheme and scheme.takes_calibration else None
        name = digest(job.model_key, scheme and scheme.to_dict(), calibration, job.machine, job.build)
        folder, record = pool.cache.keep_file(ONNX, name, make)
        return Artifact(ONNX, folder / "model.onnx", MeasurementResult.model_validate(record["weights"]))

"""Says which GGUF file a runtime must load for a cell. This module imports no torch."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qbench.backends.torch.backend import importance
from qbench.protocols.backend import Backend, Build, Inspector
from qbench.protocols.inputs import Artifact, LoadOptions
from qbench.protocols.jobs import WEIGHTS, CellSpec, Job
from qbench.protocols.models import ExactLogits, LoadedModel, Logits, Memory, Timing
from qbench.protocols.pool import WorkerPool
from qbench.runtimes import Runtime, llama_library
from qbench.runtimes.converter.running import converter_fingerprint, converter_for
from qbench.runtimes.llama import LlamaCpp
from qbench.store.cache import digest
from qbench.store.results import LLAMA_CPP
from qbench.workers.calls import LazyModule
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.plug_ins import Registry
from qbench_quantizers.planning.methods import IMATRIX
from qbench_quantizers.planning.scheme import CACHE_TYPES, KEEP, Scheme

if TYPE_CHECKING:
    from qbench.backends.gguf import conversion, model, reference
else:
    conversion = LazyModule("qbench.backends.gguf.conversion")
    model = LazyModule("qbench.backends.gguf.model")
    reference = LazyModule("qbench.backends.gguf.reference")

RUNTIMES = Registry[Runtime]("runtime", {LLAMA_CPP: LlamaCpp()}, ("build", "load"))
GGUF = "gguf"


class GgufBackend(Backend):
    """Runs a scheme's `file`, or its `mix` as llama-quantize would write it, in the runtime that has its name.

    In llama.cpp the model may be a GGUF file too, which is then the baseline.
    """

    capabilities = frozenset({Logits, ExactLogits, Timing, Memory})
    float_type = "F16"

    def build(self) -> Build:
        return RUNTIMES.get(self.name).build()

    def gpus(self, device: str) -> list[str]:
        found = llama_library.gpus_from_outside() if self.name == LLAMA_CPP else []
        return [gpu.description for gpu in llama_library.chosen(found, device)]

    def check(self, cell: CellSpec) -> frozenset[type]:
        is_own = cell.model.is_gguf and self.name == LLAMA_CPP
        if cell.scheme is not None:
            self._check_scheme(cell.scheme, is_own)
        # Exact arithmetic is that of the checkpoint's own code.
        return self.capabilities - {ExactLogits} if is_own else super().check(cell)

    def _check_scheme(self, scheme: Scheme, is_gguf: bool) -> None:
        instead = "name the model's checkpoint" if is_gguf else "remove runtime"
        if scheme.outside is not None:
            raise QbenchError(f"it needs the float checkpoint, and the model is a GGUF file. Remove it, or {instead}.")
        if scheme.method not in (None, IMATRIX):
            raise QbenchError(
                f'method: {self.name} runs a mix as its own tools make it, so the only method is "{IMATRIX}". '
                f"Remove method, or {instead}."
            )
        if scheme.kv_cache and self.name == LLAMA_CPP and not scheme.cache_types:
            raise QbenchError(f"kv_cache: {self.name} keeps its cache in one of {', '.join(CACHE_TYPES)}. Name one.")
        own = ["kv_cache"] * (self.name == LLAMA_CPP)
        if flow := next((key for key in scheme.activation_formats if key not in own), None):
            raise QbenchError(f"{flow}: {self.name} chooses how it rounds activations. Remove this key, or {instead}.")
        formats = {"weights": scheme.weights, "head": scheme.head, "rules": any(one.weights for one in scheme.rules)}
        unset = (None, False) if scheme.packs_weights else (None, False, KEEP)
        if key := next((key for key, given in formats.items() if given not in unset), None):
            raise QbenchError(
                f'runtime: {self.name} runs a file or a whole mix, not {key}. Write mix = "q4_k_m", say, or make a '
                "file with `qbench gguf quantize` and name it."
            )

    def inspect(self, options: LoadOptions) -> Inspector:
        return (reference.FileInspector if options.ref.is_gguf else conversion.GgufInspector)(options)

    def prepare(self, job: Job, pool: WorkerPool) -> Artifact:
        path, record = _cell_file(job, pool)
        if WEIGHTS not in job.steps:
            return Artifact(GGUF, path, scheme=job.scheme)
        with pool.fork() as worker:  # a process apart leaves no trace in the runtime's peak memory
            if job.cell.model.is_gguf:
                choices, any_pre_tokenizer = record.get("choices", {}), bool(job.file and job.file.any_pre_tokenizer)
                result = worker.call(reference.weigh_file, path, choices, pool.options(job), any_pre_tokenizer)
            else:
                assert job.scheme is not None
                result = worker.call(conversion.weigh_file, path, replace(job.scheme, kv_cache=None), pool.options(job))
        weights = result.weights
        assert weights is not None
        weights.quantize_seconds = record.get("seconds", None if job.file else 0.0)
        weights.file_bytes = weights.file_bytes or path.stat().st_size
        weights.kv_cache = job.scheme.kv_cache if job.scheme else None
        result.notices += record.get("notices", [])
        return Artifact(GGUF, path, result, job.scheme)

    def speed_baseline(self, job: Job, pool: WorkerPool) -> Artifact:
        with pool.fork() as worker:
            worker.call(conversion.require_float_file, job.source.fetch(), pool.cache)
        return Artifact(GGUF, _float_file(job, pool, "f16")[0])

    def load(self, artifact: Artifact, options: LoadOptions) -> LoadedModel:
        cache_types = artifact.scheme.cache_types if artifact.scheme else None
        return model.RuntimeModel(self.name, RUNTIMES.get(self.name), artifact.path, options, cache_types)


def _cell_file(job: Job, pool: WorkerPool) -> tuple[Path, dict[str, Any]]:
    """The file that the cell runs, and what was noted while it was made."""
    if job.file is not None:
        return job.file.shards[0], {}
    if job.scheme is not None and job.scheme.mix is not None:
        return (_mix_of_file if job.cell.model.is_gguf else _mix_file)(job, pool)
    if job.cell.model.is_gguf:
        return pool.options(job).file, {}
    with pool.fork() as worker:
        type = worker.call(conversion.lossless_type, job.source.fetch())
    return _float_file(job, pool, type)


def _float_file(job: Job, pool: WorkerPool, type: str) -> tuple[Path, dict[str, Any]]:
    """The checkpoint as a GGUF file, converted once, and the conversion's notices."""
    folder = job.source.fetch()
    converter = converter_for(folder, pool.cache)

    def make(path: Path) -> dict[str, Any]:
        with pool.fork() as worker:
            record = worker.call(conversion.convert_checkpoint, folder, path, type, converter, job.trust_remote_code)
        job.check_unchanged(pool.cache)
        return record

    key = digest(job.model_key, type, converter and converter.fingerprint(pool.cache))
    return pool.cache.keep_file(GGUF, f"{key}.gguf", make)


def _mix_file(job: Job, pool: WorkerPool) -> tuple[Path, dict[str, Any]]:
    """The scheme's mix as a GGUF file, with its notices and the seconds that quantizing took."""
    assert job.scheme is not None
    scheme, folder = replace(job.scheme, kv_cache=None), job.source.fetch()

    def make(path: Path) -> dict[str, Any]:
        recorded = importance(job, pool)
        with pool.fork() as worker:
            # Not from F16, which would round some checkpoints: the blocks are then those of the same mix in torch.
            source, converted = _float_file(job, pool, worker.call(conversion.lossless_type, folder))
            seconds = worker.call(conversion.quantize_mix, folder, source, path, scheme, recorded)
        return {"seconds": seconds, "notices": converted["notices"]}

    return _keep_mix(job, pool, make)


def _mix_of_file(job: Job, pool: WorkerPool) -> tuple[Path, dict[str, Any]]:
    """The same for a model that is a GGUF file. llama.cpp measures any importance matrix."""
    assert job.scheme is not None
    scheme, source = job.scheme, pool.options(job).file

    def make(path: Path) -> dict[str, Any]:
        recorded = importance(job, pool)
        with pool.fork() as worker:
            record = worker.call(reference.quantize_mix, source, path, scheme, recorded, job.threads)
        job.check_unchanged(pool.cache)
        return record

    return _keep_mix(job, pool, make)


def _keep_mix(job: Job, pool: WorkerPool, make: Callable[[Path], dict[str, Any]]) -> tuple[Path, dict[str, Any]]:
    assert job.scheme is not None
    calibration = job.calibration and job.calibration.fingerprint
    # The machine, for the time that is kept with it.
    converter = None if job.cell.model.is_gguf else converter_fingerprint(job.source.fetch(), pool.cache)
    key = digest(job.model_key, job.scheme.mix, job.scheme.effort, calibration, job.machine, converter)
    return pool.cache.keep_file(GGUF, f"{key}.gguf", make)

"""Files that are made from a float model once, and kept in the cache for all its cells."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from qbench.artifacts.models import check_unchanged
from qbench.execute.identity import runtime_build
from qbench.execute.jobs import Job
from qbench.execute.workloads import WRITE_CELL, setup_of
from qbench.store.cache import Cache, digest
from qbench.store.measurement_result import MeasurementResult
from qbench.workers.calls import Worker
from qbench_quantizers.common.atomic import atomic_folder
from qbench_quantizers.planning.methods.choice import IMATRIX
from qbench_quantizers.planning.scheme import ONNX_RUNTIME, Scheme


def needs_only_importance(job: Job) -> bool:
    """Any other calibration depends on the scheme, since each layer sees the quantized layers before it."""
    return job.scheme is not None and job.scheme.method == IMATRIX and not job.scheme.has_static_ranges


class Made(NamedTuple):
    path: Path
    notices: list[str]
    seconds: float | None = None


class Derived:
    def __init__(
        self, cache: Cache, fork: Callable[[], Worker], baseline: Callable[[Job], AbstractContextManager[Worker]]
    ) -> None:
        self._cache, self._fork, self._baseline = cache, fork, baseline

    def importance(self, job: Job) -> Path | None:
        """What calibration saw of each layer's inputs, which is the same whatever the scheme."""
        if (calibration := job.calibration) is None or not needs_only_importance(job):
            return None

        def make(path: Path) -> dict[str, Any]:
            with self._baseline(job) as baseline:
                baseline.request("calibrate", calibration, path)
            return {"notices": []}

        return self._kept("importance", digest(job.model_key, calibration.fingerprint), make).path

    def head(self, job: Job) -> Path:
        """The float model's output head, through which its stored hidden states become logits."""

        def make(path: Path) -> dict[str, Any]:
            with self._baseline(job) as baseline:
                baseline.request("record_head", path)
            return {"notices": []}

        return self._kept("heads", job.model_key, make).path

    def calibrated(self, job: Job) -> tuple[Path, MeasurementResult] | None:
        """The cell's model as `keep_calibrated` left it, and its weights' measurement."""
        folder = self._calibrated_folder(job)
        record = self._cache.get(digest("calibrated", folder.name))
        if record is None or not folder.is_dir() or self._folder_digest(folder) != record["content"]:
            return None
        return folder, MeasurementResult.model_validate(record["weights"])

    def keep_calibrated(self, job: Job, worker: Worker, weights: MeasurementResult) -> None:
        folder = self._calibrated_folder(job)
        with atomic_folder(folder) as scratch:
            worker.request("save", scratch)
            record = {"content": self._folder_digest(scratch), "weights": weights.model_dump(mode="json")}
        self._cache.put(digest("calibrated", folder.name), record)

    def _calibrated_folder(self, job: Job) -> Path:
        assert job.scheme is not None
        assert job.calibration is not None
        # The machine, for the time that is kept with it, and because a method's sums may round by the thread count.
        name = digest(job.model_key, job.scheme.to_dict(), job.calibration.fingerprint, job.machine)
        return self._cache.folder / "calibrated" / name

    def _folder_digest(self, folder: Path) -> str:
        return self._cache.files_digest(folder, [file for file in folder.iterdir() if file.is_file()])

    def float_file(self, job: Job, type: str) -> Made:
        def make(path: Path) -> Any:
            made = self._in_worker("convert_checkpoint", job.source.fetch(), path, type)
            check_unchanged(job.source, self._cache)
            return made

        return self._kept("gguf", digest(job.model_key, type) + ".gguf", make)

    def mix_file(self, job: Job, importance: Path | None) -> Made:
        assert job.scheme is not None
        folder = job.source.fetch()

        def make(path: Path) -> Any:
            # Not from F16, which would round some checkpoints: the blocks are then those of the same mix in torch.
            source = self.float_file(job, self._in_worker("lossless_type", folder))
            made = self._in_worker("quantize_mix", folder, source.path, path, job.scheme, importance)
            return made | {"notices": source.notices}

        # The machine, for the time that is kept with it.
        calibration = job.calibration and job.calibration.fingerprint
        key = digest(job.model_key, job.scheme.mix, job.scheme.effort, calibration, job.machine)
        return self._kept("gguf", f"{key}.gguf", make)

    def onnx_file(self, job: Job, scheme: Scheme | None) -> tuple[Path, MeasurementResult]:
        """With its weights' measurement. Without a scheme it is the float export."""
        data = job.source.ref.data
        calibration = [job.items, data and data.model_dump()] if scheme and scheme.takes_calibration else None
        build = runtime_build(ONNX_RUNTIME, self._cache)
        name = digest(job.model_key, scheme and scheme.to_dict(), calibration, job.machine, build)
        path, key = self._cache.folder / "onnx" / name / "model.onnx", digest("onnx", name)
        record = self._cache.get(key)
        if record is None or not path.is_file() or self._folder_digest(path.parent) != record["content"]:
            with self._fork() as worker:
                weights = worker.request(WRITE_CELL, setup_of(job, "cpu", self._cache), scheme, path)
            check_unchanged(job.source, self._cache)
            record = {"content": self._folder_digest(path.parent), "weights": weights.model_dump(mode="json")}
            self._cache.put(key, record)
        return path, MeasurementResult.model_validate(record["weights"])

    def _in_worker(self, function: str, *arguments: object) -> Any:
        with self._fork() as worker:
            return worker.request(f"qbench.backends.gguf.conversion:{function}", *arguments)

    def _kept(self, folder: str, name: str, make: Callable[[Path], dict[str, Any]]) -> Made:
        path, record = self._cache.keep_file(folder, name, make)
        return Made(path, record["notices"], record.get("seconds"))

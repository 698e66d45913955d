"""The size on disk of the files that a cell's weights are in."""

from pathlib import Path

from qbench.execute.derived import Derived
from qbench.execute.jobs import Job
from qbench.store.measurement_result import Weights
from qbench_quantizers.checkpoint.files import weight_files, weight_names
from qbench_quantizers.planning.scheme import ONNX_RUNTIME


def file_bytes(job: Job, weights: Weights, derived: Derived) -> int | None:
    """None for a cell that exists only in memory. Call it once the cell has loaded, so that nothing is made anew."""
    return sum(file.stat().st_size for file in _files(job, weights, derived)) or None


def _files(job: Job, weights: Weights, derived: Derived) -> list[Path]:
    model = job.source.ref
    if job.file is not None:
        return list(job.file.shards)
    if job.checkpoint is not None:
        return _checkpoint_files(job.checkpoint.fetch())
    if job.scheme is not None and (model.file or job.runtime == ONNX_RUNTIME):
        return _onnx_files(derived.onnx_file(job, job.scheme)[0])
    if job.runtime is not None:
        return [derived.mix_file(job, derived.importance(job)).path]
    if job.scheme is not None or model.random or model.function:
        return []
    if model.file:
        return _onnx_files(job.source.fetch() / model.file)
    # A baseline that was cast to another dtype is not what its checkpoint holds.
    is_cast = weights.checkpoint_dtype not in (None, weights.float_dtype or weights.dtype)
    return [] if is_cast else _checkpoint_files(job.source.fetch())


def _checkpoint_files(folder: Path) -> list[Path]:
    """Those that transformers reads, or else those that `qbench.save` wrote."""
    return weight_files(folder) if weight_names(folder) else list(folder.rglob("*.safetensors"))


def _onnx_files(path: Path) -> list[Path]:
    from qbench_quantizers.onnx.graph.files import read_model  # It imports onnx, which is slow.

    return list(read_model(path).files)

"""The size and error of a cell's weights."""

from typing import TYPE_CHECKING, Any

from qbench.protocols.measurement import Measurement
from qbench.protocols.pool import Running, WorkerPool
from qbench.stats import metrics
from qbench.store.measurement_result import MeasurementResult
from qbench.store.results import Cell
from qbench.workers.calls import LazyModule, Progress

if TYPE_CHECKING:
    from qbench.backends.torch import gguf_metadata
else:
    gguf_metadata = LazyModule("qbench.backends.torch.gguf_metadata")


class Weights(Measurement):
    uses_text = False

    def key(self) -> Any:
        return [super().key(), self.job.file and self.job.file.any_pre_tokenizer]

    def run(self, cell: Running, pool: WorkerPool, progress: Progress) -> MeasurementResult:
        job, result = self.job, cell.weights()
        if job.file is not None:
            # A GGUF reference, and an ONNX export's model, were compared with the file as it was weighed.
            if not job.cell.model.is_gguf and job.cell.model.workload is None:
                with pool.fork() as worker:  # a process apart, so that no peak holds the tokenizer
                    arguments = (
                        job.file.shards[0],
                        job.source.fetch(),
                        job.trust_remote_code,
                        job.file.any_pre_tokenizer,
                    )
                    worker.call(gguf_metadata.compare_with_checkpoint, *arguments).note_in(result)
            job.check_unchanged(pool.cache)
            if result.weights is not None:
                result.weights.file_bytes = sum(shard.stat().st_size for shard in job.file.shards)
        if job.calibration is not None:
            job.calibration.note_in(result)
        return result

    def add_to(self, cell: Cell, own: MeasurementResult, baseline: MeasurementResult) -> None:
        if (weights := own.weights) is not None:
            for name in Cell.model_fields.keys() & type(weights).model_fields.keys():
                setattr(cell, name, getattr(weights, name))
            found = (weights.plan, weights.quantize_seconds, weights.unknown_error, weights.file_bytes)
            cell.metrics |= metrics.weight_metrics(*found)
        if cell.is_served:
            cell.metrics |= own.missing(["weight_bytes", "bits_per_weight"])
            cell.protocol |= {"server": own.protocol} if own.protocol else {}
        elif own.protocol:
            section = self.job.suite.calibration
            cell.protocol["calibration"] = ({"text": section.text_name} if section else {}) | own.protocol

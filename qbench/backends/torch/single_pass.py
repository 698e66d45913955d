"""A workload's model under one scheme, in a worker process. It answers the calls that a `Subject` does."""

import time
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from qbench.backends.onnxruntime.files import describe_file, weigh_original
from qbench.backends.torch.kernel_log import KernelLog, scales_across_tokens
from qbench.backends.torch.loading.modules import OnnxModel, TorchModel
from qbench.backends.torch.model import Occupant
from qbench.backends.torch.weights import quantize_and_weigh
from qbench.protocols.inputs import CalibrationBatches, Round, Setup, TimingSetup
from qbench.store.cache import digest
from qbench.store.measurement_result import MeasurementResult
from qbench.store.samples import Samples
from qbench.store.suite_schema import Speed
from qbench.system import memory
from qbench.workers.calls import Progress
from qbench.workloads import Feed
from qbench.workloads.embeddings import Embeddings
from qbench.workloads.items import passes
from qbench.workloads.items.classes import Classes, agree_on_classes
from qbench.workloads.items.feeds import CalibrationFeeds, load_items
from qbench.workloads.items.processors import ModelProcessor
from qbench.workloads.registry import get_workload
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.atomic import atomic_file
from qbench_quantizers.common.devices import resolve_device
from qbench_quantizers.planning.scheme import ONNX_RUNTIME, Scheme

if TYPE_CHECKING:
    from qbench.workloads.items.division import Division

_ROUND_SECONDS = 0.1
_SHORT_TEXT = 8
_HELD_OUT = "{} items of the split calibrate, and so are not scored. To score them all, name a `calibration_split`."


class _Forward(Occupant):
    _model: passes.Runs
    _loop: str

    def __init__(self, setup: Setup) -> None:
        self._setup, self._workload = setup, get_workload(str(setup.ref.workload))
        super().__init__(resolve_device(setup.device))
        self._kernels, self._module = KernelLog(), torch.nn.Module()
        self._feed = lru_cache(self._made_up)

    def memory(self, speed: Speed, machine: str) -> MeasurementResult:
        with self._kernels.watching():
            for batch in speed.batch:
                self._feed(batch, speed.prompt)
                if self._device.type == "cuda":  # a kernel's first call takes scratch memory to check and tune itself
                    self._model.run(self._feed(batch, speed.prompt))

            def run(batch: int) -> None:
                self._model.run(self._feed(batch, speed.prompt))

            peaks = memory.measure_peaks([self._device], run, speed.batch, machine, self._idle_bytes)
        return self._kernels.noted(peaks, self._module)

    def time_round(self, speed: Speed, batch: int, steps: int) -> Round:
        """From arrays on the host to arrays on the host. Preparing the items is not timed."""
        feed, runs = self._feed(batch, speed.prompt), 0
        with self._kernels.watching():
            started = time.perf_counter()
            while (seconds := time.perf_counter() - started) < _ROUND_SECONDS or not runs:
                self._model.run(feed)
                runs += 1
        shape = " x ".join(map(str, next(iter(feed.values())).shape[1:]))
        setup = TimingSetup(f"{self._loop} on {shape}", None, None, unit=self._workload.unit)
        each = seconds / runs
        return self._kernels.noted_round(Round(each, each, each, setup), self._module)

    def record_reference(self, _: None, path: Path, progress: Progress) -> MeasurementResult:
        vectors, items = self._vectors(progress)
        with atomic_file(path) as scratch, scratch.open("wb") as file:
            np.save(file, vectors)
        return self._compare(vectors, vectors, items)

    def fidelity(self, _: None, path: Path, _head: None, progress: Progress) -> MeasurementResult:
        vectors, items = self._vectors(progress)
        return self._compare(vectors, np.load(path), items)

    def _made_up(self, batch: int, tokens: int) -> Feed:
        if self._model.batch not in (None, batch):
            raise QbenchError(f"the model takes batches of {self._model.batch} only. Give speed.batch that size.")
        return passes.made_up(self._workload, self._processor, batch, tokens)

    def _vectors(self, progress: Progress) -> tuple[passes.Vectors, "Division"]:
        items = load_items(self._setup, self._workload)
        feeds = items.scored.feeds(self._workload, self._processor)
        with self._kernels.watching():
            fixed = 1 if scales_across_tokens(self._module) else self._model.batch
            return passes.vectors_of(self._model, self._workload, feeds, len(items.scored), fixed, progress), items

    def _compare(self, vectors: passes.Vectors, baseline: passes.Vectors, items: "Division") -> MeasurementResult:
        setup, classes = self._setup, self._classes
        assert setup.items is not None
        assert setup.ref.data is not None
        data, notices = setup.ref.data, list(self._processor.notices)
        fingerprint, fidelity, labels = digest(setup.ref.workload, setup.items[0]), None, None
        if self._workload.output == "logits":
            vectors, baseline = passes.as_logits(vectors, baseline, classes)
            fidelity = passes.fidelity(vectors, baseline, fingerprint, classes.multi_label)
            labels = items.labels.numbered(vectors.shape[1], classes)
            notices += items.labels.notices
        if items.is_held_out and items.calibrating:
            notices.append(_HELD_OUT.format(len(items.calibrating)))
        scores = passes.scores(self._workload, vectors, baseline, labels, fingerprint)
        protocol = {"text": data.source(data.split), "items": len(items.scored), "fingerprint": fingerprint}
        found = MeasurementResult(
            samples=Samples(fidelity=fidelity, tasks={data.task: scores}), protocol=protocol, notices=notices
        )
        return self._kernels.noted(found, self._module)

    def _follow(self, processor: ModelProcessor, classes: Classes) -> None:
        """Scores the model as its own files say that it is meant."""
        if isinstance(self._workload, Embeddings):
            self._workload.similarity = processor.sentence.similarity
        self._processor, self._classes = processor, agree_on_classes(self._workload, classes)


def calibration_batches(setup: Setup) -> CalibrationBatches:
    """For a process apart: the libraries that read data would stay in the cell's peak memory."""
    workload = get_workload(str(setup.ref.workload))
    model = TorchModel(setup, workload.model_class, workload.output, weights=False)
    feeds = CalibrationFeeds(setup, workload, model.processor)
    return CalibrationBatches(list(feeds), feeds.protocol, feeds.notices)


class TorchSubject(_Forward):
    """It starts as the float model."""

    _loop = "forward"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._model = self._torch = TorchModel(setup, self._workload.model_class, self._workload.output)
        self._module = self._torch.module
        self._follow(self._torch.processor, self._torch.classes)

    def quantize(self, scheme: Scheme | None, calibration: CalibrationBatches | None = None) -> MeasurementResult:
        model = self._torch
        inputs = None if calibration is None else [model.arguments(feed) for feed in calibration.feeds]
        with self._kernels.watching():
            weights = quantize_and_weigh(
                model.module, scheme, model.stored_dtype, inputs, lambda: model.run(self._feed(1, _SHORT_TEXT))
            )
        if calibration is not None:
            weights.protocol, weights.notices = calibration.protocol, weights.notices + calibration.notices
        return self._kernels.noted(weights, self._module)


class OnnxSubject(_Forward):
    """`file` was made from the model. Without one, the model is itself an ONNX file."""

    _loop = ONNX_RUNTIME

    def __init__(self, setup: Setup, file: Path | None = None) -> None:
        super().__init__(setup := setup._replace(device="cpu"))  # whichever device the run's other cells have
        file = file or setup.onnx_file
        ports, processor, classes = describe_file(setup, self._workload, file)
        self._model = OnnxModel(setup, file, ports, self._workload.output, processor)
        self._follow(processor, classes)

    def quantize(self, scheme: None, _calibration: None = None) -> MeasurementResult:
        return weigh_original(self._setup)

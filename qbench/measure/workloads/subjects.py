"""A workload's model under one scheme, in a worker process. It answers the calls that a `Subject` does."""

import time
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from qbench.measure import loading, memory
from qbench.measure.inputs import CalibrationBatches, Progress, Round, Setup, TimingSetup
from qbench.measure.kernel_log import KernelLog, scales_across_tokens
from qbench.measure.occupant import Occupant
from qbench.measure.weights import quantize_and_weigh
from qbench.measure.workloads import passes
from qbench.measure.workloads.data import CalibrationFeeds, load_items
from qbench.measure.workloads.models import OnnxModel, TorchModel
from qbench.measure.workloads.onnx_cells import describe_file, weigh_original
from qbench.store.cache import digest
from qbench.store.files import replacing
from qbench.store.measurement import Measurement
from qbench.store.samples import Samples
from qbench.suite.schema import Speed
from qbench.workloads import Feed
from qbench.workloads.registry import get_workload
from qbench_kernels.errors import QbenchError
from qbench_quantizers.scheme import ONNX_RUNTIME, Scheme

_ROUND_SECONDS = 0.1
_SHORT_TEXT = 8
_ENOUGH_FOR_KL = 300
_FEW_ITEMS = (
    f"Most of a classifier's KL lies in a few close calls, which under {_ENOUGH_FOR_KL} items can miss. "
    "KL and its interval may then be too low."
)


class _Forward(Occupant):
    _model: passes.Runs
    _processor: Any
    _class_names: Mapping[int, str]
    _loop: str

    def __init__(self, setup: Setup) -> None:
        self._setup, self._workload = setup, get_workload(str(setup.ref.workload))
        super().__init__(loading.resolve_device(setup.device))
        self._kernels, self._module = KernelLog(), torch.nn.Module()
        self._feed = lru_cache(self._made_up)

    def memory(self, speed: Speed, machine: str) -> Measurement:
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

    def record_reference(self, _: None, path: Path, progress: Progress) -> Measurement:
        vectors, items = self._vectors(progress)
        with replacing(path) as scratch, scratch.open("wb") as file:
            np.save(file, vectors)
        return self._compare(vectors, vectors, items)

    def fidelity(self, _: None, path: Path, _head: None, progress: Progress) -> Measurement:
        vectors, items = self._vectors(progress)
        return self._compare(vectors, np.load(path), items)

    def _made_up(self, batch: int, tokens: int) -> Feed:
        if self._model.batch not in (None, batch):
            raise QbenchError(f"the model takes batches of {self._model.batch} only. Give speed.batch that size.")
        return passes.made_up(self._workload, self._processor, batch, tokens)

    def _vectors(self, progress: Progress) -> tuple[passes.Vectors, Any]:
        items, fixed = load_items(self._setup, self._workload), self._model.batch
        feeds = (self._workload.inputs(item, self._processor) for item in items)
        with self._kernels.watching():
            fixed = 1 if scales_across_tokens(self._module) else fixed
            return passes.vectors_of(self._model, self._workload, feeds, len(items), fixed, progress), items

    def _compare(self, vectors: passes.Vectors, baseline: passes.Vectors, items: Any) -> Measurement:
        setup, classifies = self._setup, self._workload.output == "logits"
        assert setup.items is not None
        assert setup.ref.data is not None
        data = setup.ref.data
        fingerprint = digest(setup.ref.workload, setup.items[0])
        labels = items.labels(vectors.shape[1], self._class_names) if classifies else None
        samples = Samples(
            fidelity=passes.fidelity(vectors, baseline, fingerprint) if classifies else None,
            tasks={data.task: passes.scores(self._workload, vectors, baseline, labels, fingerprint)},
        )
        protocol = {"text": data.source(data.split), "items": len(items), "fingerprint": fingerprint}
        found = Measurement(samples=samples, protocol=protocol, notices=list(self._processor.notices))
        if classifies and vectors is not baseline and len(items) < _ENOUGH_FOR_KL:
            found.notices.append(_FEW_ITEMS)
        return self._kernels.noted(found, self._module)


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
        self._module, self._processor, self._class_names = (
            self._torch.module,
            self._torch.processor,
            self._torch.class_names,
        )

    def quantize(self, scheme: Scheme | None, calibration: CalibrationBatches | None = None) -> Measurement:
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
        super().__init__(setup)
        file = file or setup.onnx_file
        ports, self._processor, self._class_names = describe_file(setup, self._workload, file)
        self._model = OnnxModel(file, ports, self._workload.output)

    def quantize(self, scheme: None, _calibration: None = None) -> Measurement:
        return weigh_original(self._setup)

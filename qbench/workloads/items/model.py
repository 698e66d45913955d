"""What a classifier or an embedder does alike in every backend: being fed, calibrated and timed."""

import time
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from qbench.protocols.inputs import ItemsRequest, LoadOptions, Round, TimingSetup
from qbench.protocols.models import LoadedModel
from qbench.store.measurement_result import MeasurementResult
from qbench.store.suite_schema import Speed
from qbench.workloads import Feed, Processor, Workload
from qbench.workloads.built_in import Embeddings
from qbench.workloads.items.classes import Classes, agree_on_classes
from qbench.workloads.items.passes import batches, dummy_inputs
from qbench.workloads.items.processors import ModelProcessor
from qbench.workloads.registry import get_workload
from qbench_kernels.errors import QbenchError

if TYPE_CHECKING:
    from qbench.workloads.items.division import Division

_ROUND_SECONDS = 0.1
_MADE_UP_ITEMS, _MADE_UP_TOKENS = 8, 64
_MADE_UP = "It was calibrated on made-up inputs, for want of data. Read only its size, speed and memory."


class SinglePassModel(LoadedModel):
    """A model that answers an item in one forward pass. A backend writes `forward`, and calls `describe`."""

    loop: str  # the name of its timing loop
    fixed_batch: int | None = None  # the only batch size that it takes, if there is one

    def forward(self, feed: Feed) -> NDArray[np.float32]:
        raise NotImplementedError

    def scoring_batch(self) -> int | None:
        """The batch size that items must be scored at. None allows any."""
        return self.fixed_batch

    @cached_property
    def workload(self) -> Workload:
        return get_workload(str(self.options.ref.workload))

    def describe(self, processor: ModelProcessor, classes: Classes) -> None:
        """Records how the model's own files say that its items are prepared and scored."""
        if isinstance(self.workload, Embeddings):
            self.workload.similarity = processor.sentence.similarity
        self.processor, self.classes = processor, agree_on_classes(self.workload, classes)
        self._feeds: dict[tuple[int, int], Feed] = {}

    def feed(self, batch: int, tokens: int) -> Feed:
        """Dummy inputs, made once for each shape."""
        if self.fixed_batch not in (None, batch):
            raise QbenchError(f"the model takes batches of {self.fixed_batch} only. Give speed.batch that size.")
        if (batch, tokens) not in self._feeds:
            self._feeds[batch, tokens] = dummy_inputs(self.workload, self.processor, batch, tokens)
        return self._feeds[batch, tokens]

    def run_once(self, speed: Speed, batch: int) -> None:
        self.forward(self.feed(batch, speed.prompt))

    def peak_memory(self, speed: Speed, machine: str) -> MeasurementResult:
        for batch in speed.batch:  # so that making them is in no peak
            self.feed(batch, speed.prompt)
        return super().peak_memory(speed, machine)

    def time_round(self, speed: Speed, batch: int, steps: int) -> Round:
        """Times passes from arrays on the host to arrays on the host. Preparing the items is not timed."""
        feed, runs = self.feed(batch, speed.prompt), 0
        started = time.perf_counter()
        while (seconds := time.perf_counter() - started) < _ROUND_SECONDS or not runs:
            self.forward(feed)
            runs += 1
        each, shape = seconds / runs, " x ".join(map(str, next(iter(feed.values())).shape[1:]))
        return Round(each, each, each, TimingSetup(f"{self.loop} on {shape}", unit=self.workload.unit))


def load_items(options: LoadOptions, workload: Workload) -> "Division":
    # Imported here, so that a model with no data needs no `datasets`.
    from qbench.workloads.datasets.loader import DataLoader
    from qbench.workloads.items.division import divide

    assert options.ref.data is not None
    assert options.items is not None
    request = ItemsRequest(options.ref.data, workload.column, calibrates=len(options.items) > 1)
    found = divide(DataLoader(options.access, options.cache), request)
    if found.fingerprints() != list(options.items):
        raise QbenchError("its data changed during the run, so cells would not be scored on the same items.")
    return found


class CalibrationFeeds:
    """The batches that calibrate. Each iteration prepares them anew."""

    def __init__(
        self, options: LoadOptions, workload: Workload, processor: Processor, fixed: int | None = None
    ) -> None:
        self._workload, self._processor, self._fixed = workload, processor, fixed
        self._items = items = load_items(options, workload).calibrating if options.items else None
        self.protocol: dict[str, Any] = {"text": "made-up inputs"}
        self.notices = [_MADE_UP]
        if items is not None and options.items and (data := options.ref.data):
            self.protocol = {"text": data.source(items.split), "items": len(items), "fingerprint": options.items[1]}
            self.notices = []

    def __iter__(self) -> Iterator[Feed]:
        workload, processor = self._workload, self._processor
        dummies = (dummy_inputs(workload, processor, 1, _MADE_UP_TOKENS, seed) for seed in range(_MADE_UP_ITEMS))
        feeds = dummies if self._items is None else self._items.feeds(workload, processor)
        return (feed for _, feed in batches(feeds, self._fixed))

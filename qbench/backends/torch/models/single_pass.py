"""The models that have a `workload`, in torch."""

import numpy as np
from numpy.typing import NDArray

from qbench.backends.torch.kernel_log import scales_across_tokens
from qbench.backends.torch.loading.modules import WorkloadModule
from qbench.backends.torch.models.base import TorchModel
from qbench.backends.torch.weights import quantize_and_weigh
from qbench.protocols.inputs import Artifact, CalibrationBatches, LoadOptions
from qbench.store.measurement_result import MeasurementResult
from qbench.workloads import Feed
from qbench.workloads.items.feeds import CalibrationFeeds
from qbench.workloads.items.model import SinglePassModel
from qbench.workloads.registry import get_workload

_PROBE_TOKENS = 8


class TorchSinglePass(TorchModel, SinglePassModel):
    """A classifier or an embedder."""

    loop = "forward"
    run_once, _time_round = SinglePassModel.run_once, SinglePassModel.time_round

    def forward(self, feed: Feed) -> NDArray[np.float32]:
        return self._loaded.run(feed)

    def scoring_batch(self) -> int | None:
        return 1 if scales_across_tokens(self.module) else None

    def _load(self, artifact: Artifact) -> MeasurementResult:
        self._loaded = loaded = WorkloadModule(self.options)
        self.module, calibration = loaded.module, artifact.calibration
        self.describe(loaded.processor, loaded.classes)
        inputs = calibration and [loaded.arguments(feed) for feed in calibration.feeds]
        weights = quantize_and_weigh(
            self.module, artifact.scheme, loaded.stored_dtype, inputs, lambda: loaded.run(self.feed(1, _PROBE_TOKENS))
        )
        if calibration is not None:
            weights.protocol, weights.notices = calibration.protocol, weights.notices + calibration.notices
        return weights


def calibration_batches(options: LoadOptions) -> CalibrationBatches:
    """The items that calibrate, as the model takes them."""
    processor = WorkloadModule(options, weights=False).processor
    feeds = CalibrationFeeds(options, get_workload(str(options.ref.workload)), processor)
    return CalibrationBatches(list(feeds), feeds.protocol, feeds.notices)

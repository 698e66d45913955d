"""The data behind one cell of a workload: what is scored, and what calibrates."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from qbench.protocols.inputs import ItemsRequest, LoadOptions
from qbench.workloads import Feed, Processor, Workload
from qbench.workloads.items.passes import batches, dummy_inputs
from qbench_kernels.errors import QbenchError

if TYPE_CHECKING:
    from qbench.workloads.items.division import Division

_MADE_UP_ITEMS, _MADE_UP_TOKENS = 8, 64
_MADE_UP = "It was calibrated on made-up inputs, for want of data. Read only its size, speed and memory."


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

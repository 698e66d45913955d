"""The data behind one cell of a workload: what is scored, and what calibrates."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from qbench.measure.inputs import ItemsRequest, Setup
from qbench.measure.workloads.passes import batches, made_up
from qbench.workloads import Feed, Processor, Workload
from qbench_kernels.errors import QbenchError

if TYPE_CHECKING:
    from qbench.measure.workloads.items import Items

_MADE_UP_ITEMS, _MADE_UP_TOKENS = 8, 64
_MADE_UP = "It was calibrated on made-up inputs, for want of data. Read only its size, speed and memory."
_OVERLAP = (
    "It was calibrated on items of the split that it is scored on, which flatters it. Name a `calibration_split`."
)


def load_items(setup: Setup, workload: Workload, *, calibrating: bool = False) -> "Items":
    # Imported here, so that a model with no data needs no `datasets`.
    from qbench.measure.datasets import DataLoader
    from qbench.measure.workloads import items

    assert setup.ref.data is not None
    assert setup.items is not None
    loader, request = DataLoader(setup.access, setup.cache), ItemsRequest(setup.ref.data, workload.column)
    found = (items.calibration_items if calibrating else items.scored_items)(loader, request)
    if found.fingerprint() != setup.items[calibrating]:
        raise QbenchError("its data changed during the run, so cells would not be scored on the same items.")
    return found


class CalibrationFeeds:
    """They are prepared anew each time that they are gone through."""

    def __init__(self, setup: Setup, workload: Workload, processor: Processor, fixed: int | None = None) -> None:
        self._workload, self._processor, self._fixed = workload, processor, fixed
        self._items = load_items(setup, workload, calibrating=True) if setup.items else None
        self.protocol: dict[str, Any] = {"text": "made-up inputs"}
        self.notices = [_MADE_UP]
        if self._items is not None and setup.items and (data := setup.ref.data):
            split = data.calibration_split or data.split
            self.protocol = {"text": data.source(split), "items": len(self._items), "fingerprint": setup.items[1]}
            self.notices = [_OVERLAP] * (split == data.split)

    def __iter__(self) -> Iterator[Feed]:
        workload, processor = self._workload, self._processor
        if self._items is None:
            feeds = (made_up(workload, processor, 1, _MADE_UP_TOKENS, seed) for seed in range(_MADE_UP_ITEMS))
        else:
            feeds = (workload.inputs(item, processor) for item in self._items)
        return (feed for _, feed in batches(feeds, self._fixed))

"""A workload's items and labels, from a data set: those that are scored, and others that calibrate."""

import hashlib
import io
import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qbench.data.records import Record, matching_name, require_column
from qbench.protocols.inputs import ItemsRequest
from qbench.store.cache import digest
from qbench.store.suite_schema import Data
from qbench.workloads import Feed, Processor, Workload
from qbench.workloads.datasets.loader import DataLoader
from qbench.workloads.datasets.local_data import Rows
from qbench.workloads.items.classes import Classes, label_numbers, label_sets, read_label
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.onnx.running.feeds import open_picture

_LABEL_COLUMNS = ("label", "labels")
_TRAIN = "train"
_HELD_OUT = 4  # of a split that must serve for both, at most one item in so many calibrates


@dataclass(eq=False)
class Items:
    """The rows of a split at `indices`."""

    rows: Rows
    split: str
    column: str
    indices: Sequence[int]

    def __len__(self) -> int:
        return len(self.indices)

    def at(self, indices: Sequence[int]) -> "Items":
        return Items(self.rows, self.split, self.column, indices)

    def feeds(self, workload: Workload, processor: Processor) -> Iterator[Feed]:
        for record in self.rows.take(self.indices):
            with at(record.place):
                item = self._stored(record)
                item = open_picture(io.BytesIO(item), "the image") if isinstance(item, bytes) else item
                feed = workload.inputs(item, processor)
            yield feed

    @cached_property
    def contents(self) -> list[bytes]:
        """A digest of each item."""
        found = []
        for record in self.rows.take(self.indices):
            with at(record.place):
                item = self._stored(record)
            found.append(hashlib.sha256(item if isinstance(item, bytes) else _as_json(item)).digest())
        return found

    def fingerprint(self) -> str:
        return hashlib.sha256(b"".join(self.contents)).hexdigest()

    def unlike(self, other: "Items") -> "Items":
        """The items whose content is not among the other's. Splits overlap, and repeat each other's rows."""
        seen = set(other.contents)
        return self.at([index for index, one in zip(self.indices, self.contents, strict=True) if one not in seen])

    def _stored(self, record: Record) -> Any:
        """The record's item as it is stored, which for an image is its file's bytes."""
        if (item := record.get(self.column)) is None:
            raise QbenchError(f'it has nothing in "{self.column}". Fill that in, or remove the row.')
        is_file = isinstance(item, dict) and item.keys() == {"bytes", "path"}
        return item["bytes"] or Path(item["path"]).read_bytes() if is_file else item


class Labels:
    def __init__(self, items: Items, data: Data) -> None:
        first = next(items.rows.take(items.indices[:1]))
        columns = list(first.values)
        usual = next(filter(None, (matching_name(name, columns) for name in _LABEL_COLUMNS)), None)
        column = require_column(data.label, columns, "label", first.place) if data.label else usual
        column = None if data.label is False else column
        self._labels = [read_label(one, column) for one in items.rows.take(items.indices)] if column else []
        self._names = items.rows.class_names(column) if column else None
        others = ", ".join(name for name in columns if name != items.column)
        self.notices = [f'The data has no column "label", so there is no accuracy. `label` can name one of: {others}.']
        self.notices *= bool(others and not column and data.label is None)

    def fingerprint(self) -> str:
        return digest([_as_json(label.value).decode() for label in self._labels], self._names)

    def numbered(self, count: int, classes: Classes) -> NDArray[np.int64] | None:
        """Each item's class as the model numbers it; where it can give several, a 0 or a 1 for each."""
        read = label_sets if classes.multi_label else label_numbers
        return read(self._labels, self._names, count, classes.names) if self._labels else None


@dataclass(frozen=True)
class Division:
    data: Data
    scored: Items
    calibrating: Items | None
    is_held_out: bool = False  # whether the items that calibrate would else have been scored

    @cached_property
    def labels(self) -> Labels:
        return Labels(self.scored, self.data)

    def fingerprints(self) -> list[str]:
        """The digests of the items that are scored, and of those that calibrate, if any do."""
        scored = digest(self.scored.fingerprint(), self.labels.fingerprint())
        return [scored, digest(self.calibrating.fingerprint())] if self.calibrating else [scored]


def divide(loader: DataLoader, request: ItemsRequest) -> Division:
    """Chooses the items that are scored and those that calibrate, which have none in common.

    Unless the suite names a split for it, calibration takes the rows that `limit` leaves over, or else the train split.
    Where neither has enough, some rows are held out of the scoring. With a `part`, all are dealt from one split.
    """
    data, split_of = request.data, partial(whole_split, loader, request)
    whole = split_of(data.split)
    if data.part is not None:
        return _dealt(whole, data, request.calibrates)
    scored = whole.at(_evenly(whole.indices, data.limit))
    if not request.calibrates:
        return Division(data, scored, None)
    count, fewest = data.calibration_items, min(data.calibration_items, max(len(whole) // _HELD_OUT, 1))
    if data.calibration_split not in (None, data.split):
        if not (found := _unseen(split_of(str(data.calibration_split)), scored, count)):
            raise QbenchError(
                f'every item of "{data.calibration_split}" is also scored. Name another `calibration_split`.'
            )
        return Division(data, scored, found)
    if len(found := _unseen(_others(whole, scored), scored, count)) >= fewest:
        return Division(data, scored, found)
    has_train = data.calibration_split is None and _TRAIN in loader.splits(data.dataset, data.config)
    if has_train and data.split != _TRAIN and (found := _unseen(split_of(_TRAIN), scored, count)):
        return Division(data, scored, found)
    # At random: a regular step would take one class only from rows whose classes alternate.
    found = whole.at(sorted(random.Random(0).sample(whole.indices, fewest)))
    scored = whole.at(_evenly(_others(whole, found).indices, data.limit)).unlike(found)
    if not scored:
        raise QbenchError(
            f'"{data.split}" has too few items both to calibrate and to be scored. Name a `calibration_split`.'
        )
    return Division(data, scored, found, is_held_out=True)


def _dealt(whole: Items, data: Data, calibrates: bool) -> Division:
    """The first of the shuffled items calibrate, and each further `limit` are a part. So no two parts share an item."""
    assert data.part is not None
    assert data.limit is not None
    start = data.calibration_items + (data.part - 1) * data.limit
    order = shuffled_distinct(whole, start + data.limit)
    if len(order) <= start:
        raise QbenchError(
            f"part {data.part} starts after {start:,} items, and there are only {len(order):,} different ones. "
            "Lower `part`, `limit` or `calibration_items`."
        )
    calibrating = whole.at(sorted(order[: data.calibration_items])) if calibrates else None
    return Division(data, whole.at(sorted(order[start:])), calibrating)


def shuffled_distinct(whole: Items, most: int) -> list[int]:
    """The indices of up to `most` items that all differ, in a fixed random order. A large split is not read whole."""
    order, found, start = list(whole.indices), dict[bytes, int](), 0
    random.Random(0).shuffle(order)
    while len(found) < most and (indices := order[start : (start := 2 * start + most)]):
        contents = dict(zip(sorted(indices), whole.at(sorted(indices)).contents, strict=True))
        for index in indices:
            found.setdefault(contents[index], index)
    return list(found.values())[:most]


def whole_split(loader: DataLoader, request: ItemsRequest, split: str) -> Items:
    data, column = request.data, request.data.column or request.column
    rows = loader.rows(data.dataset, data.config, split, column)
    for first in islice(rows, 1):
        return Items(rows, split, require_column(column, list(first.values), "column", first.place), range(len(rows)))
    raise QbenchError(f'the split "{split}" of "{data.dataset}" is empty. Name another.')


def _evenly(indices: Sequence[int], count: int | None) -> Sequence[int]:
    """`count` indices that are spread through all of them, since rows are often sorted by class."""
    if count is None or count >= len(indices):
        return indices
    return [indices[step * len(indices) // count] for step in range(count)]


def _others(whole: Items, taken: Items) -> Items:
    return whole.at(sorted(set(whole.indices) - set(taken.indices)))


def _unseen(pool: Items, scored: Items, count: int) -> Items:
    """Up to `count` items that are not scored. A large pool is not read whole."""
    tried = count
    while len(found := pool.at(_evenly(pool.indices, tried)).unlike(scored)) < count and tried < len(pool):
        tried *= 4
    return found.at(_evenly(found.indices, count))


def _as_json(item: Any) -> bytes:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return json.dumps(item, sort_keys=True, default=plain).encode()

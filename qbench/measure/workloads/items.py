"""A workload's items and labels, from a data set."""

import hashlib
import io
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from numpy.typing import NDArray

from qbench.measure.datasets import DataLoader
from qbench.measure.inputs import ItemsRequest
from qbench.measure.workloads.classes import numbers_for
from qbench.store.cache import digest
from qbench_quantizers.errors import QbenchError, did_you_mean
from qbench_quantizers.onnx.images import open_picture


class Items:
    """With `count`, that many are taken evenly through the split, since its rows are often sorted by class."""

    def __init__(self, loader: DataLoader, request: ItemsRequest, split: str, count: int | None) -> None:
        data = request.data
        try:
            rows = loader.load(data.dataset, data.config, split=split)
        except (ValueError, FileNotFoundError) as error:
            raise QbenchError(f'"{data.dataset}": {" ".join(str(error).split())}') from None
        self._column = data.column or request.column
        self._label = data.label or ("label" if "label" in rows.column_names else None)
        for key, name in (("column", self._column), ("label", self._label)):
            if name is not None and name not in rows.column_names:
                hint, names = did_you_mean(name, rows.column_names), ", ".join(rows.column_names)
                raise QbenchError(f'no column "{name}".{hint} Give `{key}` one of: {names}.')
        if not len(rows):
            raise QbenchError(f'the split "{split}" of "{data.dataset}" is empty. Name another.')
        if count is not None and count < len(rows):
            rows = rows.select(np.arange(count) * len(rows) // count)
        if isinstance(rows.features[self._column], datasets.Image):
            rows = rows.cast_column(self._column, datasets.Image(decode=False))
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Any]:
        for index, item in enumerate(self._stored()):
            yield open_picture(io.BytesIO(item), f"item {index}") if isinstance(item, bytes) else item

    def fingerprint(self) -> str:
        hashed = hashlib.sha256()
        for item in self._stored():
            hashed.update(hashlib.sha256(item if isinstance(item, bytes) else _as_json(item)).digest())
        return digest(hashed.hexdigest(), self._label and self._rows[self._label][:], self._class_names())

    def labels(self, classes: int, class_names: Mapping[int, str]) -> NDArray[np.int64] | None:
        """As the model numbers its classes: by name where both have the same names, and else by number."""
        if self._label is None:
            return None
        given, names = self._rows[self._label][:], self._class_names()
        if are_names := all(isinstance(one, str) for one in given):
            names = sorted(set(given))
            given = [names.index(one) for one in given]
        if not all(isinstance(one, int) and one >= 0 for one in given):
            raise QbenchError(f'some items have no class in "{self._label}". Name a `split` that is labelled.')
        if names:
            numbers = numbers_for(names, not are_names, classes, class_names)
            given = [numbers[one] for one in given]
        if max(given) >= classes:
            raise QbenchError(f"a label is {max(given)}, and the model has {classes} classes. Name its own data set.")
        return np.array(given, np.int64)

    def _class_names(self) -> list[str] | None:
        return getattr(self._rows.features[self._label], "names", None) if self._label else None

    def _stored(self) -> Iterator[Any]:
        """An image as its file's bytes."""
        for row in self._rows.select_columns([self._column]):
            item = row[self._column]
            is_file = isinstance(item, dict) and item.keys() == {"bytes", "path"}
            yield item["bytes"] or Path(item["path"]).read_bytes() if is_file else item


def scored_items(loader: DataLoader, request: ItemsRequest) -> Items:
    return Items(loader, request, request.data.split, request.data.limit)


def calibration_items(loader: DataLoader, request: ItemsRequest) -> Items:
    data = request.data
    return Items(loader, request, data.calibration_split or data.split, data.calibration_items)


def fingerprints(loader: DataLoader, request: ItemsRequest) -> list[str]:
    """Of the items that are scored, and of those that calibrate."""
    return [take(loader, request).fingerprint() for take in (scored_items, calibration_items)]


def _as_json(item: Any) -> bytes:
    return json.dumps(item, sort_keys=True, default=lambda one: np.asarray(one).tolist()).encode()

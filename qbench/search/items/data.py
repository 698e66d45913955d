"""Completes the `data` that a command names, in a worker: its split, its column, and how many items each use gets."""

from collections import deque
from itertools import islice
from typing import Any

import numpy as np
from datasets.exceptions import DatasetsError

from qbench.backends.torch.loading.modules import WorkloadModule
from qbench.data.records import Record, matching_name
from qbench.protocols.inputs import DataUnavailableError, ItemsRequest
from qbench.search.items.formats import SEARCHED_ON, Dealt
from qbench.stats.intervals import MIN_UNITS
from qbench.store.suite_schema import Data
from qbench.workloads import Workload
from qbench.workloads.built_in import Classification, Texts
from qbench.workloads.datasets.loader import DataLoader
from qbench.workloads.items.classes import agree_on_classes
from qbench.workloads.items.division import Division, Items, divide, shuffled_distinct, whole_split
from qbench_quantizers.common.errors import QbenchError, first_line

_SPLITS = ("validation", "test")  # which the model was not trained on. A test split may have no labels
_SAMPLED = 64  # rows that show the columns, and the texts' length
_PARTS = 5  # one that is held out, one that is searched on, and those that a missed limit may take
_IMAGES = 128, 256  # that calibrate, and in a part
_TOKENS, _TEXTS = 32768, (128, 1024)  # likewise for both, and the bounds on how many texts that is


def deal(
    loader: DataLoader, model: WorkloadModule, workload: Workload, given: dict[str, Any], least_parts: int
) -> Dealt:
    """Returns the table with the keys that `given` lacks. Short data is cut evenly, to give `least_parts` parts."""
    table, data, notices = dict(given), Data.model_validate(given), list[str]()
    try:
        splits = loader.splits(data.dataset, data.config)
    except DataUnavailableError as error:
        raise QbenchError(f"there is no such file or folder, and {error}") from None
    except (OSError, DatasetsError) as error:
        raise QbenchError(f"it cannot be loaded: {first_line(error)}. Name a file, or a folder of them.") from None
    table.setdefault("split", next((name for name in _SPLITS if name in splits), splits[0]))
    if "column" not in table and isinstance(workload, Texts):
        rows = loader.rows(data.dataset, data.config, table["split"], workload.column)
        if column := _text_column(list(islice(rows, _SAMPLED)), workload.column):
            table["column"] = column
            notices.append(f'the data has no column "{workload.column}", so the texts are those of "{column}"')
    data = Data.model_validate(table)
    whole = whole_split(loader, ItemsRequest(data, workload.column), data.split)
    calibrating, limit = _wanted(whole, workload, model)
    calibrating, limit = table.get("calibration_items", calibrating), table.get("limit", limit)
    count = len(shuffled_distinct(whole, calibrating + _PARTS * limit))
    if "calibration_items" not in table:
        calibrating = min(calibrating, count // (least_parts + 1))
    if "limit" not in table:
        limit = min(limit, (count - calibrating) // least_parts)
    if not calibrating or limit < MIN_UNITS or calibrating + least_parts * limit > count:
        raise QbenchError(
            f"it has {count:,} different {workload.unit}, which are too few to calibrate on some and to score "
            f"{least_parts} further parts of {max(limit, MIN_UNITS):,}. Give more: a few hundred do well."
        )
    table |= {"calibration_items": calibrating, "limit": limit}
    parts = (count - calibrating) // limit
    divisions = [
        divide(loader, ItemsRequest(Data.model_validate(table | {"part": part}), workload.column, calibrates=True))
        for part in range(1, parts + 1)
    ]
    for items in filter(None, (divisions[0].calibrating, *(one.scored for one in divisions))):
        deque(islice(items.feeds(workload, model.processor), None if isinstance(workload, Texts) else 1), maxlen=0)
    if isinstance(workload, Classification):
        classes, logits = agree_on_classes(workload, model.classes), np.zeros((1, model.module.config.num_labels))
        count = workload.vectors(logits.astype(np.float32), {}).shape[1]
        try:
            for one in divisions:
                one.labels.numbered(count, classes)
        except QbenchError as error:
            if "label" in table:
                raise
            table["label"] = False
            notices.append(f"the labels do not fit the model, so there is no accuracy: {error}")
    scored, parameters = [one.fingerprints()[0] for one in divisions], model.module.num_parameters()
    return Dealt(table, parts, searched_fingerprints(divisions[SEARCHED_ON - 1]), scored, parameters, notices)


def searched_fingerprints(division: Division) -> list[str]:
    return [one.fingerprint() for one in (division.scored, division.calibrating) if one]


def _text_column(rows: list[Record], usual: str) -> str | None:
    """The column with the most text. None if there is the usual one, or no text."""
    if not rows or matching_name(usual, rows[0].values):
        return None
    columns = [name for name in rows[0].values if all(isinstance(row.values.get(name), str) for row in rows)]
    return max(columns, key=lambda name: sum(len(row.values[name]) for row in rows), default=None)


def _wanted(whole: Items, workload: Workload, model: WorkloadModule) -> tuple[int, int]:
    """How many items calibrate and how many are in a part, if there are enough."""
    if not isinstance(workload, Texts):
        return _IMAGES
    feeds = whole.at(sorted(shuffled_distinct(whole, _SAMPLED))).feeds(workload, model.processor)
    count = int(np.clip(_TOKENS // np.mean([feed["input_ids"].size for feed in feeds]), *_TEXTS))
    return count, count

"""Reads a data set's labels as the numbers of a model's classes."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qbench.data.records import BOOLEANS, Record
from qbench.workloads.items.classes import UnknownClassError, numbers_for
from qbench_kernels.errors import QbenchError


class Label(NamedTuple):
    place: str
    value: Any


def read_label(record: Record, column: str) -> Label:
    return Label(record.place, _cleaned(record.get(column), record.is_typed))


def _cleaned(value: Any, is_typed: bool) -> Any:
    if isinstance(value, list):
        return [_cleaned(one, is_typed) for one in value]
    if isinstance(value, str):
        with suppress(ValueError):
            if not is_typed and float(value).is_integer():
                return int(float(value))
        return value.strip()
    return int(value) if isinstance(value, float) and value.is_integer() else value


def label_numbers(
    labels: Sequence[Label], names: Sequence[str] | None, classes: int, known: Mapping[int, str]
) -> NDArray[np.int64]:
    """Each label's class in the model: by name where the two have the same names, and else by number.

    `names` are the data set's own for its numbers, and `known` the model's.
    """
    if not names and {str(label.value) for label in labels} <= set(known.values()):  # also "1" to "5" stars, or "-1"
        labels = [Label(place, str(value)) for place, value in labels]
    for place, value in labels:
        if isinstance(value, list):
            raise QbenchError(
                f"{place} has a list of labels, and the model chooses one class. If it can give several, "
                'write the workload as "text-classification:multi_label".'
            )
        if not isinstance(value, int | str) or value == "" or (isinstance(value, int) and value < 0):
            shown = "no label" if value in (None, "") else f"the label {value}, which is no class"
            raise QbenchError(f"{place} has {shown}. Mend the row, or name a `split` that is labelled.")
    given = [label.value for label in labels]
    words = {str(one).casefold() for one in given}
    if words <= BOOLEANS.keys() and not words <= {name.casefold() for name in known.values()}:
        given = [int(BOOLEANS[str(one).casefold()]) for one in given]
    elif any(isinstance(one, str) for one in given) or words <= BOOLEANS.keys():
        names = sorted({str(one) for one in given})
        try:
            numbers = dict(zip(names, numbers_for(names, False, classes, known), strict=True))
        except UnknownClassError as error:
            raise QbenchError(f"{next(one.place for one in labels if str(one.value) == error.name)}: {error}") from None
        given = [numbers[str(one)] for one in given]
    elif names:
        order = numbers_for(names, True, classes, known)
        given = [order[one] for one in given]
    for label, number in zip(labels, given, strict=True):
        if number >= classes:
            raise QbenchError(
                f"{label.place}: a label is {number}, and the model has {classes} classes. "
                "Mend the row, or name the model's own data set."
            )
    return np.array(given, np.int64)


def label_sets(
    labels: Sequence[Label], names: Sequence[str] | None, classes: int, known: Mapping[int, str]
) -> NDArray[np.int64]:
    """[items, classes] of 0 and 1. An item lists its classes, or has a 0 or a 1 for each of the model's."""
    listed = [_listed(label.value, known) for label in labels]
    if not names and all(len(one) == classes and all(part in (0, 1) for part in one) for one in listed):
        return np.array(listed, np.int64)
    found = np.zeros((len(labels), classes), np.int64)
    if each := [Label(label.place, part) for label, parts in zip(labels, listed, strict=True) for part in parts]:
        items = [index for index, parts in enumerate(listed) for _ in parts]
        found[items, label_numbers(each, names, classes, known)] = 1
    for label, parts, row in zip(labels, listed, found, strict=True):
        if row.sum() < len(parts):
            raise QbenchError(
                f"{label.place} names a class twice. List its classes, or give {classes} values of 0 or 1."
            )
    return found


def _listed(value: Any, known: Mapping[int, str]) -> list[Any]:
    """The labels in one cell of a table, which may hold several, as in "toxic, insult" or "[0, 2]"."""
    if isinstance(value, str) and value.casefold() not in map(str.casefold, known.values()):
        parts = re.split(r"[,;|]" if re.search("[a-zA-Z]", value) else r"[,;|\s]", value.strip("[]"))
        return [_cleaned(part.strip(" '\""), is_typed=False) for part in parts if part.strip()]
    return value if isinstance(value, list) else [] if value is None else [value]

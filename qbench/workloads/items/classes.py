"""Matches a data set's classes with a model's, and reads its labels as the model's class numbers."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qbench.data.records import BOOLEANS, Record
from qbench.workloads import Workload
from qbench.workloads.built_in import Classification
from qbench_kernels.errors import QbenchError

_REMEDY = "Give the model's class numbers as labels."


class UnknownClassError(QbenchError):
    name: str


def names_in(config: Mapping[str, Any]) -> dict[int, str]:
    """A config's class names by number. `id2label` is preferred, since `label2id` is often stale or the default."""
    tables = []
    with suppress(KeyError, AttributeError, TypeError, ValueError):
        tables.append({int(number): str(name) for number, name in config["id2label"].items()})
    with suppress(KeyError, AttributeError, TypeError, ValueError):
        tables.append({int(number): str(name) for name, number in config["label2id"].items()})
    named = (table for table in tables if any(name != f"LABEL_{number}" for number, name in table.items()))
    return next(named, tables[0] if tables else {})


class Classes(NamedTuple):
    """What is known of a classifier's outputs."""

    names: Mapping[int, str]
    multi_label: bool = False  # each class is a yes or a no of its own, by a sigmoid
    are_logits: bool = False  # False: they may be probabilities


def classes_in(config: Mapping[str, Any], *, are_logits: bool) -> Classes:
    if config.get("problem_type") == "regression":
        raise QbenchError('its config has problem_type "regression", so its outputs are no classes. Name a classifier.')
    return Classes(names_in(config), config.get("problem_type") == "multi_label_classification", are_logits)


def agree_on_classes(workload: Workload, classes: Classes) -> Classes:
    """Makes both the workload and the classes multi-label, if either is."""
    if not isinstance(workload, Classification):
        return classes
    workload.multi_label |= classes.multi_label
    return classes._replace(multi_label=workload.multi_label)


def numbers_for(names: Sequence[str], is_ordered: bool, classes: int, known: Mapping[int, str]) -> list[int]:
    """The model's number for each of the data set's classes. `is_ordered`: the data set numbers them itself."""
    wanted = [name.casefold() for name in names]
    own = [known[number].casefold() for number in range(classes)] if known.keys() == set(range(classes)) else []
    if wanted == own:
        return list(range(classes))
    if set(wanted) <= set(own):
        if twice := next((name for name in wanted if own.count(name) > 1), None):
            raise QbenchError(f'several of the model\'s classes are named "{twice}". {_REMEDY}')
        return [own.index(name) for name in wanted]
    if all(map(str.isdecimal, names)):
        return [int(name) for name in names]
    if not is_ordered:
        strangers = [name for name in names if name.casefold() not in own]
        stranger = min(strangers, key=str.isdecimal)  # among numbers, the word is at fault
        error = UnknownClassError(f'the label "{stranger}" is none of the model\'s class names. {_REMEDY}')
        error.name = stranger
        raise error
    if len(names) != classes:
        raise QbenchError(
            f"the data set has {len(names)} classes and the model {classes}, under other names. {_REMEDY}"
        )
    # Long lists, such as ImageNet's, spell some classes differently and can share a name by chance.
    shared = [number for number, name in enumerate(wanted) if name in own]
    moved = [number for number in shared if own[number] != wanted[number]]
    if moved and 2 * len(moved) >= len(shared):
        raise QbenchError(
            f'"{names[moved[0]]}" is class {moved[0]} in the data set and {own.index(wanted[moved[0]])} in the model, '
            f"and not all of their names match. {_REMEDY}"
        )
    return list(range(classes))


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

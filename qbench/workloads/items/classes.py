"""Matches a data set's classes with a model's, and reads its labels as the model's class numbers."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from qbench.workloads import Workload
from qbench.workloads.classifiers import Classification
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

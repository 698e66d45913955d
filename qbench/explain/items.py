"""How each item of a task changed, from lm-eval's logged samples of the float model and the quantized one."""

from collections.abc import Iterator
from numbers import Real
from typing import Any

from qbench.explain.findings import Item
from qbench.measurements.harness.answers import each_item, likelihoods, read_answer

_VERDICTS = ("acc", "exact_match")


def compare_items(tasks: dict[str, Any], before: dict[str, list[Any]], after: dict[str, list[Any]]) -> Iterator[Item]:
    for name, samples in before.items():
        for old, new in zip(each_item(samples), each_item(after[name]), strict=True):
            yield _item(name, tasks[name], old, new)


def _item(name: str, task: Any, old: dict[str, Any], new: dict[str, Any]) -> Item:
    verdict = next((name for name in _VERDICTS if isinstance(old.get(name), Real)), None)
    right = None if verdict is None else (bool(old[verdict]), bool(new[verdict]))
    was, now = read_answer(task, old), read_answer(task, new)
    shift = max((b - a for a, b in zip(likelihoods(old), likelihoods(new), strict=True)), key=abs, default=None)
    changed = old["resps"] != new["resps"] if shift is None else shift != 0
    return Item(name, was.number, was.question, (was.answer, now.answer), right, shift, changed)

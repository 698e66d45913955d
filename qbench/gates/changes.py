"""What changed in a cell's inputs since the baseline run, as far as the two results record it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from qbench.store.results import Cell, Results
from qbench.store.samples import PlanRow

_MOST_NAMED = 3
_LONGEST_VALUE = 60
_SAME_SUM = 1e-6  # sums over the same tensor can differ by their rounding, from one machine to another
# Sections of the protocol that have a fingerprint, and what differs when only that does.
_SOURCES = {
    "model": ("the checkpoint", "its content"),
    "file": ("the file", "its content"),
    "checkpoint": ("the quantized checkpoint", "its content"),
    "fidelity": ("the data", "its content, or how it is tokenized"),
    "calibration": ("the calibration data", "its content, or how it is tokenized"),
    "runtime": ("the runtime", "its build"),
    "server": ("the server", ""),
}
_OPTIONAL = ("precision", "chat_template_kwargs")  # settings that a protocol holds only where they are set
_MACHINE = ("cpu", "device", "device_name", "threads", "kernels")


def with_changes(cell: Cell, environment: Mapping[str, Any], earlier: Results | None) -> Cell:
    """The judged cell with its `changes`. With no `earlier` run, one that still does not pass keeps those it has."""
    if all(gate.status in ("passed", "skipped") for gate in cell.gates) or not cell.metrics:
        return cell.model_copy(update={"changes": None})
    if earlier is None:
        return cell
    before = next((other for other in earlier.cells if (other.model, other.scheme) == (cell.model, cell.scheme)), None)
    if before is None:
        return cell.model_copy(update={"changes": ["the suite: this cell is new"]})
    changes = [*_inputs(cell, before), *_tensors(cell.plan, before.plan)]
    changes += _surroundings(cell, before, environment, earlier.environment)
    if not changes and cell.is_served:
        changes = ["perhaps the server's weights or settings, which it does not show"]
    if not changes and cell.key and before.key and cell.key != before.key:
        changes = ["something that results do not name: a key of the suite, qbench's code, a plug-in or a library"]
    return cell.model_copy(update={"changes": changes})


def has_other_replies(cell: Cell, before: Cell) -> bool:
    """Whether both runs had the float model answer the same text's prompts, and it gave different replies."""
    now, then = (one.protocol.get("fidelity", {}) for one in (cell, before))
    replies = {one.get("replies_fingerprint") for one in (now, then)}
    return len(replies - {None}) == 2 and now.get("text") == then.get("text")


def _inputs(cell: Cell, before: Cell) -> Iterator[str]:
    now, then = cell.protocol, before.protocol
    for section, (name, content) in _SOURCES.items():
        own, old = now.get(section, {}), then.get(section, {})
        if not (own and old):
            continue
        shared = [key for key in own if key in old and not key.endswith("fingerprint")]
        settings = _differences(own, old, [*dict.fromkeys([*shared, *_OPTIONAL])])
        pins = [key for key in own if key in old and key.endswith("fingerprint")]
        if section == "fidelity" and has_other_replies(cell, before):
            yield f"{name}: the float model's replies{settings and ', '}{settings}"
        elif any(own[key] != old[key] for key in pins):
            yield f"{name}: {settings or content}"
        elif settings and not pins:  # with the same content, another name or path is no change
            yield f"{name}: {settings}"
        elif stop := _differences(own, old, ["precision"]):
            yield f"{name}: {stop}"
    own, old = now.get("scheme", {}), then.get("scheme", {})
    if own and old and (settings := _differences(own, old, [*{**old, **own}])):
        yield f"the scheme: {settings}"
    for name, task in cell.samples.tasks.items():
        twin = before.samples.tasks.get(name)
        if twin and twin.fingerprint != task.fingerprint and cell.generates:  # otherwise "the data" has said so
            yield f"the task {name}: its items or prompts"
    of_tasks = "limit", "fewshot", "chat_template", "chat_template_kwargs"
    for section, keys in (("tasks", of_tasks), ("speed", ("batch", "prompt", "generate"))):
        own, old = now.get(section, {}), then.get(section, {})
        if own and old and (settings := _differences(own, old, [*keys, "loop"])):
            yield f"[{section}]: {settings}"


def _surroundings(cell: Cell, before: Cell, now: Mapping[str, Any], then: Mapping[str, Any]) -> Iterator[str]:
    def versions(one: Cell, environment: Mapping[str, Any]) -> dict[str, Any]:
        packages = environment.get("packages")
        named = {key: environment[key] for key in ("qbench", "python") if key in environment}
        return named | (packages if isinstance(packages, dict) else {}) | one.protocol.get("libraries", {})

    def running(one: Cell) -> dict[str, Any]:
        return {"dtype": one.dtypes, "backend": one.runtime, "measuring rules": one.rules}

    pairs = {
        "libraries": (versions(cell, now), versions(before, then)),
        "how it ran": (running(cell), running(before)),
        "kernels": (cell.kernels, before.kernels),
        "the machine": tuple({key: one.get(key) for key in _MACHINE} for one in (now, then)),
    }
    for name, (own, old) in pairs.items():
        if settings := _differences(own, old, [key for key in own if own[key] and old.get(key)]):
            yield f"{name}: {settings}"


def _differences(now: Mapping[str, Any], then: Mapping[str, Any], keys: Sequence[str]) -> str:
    def shown(key: str, value: Any) -> str:
        is_commit = key == "revision" and isinstance(value, str) and len(value) == 40
        return "unset" if value is None else value[:7] if is_commit else str(value)

    parts = []
    for key in keys:
        if now.get(key) != then.get(key):
            old, new = shown(key, then.get(key)), shown(key, now.get(key))
            is_short = key != "rules" and max(len(old), len(new)) <= _LONGEST_VALUE
            parts.append(f"{key} from {old} to {new}" if is_short else f"its {key}")
    return ", ".join(parts)


def _tensors(plan: list[PlanRow], earlier: list[PlanRow]) -> Iterator[str]:
    """The tensors that differ, by kind of difference. Those whose relative error grew most are named."""
    if not (plan and earlier):
        return
    old, groups = {row.name: row for row in earlier}, defaultdict(list)

    def growth(row: PlanRow) -> float:
        return _relative_error(row) - _relative_error(old.get(row.name, row))

    for row in sorted(plan, key=growth, reverse=True):
        if kind := _difference(row, old.get(row.name)):
            groups[kind].append(row.name)
    if gone := sorted(old.keys() - {row.name for row in plan}):
        groups["gone"] = gone
    for kind, names in list(groups.items())[: 2 * _MOST_NAMED]:
        more = f" and {len(names) - _MOST_NAMED:,} more" if names[_MOST_NAMED:] else ""
        yield f"{len(names):,} {'tensors' if names[1:] else 'tensor'} {kind}: {', '.join(names[:_MOST_NAMED])}{more}"
    if rest := sum(map(len, list(groups.values())[2 * _MOST_NAMED :])):
        yield f"other tensors: {rest:,}"


def _difference(row: PlanRow, old: PlanRow | None) -> str | None:
    if old is None:
        return "added"
    if row.shape != old.shape:
        return "of another shape"
    if (row.format or row.dtype) != (old.format or old.dtype):
        return f"from {old.format or old.dtype} to {row.format or row.dtype}"
    if _differ(row.squared_weight, old.squared_weight):
        return "with other weights in the checkpoint"
    if _differ(row.squared_error, old.squared_error):
        return f"with {'more' if _relative_error(row) > _relative_error(old) else 'less'} error in the same format"
    return None


def _differ(one: float | None, other: float | None) -> bool:
    return one is not None and other is not None and not math.isclose(one, other, rel_tol=_SAME_SUM)


def _relative_error(row: PlanRow) -> float:
    return (row.squared_error or 0.0) / row.squared_weight if row.squared_weight else 0.0

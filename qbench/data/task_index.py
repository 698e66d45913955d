"""The names of lm-eval's tasks. Reading its thousands of files takes seconds, so the index is cached."""

import functools
import importlib.metadata
import importlib.util
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qbench.data.sources import files_under
from qbench.data.task_files import definition_files, side_files, syntax_error
from qbench.store.cache import Cache, digest, hash_file
from qbench_quantizers.errors import QbenchError, did_you_mean

CLOZE = "builtin_cloze"


@dataclass(frozen=True)
class TaskEntry:
    name: str
    kind: str  # the name of lm-eval's Kind: TASK, PY_TASK, GROUP or TAG
    file: str | None = None
    metrics: list[str] | None = None  # None where the file does not declare them
    members: list[str] = field(default_factory=list)


class TaskIndex:
    def __init__(self, cache: Cache, include: Path | None) -> None:
        self._cache, self.include, self._stock = cache, include, _stock_folder()
        self._definitions = definition_files(include) if include else []
        self._scoring: dict[str, str] = {}
        self._version = importlib.metadata.version("lm_eval")
        self._included = cache.files_digest(include, self._definitions) if include else None

    @property
    def fingerprint(self) -> str:
        """Covers every task's definition."""
        return digest(self._version, self._included)

    def definition(self, name: str) -> str:
        """What decides how a task is scored. Adding a task to the included folder leaves the others' unchanged."""
        if name not in self._scoring:
            self._scoring[name] = self._digest_definition(name)
        return self._scoring[name]

    def _digest_definition(self, name: str) -> str:
        files = [Path(entry.file) for entry in self.closure(self.find(name)) if entry.file]
        if self.include is None or not any(file.is_relative_to(self.include) for file in files):
            return self._version
        others = {Path(row[2]) for row in self._own.values() if row[2]} - set(files)
        text = "".join(file.read_text(errors="replace") for file in self._definitions)
        # Another task's file counts only if some file names it, as an `include` does.
        shared = [file for file in self._definitions if file not in others or file.name in text]
        return digest(self._version, self._cache.files_digest(self.include, {*shared, *side_files(self.include)}))

    def side_files_fingerprint(self) -> str | None:
        """A task's own Python code may read any file beside it."""
        files = files_under(self.include) if self.include else []
        if self.include is None or not any(file.suffix == ".py" for file in files):
            return None
        return self._cache.files_digest(self.include, files)

    def find(self, name: str) -> TaskEntry:
        if name.lower() == CLOZE:
            return TaskEntry(CLOZE, "TASK", metrics=["acc", "perplexity"])
        row = self._own.get(name) or self._rows.get(name)
        row = row or next((row for known, row in self._rows.items() if known.lower() == name.lower()), None)
        if row is None:
            if self.include is not None and (broken := syntax_error(self.include)):
                raise QbenchError(f'unknown task "{name}". {broken}')
            hint = did_you_mean(name, [CLOZE, *self._rows])
            raise QbenchError(f'unknown task "{name}".{hint} `lm-eval ls tasks` lists them all.')
        return TaskEntry(*row)

    def closure(self, entry: TaskEntry) -> list[TaskEntry]:
        """The entry, and all that it names as members at any depth."""
        found, waiting = {entry.name: entry}, list(entry.members)
        while waiting:
            name = waiting.pop()
            if name not in found and name in self._rows:
                found[name] = TaskEntry(*self._rows[name])
                waiting += found[name].members
        return list(found.values())

    @functools.cached_property
    def _own(self) -> dict[str, list[Any]]:
        return {} if self.include is None else self._scan(self.include, self._included)

    @functools.cached_property
    def _rows(self) -> dict[str, list[Any]]:
        return self._scan(self._stock, None) | self._own

    def _scan(self, folder: Path, content: str | None) -> dict[str, list[Any]]:
        key = digest("task index", self._version, str(folder), content, hash_file(Path(__file__)))
        rows: dict[str, list[Any]] = self._cache.remember(key, lambda: _read_index(folder))
        return rows


def _stock_folder() -> Path:
    spec = importlib.util.find_spec("lm_eval")
    if spec is None or spec.origin is None:
        raise QbenchError("tasks: lm-eval is not installed. Run `pip install lm-eval`, or remove [tasks].")
    return Path(spec.origin).parent / "tasks"


def is_stock(file: Path) -> bool:
    return file.is_relative_to(_stock_folder().resolve())


def _read_index(folder: Path) -> dict[str, list[Any]]:
    from lm_eval.tasks import TaskManager

    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    rows = {}
    for name, entry in TaskManager(include_path=folder, include_defaults=False).task_index.items():
        kind, config = entry.kind.name, entry.cfg or {}
        members = sorted(entry.tags) if kind == "TAG" else _members(config) if kind == "GROUP" else []
        rows[name] = [name, kind, entry.yaml_path and str(entry.yaml_path), _declared_metrics(kind, config), members]
    return rows


def _members(group: dict[str, Any]) -> list[str]:
    names = []
    for member in group.get("task") or []:
        if isinstance(member, str):
            names.append(member)
        elif isinstance(member, dict) and "group" in member:
            names += [member["group"], *_members(member)]
        elif isinstance(member, dict) and isinstance(member.get("task"), str):
            names.append(member["task"])
    return names


def _declared_metrics(kind: str, config: dict[str, Any]) -> list[str] | None:
    if kind == "TAG":
        return []
    try:
        metrics = [entry["metric"] for entry in config["aggregate_metric_list" if kind == "GROUP" else "metric_list"]]
        filters = [entry["name"] for entry in config.get("filter_list") or [{"name": "none"}]]
    except (KeyError, TypeError):
        return None
    # A metric given as a function is named only when the function is imported.
    if not all(isinstance(metric, str) and "." not in metric for metric in metrics):
        return None
    return [metric_name(metric, name) for metric in metrics for name in filters]


def metric_name(metric: str, filter_name: str) -> str:
    return metric if filter_name == "none" else f"{metric},{filter_name}"

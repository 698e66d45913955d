"""Reads a suite, and checks all that can be checked without a download."""

import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from qbench.data.models import ModelRef, model_ref
from qbench.data.task_files import definition_files
from qbench.data.task_index import TaskEntry, TaskIndex, is_stock
from qbench.data.text import read_source
from qbench.gates.check import check_gate
from qbench.store.cache import Cache
from qbench.store.files import read_text, user_path
from qbench.store.results import BASELINE
from qbench.suite import schema
from qbench.suite.messages import explain
from qbench_quantizers.errors import QbenchError, did_you_mean
from qbench_quantizers.scheme import Scheme, parse_scheme, scheme_names

_MAX_BYTES = 4 << 20
_SYNTAX_HINTS = {
    r"[\u201c\u201d\u2018\u2019]": "The line has curly quotes; TOML needs straight ones.",
    r"[\u00a0\u200b\u202f\u3000]": "The line has a no-break or invisible space. Type it again.",
    r"^```": "Remove the Markdown fence.",
    r"\\": "Put text that holds a backslash in 'single quotes'.",
}


@dataclass(frozen=True)
class CellSpec:
    model: ModelRef
    scheme_name: str
    scheme: Scheme | None  # None is the float baseline

    @property
    def id(self) -> str:
        return f"{self.model.name}::{self.scheme_name}"


@dataclass(frozen=True)
class Suite:
    path: Path
    document: schema.Document
    cells: tuple[CellSpec, ...]  # each model's baseline comes before its other cells
    text: str | None  # the fidelity text, unless it comes from a data set
    task_index: TaskIndex | None
    tasks: tuple[TaskEntry, ...]
    notices: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def folder(self) -> Path:
        return self.path.absolute().parent

    def resolved(self) -> dict[str, Any]:
        """The suite with its defaults filled in, as results.json stores it."""
        stored = self.document.model_dump(mode="json", exclude_none=True)
        models = dict.fromkeys(cell.model for cell in self.cells)
        for entry, model in zip(stored["models"], models, strict=True):
            entry["name"] = model.name
        stored["schemes"] = list(dict.fromkeys(cell.scheme_name for cell in self.cells if cell.scheme is not None))
        stored["schemes"] = stored["schemes"] or [BASELINE]
        if self.tasks:
            stored["tasks"]["names"] = [task.name for task in self.tasks]
        return stored


@contextmanager
def at(*place: str | Path) -> Iterator[None]:
    """Puts the file and the key in front of any error raised inside."""
    try:
        yield
    except QbenchError as error:
        raise QbenchError(": ".join(map(str, (*place, error)))) from None


def shipped_suites() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel carries the suites inside the package; a checkout keeps them beside it.
    folder = package / "suites" if (package / "suites").is_dir() else package.parent / "suites"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def find_suite(name: str | os.PathLike[str]) -> Path:
    path, shipped = user_path(name), shipped_suites()
    if path.is_file():
        return path
    if str(name).lower() in shipped:
        return shipped[str(name).lower()]
    nearby = [str(found) for found in path.parent.glob("*.toml")]
    raise QbenchError(
        f"{name}: no such suite file.{did_you_mean(str(name), [*nearby, *shipped])} "
        f"Give a path, or a shipped suite's name: {', '.join(shipped)}."
    )


def load_suite(name: str | os.PathLike[str], cache: Cache, *, trust_remote_code: bool = False) -> Suite:
    path = find_suite(name)
    document = _parse(path)
    folder = path.absolute().parent
    with at(path):
        models = _models(document, folder)
        schemes, notices = _schemes(document)
        text = None
        if document.fidelity is not None and isinstance(document.fidelity.text, str):
            with at("fidelity.text"):
                text = read_source(document.fidelity.text, folder)
        index, tasks = find_tasks(document.tasks, folder, cache, trust_remote_code)
        members = [member for task in tasks for member in (index.closure(task) if index else ())]
        for position, gate in enumerate(document.gates):
            with at(f"gates[{position}]"):
                document.gates[position] = check_gate(
                    gate, document, [model.name for model in models], list(schemes), members
                )
    cells = tuple(CellSpec(model, label, scheme) for model in models for label, scheme in schemes.items())
    return Suite(path, document, cells, text, index, tasks, tuple(f"{path}: {notice}" for notice in notices))


def _parse(path: Path) -> schema.Document:
    if path.stat().st_size > _MAX_BYTES:
        raise QbenchError(f"{path}: the file is over {_MAX_BYTES >> 20} MiB, so it is not a suite.")
    text = read_text(path)
    try:
        return schema.Document.model_validate(tomllib.loads(text))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise QbenchError(f"{path}: not valid TOML: {error}.{_syntax_hint(text, str(error))}") from None
    except ValidationError as error:
        raise QbenchError(f"{path}: {explain(error)}") from None


def _syntax_hint(text: str, message: str) -> str:
    """What pasting from a page or a word processor leaves behind is hard to see."""
    found = re.search(r"at line (\d+)", message)
    line = text.split("\n")[int(found[1]) - 1] if found else ""
    return next((f" {hint}" for pattern, hint in _SYNTAX_HINTS.items() if re.search(pattern, line)), "")


def _check_label(label: str) -> None:
    if "::" in label or not label.strip():
        raise QbenchError(f'"{label}" cannot be a name: a cell\'s id is model::scheme. Choose another.')


def _models(document: schema.Document, folder: Path) -> list[ModelRef]:
    models: dict[str, ModelRef] = {}
    for position, entry in enumerate(document.models):
        with at(f"models[{position}]"):
            model = model_ref(entry.path, folder, name=entry.name, revision=entry.revision, dtype=entry.dtype)
            _check_label(model.name)
            if model.name in models:
                raise QbenchError(
                    f'two models are named "{model.name}". Give one a name: {{ path = "...", name = "..." }}.'
                )
            models[model.name] = model
    return list(models.values())


def _schemes(document: schema.Document) -> tuple[dict[str, Scheme | None], list[str]]:
    declared: dict[str, Scheme] = {}
    for label, table in document.scheme.items():
        with at(f"scheme.{label}"):
            _check_label(label)
            if label.lower() in (BASELINE, *declared):
                raise QbenchError(f'the name "{label}" is taken. Choose another.')
            declared[label.lower()] = parse_scheme(table, label)
    schemes: dict[str, Scheme | None] = {BASELINE: None}
    for position, label in enumerate(document.schemes):
        if label.lower() == BASELINE:
            continue
        with at(f"schemes[{position}]"):
            scheme = declared.get(label.lower()) or _builtin_scheme(label, declared)
            if scheme.name in schemes:
                raise QbenchError(f'"{label}" is listed twice. Remove one.')
            schemes[scheme.name] = scheme
    notices = []
    for lowered, scheme in declared.items():
        if scheme.name not in schemes:
            notices.append(f"scheme.{scheme.name} is not listed in `schemes`, so it does not run.")
        elif lowered in scheme_names():
            notices.append(f"scheme.{scheme.name} replaces the built-in scheme of that name.")
    return schemes, notices


def _builtin_scheme(label: str, declared: dict[str, Scheme]) -> Scheme:
    try:
        return parse_scheme(label, label.strip().lower())
    except QbenchError:
        if hint := did_you_mean(label, [scheme.name for scheme in declared.values()]):
            hint = did_you_mean(label, [*scheme_names(), *(scheme.name for scheme in declared.values())])
            raise QbenchError(f'unknown scheme "{label}".{hint} `qbench formats` lists the built-in ones.') from None
        raise


def find_tasks(
    section: schema.Tasks | None, folder: Path, cache: Cache, trust_remote_code: bool
) -> tuple[TaskIndex | None, tuple[TaskEntry, ...]]:
    if section is None:
        return None, ()
    include = None
    if section.include_path is not None:
        with at("tasks.include_path"):
            include = (folder / user_path(section.include_path)).resolve()
            if not include.is_dir():
                raise QbenchError(f"no such folder: {include}. Paths are relative to the suite file.")
            if not trust_remote_code:
                _require_inside([include], folder)
                _require_inside([file for file in definition_files(include) if not is_stock(file)], folder)
    index = TaskIndex(cache, include)
    tasks: dict[str, TaskEntry] = {}
    for position, label in enumerate(section.names):
        with at(f"tasks.names[{position}]"):
            task = index.find(label)
            if task.name in tasks:
                raise QbenchError(f'"{label}" is listed twice. Remove one.')
            tasks[task.name] = task
    return index, tuple(tasks.values())


def _require_inside(paths: list[Path], folder: Path) -> None:
    for path in paths:
        if not path.resolve().is_relative_to(folder.resolve()):
            raise QbenchError(
                f"{path} is outside the suite's folder, and task files can run code. "
                "Pass --trust-remote-code if you trust it."
            )

"""Reads a suite, and checks all that can be checked without a download."""

import json
import os
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from qbench.artifacts.models import ModelRef, inline_ref, model_ref
from qbench.data.conversations import Corpus
from qbench.data.held_out import calibration_reach
from qbench.data.task_index import TaskEntry, TaskIndex, definition_files, is_stock
from qbench.data.text import read_source
from qbench.measurements.registry import plug_in
from qbench.protocols.inputs import TaskRequest
from qbench.protocols.jobs import CellSpec
from qbench.stats.parts import POSITION_RANGES, part_metric
from qbench.stats.plug_ins import metric_names
from qbench.store import suite_schema as schema
from qbench.store.cache import Cache
from qbench.store.files import read_text
from qbench.store.results import BASELINE, RANDOM
from qbench.store.suite_schema import explain
from qbench.suite.file_sets import FileSets, expand_files
from qbench.suite.gates import check_gate
from qbench.suite.schemes import check_label, read_schemes
from qbench.suite.workloads import cell_of, read_model, sections_for
from qbench_quantizers.common.errors import QbenchError, at, did_you_mean
from qbench_quantizers.common.files import user_path

_MAX_BYTES = 4 << 20
# tomllib takes memory by the square of a dotted key's length.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.){0,999}+"|'[^'\n]{0,999}+')[ \t]*+){32}""")
_SECTION_USERS = {
    "fidelity": "causal language models",
    **dict.fromkeys(("tasks", "calibration"), "models that generate text"),
}
_SYNTAX_HINTS = {
    r"[\u201c\u201d\u2018\u2019]": "The line has curly quotes; TOML needs straight ones.",
    r"[\u00a0\u200b\u202f\u3000]": "The line has a no-break or invisible space. Type it again.",
    r"^```": "Remove the Markdown fence.",
    r"\\": "Put text that holds a backslash in 'single quotes'.",
}


@dataclass(frozen=True)
class Suite:
    path: Path
    place: tuple[str, ...]  # what its errors start with
    document: schema.Document
    cells: tuple[CellSpec, ...]  # each model's baseline comes before its other cells
    text: Corpus | None  # the fidelity text, unless it comes from a data set
    calibration_text: Corpus | None  # likewise, where a scheme calibrates
    task_index: TaskIndex | None
    tasks: tuple[TaskEntry, ...]
    notices: tuple[str, ...]
    trust_remote_code: bool
    files: FileSets = field(default_factory=FileSets)  # of the schemes that list several

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def folder(self) -> Path:
        return self.path.absolute().parent

    def task_requests(self) -> list[TaskRequest]:
        return task_requests(self.document.tasks, self.task_index, self.tasks, self.trust_remote_code)

    def resolved(self) -> dict[str, Any]:
        """The suite with its defaults filled in, as results.json stores it."""
        stored = self.document.model_dump(mode="json", exclude_none=True)
        models = dict.fromkeys(cell.model for cell in self.cells)
        for entry, model in zip(stored["models"], models, strict=True):
            entry["name"] = model.name
        stored["schemes"] = list(dict.fromkeys(cell.scheme_name for cell in self.cells if cell.scheme is not None))
        stored["schemes"] = stored["schemes"] or [BASELINE]
        if self.document.fidelity and not (isinstance(self.text, str) or self.document.fidelity.given_context):
            del stored["fidelity"]["context"]  # written out, it would cut conversations
        if self.tasks:
            stored["tasks"]["names"] = [task.name for task in self.tasks]
        return stored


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


def load_suite(
    name: str | os.PathLike[str], cache: Cache, *, trust_remote_code: bool = False, precision: str | None = None
) -> Suite:
    """A `precision` takes the place of the suite's own."""
    document = _parse(path := find_suite(name))
    if precision is not None:
        if document.fidelity is None:
            raise QbenchError(f"--precision: it is for KL on a text, and {path} has no [fidelity] section. Add one.")
        try:
            section = schema.Fidelity.model_validate(
                document.fidelity.model_dump(exclude_unset=True) | {"precision": precision}
            )
        except ValidationError as error:
            raise QbenchError(f"--{schema.explain(error)}") from None
        document = document.model_copy(update={"fidelity": section})
    return read_suite(path, document, cache, trust_remote_code)


def read_suite(path: Path, document: schema.Document, cache: Cache, trust_remote_code: bool = False) -> Suite:
    """Lists and checks the cells of a suite whose file has been parsed."""
    folder = path.absolute().parent
    with at(path):
        models = _models(document, folder, trust_remote_code)
        document, files = expand_files(document, models, folder, cache)
        schemes, notices = read_schemes(document, [model.name for model in models], folder, files.scored)
        cells = []
        for position, model in enumerate(models):
            with at(f"models[{position}]"):
                cells.append(baseline := cell_of(model, BASELINE, None))
            for label, scheme in schemes[model.name].items():
                with at(f"scheme.{label}"):
                    if model.is_gguf and scheme.runtime is None and "runtime" in document.scheme.get(label, ()):
                        raise QbenchError(
                            f'runtime: "{model.name}" is a GGUF file, which runs in llama.cpp. Remove it.'
                        )
                    cells.append(cell_of(model, label, scheme, baseline))
        notices += _idle_sections(document, models)
        return replace(
            complete_suite(path, (str(path),), document, cells, notices, cache, trust_remote_code), files=files
        )


def complete_suite(
    path: Path,
    place: tuple[str, ...],
    document: schema.Document,
    cells: list[CellSpec],
    notices: list[str],
    cache: Cache,
    trust_remote_code: bool,
) -> Suite:
    """Reads the texts and finds the tasks of a suite whose cells are known, and checks its gates."""
    folder, text, calibration_text = path.absolute().parent, None, None
    if any(cell.calibrated and cell.model.generates for cell in cells):
        calibration = document.calibration or schema.Calibration()
        document = document.model_copy(update={"calibration": calibration})
        if isinstance(calibration.text, str):
            with at("calibration.text"):
                tokens = calibration_reach(calibration, document.fidelity)
                calibration_text = read_source(calibration.text, folder, tokens=tokens, calibration=True)
    elif document.calibration is not None and any(cell.model.generates for cell in cells):
        notices.append("[calibration] is not used: no listed scheme has a method or static ranges that need data.")
    if document.fidelity is not None and isinstance(document.fidelity.text, str):
        with at("fidelity.text"):
            text = read_source(document.fidelity.text, folder, tokens=document.fidelity.tokens)
    index, tasks = find_tasks(document.tasks, folder, cache, trust_remote_code)
    members = [member for task in tasks for member in (index.closure(task) if index else ())]
    taken = [*(task.name for task in members), *(cell.model.data.task for cell in cells if cell.model.data)]
    more = _plug_in_metrics(document.measurements or [], taken)
    if document.fidelity is not None:
        categories = [one.category for one in text if one.category] if isinstance(text, list) else []
        more += map(part_metric, dict.fromkeys([*categories, *POSITION_RANGES]))
        # A data set's categories are not known yet. A gate on one that it lacks fails.
        more += [gate.metric for gate in document.gates if text is None and gate.metric.startswith("kl[")]
    for position, gate in enumerate(document.gates):
        with at(f"gates[{position}]"):
            document.gates[position] = check_gate(gate, document, cells, members, more)
    placed = tuple(f"{path}: {notice}" for notice in notices)
    return Suite(path, place, document, tuple(cells), text, calibration_text, index, tasks, placed, trust_remote_code)


def _plug_in_metrics(names: list[str], tasks: list[str]) -> list[str]:
    """The metrics of the suite's `measurements`."""
    found = []
    for position, name in enumerate(names):
        with at(f"measurements[{position}]"):
            if name in (*names[:position], *tasks) or "@" in name:
                raise QbenchError(f'"{name}" is listed twice, names a task too, or holds "@". Remove it.')
            found += metric_names(name, plug_in(name).metrics)
    return found


def _parse(path: Path) -> schema.Document:
    if path.stat().st_size > _MAX_BYTES:
        raise QbenchError(f"{path}: the file is over {_MAX_BYTES >> 20} MiB, so it is not a suite.")
    text = read_text(path)
    if deep := _DEEP_KEY.search(text):
        line = text.count("\n", 0, deep.start()) + 1
        raise QbenchError(f"{path}: line {line} has a key of over 32 parts, so this is not a suite.")
    try:
        return schema.Document.model_validate(tomllib.loads(text))
    except ValidationError as error:
        raise QbenchError(f"{path}: {explain(error)}") from None
    except (ValueError, RecursionError) as error:  # tomllib's own, or Python's for a number of thousands of digits
        raise QbenchError(f"{path}: not valid TOML: {error}.{_syntax_hint(text, str(error))}") from None


def _syntax_hint(text: str, message: str) -> str:
    """A hint about the failing line, since what pasting from a page or a word processor leaves is hard to see."""
    found = re.search(r"at line (\d+)", message)
    line = text.split("\n")[int(found[1]) - 1] if found else ""
    return next((f" {hint}" for pattern, hint in _SYNTAX_HINTS.items() if re.search(pattern, line)), "")


def _models(document: schema.Document, folder: Path, trust_remote_code: bool) -> list[ModelRef]:
    models: dict[str, ModelRef] = {}
    for position, entry in enumerate(document.models):
        with at(f"models[{position}]"):
            if (other := read_model(entry, folder, trust_remote_code)) is not None:
                model = other
            elif entry.path is None:
                model = inline_ref(entry.config or {}, name=entry.name, dtype=entry.dtype)
            else:
                model = model_ref(entry.path, folder, name=entry.name, revision=entry.revision, dtype=entry.dtype)
                device_map = entry.device_map and json.dumps(entry.device_map)
                model = replace(model, random=entry.weights == RANDOM, device_map=device_map)
            check_label(model.name)
            if model.name in models:
                raise QbenchError(
                    f'two models are named "{model.name}". Give one a name: {{ path = "...", name = "..." }}.'
                )
            models[model.name] = model
    return list(models.values())


def _idle_sections(document: schema.Document, models: list[ModelRef]) -> list[str]:
    own = [sections_for(document, model) for model in models]
    return [
        f"[{name}] is not used: it is for {kind}, and the suite has none. Other models take their items from `data`."
        for name, kind in _SECTION_USERS.items()
        if getattr(document, name) is not None and all(getattr(one, name) is None for one in own)
    ]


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
            if not trust_remote_code:
                index.check_safe(task, folder)
            tasks[task.name] = task
    with at("tasks.names"):
        index.check_distinct(list(tasks.values()))
    return index, tuple(tasks.values())


def task_requests(
    section: schema.Tasks | None, index: TaskIndex | None, tasks: Sequence[TaskEntry], trust_remote_code: bool
) -> list[TaskRequest]:
    """What a worker needs to run each of the tasks that `find_tasks` gave."""
    if section is None or index is None:
        return []
    # By name, so that a key which `[tasks]` gains cannot be accepted and then ignored.
    options = section.model_dump(exclude={"names", "include_path", *schema.Templated.model_fields})
    options["template_arguments"] = section.template_arguments
    return [TaskRequest(index.closure(task), trust_remote_code=trust_remote_code, **options) for task in tasks]


def _require_inside(paths: list[Path], folder: Path) -> None:
    for path in paths:
        if not path.resolve().is_relative_to(folder.resolve()):
            raise QbenchError(
                f"{path} is outside the suite's folder, and task files can run code. "
                "Pass --trust-remote-code if you trust it."
            )

"""lm-eval's tasks: their names, and the files and code that they are made of, found without importing any of it.

Reading its thousands of files takes seconds, so the index is cached.
"""

import ast
import functools
import importlib.metadata
import importlib.util
import logging
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qbench.compat.lm_eval import read_task_file
from qbench.data.sources import files_under
from qbench.store.cache import Cache, digest, hash_file
from qbench_quantizers.common.errors import QbenchError, did_you_mean

CLOZE = "builtin_cloze"
_LABELS = ("task", "group", "task_alias", "group_alias", "tag", "metadata", "aggregate_metric_list")  # change no score
# A shared YAML fragment often has no extension. The data that a task loads is identified apart.
_DEFINITIONS = ("", ".yaml", ".yml", ".py")


@dataclass(frozen=True)
class TaskEntry:
    name: str
    kind: str  # the name of lm-eval's Kind: TASK, PY_TASK, GROUP or TAG
    file: str | None = None
    metrics: list[str] | None = None  # None where the file does not declare them
    members: list[str] = field(default_factory=list)
    settings: list[dict[str, str]] = field(default_factory=list)  # the keys that a group sets, for each member
    hazard: str | None = None  # what its file says that it runs, which needs the user's consent
    twin: str | None = None  # another file that defines the same name, which lm-eval would pass over
    lacks_choices: bool = False  # its file says that it is not multiple choice


class TaskIndex:
    def __init__(self, cache: Cache, include: Path | None) -> None:
        self._cache, self.include, self._stock = cache, include, _stock_folder()
        self._definitions = definition_files(include) if include else []
        self._version = importlib.metadata.version("lm_eval")
        self._included = cache.files_digest(include, self._definitions) if include else None

    @property
    def fingerprint(self) -> str:
        """Covers every task's definition."""
        return digest(self._version, self._included)

    def definition(self, name: str) -> str:
        """Returns a digest of what decides how a task is scored. Adding another task to the folder leaves it alone."""
        files = [Path(entry.file) for entry in self.closure(self.find(name)) if entry.file]
        if self.include is None or not any(file.is_relative_to(self.include) for file in files):
            return self._version
        others = {Path(row[2]) for row in self._own.values() if row[2]} - set(files)
        text = "".join(file.read_text(errors="replace") for file in self._definitions)
        # Another task's file counts only if some file names it, as an `include` does.
        shared = [file for file in self._definitions if file not in others or file.name in text]
        return digest(self._version, self._cache.files_digest(self.include, {*shared, *side_files(self.include)}))

    def code(self, name: str) -> tuple[list[Path], list[str]]:
        """For a user's own task, the folder's Python files, and the modules that its `!function`s name."""
        files = {Path(entry.file) for entry in self.closure(self.find(name)) if entry.file} & {*self._definitions}
        modules = [module for file in files for _, module, _ in named_functions(file)]
        return [file for file in self._definitions if modules and file.suffix == ".py"], modules

    def side_files_fingerprint(self) -> str | None:
        """Returns a digest of the whole included folder if it has Python code, which may read any file there."""
        files = files_under(self.include) if self.include else []
        if self.include is None or not any(file.suffix == ".py" for file in files):
            return None
        return self._cache.files_digest(self.include, files)

    def find(self, name: str) -> TaskEntry:
        if name.lower() == CLOZE:
            return TaskEntry(CLOZE, "TASK", metrics=["acc", "perplexity"], lacks_choices=True)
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

    def check_distinct(self, entries: Sequence[TaskEntry]) -> None:
        """Refuses two different tasks under one name, since results hold one score for each name."""
        for entry in (member for one in entries for member in self.closure(one)):
            if entry.twin is not None:
                raise QbenchError(f'"{entry.name}" is defined by both {entry.file} and {entry.twin}. Rename one.')
        seen: dict[str, tuple[dict[str, str], str]] = {}
        for entry in entries:
            for name, settings in self._leaves(entry, {}, ()):
                where = "where it is listed" if name == entry.name else f'in "{entry.name}"'
                earlier, source = seen.setdefault(name, (settings, where))
                if key := min((key for key in earlier | settings if earlier.get(key) != settings.get(key)), default=""):
                    one, other = (
                        f"{key} = {textwrap.shorten(own[key], 60)}" if key in own else f"its own {key}"
                        for own in (earlier, settings)
                    )
                    raise QbenchError(
                        f'the task "{name}" would run twice under one name: with {one} {source}, and with '
                        f"{other} {where}. Remove one, or give a copy of the task another name."
                    )

    def _leaves(
        self, entry: TaskEntry, given: dict[str, str], parents: tuple[str, ...]
    ) -> Iterator[tuple[str, dict[str, str]]]:
        """Each task that the entry runs, with the keys that the groups above it set."""
        if entry.kind not in ("GROUP", "TAG"):
            yield entry.name, given
        elif entry.name in parents:
            raise QbenchError(f'the group "{entry.name}" is among its own members. Remove it from them.')
        for name, own in zip(entry.members, entry.settings, strict=True):
            if name in self._rows:
                yield from self._leaves(TaskEntry(*self._rows[name]), given | own, (*parents, entry.name))
            else:  # it is defined in place
                yield f"{entry.name}::{name}", given | own

    def check_safe(self, entry: TaskEntry, trusted: Path) -> None:
        """Refuses a task that would run code from outside the `trusted` folder and lm-eval, before any is imported."""
        for member in self.closure(entry):
            if hazard := member.hazard or self._function_hazard(member, trusted):
                raise QbenchError(f"{member.name} {hazard}. Pass --trust-remote-code to allow that.")

    def _function_hazard(self, entry: TaskEntry, trusted: Path) -> str | None:
        if entry.file is None:
            return None
        file = Path(entry.file)

        def find() -> list[str]:
            # A module that is not beside the file is imported, and the working folder may be on the path.
            roots = [self._stock.parents[1], *([] if is_stock(file.resolve()) else [Path.cwd()])]
            for module, name in functions_of(file, roots):
                if not (is_stock(module) or module.is_relative_to(trusted.resolve())):
                    return [f"imports {module}, which is outside the suite's folder"]
                if loads_hub_metric(module, name):
                    return [f"downloads a metric's code from the hub and runs it, in {module.name}"]
            return []

        key = digest("task code", self._version, entry.file, hash_file(Path(__file__)))
        return next(iter(self._cache.remember(key, find) if is_stock(file.resolve()) else find()), None)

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
    index, rows = TaskManager(include_path=folder, include_defaults=False).task_index, {}
    twins = {} if is_stock(folder.resolve()) else _twins(folder, index)
    for name, entry in index.items():
        kind, config = entry.kind.name, entry.cfg or {}
        members = list(_members(config, {})) if kind == "GROUP" else []
        members += [(member, {}) for member in sorted(entry.tags)] if kind == "TAG" else []
        rows[name] = [name, kind, entry.yaml_path and str(entry.yaml_path), _declared_metrics(kind, config)]
        rows[name] += [[one for one, _ in members], [keys for _, keys in members], _hazard(config), twins.get(name)]
        rows[name].append(kind == "TASK" and config.get("output_type", "multiple_choice") != "multiple_choice")
    return rows


def _twins(folder: Path, index: dict[str, Any]) -> dict[str, str]:
    """For each name that several files define differently, one of those that the index left out."""
    twins, indexed = {}, {entry.yaml_path for entry in index.values()}
    for file in (file for file in files_under(folder) if file.suffix == ".yaml" and file not in indexed):
        with suppress(Exception):  # lm-eval passes over a file that fails in any way
            config = read_task_file(file)
            if config != index[name := config.get("group") or config["task"]].cfg:
                twins[name] = str(file)
    return twins


def _members(group: dict[str, Any], inherited: dict[str, str]) -> Iterator[tuple[str, dict[str, str]]]:
    """Each member's name, and the keys that the group sets for it. A group that is defined in place is flattened."""
    shared = inherited | _settings(group)
    for member in group["task"] if isinstance(group.get("task"), list) else ():
        if isinstance(member, str):
            yield member, shared
        elif isinstance(member, dict) and "group" in member:
            yield member["group"], shared | _settings(member)
            yield from _members(member, shared)
        elif isinstance(member, dict) and isinstance(member.get("task"), str):
            yield member["task"], shared | _settings(member)


def _settings(config: dict[str, Any]) -> dict[str, str]:
    return {str(key): repr(value) for key, value in config.items() if key not in _LABELS}


def _hazard(config: dict[str, Any]) -> str | None:
    import lm_eval.api.metrics  # noqa: F401 - it fills the registry
    from lm_eval.api.registry import metric_registry

    if config.get("unsafe_code", False) is not False:
        return "runs the code that the model writes"
    listed = config.get("metric_list") if config.get("process_results") is None else None
    for entry in listed if isinstance(listed, list) else ():
        name = entry.get("metric") if isinstance(entry, dict) else None
        # lm-eval looks on the hub for a metric that it lacks. A `!function` is here an absolute path.
        is_named = isinstance(name, str) and not Path(name).is_absolute()
        if is_named and (entry.get("hf_evaluate") is True or name not in metric_registry):
            return f'downloads the code of the metric "{name}" from the hub and runs it'
    members = config["task"] if isinstance(config.get("task"), list) else ()
    return next(filter(None, (_hazard(member) for member in members if isinstance(member, dict))), None)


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


def definition_files(folder: Path) -> list[Path]:
    """The folder's task files and code, and what they `include` from elsewhere with the code beside that."""
    own = [file for file in files_under(folder) if file.suffix in _DEFINITIONS]
    others = included_files(*own)[len(own) :]
    return list(dict.fromkeys([*own, *(file for one in others for file in (one, *one.parent.glob("*.py")))]))


def included_files(*files: Path) -> list[Path]:
    """Returns the files, and then all that they `include` at any depth."""
    found, waiting = dict.fromkeys(files), list(files)
    while waiting:
        new = [included for included in _includes(waiting.pop()) if included not in found]
        found |= dict.fromkeys(new)
        waiting += new
    return list(found)


def side_files(folder: Path) -> list[Path]:
    """Other files that the tasks' code names, alone or by a folder above them, and so may read while scoring."""
    files = files_under(folder)
    code = "".join(file.read_text(errors="replace") for file in files if file.suffix == ".py")

    def named(part: str) -> bool:
        return any(f"{before}{part}{after}" in code for before in "\"'/" for after in "\"'/")

    return [file for file in files if any(map(named, file.relative_to(folder).parts))]


def syntax_error(folder: Path) -> str | None:
    """Describes the first task file that is not valid YAML. lm-eval would skip it, and leave its task unknown."""
    import yaml

    for file in definition_files(folder):
        if file.suffix == ".yaml":
            try:
                yaml.compose(file.read_bytes(), yaml.SafeLoader)
            except yaml.YAMLError as error:
                return f"{file} is not valid YAML: {' '.join(str(error).split())}"
    return None


def _includes(file: Path) -> list[Path]:
    if file.suffix == ".py" or file.stat().st_size > 1 << 20 or b"include" not in (source := file.read_bytes()):
        return []
    import yaml

    try:
        root = yaml.compose(source, yaml.SafeLoader)  # the tree alone, so `!function` imports nothing
    except yaml.YAMLError:
        return []
    names = []
    for key, value in root.value if isinstance(root, yaml.MappingNode) else ():
        if key.value == "include":
            names += [node.value for node in (value.value if isinstance(value, yaml.SequenceNode) else [value])]
    return [path for name in names if isinstance(name, str) and (path := (file.parent / name).resolve()).is_file()]


def functions_of(file: Path, roots: list[Path]) -> Iterator[tuple[Path, str]]:
    """The module and name of each `!function` in a task file and those that it includes.

    A module is looked for beside the file that names it, as lm-eval does, and then in `roots`.
    """
    for folder, module, name in named_functions(file):
        stems = (root / module.replace(".", "/") for root in (folder, *roots))
        paths = (path for stem in stems for path in (Path(f"{stem}.py"), stem / "__init__.py"))
        if found := next((path for path in paths if path.is_file()), None):
            yield found.resolve(), name


def named_functions(file: Path) -> Iterator[tuple[Path, str, str]]:
    """For each `!function`, the folder of the file that it stands in, its dotted module, and its name."""
    import yaml

    for one in included_files(file):
        for spec in _tagged(yaml.compose(one.read_bytes(), yaml.SafeLoader), set()):
            module, _, name = spec.rpartition(".")
            yield one.parent, module, name


def _tagged(node: Any, seen: set[int]) -> Iterator[str]:
    if node is None or id(node) in seen:  # an alias may point at its own parent
        return
    seen.add(id(node))
    if isinstance(node.value, list):
        for child in node.value:
            for part in child if isinstance(child, tuple) else [child]:
                yield from _tagged(part, seen)
    elif node.tag == "!function":
        yield node.value


def loads_hub_metric(module: Path, name: str) -> bool:
    """Whether importing the module or calling this member reaches `evaluate.load`, which downloads code and runs it."""
    try:
        tree = ast.parse(module.read_bytes())
    except (SyntaxError, ValueError):  # it cannot be imported either
        return False
    loaders = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            loaders |= {f"{one.asname or one.name}.load" for one in node.names if one.name == "evaluate"}
        elif isinstance(node, ast.ImportFrom) and node.module == "evaluate":
            loaders |= {one.asname or one.name for one in node.names if one.name == "load"}
    members = {one.name: one for one in tree.body if isinstance(one, ast.FunctionDef | ast.ClassDef)}
    waiting = [one for one in tree.body if not isinstance(one, ast.FunctionDef | ast.ClassDef)]
    waiting += [members.pop(name)] if name in members else []
    while waiting and loaders:
        for node in ast.walk(waiting.pop()):
            if isinstance(node, ast.Call) and ast.unparse(node.func) in loaders:
                return True
            if isinstance(node, ast.Name) and node.id in members:
                waiting.append(members.pop(node.id))
    return False

"""The files and the Python code that lm-eval's tasks are made of, found without importing any of it."""

import ast
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qbench.data.sources import files_under

# A shared YAML fragment often has no extension. The data that a task loads is identified apart.
_DEFINITIONS = ("", ".yaml", ".yml", ".py")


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

"""The Python code that lm-eval's task files name, found without importing any of it."""

import ast
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qbench.data.task_files import included_files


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

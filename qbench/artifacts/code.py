"""Digests of code that is not qbench's: plug-ins, model functions, tasks' code, and what checkpoints borrow."""

import ast
import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from qbench.artifacts.models import ModelSource
from qbench.data.hub import Hub, HubError, is_offline
from qbench.store.cache import Cache, digest

_OWN = {"qbench", "qbench_quantizers", "qbench_kernels", "__main__"}
_CODE = (".py", ".so")
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
_BORROWED_CLASS = re.compile(r'"([^"\s]+)--(\w+)\.\w+"')  # "org/repo--module.Class"


class Borrowed(NamedTuple):
    """Code that a checkpoint's `auto_map` takes from another repository, always at that one's latest commit."""

    repo: str
    commit: str | None  # for a folder, a digest. None: it is out of reach
    is_unconfirmed: bool = False


def borrowed_code(source: ModelSource, cache: Cache, hub: Hub) -> list[Borrowed]:
    names = [name for name in source.files if name.endswith("config.json") and "/" not in name]
    if not names:
        return []
    folder = replace(source, ref=replace(source.ref, weightless=True)).fetch(weights=False)
    configs = ((folder / name).read_text(encoding="utf-8", errors="replace") for name in names)
    modules = dict(found for text in configs if '"auto_map"' in text for found in _BORROWED_CLASS.findall(text))
    own = [_borrowed(repo, module, cache, hub) for repo, module in sorted(modules.items())]
    return own + (borrowed_code(source.base, cache, hub) if source.base else [])


def _borrowed(repo: str, module: str, cache: Cache, hub: Hub) -> Borrowed:
    if (folder := Path(repo)).is_dir():
        return Borrowed(repo, cache.files_digest(folder, folder.rglob("*.py")))
    try:
        return Borrowed(repo, hub.listing(repo, "model", None, patient=True).commit)
    except HubError:
        from huggingface_hub import try_to_load_from_cache

        copy = try_to_load_from_cache(repo, f"{module}.py")
        commit = Path(copy).parent.name if isinstance(copy, str) else None
        return Borrowed(repo, commit, commit is not None and not is_offline())


def code_digest(module: str, cache: Cache, *, with_data: bool = False) -> str:
    """A digest of the module's package and of all that it imports, found without running any of it.

    A released library counts by its version. Anything else may be edited under the same version, and counts by content.
    `with_data` adds the package's other files, such as tables and CUDA sources.
    """
    root = module.partition(".")[0]
    return _digest_of([root], root, cache, with_data)


def imports_digest(files: list[Path], modules: list[str], cache: Cache) -> str:
    """Likewise for the modules, and for all that the files import."""
    imported = [name for file in files for name in _imports(file, cache)]
    return _digest_of([module.partition(".")[0] for module in modules] + imported, None, cache, False)


def _digest_of(waiting: list[str], root: str | None, cache: Cache, with_data: bool) -> str:
    parts: dict[str, str | None] = {}
    while waiting:
        if (name := waiting.pop()) in parts or name in _OWN or (name != root and name in sys.stdlib_module_names):
            continue
        if not (places := _places(name)):
            parts[name] = None
        elif name != root and (version := _released_version(name, places[0])):
            parts[name] = version
        else:
            files = [file for place in places for file in _files(place, with_data and name == root)]
            parts[name] = cache.files_digest(places[0].parent, files)
            if name == root or not _is_installed(places[0]):
                waiting += [found for file in files if file.suffix == ".py" for found in _imports(file, cache)]
    return digest(parts)


def _places(name: str) -> list[Path]:
    """A top-level package's folders, or a module's file."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return []
    if spec is not None and spec.submodule_search_locations:
        return list(map(Path, spec.submodule_search_locations))
    return [Path(spec.origin)] if spec and spec.has_location and spec.origin else []


def _is_installed(place: Path) -> bool:
    return place.parent.name in _INSTALL_FOLDERS


def _released_version(name: str, place: Path) -> str | None:
    """None for a package that is not where its metadata is, as after `pip install -e`."""
    with suppress(importlib.metadata.PackageNotFoundError):
        found = importlib.metadata.distribution(name)
        if Path(str(found.locate_file(""))) == place.parent and found.read_text("RECORD") is not None:
            return found.version
    return None


def _files(place: Path, with_data: bool) -> Iterator[Path]:
    if place.is_file():
        yield place
    for file in place.rglob("*"):
        passing = any(part.startswith((".", "__pycache__")) for part in file.relative_to(place).parts)
        if not passing and (with_data or file.suffix in _CODE) and file.is_file():
            yield file


def _imports(file: Path, cache: Cache) -> list[str]:
    """The top-level names that the file imports, wherever in it."""

    def parse() -> list[str]:
        names = set()
        with suppress(SyntaxError, ValueError, RecursionError):  # importing it reports that
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Import):
                    names |= {alias.name for alias in node.names}
                elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                    names.add(node.module)
        return sorted({name.partition(".")[0] for name in names})

    return list(cache.remember(digest("imports", cache.file_digest(file)), parse))

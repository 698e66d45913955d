"""Digests of code that is not qbench's: plug-ins, and the functions that make models."""

import ast
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from qbench.store.cache import Cache, digest

_OWN = {"qbench", "qbench_quantizers", "qbench_kernels", "__main__"}
_CODE = (".py", ".so")
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}


def code_digest(module: str, cache: Cache, *, with_data: bool = False) -> str:
    """A digest of the module's package and of all that it imports, found without running any of it.

    A released library counts by its version. Anything else may be edited under the same version, and counts by content.
    `with_data` adds the package's other files, such as tables and CUDA sources.
    """
    root = module.partition(".")[0]
    parts: dict[str, str | None] = {}
    waiting = [root]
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

"""Keeps this machine's paths, which name users and projects, out of what may be published."""

import re
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path, PurePath
from typing import Any

from qbench.store.results import Cell, Results
from qbench_quantizers.common.files import user_path

_ROOT = r"(?:~[\w.-]*|\.\.|file://)?/"
# A folder's name may hold spaces, but not the punctuation that ends a clause.
_NAME = r"""(?:[^\s/"`:;]|(?<![.,']) (?![\s/~'(]|\.\.?/)){1,255}+"""
_FOLDERS = re.compile(rf"(?<![\w./~*)\]}}…<>-])(?!(?<=:)//){_ROOT}(?:{_NAME}/)++|(?<![\w./])(?:~[\w.-]*|\.\.)/")
_OUTSIDE = re.compile(r"/|~|(\./)?\.\./")
_PATH_KEYS = {"path", "file", "checkpoint", "text", "dataset", "include_path", "processor", "imatrix"}

Rewrite = Callable[[str], str]


def shorten_paths(text: str) -> str:
    """The text with each path that leaves the working folder cut to its last name: "/home/me/model" is "…/model"."""
    if "/" not in text:
        return text
    home = re.escape(str(user_path("~")).rstrip("/"))
    return _FOLDERS.sub("…/", re.sub(rf"(?<![\w.]){home}(?![\w-])", "~", text) if home else text)


def with_paths_from(folder: Path, cell: Cell) -> Cell:
    """The cell with the paths in its messages written as a suite in `folder` would write them."""
    spellings = sorted({str(folder), str(folder.resolve())} - {"/"}, key=len, reverse=True)
    inside = re.compile(rf"(?<![\w./])({'|'.join(map(re.escape, spellings))})(?=[/:)\"']|\.?(\s|$))")
    return _reworded(cell, lambda text: inside.sub(".", text)) if spellings else cell


def without_local_paths(results: Results) -> Results:
    """A copy for publishing. A file outside the suite's folder is named as if it were inside."""
    moved: dict[str, str] = {}

    def settings(node: Any, key: str = "") -> Any:
        """Rewrites only the keys that hold paths: a rule's pattern for ONNX nodes looks like one."""
        if isinstance(node, dict):
            return {name: settings(part, name) for name, part in node.items()}
        if isinstance(node, list):
            return [settings(part, key) for part in node]
        outside = key in _PATH_KEYS and isinstance(node, str) and _OUTSIDE.match(node)
        return moved.setdefault(node, f"./{PurePath(node).name}") if outside else node

    suite, protocols = settings(results.resolved_suite), [settings(cell.protocol) for cell in results.cells]

    @lru_cache(maxsize=1 << 12)
    def rewrite(text: str) -> str:
        for path in sorted(moved, key=len, reverse=True):
            text = text.replace(path, moved[path]) if path.count("/") > 1 else text
        return shorten_paths(text)

    cells = [_reworded(cell, rewrite) for cell in results.cells]
    for cell, protocol in zip(cells, protocols, strict=True):
        cell.protocol = protocol
    environment = {key: rewrite(part) if isinstance(part, str) else part for key, part in results.environment.items()}
    return results.model_copy(update={"cells": cells, "environment": environment, "resolved_suite": suite})


def _reworded(cell: Cell, rewrite: Rewrite) -> Cell:
    """A copy with every message rewritten."""
    metrics = {
        name: metric.model_copy(update={"reason": rewrite(metric.reason)})
        for name, metric in cell.metrics.items()
        if metric.reason
    }
    update = {
        "reason": cell.reason and rewrite(cell.reason),
        "failure": cell.failure and rewrite(cell.failure),
        "notices": list(map(rewrite, cell.notices)),
        "changes": cell.changes and list(map(rewrite, cell.changes)),
        "kernels": {name: rewrite(path) for name, path in cell.kernels.items()},
        "metrics": cell.metrics | metrics,
        "gates": [gate.model_copy(update={"message": rewrite(gate.message)}) for gate in cell.gates],
    }
    return cell.model_copy(update=update)

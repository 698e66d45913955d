"""Keeps an earlier run's output from passing for the result of one that has started.

A run sets its earlier files aside before anything can go wrong, and discards them once it has written its own.
"""

from collections.abc import Iterable
from pathlib import Path

from qbench_kernels.errors import QbenchError


def previous(path: Path) -> Path:
    """Where the file is kept while it is set aside."""
    return path.with_name(f"{path.name}.previous")


def set_aside(paths: Iterable[Path]) -> None:
    """Renames those that exist. That takes no room, so it works on a full disk."""
    for path in filter(Path.is_file, paths):
        try:
            path.replace(previous(path))
        except OSError as error:
            raise QbenchError(
                f"{path}: cannot move this earlier output away: {error.strerror}. Write to another folder."
            ) from None


def discard_previous(paths: Iterable[Path]) -> None:
    for path in paths:
        previous(path).unlink(missing_ok=True)

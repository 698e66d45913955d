"""The private modules of lm-eval that index and read task files. They are slow to import."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any


def index_entry(name: str, kind: str, file: Path | None, members: Iterable[str]) -> Any:
    """An entry for a `TaskManager`'s index, which spares it a scan of all its own tasks."""
    from lm_eval.tasks import _index

    return _index.Entry(name, _index.Kind[kind], file, tags=set(members))


def read_task_file(file: Path) -> Any:
    """Its settings, with includes resolved and none of its code imported."""
    from lm_eval.tasks import _yaml_loader

    return dict(_yaml_loader.load_yaml(file, resolve_func=False))

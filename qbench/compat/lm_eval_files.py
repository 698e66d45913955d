"""lm-eval's private reader of task files."""

from pathlib import Path
from typing import Any


def read_task_file(path: Path) -> dict[str, Any]:
    """Returns a task's settings as lm-eval's index holds them: with its includes merged, and no function imported."""
    from lm_eval.tasks._yaml_loader import load_yaml

    return dict(load_yaml(path, resolve_func=False))

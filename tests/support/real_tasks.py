"""lm-eval's own tasks on public data, for checks that are too slow for every run."""

import os
from pathlib import Path

import pytest

from qbench.data.sources import DataRoots
from qbench.data.task_index import TaskIndex
from qbench.measurements.harness import tasks
from qbench.protocols.inputs import DataAccess, TaskRequest
from qbench.store.cache import Cache
from qbench.workloads.datasets.loader import DataLoader


def data_folder() -> Path:
    folder = os.environ.get("QBENCH_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs public data: set QBENCH_TEST_DATA to a folder of data sets laid out as <org>/<name>/")
    return Path(folder).absolute()


def task_requests(name, limit, scratch, fewshot=None, chat_template=None):
    """What lm-eval asks of a model for the task's first `limit` items. `chat_template` renders a conversation."""
    cache = Cache(scratch / "cache")
    loader = DataLoader(DataAccess(DataRoots((data_folder(),)), scratch / "datasets", {}), cache)
    index = TaskIndex(cache, None)
    request = TaskRequest(index.closure(index.find(name)), limit, fewshot, trust_remote_code=False)
    task, chat = tasks._load(request, loader)["tasks"][name], chat_template is not None
    task.build_all_requests(
        limit=limit, apply_chat_template=chat, fewshot_as_multiturn=chat, chat_template=chat_template
    )
    return task.instances

"""Runs that a test can watch and disturb, and a suite that reads every kind of local file."""

import json
import time
from pathlib import Path

import psutil

from qbench.execute.engine import Options, Run
from qbench.execute.listener import Listener

LOCAL_TASKS = '[tasks]\nnames = ["arc_easy", "own"]\ninclude_path = "tasks"\n'

_OWN_TASK = """
include: shared.yaml
task: own
dataset_kwargs: {{data_files: {{test: "{file}"}}}}
doc_to_text: !function prompts.ask
"""
_SHARED = """
dataset_path: json
test_split: test
output_type: multiple_choice
doc_to_choice: choices
doc_to_target: answer
metric_list: [{metric: acc}]
"""
_PROMPTS = """
from pathlib import Path

def ask(doc):
    return Path(__file__).with_name("preamble.txt").read_text() + doc["question"]
"""


def write_local_tasks(folder: Path) -> None:
    """A stock task over a local data set, and a task with its own code over a file named by its absolute path."""
    words = ["list", "class", "string", "module", "object", "value"]
    arc = [
        {"question": f"Which is a {word}?", "choices": {"text": words[:3], "label": list("ABC")}, "answerKey": "B"}
        for word in words
    ]
    own = [{"question": f"a {word} is", "choices": words, "answer": number} for number, word in enumerate(words)]
    splits = "".join(f"  - {{split: {split}, path: rows.jsonl}}\n" for split in ("train", "validation", "test"))
    files = {
        "allenai/ai2_arc/README.md": f"---\nconfigs:\n- config_name: ARC-Easy\n  data_files:\n{splits}---\n",
        "allenai/ai2_arc/rows.jsonl": "\n".join(map(json.dumps, arc)),
        "data/own.jsonl": "\n".join(map(json.dumps, own)),
        "tasks/own.yaml": _OWN_TASK.format(file=folder / "data/own.jsonl"),
        "tasks/shared.yaml": _SHARED,
        "tasks/prompts.py": _PROMPTS,
        "tasks/preamble.txt": "In Python, ",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


class Watcher(Listener):
    """Calls `act` once, when the cell is under way in the step."""

    def __init__(self, cell_id=None, step=None, act=None):
        self._moment, self._act = (cell_id, step), act
        self.notices, self.started = [], []

    def notice(self, text):
        self.notices.append(text)

    def progress(self, cell_id, step, done):
        if done == 0:
            self.started.append((cell_id, step))
        elif (cell_id, step) == self._moment:
            self._moment = None
            self._act()

    def steps(self, cell_id):
        return [step for cell, step in self.started if cell == cell_id]


def run(suite, watcher=None, **options):
    with Run(suite, Options(**options), watcher) as session:
        return session.execute()


def statuses(results):
    return {cell.id: cell.status for cell in results.cells}


def quality(results):
    """Every sample that does not depend on the clock."""
    return {
        cell.id: (cell.samples.fidelity, cell.samples.tasks, cell.plan, cell.value("weight_mse"))
        for cell in results.cells
    }


def still_running(processes, seconds=0):
    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while (left := list(filter(running, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return left

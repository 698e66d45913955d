"""Real processes that share one cache and one results folder."""

import csv
import json
import os
import subprocess
import sys
import time
from itertools import pairwise

from qbench.data.python_docs import paragraphs
from qbench.store.cache import Cache
from qbench.store.results import load_results
from qbench_quantizers.common.atomic import write_text
from scale_runs import Watcher, quality, run
from suite_files import FIDELITY, SPEED, write_fake_suite, write_suite

SCHEMES = ["int8", "fp8", "q8_0", "q4_0"]

# The real command, which waits for the others once its imports are done and again before it measures, so that
# their work overlaps however unevenly they start.
_IN_STEP = """
import os, sys, time
from pathlib import Path
from qbench.cli import main
from qbench.cli.progress import Progress
from qbench.execute.local import LocalExecutor

def meeting(place, method):
    def wait_for_the_other(*arguments):
        answer = method(*arguments)
        Path(f"{place}.{os.getpid()}").touch()
        deadline = time.monotonic() + 120
        while len(list(Path().glob(f"{place}.*"))) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.005)
        return answer
    return wait_for_the_other

LocalExecutor.describe = meeting("preparing", LocalExecutor.describe)
Progress.planned = meeting("measuring", Progress.planned)
main()
"""


def _race(project, *commands):
    """Reads results.json all the while: at no moment may it be half a file."""
    logs = [(project / f"{number}.log").open("w+") for number in range(len(commands))]
    # Without `env`, a child also inherits what C libraries such as ggml have set, and keys its timings differently.
    run_suite = [sys.executable, "-c", _IN_STEP, "run", "suite.toml"]
    processes = [
        subprocess.Popen([*run_suite, *command], env=os.environ, stdout=log, stderr=log)
        for command, log in zip(commands, logs, strict=True)
    ]
    folder, seen = project / "results" / "suite", []
    try:
        while any(process.poll() is None for process in processes):
            if (folder / "results.json").exists():
                seen.append({cell.id for cell in load_results(folder).cells})
            time.sleep(0.05)
    finally:
        for process, log in zip(processes, logs, strict=True):
            process.kill()
            process.wait()
            log.close()
    assert [process.returncode for process in processes] == [0, 0], [log.read_text() for log in project.glob("*.log")]
    assert seen
    assert all(earlier <= later for earlier, later in pairwise(seen))  # no run wipes out the other's cells
    return load_results(folder)


def _check_nothing_is_damaged(project, results):
    folder, cache = project / "results" / "suite", Cache()
    assert results.passed
    assert [cell.scheme for cell in results.cells] == ["baseline", *SCHEMES]
    with (folder / "results.csv").open(encoding="utf-8-sig") as table:
        assert {row["scheme"] for row in csv.DictReader(table)} == {"baseline", *SCHEMES}
    assert not [*folder.glob("*.old"), *project.parent.rglob("*.partial")]
    assert all(cache.get(record.name) is not None for record in (cache.folder / "records").iterdir())
    watcher = Watcher()
    assert quality(run("suite.toml", watcher, out=project / "cached")) == quality(results)
    assert watcher.started == []
    assert quality(run("suite.toml", use_cache=False, out=project / "alone")) == quality(results)


def test_two_runs_of_the_same_cells_over_a_local_data_set(project):
    (data := project / "org" / "prose").mkdir(parents=True)
    rows = [json.dumps({"text": paragraph}) for paragraph in paragraphs()[:50]]
    (data / "test.jsonl").write_text("\n".join(rows))
    write_suite(project, FIDELITY + 'text = { dataset = "org/prose", split = "test" }\n', schemes=SCHEMES)
    _check_nothing_is_damaged(project, _race(project, [], []))


def test_two_runs_of_different_cells_both_end_up_in_the_results(project):
    write_fake_suite(project, FIDELITY, SPEED, schemes=SCHEMES)
    _check_nothing_is_damaged(project, _race(project, ["-k", "int8 or q8_0"], ["-k", "fp8 or q4_0"]))


def test_a_reference_that_is_replaced_while_it_is_read_changes_no_figure(project):
    """Another run rewrites the file, here with nonsense, when this one has read its first window."""

    def replace_reference():
        (reference,) = (Cache().folder / "references").iterdir()
        write_text(reference, "another run's file")

    suite = write_suite(project, FIDELITY, schemes=SCHEMES[:2])
    watcher = Watcher("tiny::int8", "fidelity", replace_reference)
    assert quality(run(suite, watcher)) == quality(run(suite, use_cache=False))

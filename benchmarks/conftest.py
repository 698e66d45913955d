"""Speed as a ratio to a peer that is timed in the same run. Any benchmark file may use `against_peer`."""

import compileall
import itertools
import statistics
import time
from pathlib import Path

import pytest
import torch

import qbench
import qbench_kernels
import qbench_quantizers
from qbench_kernels import core

ROWS = pytest.StashKey[list]()


@pytest.fixture(scope="session", autouse=True)
def _bytecode():
    """pip compiles what it installs. A clone under PYTHONDONTWRITEBYTECODE would be compiled anew by every process."""
    for package in (qbench, qbench_kernels, qbench_quantizers):
        compileall.compile_dir(Path(package.__file__).parent, quiet=2)


@pytest.fixture
def against_peer(benchmark, request):
    """`against_peer(ours, peer, peer_name, rounds=9, others={}, **notes)` times two functions and returns how many
    times faster ours is. `others` are more peers by name. The ratios and the notes go into the closing table and into
    `--benchmark-json`. A note that is a function is given our time in seconds.
    """

    def compare(ours, peer, peer_name, rounds=9, others=None, **notes):
        peers = {peer_name: peer, **(others or {})}
        seconds = {name: [] for name in peers}

        def time_peers():
            for name, function in peers.items():
                start = time.perf_counter()
                function()
                seconds[name].append(time.perf_counter() - start)

        # They take turns, so that a change in the machine's load falls on all.
        benchmark.pedantic(ours, setup=time_peers, rounds=rounds, warmup_rounds=1)
        if benchmark.disabled:
            return None
        own = benchmark.stats["median"]
        ratios = {name: statistics.median(times[-rounds:]) / own for name, times in seconds.items()}
        ratio = ratios.pop(peer_name)
        notes = {f"x {name}": value for name, value in ratios.items()} | notes
        notes = {key: note(own) if callable(note) else note for key, note in notes.items()}
        benchmark.extra_info.update(peer=peer_name, ratio=ratio, **notes)
        request.config.stash.setdefault(ROWS, []).append((request.node, peer_name, ratio, notes))
        return ratio

    return compare


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def pytest_terminal_summary(terminalreporter, config):
    rows = config.stash.get(ROWS, [])
    for (name, peer), group in itertools.groupby(rows, lambda row: (row[0].originalname, row[1])):
        terminalreporter.section(f"{name}: speed as a multiple of {peer}, on {core.describe()}")
        for node, _, ratio, notes in group:
            case = node.name.removeprefix(name).strip("[]")
            details = (f"{key} {value:{'.3g' if isinstance(value, float) else ''}}" for key, value in notes.items())
            terminalreporter.line(f"{case:<28}{ratio:7.2f}x   {'   '.join(details)}")

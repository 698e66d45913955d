"""Speed as a ratio to a peer that is timed in the same run. Any benchmark file may use `against_peer`."""

import itertools
import statistics
import time

import pytest
import torch

from qbench_kernels import core

ROWS = pytest.StashKey[list]()


@pytest.fixture
def against_peer(benchmark, request):
    """`against_peer(ours, peer, peer_name, rounds=9, **notes)` times two functions and returns how many times faster
    ours is. The ratio and the notes go into the closing table and into `--benchmark-json`.
    """

    def compare(ours, peer, peer_name, rounds=9, **notes):
        peer_seconds = []

        def time_peer():
            start = time.perf_counter()
            peer()
            peer_seconds.append(time.perf_counter() - start)

        # The two take turns, so that a change in the machine's load falls on both.
        benchmark.pedantic(ours, setup=time_peer, rounds=rounds, warmup_rounds=1)
        if benchmark.disabled:
            return None
        ratio = statistics.median(peer_seconds[-rounds:]) / benchmark.stats["median"]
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

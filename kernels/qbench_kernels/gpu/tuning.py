"""Chooses the fastest of several ways to compute one thing, once for each GPU model and shape."""

import contextlib
import functools
import hashlib
import json
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
import triton
from triton.runtime.errors import OutOfResources

from qbench_kernels.compat import stall_gpu
from qbench_kernels.errors import QbenchError
from qbench_kernels.folders import cache_folder, keep_in_cache
from qbench_kernels.gpu.trust import capturing

Call = Callable[[], object]

_MOST_TIMINGS = 7
_ENOUGH_SECONDS = 2e-3
# Above any GPU's clock rate, so that a wait counted in cycles is never too short.
_CYCLES_PER_SECOND = 3e9

_choices: dict[tuple[str, torch.device, tuple[str, ...]], str] = {}


def best(key: str, device: torch.device, candidates: Mapping[str, Call]) -> str:
    """The name of the fastest candidate. `key` names the kernel and the shape.

    Each candidate may be called several times, so it allocates its own output and changes nothing else.
    """
    names = tuple(candidates)
    if len(names) == 1 or device.type != "cuda":
        return names[0]
    choice = _choices.get((key, device, names))
    if choice is None:
        record = _record(key, device, names)
        choice = _read(record)
        if choice is None or choice not in candidates:
            if capturing(device):
                return names[0]
            choice = _fastest(key, device, candidates)
            _write(record, choice)
        _choices[key, device, names] = choice
    return choice


def _fastest(key: str, device: torch.device, candidates: Mapping[str, Call]) -> str:
    seconds = {}
    for name, call in candidates.items():
        with contextlib.suppress(OutOfResources):
            seconds[name] = _seconds(call, device)
    if not seconds:
        raise QbenchError(
            f"{key}: every variant of the kernel needs more shared memory than {device} has. Use the CPU."
        )
    return min(seconds, key=seconds.__getitem__)


def _seconds(call: Call, device: torch.device) -> float:
    """The median time that the device spends on `call`, with none of its inputs in the L2 cache."""
    with torch.cuda.device(device):
        call()  # compiles
        # It is read, not written: dirty lines would be written back at the candidate's cost.
        evictor = torch.zeros(
            torch.cuda.get_device_properties(device).L2_cache_size // 2, dtype=torch.float32, device=device
        )
        before = time.perf_counter()
        call()
        launch = time.perf_counter() - before
        timings: list[float] = []
        while len(timings) < _MOST_TIMINGS and (len(timings) < 2 or sum(timings) < _ENOUGH_SECONDS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            evictor.sum()
            # The device waits while the host queues the launches, so that no gap between them is timed.
            stall_gpu(int(min(2 * launch + 1e-4, 2e-3) * _CYCLES_PER_SECOND))
            start.record()
            call()
            end.record()
            end.synchronize()
            timings.append(start.elapsed_time(end) / 1e3)
    return statistics.median_low(timings)


def _record(key: str, device: torch.device, names: tuple[str, ...]) -> str:
    """A name for everything that the choice depends on."""
    facts = [key, names, torch.cuda.get_device_name(device), triton.__version__, torch.__version__, _sources_digest()]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


@functools.cache
def _sources_digest() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"\0".join(source.read_bytes() for source in sources)).hexdigest()


def _read(record: str) -> str | None:
    try:
        text = (cache_folder() / "tuning" / record).read_text(encoding="utf-8")
    except (OSError, RuntimeError, UnicodeDecodeError):  # RuntimeError: the user has no home folder
        return None
    # Without its newline the name may have been cut down to another candidate's.
    return text[:-1] if text.endswith("\n") else None


def _write(record: str, choice: str) -> None:
    with contextlib.suppress(RuntimeError):  # the user has no home folder
        keep_in_cache(cache_folder() / "tuning" / record, f"{choice}\n".encode())

"""Checks each kernel against its reference on a small input, before its first use on a device."""

import warnings
from collections.abc import Callable

import torch

from qbench_kernels.errors import QbenchError


class KernelWarning(RuntimeWarning):
    """A GPU kernel failed its check, and a slower path runs in its place."""


_verdicts: dict[tuple[str, torch.device], bool | None] = {}


def capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured, so that nothing may wait for the device."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def trusted(kernel: str, device: torch.device, matches: Callable[[], bool | None]) -> bool:
    """Whether `kernel` may run on `device`. The first call asks `matches`, and warns if that fails or raises.

    If it gives None, it had no input that could tell. The answer is then no, and the next call asks again.
    """
    verdict = _verdicts.get((kernel, device))
    if verdict is None:
        verdict = _verdicts[kernel, device] = _check(kernel, device, matches)
    return bool(verdict)


def _check(kernel: str, device: torch.device, matches: Callable[[], bool | None]) -> bool | None:
    if capturing(device):
        raise QbenchError(
            f"{kernel}: its first call checks it, which cannot happen while a CUDA graph is captured. "
            "Run the same call once before the capture."
        )
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            verdict = matches()
        if verdict is None or verdict:
            return verdict
        fault = "does not match its reference"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A compiler or a driver can fail in any way.
        fault = f"fails with {type(error).__name__}: {str(error).strip()[-300:]}"
    warnings.warn(f"On {device}, the kernel for {kernel} {fault}. A slower path runs instead.", KernelWarning, 3)
    return False

"""Devices and dtypes as users write them. Only `resolve_device` imports torch, and only when it is called."""

import os
import re
from typing import TYPE_CHECKING

from qbench_quantizers.common.errors import QbenchError

if TYPE_CHECKING:
    import torch


def dtype_name(dtype: "torch.dtype") -> str:
    return str(dtype).removeprefix("torch.")


def parse_device(text: str) -> str:
    """Return `--device`'s value as torch spells it. Whether the machine has that device is not checked."""
    name = text.strip().lower()
    if not re.fullmatch("auto|cpu|mps|cuda(:(0|[1-9][0-9]{0,2}))?", name):
        raise QbenchError(f'--device: unknown device "{text}". Use auto, cpu, cuda, cuda:N or mps.')
    return name


def resolve_device(requested: str, auto: tuple[str, ...] = ("cuda",)) -> "torch.device":
    """Return the device that `--device` names, if it is there. "auto" is the first of `auto` that is, or the CPU."""
    import torch

    def count(kind: str) -> int:
        if kind == "cuda":
            return torch.cuda.device_count() if torch.cuda.is_available() else 0
        return int(kind == "cpu" or torch.backends.mps.is_available())

    if requested == "auto":
        return torch.device(next(filter(count, auto), "cpu"))
    kind, _, index = requested.partition(":")
    if int(index or 0) < (present := count(kind)):
        return torch.device(requested)
    if present or kind != "cuda":
        remedy = f"They count from {kind}:0" if present else "Use --device cpu"
        raise QbenchError(f"--device {requested}: torch finds {present or 'no'} {kind} devices. {remedy}.")
    if not torch.backends.cuda.is_built():
        why = f"torch {torch.__version__} is built without CUDA. Install a CUDA build"
    elif (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        why = f'torch finds none under CUDA_VISIBLE_DEVICES="{visible}". Change that, check `nvidia-smi`'
    else:
        why = f"torch finds none. Check that `nvidia-smi` shows one, with a driver for CUDA {torch.version.cuda}"
    raise QbenchError(f"--device {requested}: there is no CUDA GPU to run on: {why}, or use --device cpu.")

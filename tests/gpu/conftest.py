"""These tests also run from a plain checkout with only torch, numpy, Triton and pytest installed."""

import contextlib

import pytest
import torch

from gpu_device import ON_GPU
from qbench_kernels import gpu


@pytest.fixture
def device():
    """The GPU, or else the CPU, with its tensors sent to the Triton kernels."""
    pytest.importorskip("triton", reason="Triton is built for Linux only")
    with contextlib.nullcontext() if ON_GPU else gpu.interpreting():
        yield torch.device("cuda", torch.cuda.current_device()) if ON_GPU else torch.device("cpu")

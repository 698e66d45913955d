"""Sends large float32 matmuls on the CPU to oneDNN. torch gives them to MKL, which is half as fast on AMD's AVX-512."""

import platform
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

_LEAST_SIDE, _LEAST_PRODUCTS = 16, 1 << 23  # below these, setting oneDNN up costs more than it saves
_INSTALLED = threading.Lock()


def is_available() -> bool:
    return bool(torch.backends.mkldnn.is_available()) and platform.machine() in ("x86_64", "AMD64")


@contextmanager
def quick_matmuls() -> Iterator[None]:
    """A context in which `mm` and `addmm`, and so linear layers and their gradients, use oneDNN in every thread.

    Products and sums stay float32, so only the order of the sums changes. Calls with `out=` or in place stay with MKL.
    """
    with ExitStack() as stack:
        if is_available() and _INSTALLED.acquire(blocking=False):
            stack.callback(_INSTALLED.release)
            # A dispatch mode would be local to the thread, but it slows every other operator.
            library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
            with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
                library.impl("mm", _mm, "CPU")
                library.impl("addmm", _addmm, "CPU")
        yield


def _suits(left: Tensor, right: Tensor) -> bool:
    if not (left.dtype == right.dtype == torch.float32 and left.ndim == right.ndim == 2):
        return False
    (rows, inner), (depth, cols) = left.shape, right.shape
    return inner == depth and min(rows, inner, cols) >= _LEAST_SIDE and rows * inner * cols >= _LEAST_PRODUCTS


def _mm(left: Tensor, right: Tensor) -> Tensor:
    if not _suits(left, right):
        return torch.mm(left, right, out=left.new_empty(0))
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, weight, None, "none", [], "")
    return product


def _addmm(added: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if not (_suits(left, right) and added.dtype == left.dtype and beta):
        return torch.addmm(added, left, right, beta=beta, alpha=alpha, out=left.new_empty(0))
    product = _mm(left, right)
    return (product if alpha == 1 else product.mul_(alpha)).add_(added, alpha=beta)

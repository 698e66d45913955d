"""The GGML types' CUDA encoders: the CPU's source with a thread for each block, and so the CPU's bytes."""

import ctypes
import functools
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from qbench_kernels import encoding
from qbench_kernels.errors import QbenchError
from qbench_kernels.ggml.codebooks import GRID_SHAPES, IQ4_KINDS, iq4_values, lattice
from qbench_kernels.gpu.cuda import nvcc
from qbench_kernels.gpu.cuda.cuda_program import Program, architecture
from qbench_kernels.gpu.trust import KernelWarning, trusted
from qbench_kernels.layouts import GGML_BLOCKS, Layout

# These three are also in kernels/cuda/ggml_threads.h.
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
ALIGNMENT = 16
_SCRATCH_BYTES = 4096


class Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("weight", "importance", "data", "fault", "scratch")),
        *((name, ctypes.c_void_p) for name in ("levels", "lists", "candidates")),
        *((name, ctypes.c_int64) for name in ("rows", "cols", "dtype")),
    )


class Launcher(Protocol):
    def launch(self, kernel: str, threads: int, argument: ctypes.Structure) -> None: ...


class BlockEncoder:
    """One type's kernels and tables, on one device."""

    def __init__(self, kind: str, program: Launcher, device: torch.device) -> None:
        self.layout = Layout(kind, GGML_BLOCKS[kind][0])
        self.device = device
        self._program = program
        tables: dict[str, np.ndarray] = {"levels": iq4_values()} if kind in IQ4_KINDS else {}
        if kind in GRID_SHAPES:
            tables = {"lists": lattice(kind).lists, "candidates": lattice(kind).candidates}
        self._tables = {name: torch.tensor(table, device=device) for name, table in tables.items()}

    def encode(self, weight: Tensor, importance: Tensor | None) -> tuple[Tensor, bool]:
        """The blocks [rows, bytes], and whether the weight and every stored number are in range."""
        rows, cols = weight.shape
        data = torch.empty((rows, self.layout.plane_bytes(cols)["data"]), dtype=torch.uint8, device=self.device)
        if not weight.numel():
            return data, True
        weight = weight.detach().resolve_neg().to(weight.dtype if weight.dtype in DTYPES else torch.float32)
        if not weight.is_contiguous() or weight.data_ptr() % ALIGNMENT:
            weight = weight.clone(memory_format=torch.contiguous_format)
        if importance is not None:
            importance = importance.detach().to(self.device, torch.float32).contiguous()
        fault = torch.empty(1, dtype=torch.int64, device=self.device)
        self.launch(weight, importance, data, fault)
        return data, not fault.item()

    def launch(self, weight: Tensor, importance: Tensor | None, data: Tensor, fault: Tensor) -> None:
        """Queues the work on the current stream, and does not wait for it.

        All are contiguous and on the device, and `weight` and `data` start at multiples of ALIGNMENT. `fault`, one
        int64, becomes 0, or else the number of rows from the first that is out of range to the end.
        """
        rows, cols = weight.shape
        kind = self.layout.kind
        if importance is None and kind in encoding.NEED_IMPORTANCE:
            raise QbenchError(
                f"{kind} needs an importance. Give each input column's mean square, or use iq2_s, which needs none."
            )
        if importance is not None and importance.shape != (cols,):
            raise QbenchError(
                f"the importance has shape {list(importance.shape)}. Give one value for each of {cols} columns."
            )
        scratch = torch.empty(max(4 * rows, _SCRATCH_BYTES), dtype=torch.uint8, device=self.device)
        tensors = {"weight": weight, "importance": importance, "data": data, "fault": fault, "scratch": scratch}
        addresses = {name: tensor.data_ptr() for name, tensor in (tensors | self._tables).items() if tensor is not None}
        job = Job(rows=rows, cols=cols, dtype=DTYPES.index(weight.dtype), **addresses)
        self._program.launch("prepare_rows", rows, job)
        self._program.launch("encode_blocks", rows * cols // self.layout.block, job)


def encode(layout: Layout, weight: Tensor, importance: Tensor | None = None) -> tuple[dict[str, Tensor], bool] | None:
    """The planes of a weight [rows, cols] on its GPU, and whether it and every stored number are in range.

    None where no trusted CUDA encoder serves. The caller has checked the values of `importance` [cols].
    """
    found = encoder(layout.kind, weight.device)
    if found is None:
        return None
    data, finite = found.encode(weight, importance)
    return {"data": data}, finite


def path(kind: str, device: torch.device) -> str:
    """What encodes this type on this device, in words for a report."""
    return "torch reference" if encoder(kind, device) is None else "cuda"


def encoder(kind: str, device: torch.device) -> BlockEncoder | None:
    """The first call builds the type, and compares it with the CPU. With a warning, None if either fails."""
    if kind not in GGML_BLOCKS or not _buildable(device):
        return None
    indexed = torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
    passed = trusted(f"encoding {kind}", indexed, lambda: matches_the_cpu(_load(kind, indexed)))
    return _load(kind, indexed) if passed else None


def build_ahead(kinds: Iterable[str], device: torch.device, threads: int) -> None:
    """Compiles several types side by side. `encoder` then finds them built, or reports why it does not."""
    if _buildable(device):
        pool = ThreadPoolExecutor(threads)
        try:
            wait([pool.submit(_cubin, kind, architecture(device)) for kind in kinds])
        finally:
            pool.shutdown(cancel_futures=True)


def matches_the_cpu(candidate: BlockEncoder) -> bool:
    """With and without an importance, from each dtype, on blocks where a GPU's arithmetic could go its own way."""
    rng = np.random.default_rng(0)
    values = rng.standard_t(4, (8, 512))
    values[1] = np.round(4 * values[1]) / 4  # ties
    values[2] = np.repeat(values[2, :16], 32)  # no range, and so divisions by 0
    values[3] *= np.repeat(rng.random(32) < 0.5, 16)  # zeros of both signs
    values[4] *= np.repeat(10 ** rng.uniform(-45, 0, 16), 32)  # subnormals, and scales too small to invert
    values[5:] *= [[1e-5], [1e-20], [1e-39]]
    weights = [torch.tensor(values, device="cpu").to(dtype) for dtype in DTYPES]
    widened = np.concatenate([weight.float().numpy() for weight in weights])
    spread = (rng.lognormal(0, 2, 512) * (np.arange(512) // 32 != 3)).astype(np.float32)
    for importance in (spread,) if candidate.layout.kind in encoding.NEED_IMPORTANCE else (spread, None):
        expected = np.split(encoding.encode(candidate.layout, widened, importance)["data"], len(weights))
        for weight, blocks in zip(weights, expected, strict=True):
            steering = None if importance is None else torch.from_numpy(importance)
            found, finite = candidate.encode(weight.to(candidate.device), steering)
            if not finite or not np.array_equal(found.cpu().numpy(), blocks):
                return False
    return True


def _buildable(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None and _has_nvcc()


@functools.cache
def _has_nvcc() -> bool:
    if nvcc.find() is None:
        warnings.warn(
            "nvcc was not found, so the slower torch references encode the GGML types on the GPU. "
            "Install the CUDA toolkit, and put nvcc on PATH or set CUDA_HOME.",
            KernelWarning,
            2,
        )
        return False
    return True


@functools.cache
def _cubin(kind: str, target: str) -> bytes:
    return nvcc.build("ggml.cu", kind, target)


@functools.cache
def _load(kind: str, device: torch.device) -> BlockEncoder:
    return BlockEncoder(kind, Program(_cubin(kind, architecture(device)), device), device)

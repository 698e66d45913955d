"""Launches whose sizes and arguments are settled once. Triton's own dispatch takes longer than a small kernel runs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl  # noqa: F401 - the interpreter looks for it beside every kernel
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from qbench_kernels.compat import launcher, stream_of
from qbench_kernels.gpu.registers import INTERPRETED

# A product of (x, bias). Every call has the first one's shapes and dtypes, contiguous and aligned to 16 bytes.
Bound = Callable[[Tensor, Tensor | None], Tensor]


class Hardware(NamedTuple):
    major: int  # of the compute capability
    processors: int
    shared_bytes: int  # the most that one program can have


_H100 = Hardware(9, 132, 227 * 1024)
_MOST_SHAPES = 32  # Scoring meets hundreds of lengths.


@functools.cache
def hardware(device: torch.device) -> Hardware:
    """An H100's where no GPU can be asked, which is under the interpreter."""
    if device.type != "cuda":
        return _H100
    found: Any = torch.cuda.get_device_properties(device)
    return Hardware(found.major, found.multi_processor_count, found.shared_memory_per_block_optin)


@triton.jit
def follow() -> None:
    """Lets the next kernel start, then waits until the previous one has ended and its writes can be seen."""
    if not INTERPRETED and cuda_capability_geq(9, 0):
        gdc_launch_dependents()
        gdc_wait()


class Launch:
    """A Triton kernel with its grid and its last arguments. Each call passes the first ones.

    The kernel is specialized for the first call, so later ones must match its dtypes, alignments and integers.
    With `overlap`, Hopper starts it while the previous kernel runs. It must then call `follow` before it writes
    anything, or reads what an earlier kernel may still be writing. That pays for small kernels. The programs of
    a large one would crowd onto the multiprocessors that fall free first.
    """

    def __init__(
        self,
        kernel: Any,
        device: torch.device,
        grid: tuple[int, ...],
        *fixed: Any,
        overlap: bool = False,
        **options: Any,
    ) -> None:
        self._kernel, self._device, self._grid, self._fixed, self._options = kernel, device, grid, fixed, options
        if overlap and device.type == "cuda" and hardware(device).major >= 9:
            options["launch_pdl"] = True
        self._run: Callable[..., None] | None = None

    def __call__(self, *first: Any) -> None:
        if self._run is None:
            if self._device.type != "cuda":
                self._kernel[self._grid](*first, *self._fixed, **self._options)
                return
            compiled = self._kernel.warmup(*first, *self._fixed, grid=self._grid, **self._options)
            self._run, self._handles = launcher(compiled, self._grid)
            self._addresses, self._stream = _addresses(self._fixed), stream_of(self._device)
        self._run(self._stream(), *self._handles, *_addresses(first), *self._addresses)


def _addresses(arguments: tuple[Any, ...]) -> list[Any]:
    """Given a tensor, Triton would ask the driver about it."""
    return [one.data_ptr() if isinstance(one, Tensor) else one for one in arguments]


def forms(*tensors: Tensor | None) -> object:
    """What Triton specializes a kernel on in these arguments: a key under which to keep a `Launch`."""
    return tuple([None if one is None else (one.dtype, one.data_ptr() % 16 == 0) for one in tensors])


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy that the kernels can read 16 bytes at a time."""
    if _readable(tensor):
        return tensor
    return tensor.resolve_neg().clone(memory_format=torch.contiguous_format)


def _readable(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 and not tensor.is_neg()


class BoundProducts:
    """One weight's products, by the shapes and dtypes that they were bound for."""

    def __init__(self, device: torch.device) -> None:
        # Where there is one GPU, it is always the current one.
        self._index = device.index if device.type == "cuda" and torch.cuda.device_count() > 1 else None
        self._products: dict[object, Bound] = {}

    def find(self, x: Tensor, bias: Tensor | None) -> Bound | None:
        """The product that can take these very tensors now, with no further check."""
        product = self._products.get(_signature(x, bias))
        if product is None or not _readable(x) or not (bias is None or _readable(bias)):
            return None
        return product if self._index is None or torch.cuda.current_device() == self._index else None

    def keep(self, x: Tensor, bias: Tensor | None, product: Bound) -> Bound:
        if len(self._products) >= _MOST_SHAPES:
            self._products.clear()
        self._products[_signature(x, bias)] = product
        return product


def _signature(x: Tensor, bias: Tensor | None) -> object:
    return x.shape, x.dtype, x.device, None if bias is None else (bias.dtype, bias.device)

"""Checks a float weight and encodes it into planes: on its GPU, or on the CPU a few megabytes at a time."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qbench_kernels import gpu
from qbench_kernels.encoding import peak_of, require_finite, require_valid_importance
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.formats import Floats, Format, Planes, fitting_format
from qbench_quantizers.formats.base import KernelFormat, has_plain_encoder

Array = Tensor | NDArray[Any]

# A weight is widened to float32, or decoded by a format without a kernel, about this many values at a time.
CHUNK_WEIGHTS = 1 << 21
# The encoders give each SIMD lane a row, so a chunk holds a multiple of the widest register.
CHUNK_ROW_MULTIPLE = 16


def encode_weight(weight: Array, format: Format, importance: Array | None, name: str) -> dict[str, Tensor]:
    """The planes, on the weight's device. Warnings call it `name`."""
    _check_weight(weight, format)
    importances = None if importance is None else _importances(importance, tuple(weight.shape))
    used = _without_gaps(importances, name, format) if format.uses_importance else None
    if planes_there := _encode_on_gpu(weight, format, used):
        return planes_there
    device = weight.device if isinstance(weight, Tensor) else "cpu"
    return {key: torch.from_numpy(plane).to(device) for key, plane in _encode_planes(weight, format, used).items()}


def _without_gaps(importances: Floats | None, name: str, format: Format) -> Floats | None:
    """Gives a uniform importance to experts that calibration never reached. ggml would store zeros for them."""
    if importances is None or not importances.size or (reached := importances.any(-1, keepdims=True)).all():
        return importances
    if importances.ndim == 1:
        message = f"the importance is all zeros, so {format.name} may store zeros, as ggml does. Give ones."
        warnings.warn(f"{name}: {message}", stacklevel=4)
        return importances
    message = f"{(~reached).sum()} of {reached.size} matrices have an importance of all zeros, and get a uniform one."
    warnings.warn(f"{name}: {message}", stacklevel=4)
    return np.where(reached, importances, np.float32(1))


def _check_weight(weight: Array, format: Format) -> None:
    if not isinstance(weight, Tensor | np.ndarray):
        raise QbenchError(f"is a {type(weight).__name__}. Pass a torch tensor or a numpy array.")
    if not (weight.is_floating_point() if isinstance(weight, Tensor) else weight.dtype.kind == "f"):
        raise QbenchError(f"has the dtype {weight.dtype}. Pass float weights.")
    if isinstance(weight, Tensor) and (weight.is_meta or weight.layout != torch.strided):
        raise QbenchError("is a meta or sparse tensor. Pass a dense one that holds its values.")
    if weight.ndim < 2:
        raise QbenchError(f"has the shape {list(weight.shape)}. Pass [..., out, in], with at least two axes.")
    if weight.shape[-1] % format.block and not (isinstance(format, KernelFormat) and format.layout.pads):
        fallback = fitting_format(format, weight.shape[-1])
        remedy = f'Use its fallback, "{fallback.name}".' if fallback else "Use a format whose block divides the width."
        raise QbenchError(
            f"{format.name} needs a width that is a multiple of {format.block}, not {weight.shape[-1]}. {remedy}"
        )


def _importances(importance: Array, shape: tuple[int, ...]) -> Floats:
    """One importance [in] for each matrix of a weight [..., out, in]."""
    wanted = (*shape[:-2], shape[-1])
    try:
        values = _float32(importance)
    except (TypeError, ValueError):
        raise QbenchError("the importance is not an array of numbers. Pass a torch tensor or a numpy array.") from None
    broadcasts = values.ndim <= len(wanted) and all(
        have in (1, want) for have, want in zip(reversed(values.shape), reversed(wanted), strict=False)
    )
    if values.shape[-1:] != shape[-1:] or not broadcasts:
        raise QbenchError(
            f"the importance has the shape {list(values.shape)}. Pass {list(wanted)}, one value for each input column."
        )
    require_valid_importance(values)
    return np.broadcast_to(values, wanted)


def _float32(values: Array) -> Floats:
    if isinstance(values, Tensor):
        values = values.detach().cpu().to(torch.float32, memory_format=torch.contiguous_format).numpy()
    with np.errstate(over="ignore"):  # The Inf that this leaves is refused later, in better words.
        return np.ascontiguousarray(values, np.float32)


def row_chunks(rows: int, cols: int, multiple: int = CHUNK_ROW_MULTIPLE) -> Iterator[slice]:
    step = max(1, CHUNK_WEIGHTS // (max(cols, 1) * multiple)) * multiple
    return (slice(start, start + step) for start in range(0, rows, step))


def _encode_on_gpu(weight: Array, format: Format, importances: Floats | None) -> dict[str, Tensor] | None:
    """The planes, encoded on the GPU. None leaves the weight to the CPU, whose errors say what is wrong."""
    if not (isinstance(weight, Tensor) and weight.numel() and gpu.serves(weight.device) and has_plain_encoder(format)):
        return None
    from qbench_kernels.gpu.encoding.encode import encode as encode_there

    rows = weight.shape[-2]
    if format.least_peak:  # The kernel finds a matrix's peak by itself, so it gets a row more.
        weight = torch.nn.functional.pad(weight.detach().float(), (0, 0, 0, 1), value=format.least_peak)
    planes, finite = encode_there(format.layout, weight, importances, format.rounding) or (None, False)
    if planes and format.least_peak:
        planes = {key: one if key == format.layout.shared_plane else one[:rows] for key, one in planes.items()}
    return planes if finite else None


def _encode_planes(weight: Array, format: Format, importances: Floats | None) -> Planes:
    if isinstance(format, KernelFormat):
        return _encode_built_in(weight, format, importances)
    *stack, rows, cols = weight.shape
    total_rows = math.prod(stack) * rows
    if total_rows == 0:
        return format.encode(np.zeros((0, cols), np.float32), None)
    planes: Planes = {}
    for number, index in enumerate(np.ndindex(*stack)):
        importance = None if importances is None else importances[index]
        for chunk in row_chunks(rows, cols):
            for key, part in _encode_chunk(_float32(weight[index][chunk]), format, importance).items():
                if key not in planes:
                    planes[key] = np.empty((total_rows, part.shape[1]), np.uint8)
                planes[key][number * rows + chunk.start :][: len(part)] = part
    return planes


def _encode_built_in(weight: Array, format: KernelFormat, importances: Floats | None) -> Planes:
    *stack, rows, cols = weight.shape
    layout = format.layout
    shapes = layout.plane_shapes(rows, cols, math.prod(stack))
    planes = {key: np.zeros(shape, np.uint8) for key, shape in shapes.items()}
    chunks = list(row_chunks(rows, cols, layout.band or CHUNK_ROW_MULTIPLE))
    for number, index in enumerate(np.ndindex(*stack)):
        matrix, importance = weight[index], None if importances is None else importances[index]
        peak = peak_of(layout, (_float32(matrix[chunk]) for chunk in chunks)) if layout.has_matrix_scale else None
        for chunk in chunks:
            first_row = number * rows + chunk.start
            for key, part in format.encode(_float32(matrix[chunk]), importance, first_row=first_row, peak=peak).items():
                if key == layout.shared_plane:
                    band = chunk.start // layout.band if layout.band else 0
                    planes[key][number, band : band + part.shape[1]] = part[0]
                else:
                    planes[key][first_row : first_row + len(part)] = part
    return planes


def _encode_chunk(chunk: Floats, format: Format, importance: Floats | None) -> Planes:
    # The chunk may be the caller's own memory.
    chunk = chunk.view()
    chunk.flags.writeable = False
    # The built-in encoders make these checks as they go. A plug-in need not.
    require_finite(chunk)
    planes = format.encode(chunk, importance)
    if not all(plane.dtype == np.uint8 and plane.ndim == 2 and len(plane) == len(chunk) for plane in planes.values()):
        raise QbenchError(
            f"the format {format.name} returned a plane that is not uint8 [rows, n]. Repair its `encode`."
        )
    if not np.isfinite(format.decode(planes, chunk.shape[1])).all():
        raise QbenchError(f"{format.name} would decode to NaN or Inf. Use another format, or keep this tensor float.")
    return planes

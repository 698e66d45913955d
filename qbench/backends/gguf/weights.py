"""The size of a GGUF file's weights, from its header, and their error against another GGUF file."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from qbench.store.measurement_result import MeasurementResult, Weights
from qbench.store.samples import PlanRow
from qbench_kernels.errors import QbenchError
from qbench_quantizers.gguf.container.file_types import is_supported
from qbench_quantizers.gguf.container.header import GgufFile, StoredTensor
from qbench_quantizers.gguf.container.tensors import FLOAT_TYPES, PLAIN_TYPES, TensorInfo, ggml_name
from qbench_quantizers.gguf.quantizing.streaming import decode_into
from qbench_quantizers.planning.mixes import EMBEDDINGS, HEAD
from qbench_quantizers.planning.roles import Role, split_at_layer

_CHUNK_WEIGHTS = 1 << 20
# Squared error over squared weight. It is about 2 between unrelated matrices, and under 0.9 in any quantization.
_UNRELATED = 1.0
_ROLES = {role.value: role for role in Role} | {
    **{"output": Role.HEAD, "token_embd": Role.EMBEDDING, "position_embd": Role.POSITION_EMBEDDING},
    **{"per_layer_token_embd": Role.LOOKUP, "ffn_gate_inp": Role.ROUTER, "ssm_conv1d": Role.SHORT_CONVOLUTION},
}


def plan_rows(tensors: Iterable[TensorInfo], reference: GgufFile | None = None) -> list[PlanRow]:
    """A row for each tensor. One that keeps the float type that it has in the reference counts as not packed."""
    listed = list(tensors)
    is_tied, rows = all(tensor.name != HEAD for tensor in listed), []
    for tensor in listed:
        original = _original(tensor, reference) if reference else None
        is_kept = tensor.type in FLOAT_TYPES and (original is None or original.type == tensor.type)
        format = None if is_kept or tensor.type in PLAIN_TYPES else tensor.type
        place = split_at_layer(tensor.name) if tensor.name.startswith("blk.") else None
        rows.append(
            PlanRow(
                name=tensor.name,
                shape=list(tensor.shape),
                numel=tensor.numel,
                role=Role.HEAD if is_tied and tensor.name == EMBEDDINGS[0] else _role(tensor),
                layer=place[1] if place else None,
                format=format,
                requested=format,
                dtype=dtype_name((original or tensor).type if format else tensor.type),
                nbytes=tensor.nbytes,
                reason="as the file stores it",
            )
        )
    return rows


def dtype_name(type: str) -> str:
    return FLOAT_TYPES.get(type, type)


def describe_file(file: GgufFile, reference: GgufFile | None, runtime: str) -> MeasurementResult:
    """The result of the weights' step. With no reference, the caller says why the error is unknown."""
    rows = plan_rows(file.tensors.values(), reference)
    unknown = [why for row in rows if row.format and reference and (why := _add_error(row, file, reference))]
    head = next((row.format or row.dtype for row in rows if row.role == Role.HEAD), None)
    weights = Weights(
        plan=rows,
        quantize_seconds=None,
        file_bytes=sum(path.stat().st_size for path in file.paths),
        unknown_error=next(iter(unknown), None),
        dtype="float32",
        head=head,
        kernels={row.format: runtime for row in rows if row.format},
    )
    far = [row.name for row in rows if (row.squared_error or 0) > _UNRELATED * (row.squared_weight or np.inf)]
    notices = [
        f"{len(far)} of the file's tensors, such as {name}, differ from the reference's by more than quantization "
        "does: it may come from another model, or have rotated weights"
        for name in far[:1]
    ]
    return MeasurementResult(weights=weights, notices=notices)


def _role(tensor: TensorInfo) -> Role:
    stem, _, ending = tensor.name.rpartition(".")
    kind = stem.rpartition(".")[2]
    if ending != "weight":
        return Role.BIAS if ending == "bias" else Role.OTHER
    if "norm" in kind or len(tensor.shape) < 2:
        return Role.NORM if "norm" in kind else Role.OTHER
    return _ROLES.get(kind.removesuffix("_shexp"), Role.EXPERTS if kind.endswith("_exps") else Role.MATMUL)


def _original(tensor: TensorInfo, reference: GgufFile) -> StoredTensor | None:
    """The reference's tensor. A file may store a head that the reference ties to its embedding."""
    found = reference.tensors.get(tensor.name) or (
        reference.tensors.get(EMBEDDINGS[0]) if tensor.name == HEAD else None
    )
    return found if found and (found.rows, found.cols) == (tensor.rows, tensor.cols) else None


def _add_error(row: PlanRow, file: GgufFile, reference: GgufFile) -> str | None:
    """Fills in the row's squared error, or returns why it cannot be known."""
    tensor = file.tensors[row.name]
    if (original := _original(tensor, reference)) is None:
        return f"the reference has no {tensor.name} to compare it with"
    if not is_supported(tensor.type):
        return f"qbench cannot decode {ggml_name(tensor.type)}, the type of {tensor.name}"
    if _scales(tensor, file) is None or _scales(original, reference) is None:
        return f"{tensor.name} has scales in a tensor of their own, of a kind that qbench cannot apply"
    error = signal = 0.0
    for own, theirs in zip(_decoded(tensor, file), _decoded(original, reference), strict=True):
        own -= theirs
        # Not by BLAS, whose threads would spin beside the next cell's.
        error += float(np.square(own, out=own).sum(dtype=np.float64))
        signal += float(np.square(theirs, out=theirs).sum(dtype=np.float64))
    if not np.isfinite(error + signal):
        damaged = tensor if np.isfinite(signal) else original
        raise QbenchError(f"{damaged.path.name}: {damaged.name} holds NaN or Inf. Download or make the file again.")
    row.squared_error, row.squared_weight = error, signal
    return None


def _scales(tensor: StoredTensor, file: GgufFile) -> NDArray[np.float32] | None:
    """What each row is multiplied by. NVFP4 and FP8 have a scale for each matrix, in a tensor of its own."""
    stored = file.tensors.get(f"{tensor.name.removesuffix('.weight')}.scale")
    if stored is None:
        return np.ones(tensor.rows, np.float32)
    if stored.type != "f32" or stored.numel not in (1, tensor.matrices):
        return None
    return stored.read().view(np.float32).repeat(tensor.rows // stored.numel)


def _decoded(tensor: StoredTensor, file: GgufFile) -> Iterator[NDArray[np.float32]]:
    """Its rows as float32, a few at a time."""
    step, scales = max(_CHUNK_WEIGHTS // tensor.cols, 1), _scales(tensor, file)
    assert scales is not None
    for start in range(0, tensor.rows, step):
        data, own = tensor.read(start, start + step), scales[start : start + step, None]
        if tensor.type == "f32":
            rows = data.view(np.float32)
        else:
            rows = decode_into(np.empty((len(data), tensor.cols), np.float32), tensor.type, data)
        yield rows if (own == 1).all() else rows * own

"""NVFP4 and F8_E4M3 matrices whose overall scale is a tensor of its own, as the formats that hold the same values."""

from typing import Any

import torch
from torch import Tensor

from qbench_kernels.reference.decode_ggml import fields
from qbench_kernels.reference.encode_elements import pack_fields
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.gguf.container.header import GgufFile, StoredTensor
from qbench_quantizers.gguf.conversion.families import family_of
from qbench_quantizers.packed import PackedTensor

_SCALED_FORMATS = {"ggml_nvfp4": "nvfp4", "f8_e4m3": "fp8:scale=tensor"}


def scale_tensors(file: GgufFile, config: Any) -> set[str]:
    """The names of the matrices' scales. Raises if one would not mean here what it means in llama.cpp.

    An `input_scale` is for a runtime that rounds activations, so it is among the names, and is never read.
    """
    names = set()
    for weight in file.tensors.values():
        if scale := _beside(file, weight, "scale"):
            is_plain = weight.name.startswith("blk.") and len(weight.shape) == 2 and not _beside(file, weight, "bias")
            is_number = scale.type == "f32" and scale.numel == 1
            if not (is_plain and is_number and family_of(config.model_type).scales_matrices):
                raise QbenchError(f'qbench cannot apply {scale.name}. Score the file with runtime = "llama.cpp".')
            names |= {one.name for one in (scale, _beside(file, weight, "input_scale")) if one}
    return names


def format_of(file: GgufFile, weight: StoredTensor) -> str:
    return _SCALED_FORMATS[weight.type] if _beside(file, weight, "scale") else weight.type


def packed_rows(file: GgufFile, weight: StoredTensor, data: Tensor, shape: tuple[int, ...]) -> PackedTensor:
    """Some of a tensor's rows, from their bytes in the file, under its scale if it has one."""
    if (scale := _beside(file, weight, "scale")) is None:
        return PackedTensor(weight.type, shape, {"data": data})
    overall = torch.from_numpy(scale.read()).view(1, 1, 4).to(data.device)
    if weight.type == "f8_e4m3":
        return PackedTensor(format_of(file, weight), shape, {"data": data, "scales": overall})
    scales, codes = data.reshape(-1, 36).split([4, 32], 1)
    planes = {
        "data": pack_fields(fields(codes, 4, 8), 4).view(len(data), -1),
        # GGML ignores a scale's sign bit, and reads E4M3's first NaN as 0.
        "scales": (scales.masked_fill(scales == 127, 0) & 127).view(len(data), -1),
        "tensor_scale": overall,
    }
    return PackedTensor(format_of(file, weight), shape, planes)


def _beside(file: GgufFile, weight: StoredTensor, ending: str) -> StoredTensor | None:
    return file.tensors.get(weight.name.removesuffix("weight") + ending) if weight.type in _SCALED_FORMATS else None

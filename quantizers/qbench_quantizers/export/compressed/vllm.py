"""What vLLM's loader of compressed-tensors rejects, or reads as another model. The rules are those of vLLM 0.36."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch

from qbench_kernels.elements import E2M1, E2M3, E4M3
from qbench_quantizers.activations.formats import ActivationFormat
from qbench_quantizers.checkpoint.quantized.compressed_config import INTEGERS, NVFP4, PACKED, PLAIN
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.export.compressed import formats
from qbench_quantizers.export.compressed.formats import Layer
from qbench_quantizers.export.contents import Contents
from qbench_quantizers.formats.base import COMPRESSED_TENSORS
from qbench_quantizers.granularity import ROW, TENSOR, Tile
from qbench_quantizers.grids import Grid, for_export
from qbench_quantizers.methods.joined import joined_sets
from qbench_quantizers.plan import PlanEntry
from qbench_quantizers.planning.roles import Role

_EXPERT = re.compile(r"(.*\.experts)\.")
_FP8_BLOCK = 128
# A cache with a scale for each token has nothing to store in a checkpoint. vLLM rounds it so under a flag.
CACHE_FLAGS = {name: f"--kv-cache-dtype {name}_per_token_head" for name in ("fp8", "int8")}


def may_serve(config: Any) -> bool:
    """Whether vLLM's rules apply. The only encoder-decoder models that it runs are those for speech."""
    return not getattr(config, "is_encoder_decoder", False) or hasattr(config, "num_mel_bins")


def vllm_refusal(name: str, cause: str) -> QbenchError:
    return QbenchError(f"{name}: vLLM {cause}, or export to transformers alone with --to transformers.")


def check_layers(entries: Sequence[PlanEntry], layers: Mapping[str, Layer]) -> None:
    """Refuse layers that vLLM cannot load. `layers` has those of the entries that are quantized."""
    for entry in (one for one in entries if one.name in layers):
        if cause := _layer_fault(entry, layers[entry.name]):
            raise vllm_refusal(entry.name, cause)
    experts = defaultdict(list)
    for entry in entries:
        if (found := _EXPERT.match(entry.name)) and len(entry.shape) > 1 and entry.role != Role.BIAS:
            experts[found[1]].append(entry)
    for members in (*joined_sets(entries), *experts.values()):
        groups = [getattr(layers.get(one.name), "group", None) for one in members]
        if odd := next((one for one, group in zip(members, groups, strict=True) if group != groups[0]), None):
            cause = f"joins it with {members[0].name}, and reads both in one format. Give them one"
            raise vllm_refusal(odd.name, cause)
    for members in joined_sets(one for one in entries if one.name in layers):
        if cause := _joined_fault(members, layers[members[0].name]):
            raise vllm_refusal(members[0].name, cause)


def check_scales(contents: Contents, layers: Mapping[str, Layer]) -> None:
    """Refuse layers that vLLM joins into one matrix, unless they share their NVFP4 scale and static input range."""
    for members in joined_sets(one for one in contents.entries if one.name in layers):
        layer, names = layers[members[0].name], [one.name for one in members]
        if layer.storage == NVFP4:
            stored = (for_export(contents.packed[name].tensor(), COMPRESSED_TENSORS) for name in names)
            if not _all_equal(one.planes["tensor_scale"] for one in stored):
                cause = f"reads it and {names[1]} under one NVFP4 scale, and theirs differ"
                raise vllm_refusal(names[0], f"{cause}. Quantize the float model again")
        if layer.inputs is not None and layer.inputs.static:
            ranges = [contents.ranges[name.removesuffix(".weight"), "input"] for name in names]
            scales, zeros = [one.scale for one in ranges], [one.zero for one in ranges if one.zero is not None]
            if not (_all_equal(scales) and _all_equal(zeros)):
                cause = f"rounds its input and that of {names[1]} in one range, and theirs differ"
                raise vllm_refusal(names[0], f"{cause}. Calibrate again")


def notices(layers: Iterable[Layer]) -> list[str]:
    """Return the differences that depend on the GPU, and so cannot be refused."""
    storages = {layer.storage for layer in layers if layer.inputs is None}
    found = [kind for kind in ("mxfp4", "mxfp8") if any(storage.startswith(kind) for storage in storages)]
    return [f"on a Blackwell GPU, vLLM rounds the inputs of {kind} layers to {kind} too" for kind in found]


def _all_equal(tensors: Iterable[torch.Tensor]) -> bool:
    return all(torch.equal(one.cpu(), other.cpu()) for one, other in pairwise(tensors))


def _layer_fault(entry: PlanEntry, layer: Layer) -> str | None:
    grid, inputs, is_expert = layer.grid, layer.inputs, bool(_EXPERT.match(entry.name))
    if grid is None:
        return "quantizes the inputs only of quantized weights. Give it a format"
    if entry.role == Role.ROUTER:
        return 'holds routers as floats. Give it a rule with weights = "keep"'
    if grid.element is None and layer.storage == PLAIN:
        return 'reads integer weights only packed, which transformers cannot load in this layer. Use "fp8"'
    if grid.element is None and layer.storage == PACKED and grid.tile.rows != 1:
        return f'has integer scales for each channel or group, not {grid.format.granularity}. Use "int{grid.bits}"'
    if is_expert and grid.element is None and grid.tile == ROW and grid.bits not in (4, 8):
        return f'has scales for each channel only in experts of 4 or 8 bits. Use "int{grid.bits}:symmetric=true"'
    if is_expert and grid.scale_dtype == torch.float32 and grid.element and (inputs is None or grid.tile == TENSOR):
        return 'runs FP8 experts only with FP8 inputs and a scale for each channel. Use "fp8-w8a8" or "int8"'
    if inputs is not None and not _takes(grid, layer.storage, inputs, is_expert):
        return (
            f"has no kernel for {grid.format.name} weights with {inputs.name} activations. "
            'Remove activations, use "int8-w8a8" or "fp8-w8a8"'
        )
    return None


def _takes(grid: Grid, storage: str, inputs: ActivationFormat, is_expert: bool) -> bool:
    """Whether vLLM rounds this layer's inputs as they are described. Elsewhere it fails, or rounds them its own way."""
    is_fp8 = inputs.family == "fp8"
    if storage == INTEGERS:
        return True
    if storage == PACKED:
        if is_fp8:
            return (grid.bits, grid.symmetric, grid.tile.cols, inputs.tile) == (4, True, 128, ROW)
        return inputs.family in ("int8", "int4") and inputs.symmetric and not inputs.static and not is_expert
    if storage == NVFP4:
        return False
    if storage not in formats.BFLOAT16_ONLY:  # FP8
        return is_fp8 and (inputs.tile == Tile(1, _FP8_BLOCK) if grid.tile.cols else inputs.tile in (ROW, TENSOR))
    if grid.element == E2M1:
        return inputs.family == "mxfp4" or (is_fp8 and not inputs.static)
    return grid.element in (E2M3, E4M3) and inputs.family == "mxfp8"


def _joined_fault(members: Sequence[PlanEntry], layer: Layer) -> str | None:
    grid, rows = layer.grid, [one.shape[0] for one in members]
    assert grid is not None
    if grid.element == E4M3 and grid.tile == TENSOR and layer.inputs is not None:
        return f'rounds it and {members[1].name} again, under the larger of their FP8 scales. Use "fp8"'
    if (grid.tile.rows or 1) > 1 and any(count % _FP8_BLOCK for count in rows):
        return f'joins it with {members[1].name}, so each needs whole blocks of {_FP8_BLOCK} rows. Use "fp8"'
    if not grid.symmetric and any(count * grid.bits % 32 for count in rows):
        return f'joins its zero points with others\' in whole words. Use "int{grid.bits}:symmetric=true"'
    return None

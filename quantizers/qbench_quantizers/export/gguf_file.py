"""Writes a quantized model as a GGUF file."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.export.bits import narrowest
from qbench_quantizers.export.contents import Contents, Outline, refusal
from qbench_quantizers.export.ggml_blocks import NVFP4, ggml_rows, ggml_type, tensor_scale
from qbench_quantizers.formats import Format, get_format
from qbench_quantizers.gguf.container.file_types import FILE_TYPES
from qbench_quantizers.gguf.container.tensors import TensorInfo, ggml_name
from qbench_quantizers.gguf.container.writer import write_file
from qbench_quantizers.gguf.conversion import architectures
from qbench_quantizers.gguf.conversion.architectures import EMBEDDING, HEAD, ROPE_FACTORS, Place
from qbench_quantizers.gguf.conversion.convert import file_metadata
from qbench_quantizers.planning.mixes import is_quantizable

_TARGET = "GGUF"
_FLOAT_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}
# The architectures in which llama.cpp multiplies every layer's product by its tensor `scale`.
_SCALE_MATRICES = ("llama", "qwen3")
# general.file_type for a file that is mostly one type, where the type has no mix of its own name.
_MOSTLY = {"ggml_mxfp4": FILE_TYPES["mxfp4_moe"], NVFP4: 39}


class GgufFile:
    """Making one checks all that an outline can tell."""

    def __init__(self, outline: Outline, tokenizer: Path | None) -> None:
        skeleton = outline.skeleton
        self._places = architectures.places(skeleton)
        self._hyperparameters = architectures.hyperparameters(skeleton.config)
        rounded = next((entry.name for entry in outline.entries if entry.activations), None)
        if rounded or outline.caches:
            raise QbenchError(
                f"{rounded or 'kv_cache'}: a GGUF file holds only weights, and llama.cpp chooses how to round "
                f"{'activations' if rounded else 'its cache'}. Export a scheme without "
                f"{'activations' if rounded else 'kv_cache'}, or use compressed-tensors."
            )
        entries = {entry.name: entry for entry in outline.entries if entry.format}
        self._types: dict[str, str] = {}
        moves: dict[tuple[str, str], str] = {}
        for place in self._places:
            if (entry := entries.get(place.parameter)) is None:
                continue
            format = get_format(str(entry.format))
            try:
                type = self._types[place.tensor] = _type_at(place, format, skeleton.config)
            except QbenchError as error:
                raise refusal(entry, _TARGET, str(error)) from None
            ours, theirs = format.nbytes(*place.shape), TensorInfo(place.tensor, place.shape, type).nbytes
            if theirs > ours:
                bits = (f"{8 * nbytes / entry.numel:.4g}" for nbytes in (theirs, ours))
                moves.setdefault((format.name, type), "{} bits per weight, against {}".format(*bits))
        generation = outline.generation_config if isinstance(outline, Contents) else None
        self._metadata, self.notices = file_metadata(
            skeleton.config, self._hyperparameters, tokenizer, outline.name, self._file_type(outline.mix), generation
        )
        self.notices += [
            f"{name} is written as {ggml_name(type)}, with the same values in {bits}"
            for (name, type), bits in moves.items()
        ]

    def write(self, contents: Contents, path: Path) -> int:
        """Returns the file's size."""
        places = {place.tensor: place for place in self._places}
        if contents.shared(places[HEAD].parameter, places[EMBEDDING].parameter):
            del places[HEAD]
        small: dict[str, Tensor] = {}
        if self._hyperparameters.rope_factors is not None:
            small[ROPE_FACTORS] = self._hyperparameters.rope_factors
        for name, place in places.items():
            if self._types.get(name) == NVFP4:
                scale = tensor_scale(contents.packed[place.parameter].tensor())
                small[name.removesuffix("weight") + "scale"] = scale
        tensors = [TensorInfo(name, tuple(values.shape), "f32") for name, values in small.items()]
        for name, place in places.items():
            type = self._types.get(name) or _float_type(place, contents.floats[place.parameter])
            tensors.append(TensorInfo(name, place.shape, type))

        def content(tensor: TensorInfo) -> Iterator[Any]:
            if tensor.name in small:
                yield small[tensor.name].numpy()
                return
            place = places[tensor.name]
            if tensor.name in self._types:
                rows = ggml_rows(contents.packed[place.parameter].tensor(), tensor.type)
            else:
                dtype = next(dtype for dtype, type in _FLOAT_TYPES.items() if type == tensor.type)
                rows = contents.floats[place.parameter].to("cpu", dtype)
                rows = rows.T if place.transposed else rows
            yield place.to_file(rows).contiguous().view(torch.uint8).numpy()

        return write_file(path, self._metadata, tensors, content)

    def _file_type(self, mix: str | None) -> int:
        if mix in FILE_TYPES:
            return FILE_TYPES[str(mix)]
        weights: Counter[str] = Counter()
        for place in self._places:
            if type := self._types.get(place.tensor):
                weights[type] += place.shape[0] * place.shape[1]
        return (FILE_TYPES | _MOSTLY)[weights.most_common(1)[0][0]]


def _type_at(place: Place, format: Format, config: Any) -> str:
    if len(place.shape) != 2:
        raise QbenchError("llama.cpp takes vectors only as floats. Remove the rule that packs it.")
    type = ggml_type(format, place.shape[1])
    if type == NVFP4 and (architecture := architectures.architecture_of(config.model_type)) not in _SCALE_MATRICES:
        raise QbenchError(f'llama.cpp\'s {architecture} ignores the scale of some matrices. Use "mxfp4".')
    if type == NVFP4 and (any(getattr(config, key, False) for key in ("attention_bias", "mlp_bias"))):
        raise QbenchError('llama.cpp would scale this model\'s biases with their matrices. Use "mxfp4".')
    if type == NVFP4 and not place.tensor.startswith("blk."):
        raise QbenchError('llama.cpp applies a scale for the matrix only within the layers. Use head = "q8_0".')
    return type


def _float_type(place: Place, values: Tensor) -> str:
    if not is_quantizable(place.tensor, place.shape):
        return "f32"
    return _FLOAT_TYPES.get(narrowest(values, (torch.float16, torch.bfloat16)).dtype, "f32")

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
from qbench_quantizers.gguf.container.tensors import FLOAT_TYPES, TensorInfo, ggml_name
from qbench_quantizers.gguf.conversion import architectures
from qbench_quantizers.gguf.conversion.architectures import EMBEDDING, HEAD, TensorMapping
from qbench_quantizers.gguf.conversion.convert import ModelFile
from qbench_quantizers.layers.stored_dtypes import HALF_FORMATS
from qbench_quantizers.planning.mixes import is_quantizable

_TARGET = "GGUF"
# The architectures in which llama.cpp multiplies every layer's product by its tensor `scale`.
_SCALE_MATRICES = ("llama", "qwen3")
# general.file_type for a file that is mostly one type, where the type has no mix of its own name.
_MOSTLY = {"ggml_mxfp4": FILE_TYPES["mxfp4_moe"], NVFP4: 39}


class GgufWriter:
    """Making one checks all that an outline can tell."""

    def __init__(self, outline: Outline, tokenizer: Path | None) -> None:
        skeleton = outline.skeleton
        self._mappings = architectures.tensor_mappings(skeleton)
        architectures.hyperparameters(skeleton.config)  # No scheme can mend a config that it refuses.
        rounded = next((entry.name for entry in outline.entries if entry.activations), None)
        if rounded or outline.caches:
            raise QbenchError(
                f"{rounded or 'kv_cache'}: a GGUF file holds only weights, and llama.cpp chooses how to round "
                f"{'activations' if rounded else 'its cache'}. Export a scheme without "
                f"{'activations' if rounded else 'kv_cache'}, or use compressed-tensors."
            )
        entries = {entry.name: entry for entry in outline.entries if entry.format}
        self._types: dict[TensorMapping, str] = {}  # of the packed weights
        moves: dict[tuple[str, str], str] = {}
        for mapping in self._mappings:
            if (entry := entries.get(mapping.parameter)) is None:
                continue
            format = get_format(str(entry.format))
            try:
                type = self._types[mapping] = _type_at(mapping, format, skeleton.config)
            except QbenchError as error:
                raise refusal(entry, _TARGET, str(error)) from None
            ours, theirs = format.nbytes(*mapping.shape), TensorInfo(mapping.tensor, mapping.shape, type).nbytes
            if theirs > ours:
                bits = (f"{8 * nbytes / entry.numel:.4g}" for nbytes in (theirs, ours))
                moves.setdefault((format.name, type), "{} bits per weight, against {}".format(*bits))
        generation = outline.generation_config if isinstance(outline, Contents) else None
        self._file = ModelFile(skeleton.config, tokenizer, outline.name, generation)
        self.notices = self._file.notices + [
            f"{name} is written as {ggml_name(type)}, with the same values in {bits}"
            for (name, type), bits in moves.items()
        ]

    def write(self, contents: Contents, path: Path) -> int:
        """Returns the file's size."""
        mappings = {mapping.tensor: mapping for mapping in self._mappings}
        if contents.shared(mappings[HEAD].parameter, mappings[EMBEDDING].parameter):
            del mappings[HEAD]
        types = {
            one: self._types.get(one) or _float_type(one, contents.floats[one.parameter]) for one in mappings.values()
        }
        for mapping in (one for one, type in types.items() if type == NVFP4):
            scale = tensor_scale(contents.packed[mapping.parameter].tensor())
            self._file.vectors[mapping.tensor.removesuffix("weight") + "scale"] = scale

        def rows(mapping: TensorMapping) -> Iterator[Tensor]:
            if mapping in self._types:
                yield ggml_rows(contents.packed[mapping.parameter].tensor(), types[mapping])
            else:
                values = contents.floats[mapping.parameter].to("cpu", getattr(torch, FLOAT_TYPES[types[mapping]]))
                yield values.T if mapping.transposed else values

        return self._file.write(path, self._file_type(contents.mix), types, rows)

    def _file_type(self, mix: str | None) -> int:
        if mix in FILE_TYPES:
            return FILE_TYPES[str(mix)]
        weights: Counter[str] = Counter()
        for mapping, type in self._types.items():
            weights[type] += mapping.shape[0] * mapping.shape[1]
        return (FILE_TYPES | _MOSTLY)[weights.most_common(1)[0][0]]


def _type_at(mapping: TensorMapping, format: Format, config: Any) -> str:
    if len(mapping.shape) != 2:
        raise QbenchError("llama.cpp takes vectors only as floats. Remove the rule that packs it.")
    type = ggml_type(format, mapping.shape[1])
    if type == NVFP4 and (architecture := architectures.architecture_of(config.model_type)) not in _SCALE_MATRICES:
        raise QbenchError(f'llama.cpp\'s {architecture} ignores the scale of some matrices. Use "mxfp4".')
    if type == NVFP4 and (any(getattr(config, key, False) for key in ("attention_bias", "mlp_bias"))):
        raise QbenchError('llama.cpp would scale this model\'s biases with their matrices. Use "mxfp4".')
    if type == NVFP4 and not mapping.tensor.startswith("blk."):
        raise QbenchError('llama.cpp applies a scale for the matrix only within the layers. Use head = "q8_0".')
    return type


def _float_type(mapping: TensorMapping, values: Tensor) -> str:
    if not is_quantizable(mapping.tensor, mapping.shape):
        return "f32"
    return HALF_FORMATS.get(narrowest(values, (torch.float16, torch.bfloat16)).dtype, "f32")

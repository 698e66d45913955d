"""Which of a checkpoint's tensors each tensor of a GGUF file is read from."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from qbench_quantizers.checkpoint.models import wrong_shape
from qbench_quantizers.checkpoint.tensors import RowReader
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.compat.checkpoint_loading import loaded_names
from qbench_quantizers.gguf.conversion.architectures import EMBEDDING, HEAD, TensorMapping, tensor_mappings

# A checkpoint may hold a matrix for each expert, where the model and the file have a stack.
_ONE_EXPERT = re.compile(r".*\.experts\.(\d+)\.(\w+)\.weight")
_PROJECTIONS = {0: ("gate_proj", "w1"), 1: ("up_proj", "w3"), None: ("down_proj", "w2")}  # by `TensorMapping.half`


def find_sources(model: Any, checkpoint: RowReader) -> tuple[dict[TensorMapping, list[str]], list[str]]:
    """Return the checkpoint's names for each tensor of the file, and the names that the model has no place for."""
    mappings = {mapping.tensor: mapping for mapping in tensor_mappings(model)}
    candidates: dict[str, list[str]] = {}
    state = dict(model.named_parameters(remove_duplicate=False))
    for name, parameter in loaded_names(model, checkpoint.shapes, state).items():
        candidates.setdefault(parameter, []).append(name)
    stored = {}
    for tensor, mapping in mappings.items():
        if names := _choose(mapping, candidates.get(mapping.parameter, []), checkpoint):
            stored[tensor] = names
    of_tower = candidates.keys() - {mapping.parameter for mapping in mappings.values()}
    unused = set(checkpoint.shapes).difference(*stored.values(), *(candidates[name] for name in of_tower))

    # Like transformers, take a tied pair from either name, and keep the two apart if both are stored and differ.
    if model.get_input_embeddings().weight is model.get_output_embeddings().weight:
        head = stored.get(HEAD)
        if head is None or _same_values(checkpoint, stored.setdefault(EMBEDDING, head)[0], head[0]):
            del mappings[HEAD]
    if missing := [mapping.parameter for tensor, mapping in mappings.items() if tensor not in stored]:
        raise QbenchError(
            f"the checkpoint lacks {len(missing)} of the model's weights, such as {missing[0]}. "
            "Name a whole causal language model."
        )
    return {mapping: stored[tensor] for tensor, mapping in mappings.items()}, sorted(unused)


def source_rows(checkpoint: RowReader, mapping: TensorMapping, names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
    """Yield a tensor's rows, whole heads at a time and in the model's order, each with its name in the checkpoint."""
    for name in names:
        for chunk in checkpoint.chunks(name, mapping.head_size or 1, transposed=mapping.transposed):
            yield name, mapping.part(chunk) if chunk.ndim == 3 else chunk


def _choose(mapping: TensorMapping, names: list[str], checkpoint: RowReader) -> list[str]:
    """The one tensor that fills the parameter, or one for each expert in turn. Nothing if any is missing."""
    pieces = [found for name in names if len(mapping.shape) == 3 and (found := _ONE_EXPERT.fullmatch(name))]
    if pieces:
        own = {int(found[1]): found[0] for found in pieces if found[2] in _PROJECTIONS[mapping.half]}
        chosen = [own[expert] for expert in range(mapping.shape[0]) if expert in own]
        chosen, expected = chosen if len(chosen) == mapping.shape[0] else [], mapping.shape[1:]
    else:
        chosen, expected = [mapping.parameter] if mapping.parameter in names else names[:1], mapping.model_shape
    for name in chosen:
        if checkpoint.shapes[name] != expected:
            raise wrong_shape(name, checkpoint.shapes[name], expected)
    return chosen


def _same_values(checkpoint: RowReader, first: str, second: str) -> bool:
    return first == second or all(map(torch.equal, checkpoint.chunks(first), checkpoint.chunks(second)))

"""Where each parameter of a transformers model lies in a GGUF file."""

import re
from dataclasses import dataclass
from typing import Any, TypeVar

import gguf
import torch
from torch import Tensor

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.gguf.conversion.families import family_of
from qbench_quantizers.gguf.conversion.hyperparameters import head_size
from qbench_quantizers.kinds import is_transposed
from qbench_quantizers.layers.stored_dtypes import stored_dtype

EMBEDDING, HEAD = "token_embd.weight", "output.weight"

_Value = TypeVar("_Value")
# A mixture of experts. The model holds each expert's gate and up projection as one matrix, and a file apart.
_EXPERT_TENSORS = {
    r"gate\.weight|router(\.layer)?\.weight": ("ffn_gate_inp",),
    r"experts\.gate_up_proj|input_linear\.weight": ("ffn_gate_exps", "ffn_up_exps"),
    r"experts\.down_proj|output_linear\.weight": ("ffn_down_exps",),
}


@dataclass(frozen=True)
class TensorMapping:
    """A tensor of a GGUF file, and the parameter that it comes from. A tied head has one, which a file may lack."""

    parameter: str
    tensor: str
    shape: tuple[int, ...]  # in the file, so [out, in] or [experts, out, in]
    transposed: bool = False  # the model holds it [in, out]
    # llama.cpp's Llama rotates neighbouring rows of a head together, and transformers' rows half a head apart.
    head_size: int | None = None
    offset: float = 0.0  # what the file's floats have more than the model's
    half: int | None = None  # which half of each expert's rows it is, if not all

    @property
    def model_shape(self) -> tuple[int, ...]:
        if self.half is not None:
            return self.shape[0], 2 * self.shape[1], self.shape[2]
        return self.shape[:: -1 if self.transposed else 1]

    def part(self, stack: Tensor) -> Tensor:
        """This tensor's rows of the parameter's matrices. Each row is packed alone, so the rows may be bytes."""
        return stack if self.half is None else stack.chunk(2, -2)[self.half]

    def to_file(self, rows: Tensor) -> Tensor:
        """Change the rows of whole heads from the model's order and values to the file's."""
        rows = rows + self.offset if self.offset else rows
        return rows if self.head_size is None else _regroup(rows, 2, self.head_size // 2)

    def to_model(self, rows: Tensor) -> Tensor:
        """Reverse `to_file`."""
        rows = rows - self.offset if self.offset else rows
        return rows if self.head_size is None else _regroup(rows, self.head_size // 2, 2)


def tensor_mappings(model: Any) -> list[TensorMapping]:
    """Return the mappings of each name of each parameter, in the model's order. It may be on the meta device.

    A vision tower's parameters have none: llama.cpp keeps those in another file.
    """
    config = getattr(model, "config", None)
    if config is None or not hasattr(model, "lm_head"):
        raise QbenchError(
            f"a GGUF file holds a causal language model, and this is a {type(model).__name__}. "
            "Pass what AutoModelForCausalLM loads."
        )
    family, config = family_of(config.model_type), config.get_text_config()
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family.architecture)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    found = []
    for name, parameter in model.named_parameters(remove_duplicate=False):
        plain, shape = name.replace(family.language_model or "model", "model", 1), tuple(parameter.shape)
        if family.language_model and plain == name and not name.startswith("lm_head."):
            continue
        if family.has_experts and (experts := _expert_mappings(name, shape)):
            found += experts
            continue
        tensor = HEAD if name == "lm_head.weight" else names.get_name(plain, try_suffixes=(".weight", ".bias"))
        if tensor is None or parameter.ndim > 2:
            raise QbenchError(
                f"{name}: llama.cpp's {family.architecture} has no such tensor. Use the unmodified model."
            )
        transposed = parameter.ndim == 2 and is_transposed(model.get_submodule(name.rpartition(".")[0]))
        rotated = family.pairs_rows and tensor.split(".")[-2] in ("attn_q", "attn_k")
        offset = family.norm_offset if tensor.endswith("norm.weight") else 0.0
        shape = shape[:: -1 if transposed else 1]
        found.append(TensorMapping(name, tensor, shape, transposed, head_size(config) if rotated else None, offset))
    return found


def by_parameter(model: Any) -> dict[str, list[TensorMapping]]:
    """The one or two mappings of each name of each parameter."""
    found: dict[str, list[TensorMapping]] = {}
    for mapping in tensor_mappings(model):
        found.setdefault(mapping.parameter, []).append(mapping)
    return found


def by_tensor(model: Any, values: dict[str, _Value]) -> dict[str, _Value]:
    """Give the values that are named after parameters the names of those parameters' tensors."""
    return {one.tensor: values[one.parameter] for one in tensor_mappings(model) if one.parameter in values}


def tower_dtypes(model: Any) -> dict[str, torch.dtype]:
    """The stored dtype of each parameter that a file does not hold."""
    mapped = by_parameter(model)
    places = (name.rpartition(".") for name, _ in model.named_parameters() if name not in mapped)
    return {f"{path}.{own}": stored_dtype(model.get_submodule(path), own) for path, _, own in places}


def _expert_mappings(name: str, shape: tuple[int, ...]) -> list[TensorMapping]:
    for pattern, kinds in _EXPERT_TENSORS.items():
        if found := re.fullmatch(rf"model\.layers\.(\d+)\.(mlp|block_sparse_moe)\.({pattern})", name):
            tensors = [f"blk.{found[1]}.{kind}.weight" for kind in kinds]
            if len(tensors) == 1:
                return [TensorMapping(name, tensors[0], shape)]
            halved = (shape[0], shape[1] // 2, shape[2])
            return [TensorMapping(name, tensor, halved, half=half) for half, tensor in enumerate(tensors)]
    return []


def _regroup(rows: Tensor, outer: int, inner: int) -> Tensor:
    return torch.unflatten(rows, 0, (-1, outer, inner)).transpose(1, 2).flatten(0, 2)

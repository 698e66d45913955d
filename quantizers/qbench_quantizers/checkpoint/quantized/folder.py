"""A quantized checkpoint's files, shown as the float tensors that they stand for."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qbench_quantizers.checkpoint.files import CONFIG, quantization_config, read_table
from qbench_quantizers.checkpoint.quantized.compressed_tensors import CompressedTensors
from qbench_quantizers.checkpoint.quantized.floats import FbgemmFp8, Fp8, Mxfp4
from qbench_quantizers.checkpoint.quantized.integers import AutoRound, AutoRoundAwq, Awq, Gptq
from qbench_quantizers.checkpoint.quantized.layout import CACHE_RANGE, CodedWeight, Header, Layout, UnknownVariantError
from qbench_quantizers.checkpoint.quantized.matrices import Matrix
from qbench_quantizers.common.errors import QbenchError, at, first_line

_LAYOUTS: dict[str, type[Layout]] = {
    "awq": Awq,
    "auto-round": AutoRound,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": FbgemmFp8,
    "fp8": Fp8,
    "gptq": Gptq,
    "mxfp4": Mxfp4,
}
# The packages that transformers needs for each.
_LIBRARIES = {
    "awq": ("gptqmodel",),
    "auto-round": ("auto-round",),
    "compressed-tensors": ("compressed-tensors",),
    "fp8": ("kernels",),
    "gptq": ("gptqmodel", "optimum"),
}
_FP8_GPU = (8, 9)  # on anything less, transformers decodes the weights and leaves the activations float
_INPUT_RANGE = re.compile(r"\.input_(scale|zero_point|global_scale)$")
# Their layers are Conv1D, whose float weights are stored [in, out].
_TRANSPOSING = ("gpt2", "openai-gpt")


def layout_of(
    folder: Path, headers: Mapping[str, Header] | None = None, read: Callable[[str], Tensor] | None = None
) -> Layout | None:
    """The checkpoint's layout. None if it is float, or another library's to load. Its config is enough to check it."""
    settings = quantization_config(folder) or {}
    if (kind := _LAYOUTS.get(str(settings.get("quant_method")))) is None:
        return None
    if kind is AutoRound and "awq" in str(settings.get("packing_format") or settings.get("backend")):
        kind = AutoRoundAwq
    try:
        return kind(settings, headers or {}, read or dict[str, Tensor]().__getitem__)
    except (AttributeError, KeyError, TypeError) as error:  # a list in the place of a table, or the like
        raise QbenchError(
            f"{CONFIG}: its quantization_config is not laid out as {settings['quant_method']} writes one "
            f"({type(error).__name__}: {first_line(error)}). Use the config that was saved with these weights."
        ) from None


def candidate_layout(folder: Path) -> Layout | None:
    """As `layout_of`, for a scheme's checkpoint: a variant that qbench does not read is its library's to load."""
    try:
        return layout_of(folder)
    except UnknownVariantError as error:
        packages = _LIBRARIES[method := (quantization_config(folder) or {})["quant_method"]]
        if method == "fp8" and not (torch.cuda.is_available() and torch.cuda.get_device_capability() >= _FP8_GPU):
            raise QbenchError(f"{error} transformers runs it as it is meant only on a GPU that has FP8.") from None
        if not all(find_spec(one.replace("-", "_")) for one in packages):
            raise QbenchError(f"{error} To load it with its library, run `pip install {' '.join(packages)}`.") from None
        return None


class QuantizedFolder:
    """The weights that a checkpoint stores as codes. Each is read and decoded when it is asked for."""

    def __init__(self, folder: Path, layout: Layout) -> None:
        self.layout = layout
        transposes = isinstance(layout, Gptq) and read_table(folder / CONFIG).get("model_type") in _TRANSPOSING
        self.weights: dict[str, CodedWeight] = {
            one.name: replace(one, transposed=True) if transposes and one.name != "lm_head.weight" else one
            for one in layout.weights()
        }
        parts = {part for one in self.weights.values() for part in one.parts}
        if twice := min(self.weights.keys() & layout.headers.keys() - parts, default=None):
            raise QbenchError(
                f"it holds {twice} both as floats and as codes. Remove the files of the other checkpoint."
            )
        others = [name for name in layout.headers if name not in parts]
        self.ranges = [name for name in others if CACHE_RANGE.search(name) or _INPUT_RANGE.search(name)]
        # What a float checkpoint would not have.
        self.hidden = frozenset((*parts, *self.ranges))

    def nbytes(self, name: str) -> int:
        return sum(self.layout.headers[part].nbytes for part in self.weights[name].parts)

    def format(self, name: str) -> str:
        """The weight's format, after its library's name unless that says the same."""
        method, own = self.layout.method, self.weights[name].encoding.name
        return own if own.startswith(method) else f"{method} {own}"

    def dtype(self, name: str) -> torch.dtype:
        """The narrowest dtype that is sure to hold the weight's values."""
        return torch.bfloat16 if self.weights[name].encoding.is_mx else torch.float32

    def shape(self, name: str) -> tuple[int, ...]:
        *stack, rows, cols = (weight := self.weights[name]).shape
        return (*stack, cols, rows) if weight.transposed else weight.shape

    def matrices(self, name: str) -> Iterator[Matrix]:
        with at(name):
            yield from self.weights[name].matrices()

    def decode(self, name: str) -> Tensor:
        """The float tensor, as a float checkpoint would store it."""
        weight, out = self.weights[name], torch.empty(self.shape(name), dtype=self.dtype(name), device="cpu")
        with at(name):
            for place, matrix in zip(out.view(-1, *out.shape[-2:]), weight.matrices(), strict=True):
                place.copy_(matrix.values().T if weight.transposed else matrix.values())
        return out

    def is_idle(self, name: str) -> bool:
        """Whether a tensor is the bias of zeros that AutoGPTQ gives every layer, even one that has none."""
        is_bias = name.endswith(".bias") and f"{name.removesuffix('bias')}weight" in self.weights
        return is_bias and name in self.layout.headers and not self.layout.read(name).any()


def drop_quantization(config: Any) -> Any:
    """Makes transformers' config that of the float model, and returns it."""
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config

"""Works out from a module what kind of parameter it holds, and which of its axes is the output channel."""

import math
import sys
from typing import NamedTuple

from torch import nn

from qbench_quantizers.forms import Form, Kind, swapped
from qbench_quantizers.layers.discovery import matmul_parameters

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# transformers' experts that are outside its registry have no flags. True: they are stored [experts, in, out].
_UNFLAGGED_EXPERTS = {
    "Llama4TextExperts": True,
    "LongcatFlashExperts": False,
    "JetMoeParallelExperts": False,
    "GraniteMoeParallelExperts": False,
    "GraniteMoeSharedParallelExperts": False,
    "GraniteMoeHybridParallelExperts": False,
}
# A last axis this short is a kernel's width, and a scale for each such row would cost more than the row.
_WIDEST_KERNEL = 7


class Use(NamedTuple):
    kind: Kind
    form: Form


def use_of(module: nn.Module, attribute: str, shape: tuple[int, ...]) -> Use:
    """How a module uses a parameter of that shape, which may be float or packed."""
    if known := module.__dict__.get("_packed_uses", {}).get(attribute):
        return Use(*known)
    if attribute == "weight":
        if len(shape) == 2 and packable_base(module):
            return Use(Kind.LAYER, _matrices(shape, transposed=is_transposed(module)))
        if len(shape) > 2 and isinstance(module, _CONVOLUTIONS):
            return Use(Kind.CONVOLUTION, Form(shape, (shape[0], math.prod(shape[1:]))))
        if len(shape) > 2 and isinstance(module, _TRANSPOSED_CONVOLUTIONS):
            return Use(Kind.BARE, Form(shape, (shape[1], shape[0] * math.prod(shape[2:])), (0, 1)))
    if len(shape) == 3 and (transposed := _experts_are_transposed(module, attribute)) is not None:
        return Use(Kind.EXPERTS, _matrices(shape, transposed=transposed))
    if len(shape) == 2 and matmul_parameters(module).get(attribute):
        return Use(Kind.BARE, _matrices(shape, transposed=True))
    return Use(Kind.BARE, Form(shape, _bare_matrices(shape)))


def packable_base(module: nn.Module) -> type[nn.Module] | None:
    """Which of Linear, Conv1D and Embedding the module is, if any."""
    return next((base for base in (nn.Linear, nn.Embedding, conv1d_class()) if base and isinstance(module, base)), None)


def is_transposed(module: nn.Module) -> bool:
    return packable_base(module) not in (None, nn.Linear, nn.Embedding)


def conv1d_class() -> type[nn.Module] | None:
    """GPT-2's Conv1D class, or None if it is not imported. Other models need not wait for transformers."""
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def registry_projections(module: nn.Module) -> tuple[str, ...]:
    """The names of the up and down projections, if transformers' experts registry runs the module."""
    state = module.__dict__
    if not all(key in state for key in ("config", "is_transposed", "has_bias")):
        return ()
    return "gate_up_proj" if state.get("has_gate", True) else "up_proj", "down_proj"


def _experts_are_transposed(module: nn.Module, attribute: str) -> bool | None:
    """Whether a stack of experts is stored [experts, in, out]. None if it is not a stack of known layout."""
    if attribute in registry_projections(module):
        return bool(module.is_transposed)
    names = (base.__name__ for base in type(module).__mro__)
    return next((_UNFLAGGED_EXPERTS[name] for name in names if name in _UNFLAGGED_EXPERTS), None)


def _matrices(shape: tuple[int, ...], *, transposed: bool) -> Form:
    return Form.of_matrices(swapped(shape) if transposed else shape, transposed=transposed)


def _bare_matrices(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) < 2:
        return 1, math.prod(shape)
    if len(shape) == 2 or shape[-1] <= _WIDEST_KERNEL:
        return shape[0], math.prod(shape[1:])
    return math.prod(shape[:-2]), *shape[-2:]

"""Holds a float32 model's unquantized weights in the 16 bits that `stored_dtypes` has labelled them with.

The bf16 and f16 kernels compute in float32 from those bytes. So the model has its checkpoint's size in memory, reads
that many bytes for each token, and gives the float32 model's outputs, but for the order of its sums.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from qbench_quantizers.activations.quantizer import ATTRIBUTE as QUANTIZERS
from qbench_quantizers.compat.model_building import settle_weights
from qbench_quantizers.compat.tensor_subclasses import end_offloading
from qbench_quantizers.forms import Form, Kind
from qbench_quantizers.kinds import Use
from qbench_quantizers.layers.blocks import home_of, read_again, reader
from qbench_quantizers.layers.discovery import is_bypassed
from qbench_quantizers.layers.inventory import describe_model
from qbench_quantizers.layers.mapped import Read
from qbench_quantizers.layers.parameters import install, packed_names, use_at
from qbench_quantizers.layers.stored_dtypes import HALF_FORMATS, labelled
from qbench_quantizers.modules import packed_weights, unpack_parameters
from qbench_quantizers.packed import PackedTensor
from qbench_quantizers.packed_weight import PackedWeight
from qbench_quantizers.planning.roles import ParameterInfo, Role

_DTYPES = {format: dtype for dtype, format in HALF_FORMATS.items()}
# They are small, and models compute with them directly, which would decode them at each step.
_STAY_WIDE = (Role.BIAS, Role.ROUTER, Role.SHORT_CONVOLUTION)


def narrow(model: nn.Module) -> None:
    """Puts each labelled matrix on a 16-bit kernel. Norms and other small tensors are float32 copies of theirs."""
    labels = {id(module.get_parameter(name)): dtype for module, name, dtype in labelled(model)}
    if not labels:
        return
    settle_weights(model)
    for module in {module for module, _, _ in labelled(model)}:
        end_offloading(module)
    for one in describe_model(model)[0]:
        names = [place.name for place in one.locations]
        parameter = model.get_parameter(one.name)
        if (dtype := labels.get(id(parameter))) is None:
            continue
        if one.obstacle or not _has_kernel(one) or any(_is_needed_plain(model, name, one.kind) for name in names):
            parameter.data = parameter.data.float()
            continue
        read = reader(parameter) if home_of(parameter) else None
        values = torch.empty(one.form.packed_shape, dtype=dtype) if read else one.form.arrange(parameter.detach())
        weight = PackedWeight(as_packed(values.to(dtype)), torch.empty(0).float())
        install(model, names, weight, Use(one.kind, one.form))
        if read:  # a split model's bytes stay in its checkpoint
            read_again(weight, partial(_narrow_bytes, read, one.form, dtype))


def _narrow_bytes(read: Read, form: Form, dtype: torch.dtype) -> Tensor:
    return as_packed(form.arrange(read()).to(dtype)).planes["data"]


@contextmanager
def widened(model: nn.Module) -> Iterator[None]:
    """A context in which a model that was narrowed, or was released packed, has float32 parameters again."""
    released = {one: (names, use_at(model, names[0])) for one, names in packed_names(model).items()}
    released = {one: place for one, place in released.items() if one.format.name not in _DTYPES}
    unpack_parameters(model)
    try:
        yield
    finally:
        for weight, (names, use) in released.items():
            install(model, names, weight, use)
        narrow(model)


def as_packed(weight: Tensor) -> PackedTensor:
    """A bfloat16 or float16 weight [..., out, in] as a packed one. A contiguous weight is not copied."""
    rows = weight.contiguous().view(-1, weight.shape[-1])
    return PackedTensor(HALF_FORMATS[weight.dtype], weight.shape, {"data": rows.view(torch.uint8)})


def narrow_weight(layer: nn.Module) -> Tensor | None:
    """The 16-bit floats behind a layer's `weight`, with no copy. None unless it is held in bf16 or f16."""
    weight = packed_weights(layer).get("weight")
    if weight is None or (dtype := _DTYPES.get(weight.format.name)) is None:
        return None
    return weight.tensor().planes["data"].view(dtype)


def _has_kernel(parameter: ParameterInfo) -> bool:
    is_bare_matmul = parameter.role in (Role.MATMUL, Role.EXPERTS, Role.TOWER) and not parameter.functional
    return parameter.role not in _STAY_WIDE and (parameter.kind != Kind.BARE or is_bare_matmul)


def _is_needed_plain(model: nn.Module, name: str, kind: Kind) -> bool:
    """Whether another library's forward may assign to the parameter, or a matmul's quantizer knows it by address."""
    path = name.rpartition(".")[0]
    state = vars(model.get_submodule(path))
    return "forward" in state or (QUANTIZERS in state and (kind == Kind.BARE or is_bypassed(model, path)))

"""Multiplies one input by several linear layers in one product, on any device, with no second copy of their weights."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.activations.quantizer import Quantizer
from qbench_quantizers.compat.torch_private import has_forward_hooks
from qbench_quantizers.modules import PackedLinear
from qbench_quantizers.packed import PackedTensor, linear
from qbench_quantizers.packed_weight import PackedWeight


def runs_plainly(module: nn.Module) -> bool:
    """Whether calling the module runs its class's `forward` and nothing else."""
    return not (has_forward_hooks(module) or "forward" in vars(module))


class MergedLinear:
    """Layers that read the same input, such as the query, key and value projections.

    Neighbours that are stored alike become one weight: their tensors are moved side by side in memory, and stay the
    layers' own. Any other layer is called as it is. Make it again after moving or replacing a layer's tensors.
    """

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        runs = [list(run) for _, run in itertools.groupby(layers, _storage)]
        self.products = [_merged(run) for run in runs]

    def __call__(self, x: Tensor) -> list[Tensor]:
        """Each layer's output, perhaps as a slice of a wider tensor's last axis."""
        return [out for product in self.products for out in product(x)]


def _storage(layer: Any) -> Hashable:
    """A key that is equal for layers that can be merged."""
    if not runs_plainly(layer):
        return object()
    if type(layer) is nn.Linear and type(layer.weight) is nn.Parameter:
        return layer.weight.dtype, layer.bias is None
    if type(layer) is not PackedLinear:
        return object()
    weight: PackedWeight = layer.weight_packed
    layout = weight.format.layout
    if layout is None or not weight.enabled or weight.transform is not None or weight.shape[0] % (layout.band or 1):
        return object()
    shared = weight.tensor().planes[str(layout.shared_plane)].flatten().tolist() if layout.has_matrix_scale else ()
    return weight.format.name, layer.bias is None, tuple(shared), _rounding(weight.activations)


def _rounding(quantizer: Any) -> Hashable:
    """A key that is equal for input quantizers that give the same values."""
    if quantizer is None:
        return None
    if type(quantizer) is not Quantizer or not (runs_plainly(quantizer) and quantizer.calibrated):
        return object()
    ends = tuple(tuple(end.tolist()) for end in quantizer.range()) if quantizer.static else ()
    return quantizer.format_name, quantizer.enabled, ends


def _merged(layers: Sequence[Any]) -> Callable[[Tensor], Sequence[Tensor]]:
    first = layers[0]
    if len(layers) == 1:
        return lambda x: [first(x)]
    bias = None if first.bias is None else _side_by_side([layer.bias for layer in layers])
    if isinstance(first, nn.Linear):
        dense, widths = _side_by_side([layer.weight for layer in layers]), [len(layer.weight) for layer in layers]
        return lambda x: torch.split(nn.functional.linear(x, dense, bias), widths, -1)
    parts: list[PackedTensor] = [layer.weight_packed.tensor() for layer in layers]
    widths, layout = [part.shape[0] for part in parts], parts[0].format.layout
    assert layout is not None
    planes = {}
    for name, plane in parts[0].planes.items():
        every = [part.planes[name] for part in parts]
        if name != layout.shared_plane:
            planes[name] = _side_by_side(every)
        else:
            planes[name] = plane if layout.has_matrix_scale else torch.cat(every, 1)
    packed = PackedTensor(parts[0].format, (sum(widths), parts[0].shape[1]), planes)
    quantizer = first.weight_packed.activations
    multiply = linear if quantizer is None else quantizer.multiply
    return lambda x: torch.split(multiply(x, packed, bias), widths, -1)


def _side_by_side(tensors: Sequence[Tensor]) -> Tensor:
    """The tensors' rows as one tensor, of which each is from now on a slice."""
    first, lengths = tensors[0].data, [len(tensor) for tensor in tensors]
    starts = itertools.accumulate((tensor.nbytes for tensor in tensors), initial=first.data_ptr())
    if all(
        one.is_contiguous()
        and (one.data_ptr(), one.untyped_storage().data_ptr()) == (start, first.untyped_storage().data_ptr())
        for one, start in zip(tensors, starts, strict=False)
    ):
        return first.as_strided((sum(lengths), *first.shape[1:]), first.stride())
    with torch.inference_mode(first.is_inference()), torch.no_grad():
        joined = torch.cat([tensor.data for tensor in tensors])
        for tensor, rows in zip(tensors, torch.split(joined, lengths), strict=True):
            tensor.data = rows
    return joined

"""How many bytes of weights a decode step reads, found by watching a few steps."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qbench.compat.torch import tree_leaves
from qbench_quantizers.compat.tensor_subclasses import stored_bytes
from qbench_quantizers.layers.weight_view import WeightView
from qbench_quantizers.modules import PackedEmbedding, PackedLayer, packed_weights
from qbench_quantizers.packed_weight import PackedWeight

Weight = Tensor | PackedWeight


def weight_bytes_per_step(model: nn.Module, generate: Callable[[], object]) -> int | None:
    """The mean bytes of weights that a forward pass of `generate` reads, leaving out the prompt's.

    A tied weight counts once, a table for the rows looked up, and a stack of experts for those chosen. None when the
    chosen experts cannot be seen, or another library's layers read their codes out of sight.
    """
    if any(map(_holds_third_party_codes, model.modules())):
        return None
    watcher = _Watcher(model)
    with ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(watcher.start_pass))
        for module in model.modules():
            if _is_table(module) or _is_experts(module):
                hooks.enter_context(module.register_forward_pre_hook(watcher.enter_sparse))
                hooks.enter_context(module.register_forward_hook(watcher.leave_sparse, with_kwargs=True))
            elif isinstance(module, PackedLayer | nn.Linear):
                hooks.enter_context(module.register_forward_hook(watcher.leave_layer))
        with watcher:
            generate()
    steps = watcher.passes[1:]
    return None if watcher.blind else round(sum(sum(read.values()) for read in steps) / len(steps))


def _is_table(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | PackedEmbedding)


def _is_experts(module: nn.Module) -> bool:
    count = getattr(module, "num_experts", None)
    return any(len(weight.shape) == 3 and weight.shape[0] == count for weight in _own_weights(module))


def _holds_third_party_codes(module: nn.Module) -> bool:
    """Whether it is a linear layer with no float weight, such as bitsandbytes' and GPTQ's."""
    if isinstance(module, PackedLayer) or "Linear" not in type(module).__name__ or any(module.children()):
        return False
    weight = getattr(module, "weight", None)
    return not (isinstance(weight, Tensor) and weight.is_floating_point()) and bool(module.state_dict())


def _own_weights(module: nn.Module) -> Iterator[Weight]:
    yield from module.parameters(recurse=False)
    yield from packed_weights(module).values()


def _nbytes(weight: Weight) -> int:
    return weight.nbytes if isinstance(weight, PackedWeight) else stored_bytes([weight])


class _Watcher(TorchFunctionMode):
    """Sees weights as they go into torch's functions, since a model may use a layer's weight and never call it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._sizes = {id(weight): _nbytes(weight) for module in model.modules() for weight in _own_weights(module)}
        self._inside_sparse = 0
        self.passes: list[dict[int, float]] = []  # the bytes read of each weight
        self.blind = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # A call that returns no tensor has read only a dtype or a shape.
        if self.passes and not self._inside_sparse and _tensors(result):
            for weight in _tensors((args, kwargs)):
                if isinstance(weight, nn.Parameter):
                    self._read(weight, 1)
        return result

    def start_pass(self, *_: object) -> None:
        self.passes.append({})

    def enter_sparse(self, *_: object) -> None:
        self._inside_sparse += 1

    def leave_sparse(self, module: Any, args: Any, kwargs: Any, result: Any) -> None:
        if len(self.passes) == 1:
            share = 1.0  # the prompt's pass is not counted
        elif _is_table(module):
            rows = _tensors(result)[0].reshape(-1, module.weight.shape[1])
            share = len(rows.cpu().unique(dim=0)) / len(module.weight)
        else:
            chosen = [tensor for tensor in _tensors((args, kwargs)) if not tensor.is_floating_point()]
            self.blind |= len(chosen) != 1
            share = len(chosen[0].unique()) / module.num_experts if chosen else 1
        for weight in _own_weights(module):
            self._read(weight, min(share, 1))
        self._inside_sparse -= 1

    def leave_layer(self, module: Any, *_: object) -> None:
        for weight in (module.weight, getattr(module, "bias", None)):
            if weight is not None:
                self._read(weight, 1)

    def _read(self, weight: Weight, share: float) -> None:
        key, read = id(weight.source if isinstance(weight, WeightView) else weight), self.passes[-1]
        if key in self._sizes:
            read[key] = max(read.get(key, 0), share * self._sizes[key])


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]

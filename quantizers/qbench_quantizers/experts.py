"""Runs a stack of experts one matrix at a time, as an implementation in transformers' experts registry."""

import copy
import functools
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.compat.model_building import experts_activation, experts_implementation, post_expert_norm
from qbench_quantizers.kinds import registry_projections, use_of
from qbench_quantizers.layers.weight_source import FloatWeight, Source
from qbench_quantizers.layers.weight_view import WeightView

IMPLEMENTATION = "qbench"

_routing: ContextVar[tuple[Tensor, int] | None] = ContextVar("routing", default=None)


def routed_tokens() -> tuple[Tensor, int] | None:
    """While an expert runs: where its tokens lie in the flattened batch, and how many tokens that batch has."""
    return _routing.get()


def choose_implementation(module: nn.Module) -> None:
    """Sends the module to our implementation while a projection is packed or watched, and back when none is."""
    if not (names := registry_projections(module)):
        return
    config = module.__dict__["config"]
    own = config.shared if isinstance(config, _OurConfig) else config
    is_ours = any(isinstance(getattr(module, name, None), WeightView) for name in names)
    module.__dict__["config"] = _OurConfig(own) if is_ours else own


class _OurConfig:
    """One module's view of the model's config, which float experts and other models share and must keep as it is."""

    def __init__(self, shared: Any) -> None:
        self.shared = shared

    @property
    def _experts_implementation(self) -> str:
        _register()  # An unpickled model may be the first in its process.
        return IMPLEMENTATION

    def __getattr__(self, name: str) -> Any:
        if name == "shared" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.shared, name)


@functools.cache
def _register() -> None:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    # Which experts run depends on the data, so there is no one graph to compile.
    ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, torch.compiler.disable(_forward))


def _forward(module: Any, hidden_states: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
    names = registry_projections(module)
    weights = [_source(module, name) for name in names]
    if isinstance(module.config, _OurConfig) and _all_switched_off(weights):
        return _float_forward(module, hidden_states, *args, **kwargs)
    # Models differ in what they call these two.
    chosen, shares = sorted((*args, *kwargs.values()), key=torch.is_floating_point)
    up, down = weights
    up_bias, down_bias = (getattr(module, f"{name}_bias") if module.has_bias else None for name in names)

    (tokens, top_k), experts = chosen.shape, chosen.flatten()
    stack = getattr(module, names[1]).shape
    count, width = stack[0], stack[2 if module.is_transposed else 1]
    outputs = hidden_states.new_zeros(tokens * top_k, width)
    in_order, order = experts.sort(stable=True)
    hit, sizes = in_order.unique_consecutive(return_counts=True)
    for expert, slots in zip(hit.tolist(), order.split(sizes.tolist()), strict=True):
        if not 0 <= expert < count:  # it stands for no expert
            continue
        rows = slots // top_k
        earlier = _routing.set((rows, tokens))
        try:
            inner = up.multiply(hidden_states[rows], None if up_bias is None else up_bias[expert], expert)
            inner = experts_activation(module, inner, gated=names[0] == "gate_up_proj")
            result = down.multiply(inner, None if down_bias is None else down_bias[expert], expert)
        finally:
            _routing.reset(earlier)
        outputs.index_copy_(0, slots, result.to(outputs.dtype))
    outputs = post_expert_norm(module, outputs, experts.clamp(max=count - 1))
    return (outputs.view(tokens, top_k, width) * shares[..., None]).sum(1).to(hidden_states.dtype)


def _source(module: nn.Module, name: str) -> Source:
    value = getattr(module, name)
    if isinstance(value, WeightView):
        return value.source
    return FloatWeight(module, name, use_of(module, name, tuple(value.shape)).form)


def _all_switched_off(weights: list[Source]) -> bool:
    return all(not one.watchers if isinstance(one, FloatWeight) else not one.enabled for one in weights)


def _float_forward(module: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """The model's own implementation on the kept floats, so that the result is the float model's to the bit."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    plain = copy.copy(module)
    plain.__class__ = getattr(module, "_float_class", type(module))
    plain.__dict__["config"] = config = module.config.shared
    for name in registry_projections(module):
        value = getattr(module, name)
        plain.__dict__[name] = value.decode() if isinstance(value, WeightView) else value
    if experts_implementation(config) == IMPLEMENTATION:
        return _forward(plain, *args, **kwargs)
    # A subclass's forward has run already, so this starts from the one that the registry wraps.
    forwards = (vars(base).get("forward") for base in type(plain).__mro__)
    eager = next(forward.__wrapped__ for forward in forwards if forward and hasattr(forward, "__wrapped__"))
    result: Tensor = ALL_EXPERTS_FUNCTIONS.get(experts_implementation(config), eager)(plain, *args, **kwargs)
    return result

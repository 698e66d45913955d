"""Compiles a decode step into one graph, which is then called directly."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.nn.functional import scaled_dot_product_attention

from qbench.compat.torch import compile_graph, forget_compilations
from qbench_kernels import graphs, ops
from qbench_kernels.errors import QbenchError
from qbench_quantizers.modules import PackedEmbedding, PackedLinear, PackedModule

# The inputs never change, so there is nothing to check at each step.
_INDUCTOR_OPTIONS = {"size_asserts": False, "alignment_asserts": False}
_RESHAPING = ("view", "reshape", "transpose", "contiguous", "to")
_layers: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_results: dict[int, tuple[torch.Size, torch.dtype]] = {}


class CompiledStep:
    """Runs `step` once, compiled, and again at each call.

    `step` must keep all its state in tensors that it changes in place. A call runs the graph on those same tensors
    with no guards before it, so it can never compile again.
    """

    def __init__(self, step: Callable[[], Tensor], backend: str) -> None:
        self._backend = backend
        me = weakref.proxy(self)  # Dynamo keeps every backend for ever, and this one leads to the model's weights.
        compiled = torch.compile(step, backend=lambda *traced: me._compile(*traced), fullgraph=True, dynamic=False)
        try:
            self.first_result: Tensor = compiled()
            self._place = next(place for place, one in enumerate(self._outputs) if one is self.first_result)
        finally:
            # Dynamo allows one function only a few compilations, and every model and batch size shares this one.
            forget_compilations(step)

    def __call__(self) -> Tensor:
        logits: Tensor = self._graph(*self._inputs)[self._place]
        return logits

    def _compile(self, module: GraphModule, examples: list[Any]) -> Callable[..., object]:
        _refuse_whole_decoding(module)
        _open_up_attention(module)
        self._weights = graphs.bind_weights(module, examples)
        self._graph = compile_graph(module, examples, self._backend, _INDUCTOR_OPTIONS)
        me = weakref.proxy(self)
        return lambda *inputs: me._first_call(*inputs)

    def _first_call(self, *inputs: Any) -> object:
        self._inputs = inputs
        self._outputs = self._graph(*inputs)
        return self._outputs


def _refuse_whole_decoding(module: GraphModule) -> None:
    """Refuses a graph that would decode a whole weight to floats at every step, which the eager model avoids."""
    if any(node.target is ops.decode and node.args[0] is None and _is_read(node) for node in module.graph.nodes):
        raise QbenchError("the model's code computes with a packed weight directly, not through its layer")


def _is_read(node: Node) -> bool:
    """Whether a node's values are used. A weight that is only reshaped, for its dtype or size, is never decoded."""
    return any(user.op != "call_method" or user.target not in _RESHAPING or _is_read(user) for user in node.users)


def _open_up_attention(module: GraphModule) -> None:
    """Replaces attention on a CPU with plain operations. For the library's call, shared key heads are copied."""
    for node in module.graph.nodes:
        if node.target is scaled_dot_product_attention and len(node.args) == 3:
            result, options = node.meta["example_value"], node.kwargs
            plain = not any(options.get(name) for name in ("dropout_p", "is_causal", "enable_gqa"))
            if plain and result.is_cpu and result.shape[-2] == 1:
                node.target = _attend_from_one_position
                node.kwargs = {name: options.get(name) for name in ("attn_mask", "scale")}
    module.recompile()


def _attend_from_one_position(
    query: Tensor, keys: Tensor, values: Tensor, attn_mask: Tensor | None, scale: float | None
) -> Tensor:
    """Attention as products and sums rather than matmuls, so that it fuses with what is around it."""
    scaled = _stored(query.float() * (query.shape[-1] ** -0.5 if scale is None else scale))
    scores = (scaled * keys).sum(-1).unsqueeze(-2)
    if attn_mask is not None:
        scores = scores.where(attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    return (_stored(scores.softmax(-1)).mT * values).sum(-2, keepdim=True).to(query.dtype)


def _stored(tensor: Tensor) -> Tensor:
    """Makes inductor compute it once. It would otherwise repeat the rotary sines for every cached position."""
    tensor = tensor.contiguous()
    return tensor.as_strided(tensor.shape, tensor.stride())


@torch.library.custom_op("qbench::_eager_layer", mutates_args=(), device_types="cpu")
def _eager_layer(inputs: Sequence[Tensor], number: int) -> Tensor:
    layer = _layers[number]
    result: Tensor = type(layer).forward(layer, *inputs)
    return result.contiguous()


@_eager_layer.register_fake
def _(inputs: Sequence[Tensor], number: int) -> Tensor:
    shape, dtype = _results[number]
    return inputs[0].new_empty(shape, dtype=dtype)


@contextmanager
def eager_layers(model: nn.Module) -> Iterator[None]:
    """Makes each layer that computes with packed weights in its own code one operator of a graph, on a CPU.

    The compiler can follow neither the choice of experts nor Falcon's `weight.T`. Inside this context, run a step
    eagerly, which shows what each layer returns, and then compile it.
    """
    layers = [one for one in model.modules() if _has_own_code(one) and all(part.is_cpu for part in one.buffers())]
    for layer in layers:
        _layers[id(layer)], vars(layer)["forward"] = layer, _forward_of(layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]
            _results.pop(id(layer), None)


def _has_own_code(module: nn.Module) -> bool:
    is_plain = isinstance(module, PackedLinear | PackedEmbedding | nn.Embedding)
    return isinstance(module, PackedModule) and not is_plain and "forward" not in vars(module)


def _forward_of(layer: nn.Module) -> Callable[..., Any]:
    number, own = id(layer), layer.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _eager_layer(list(args), number) if number in _results else own(*args, **kwargs)
        result = own(*args, **kwargs)
        if args and not kwargs and all(isinstance(one, Tensor) for one in (*args, result)):
            _results[number] = result.shape, result.dtype
        return result

    return forward

"""Rewrites a captured graph whose packed weights will not change, so that less of its time goes to Python.

In a small model a matmul takes tens of microseconds, and the dispatcher's handling of `ops.linear`'s arguments a third
as long. A bound call takes only its input and a number, and serves every weight that reads that input.
"""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qbench_kernels import matmul, ops

if TYPE_CHECKING:
    from qbench_kernels._core import Weight


class Products:
    """The weights that one input is multiplied by. Their results lie one after another in a flat float32 tensor."""

    def __init__(self, weights: Sequence[tuple["Weight", int]], tokens: int) -> None:
        ends = list(itertools.accumulate((tokens * rows for _, rows in weights), initial=0))
        self.size = ends[-1]
        self.parts = [
            (handle, slice(start, end), (tokens, rows))
            for (handle, rows), (start, end) in zip(weights, itertools.pairwise(ends), strict=True)
        ]


_numbers = itertools.count()
_products: weakref.WeakValueDictionary[int, Products] = weakref.WeakValueDictionary()


def _multiply(x: Tensor, number: int) -> Tensor:
    products, values = _products[number], x.contiguous().numpy()
    out = np.empty(products.size, np.float32)
    for handle, span, shape in products.parts:
        handle.linear(out[span].reshape(shape), values)
    return torch.from_numpy(out)


ops.library.define("_bound_products(Tensor x, int number) -> Tensor")
ops.library.impl("_bound_products", _multiply, "CPU")
torch.library.register_fake(
    "qbench::_bound_products", lambda x, number: x.new_empty(_products[number].size), lib=ops.library
)


def bind_weights(module: GraphModule, inputs: Sequence[Any]) -> list[Products]:
    """Binds the fused matmuls of a static-shape inference graph from dynamo to the planes among `inputs`.

    Keep the result for as long as the graph runs, and neither move nor replace a plane meanwhile.
    """
    graph = module.graph
    tensors = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    readers: dict[tuple[Node, int], list[tuple[Node, Weight, int]]] = defaultdict(list)
    writes = 0
    for node in graph.nodes:
        # Two matmuls read the same values only if nothing between them can have written to their input.
        writes += _may_write(node)
        if node.target is ops.linear:
            x, _, planes, *layout = node.args
            if all(plane in tensors for plane in planes):
                weight = matmul.from_operands([tensors[plane] for plane in planes], *layout)
                if (handle := weight.fused(x.meta["example_value"].dtype)) is not None:
                    readers[x, writes].append((node, handle, weight.rows))
    bound = [_bind(module, calls) for calls in readers.values()]
    module.recompile()
    return bound


def _may_write(node: Node) -> bool:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    in_place = name.partition(".")[0].endswith("_") or name in _WRITING_OPERATORS
    return node.op != "placeholder" and (in_place or "out" in node.kwargs or bool(node.kwargs.get("inplace")))


_WRITING_OPERATORS = frozenset({"iadd", "isub", "imul", "itruediv", "ipow", "setitem"})


def _bind(module: GraphModule, calls: list[tuple[Node, "Weight", int]]) -> Products:
    graph, first = module.graph, calls[0][0]
    x: Any = first.args[0]
    example = first.meta["example_value"]
    products, number = Products([call[1:] for call in calls], example.shape[:-1].numel()), next(_numbers)
    _products[number] = products
    with graph.inserting_before(first):
        flat = graph.call_function(torch.ops.qbench._bound_products.default, (graph.call_method("float", (x,)), number))
    for (node, _, rows), (_, span, _) in zip(calls, products.parts, strict=True):
        with graph.inserting_before(node):
            part = graph.call_function(_part, (flat, span, (*example.shape[:-1], rows), node.args[1], example.dtype))
        node.replace_all_uses_with(part, propagate_meta=True)
        graph.erase_node(node)
    return products


def _part(flat: Tensor, span: slice, shape: tuple[int, ...], bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    product = flat[span].view(shape)
    return (product if bias is None else product + bias).to(dtype)

"""What torch's matmul functions multiply, and along which axes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qbench_quantizers.layers.discovery import summed_axes

# The left and the right operand of each function: its position, and its keyword.
_PAIRS = {
    "linear": ((0, "input"), (1, "weight")),
    "__rmatmul__": ((1, "other"), (0, "self")),
    "mv": ((0, "input"), (1, "vec")),
    "addmm": ((1, "mat1"), (2, "mat2")),
    "addmv": ((1, "mat"), (2, "vec")),
    **dict.fromkeys(("baddbmm", "addbmm"), ((1, "batch1"), (2, "batch2"))),
    **dict.fromkeys(("mm", "bmm"), ((0, "input"), (1, "mat2"))),
    **dict.fromkeys(("matmul", "linalg_matmul", "__matmul__"), ((0, "input"), (1, "other"))),
}


class Operand(NamedTuple):
    key: int | str  # its position or keyword in the call
    tensor: Tensor
    axis: int  # the one that is summed over


def operands_of(name: str, values: Mapping[int | str, Any]) -> list[Operand]:
    """The operands of a call that multiplies dense float tensors. Empty for other calls, and for faulty ones."""
    found: list[tuple[int | str, int]]
    if name == "einsum":
        axes = summed_axes(values[0]) if isinstance(values.get(0), str) else []
        found = [(index, axis) for index, axis in enumerate(axes, 1) if axis is not None]
    elif name == "tensordot":
        found = list(enumerate(_last_contracted(values.get("dims", values.get(2, 2)))))
    else:
        left, right = (position if position in values else keyword for position, keyword in _PAIRS[name])
        found = [(left, -1), (right, -1 if name == "linear" or getattr(values.get(right), "ndim", 0) < 2 else -2)]
    operands = [Operand(key, values.get(key), axis) for key, axis in found]  # type: ignore[arg-type]
    return operands if all(map(_is_dense_float, operands)) else []


def _last_contracted(dims: Any) -> list[int]:
    """One axis for each operand of tensordot, or none for an outer product."""
    dims = dims.tolist() if torch.is_tensor(dims) else dims
    if isinstance(dims, int):
        return [-1, dims - 1] if dims > 0 else []
    if isinstance(dims, list | tuple) and len(dims) == 1:
        return _last_contracted(dims[0]) if isinstance(dims[0], int) else []
    is_pair = isinstance(dims, list | tuple) and all(isinstance(axes, list | tuple) and axes for axes in dims)
    return [axes[-1] for axes in dims] if is_pair else []


def _is_dense_float(operand: Operand) -> bool:
    x = operand.tensor
    return (
        torch.is_tensor(x) and x.is_floating_point() and x.layout == torch.strided and -x.ndim <= operand.axis < x.ndim
    )


def attend(
    rounders: Sequence[Callable[[Tensor], Tensor]],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention` as its two matmuls. It rounds the query, key, probabilities and value."""
    round_query, round_key, round_probabilities, round_value = rounders
    wide = torch.promote_types(query.dtype, torch.float32)
    queries, keys, values = round_query(query).to(wide), round_key(key).to(wide), round_value(value).to(wide)
    if enable_gqa:
        keys, values = (one.repeat_interleave(query.shape[-3] // one.shape[-3], -3) for one in (keys, values))
    scores = queries @ keys.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    # As in torch, a query that may see no key gets zeros.
    blind = scores.isneginf().all(-1, keepdim=True)
    probabilities = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    probabilities = torch.nn.functional.dropout(round_probabilities(probabilities), dropout_p)
    return (probabilities @ values).to(query.dtype)

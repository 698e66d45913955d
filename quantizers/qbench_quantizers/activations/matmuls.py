"""Quantizes the operands of the functional matmuls in a module's forward, through a TorchFunctionMode."""

import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import CodeType, FrameType
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qbench_quantizers.activations.edges import input_quantizer
from qbench_quantizers.activations.quantizer import BaseQuantizer, Quantizer, complain
from qbench_quantizers.compat.torch_private import MODULE_CALL, disable_dynamo, view_base
from qbench_quantizers.granularity import Tile
from qbench_quantizers.kinds import packable_base
from qbench_quantizers.layers.discovery import MATMULS, is_users, summed_axes
from qbench_quantizers.layers.weight_view import WeightView, packed_product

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
PROBABILITIES = "probabilities"

_SOFTMAXES = ("softmax", "special_softmax")
_SIDES, _AFTER_SOFTMAX = ("left", "right"), (PROBABILITIES, "values")
_NOT_THE_FORWARD = ("qbench_quantizers.", "qbench_kernels.", "pydevd", "_pydev")

_Calls = list[tuple[CodeType, int]]  # each function, and the offset of its instruction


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
    _, x, axis = operand
    return torch.is_tensor(x) and x.is_floating_point() and x.layout == torch.strided and -x.ndim <= axis < x.ndim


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


class MatmulQuantizer(BaseQuantizer):
    """Rounds the operands of a module's functional matmuls. If static, it has a range for each operand."""

    def hook_into(self, module: nn.Module) -> None:
        # A pair of hooks would leave the mode switched on after a KeyboardInterrupt.
        module.__dict__["forward"] = _CoveredForward(module, self)

    def operand(self, name: str) -> Quantizer:
        """The quantizer of an operand such as "0_left", which is made on first use."""
        if not self.static:
            name = PROBABILITIES if name.endswith(PROBABILITIES) else "operands"
        if name not in self._modules:
            assert self.format is not None
            format = self.format
            if name.endswith(PROBABILITIES):  # Blocks along the keys would shift with a batch's padding.
                format = replace(format, tile=Tile(format.tile.rows, None))
            place = f"{self.place[:-1]}, operand {name})" if self.static else self.place
            self.add_module(name, part := Quantizer(format, place, lenient=self.lenient, token_axis=2))
            part.observer = self.observer
        return cast(Quantizer, self._modules[name])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for key in state_dict if self.static else ():
            if key.startswith(prefix) and key.endswith(".low"):
                self.operand(key.removeprefix(prefix).partition(".")[0])
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class _CoveredForward:
    def __init__(self, module: nn.Module, quantizer: MatmulQuantizer) -> None:
        self.module, self.quantizer, self.earlier = module, quantizer, module.__dict__.get("forward")
        self.is_users = is_users(module)

    @property
    def __wrapped__(self) -> Any:
        """The original forward. `inspect.signature` looks for it under this name."""
        return self.earlier or type(self.module).forward.__get__(self.module)

    @disable_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _run(self, args, kwargs) if self.quantizer.enabled else self.__wrapped__(*args, **kwargs)


def _run(forward: _CoveredForward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    mode, quantizer = _Mode(forward), forward.quantizer
    with mode:
        result = forward.__wrapped__(*args, **kwargs)
    # transformers' attention always multiplies, so it shows when a fused implementation slips past the mode.
    if not forward.is_users and not mode.count:
        remedy = 'Load the model with attn_implementation="sdpa" or "eager"'
        complain(quantizer.place, "its attention ran no matmul of torch's", remedy, lenient=quantizer.lenient)
    return result


def _own_calls(frame: FrameType | None, *, through_torch: bool) -> _Calls | None:
    """The calls that lead from the covered forward to the caller of `frame`.

    None if one is of a child module, whose hooks run in there too, or of a kernel or a debugger.
    With `through_torch`, a child that is all torch's own code, such as nn.Softmax, counts as a function.
    """
    calls: _Calls = []
    frame = frame.f_back if frame else None
    while frame is not None and frame.f_code is not _run.__code__:
        home = str(frame.f_globals.get("__name__"))
        is_child = frame.f_code is MODULE_CALL and (bool(calls) or not through_torch)
        if is_child or home.startswith(_NOT_THE_FORWARD) or home == "bdb":
            return None
        if not home.startswith("torch."):
            calls.insert(0, (frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return None if frame is None else calls


@functools.lru_cache(maxsize=4096)
def _position(code: CodeType, offset: int) -> str:
    """Where an instruction's expression ends: the line within its function, and the column."""
    _, line, _, column = next(itertools.islice(code.co_positions(), offset // 2, None))
    return f"{(line or code.co_firstlineno) - code.co_firstlineno}c{column or 0}"


class _Mode(TorchFunctionMode):
    """Intercepts the matmuls of one call of a module's forward."""

    def __init__(self, forward: _CoveredForward) -> None:
        super().__init__()
        self.module, self.quantizer, self._is_users = forward.module, forward.quantizer, forward.is_users
        self.count = 0
        self._calls: _Calls = []
        self._softmaxes: list[tuple[int, int]] = []  # the rows and the row length of each, until it is used
        self._used: weakref.ref[Tensor] | None = None  # the last probabilities, which may meet other values too

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name not in MATMULS and name not in _SOFTMAXES:
            return func(*args, **kwargs)
        if (calls := _own_calls(inspect.currentframe(), through_torch=name in _SOFTMAXES)) is None:
            return func(*args, **kwargs)
        self._calls = calls
        if name in _SOFTMAXES:
            result = func(*args, **kwargs)
            if result.ndim > 1 and result.numel():
                axis = kwargs.get("dim", args[1] if len(args) > 1 else None)
                length = result.shape[axis if isinstance(axis, int) else -1]
                self._softmaxes.append((result.numel() // length, length))
            return result
        if name == "scaled_dot_product_attention":
            return attend([*self._quantizers(_SIDES), *self._quantizers(_AFTER_SOFTMAX)], *args, **kwargs)
        values: dict[int | str, Any] = dict([*enumerate(_flat(name, args)), *kwargs.items()])
        operands = operands_of(name, values)
        has_packed = any(isinstance(one.tensor, WeightView) for one in operands)
        if has_packed and (product := packed_product(name, args, kwargs)) is not NotImplemented:
            return product
        for operand, quantizer in self._choose(operands):
            values[operand.key] = quantizer(operand.tensor.movedim(operand.axis, -1)).movedim(-1, operand.axis)
        positional = [value for key, value in values.items() if isinstance(key, int)]
        return func(*positional, **{key: values[key] for key in kwargs})

    def _quantizers(self, sides: Iterable[str]) -> list[Quantizer]:
        """The current matmul's quantizers. A user's is keyed by its place in the source, as branches shift a count.

        Attention's two come in a fixed order, in every implementation and version of transformers.
        """
        matmul = "_".join(_position(*call) for call in self._calls) if self._is_users else self.count
        self.count += 1
        return [self.quantizer.operand(f"{matmul}_{side}") for side in sides]

    def _choose(self, operands: list[Operand]) -> list[tuple[Operand, Any]]:
        """The operands to round, each with its quantizer."""
        if views := [one.tensor for one in operands if isinstance(one.tensor, WeightView)]:
            # It will be decoded for this op, and so cannot apply its own quantizer.
            own = getattr(views[0].source, "activations", None) if views[0].source.enabled else None
            return [(one, own) for one in operands if own is not None and not isinstance(one.tensor, WeightView)]
        owners = [self._owner(one.tensor) for one in operands]
        flowing = [index for index, owner in enumerate(owners) if owner is None]
        if layer := [owner for owner in owners if owner is not None and packable_base(owner)]:
            # The plan has left that layer in floats. If this goes around its forward, it also goes around its hook.
            own = None if layer[0] is self.module or isinstance(layer[0], nn.Embedding) else input_quantizer(layer[0])
            return [(operands[index], own) for index in flowing if own is not None]
        if not flowing:
            return []
        sides = [*_SIDES, *(f"operand{index}" for index in range(2, len(operands)))]
        if len(flowing) == len(operands) == 2 and (attention := self._after_softmax(operands)):
            sides, operands = [*_AFTER_SOFTMAX], attention
        elif operands[0].tensor.shape[operands[0].axis] == 1:
            return []  # An outer product, as of positions and frequencies.
        quantizers = self._quantizers(sides[index] for index in flowing)
        return [(operands[index], quantizer) for index, quantizer in zip(flowing, quantizers, strict=True)]

    def _after_softmax(self, operands: list[Operand]) -> list[Operand] | None:
        """The probabilities and the values, if the operands are those."""
        left, right = operands
        # Shapes alone may fit either side, but values have negative numbers among them.
        fits = self._is_users and self._softmax_of(right)
        swapped = fits and (not self._softmax_of(left) or _is_signed(left) > _is_signed(right))
        probabilities, values = (right, left) if swapped else (left, right)
        if not (softmax := self._softmax_of(probabilities)):
            return None
        if softmax in self._softmaxes:
            self._softmaxes.remove(softmax)
        self._used = weakref.ref(probabilities.tensor)
        # The sum runs over tokens, so a scale along it would let later tokens change earlier ones' results.
        tokens_are_last = values.tensor.ndim > 1 and values.axis in (-1, values.tensor.ndim - 1)
        return [probabilities, values._replace(axis=-2 if tokens_are_last else -1)]

    def _softmax_of(self, operand: Operand) -> tuple[int, int] | None:
        """The rows and the row length of a softmax that the operand may come from."""
        if not operand.tensor.numel():
            return None
        length = operand.tensor.shape[operand.axis]
        rows = operand.tensor.numel() // length
        if self._used is not None and self._used() is operand.tensor:
            return rows, 0
        # An attention sink's column is dropped after the softmax.
        return next((one for one in ((rows, length), (rows, length + 1)) if one in self._softmaxes), None)

    def _owner(self, x: Tensor) -> nn.Module | None:
        """The module that holds x, if it is a parameter or a view of one."""
        if isinstance(x, nn.Parameter) or isinstance(view_base(x), nn.Parameter):
            return self._holders.get(_address(x), self.module)
        return self._holders.get(_address(x)) if x.numel() else None

    @functools.cached_property
    def _holders(self) -> dict[int | None, nn.Module]:
        parameters = ((one, module) for module in self.module.modules() for one in module._parameters.values())
        return {address: module for one, module in parameters if one is not None and (address := _address(one))}


def _is_signed(operand: Operand) -> bool:
    return not operand.tensor.is_meta and bool((operand.tensor < 0).any())


def _address(x: Tensor) -> int | None:
    try:
        return x.data_ptr()
    except RuntimeError:  # sparse, or under vmap
        return None


def _flat(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns the arguments, with einsum's list of operands unpacked."""
    return (args[0], *args[1]) if name == "einsum" and len(args) == 2 and isinstance(args[1], list | tuple) else args

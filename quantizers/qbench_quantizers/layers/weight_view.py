"""What `layer.weight`, or any other parameter, returns once it is packed.

Model code reads weights directly: for a dtype or a device, in a subclass's own forward, or to multiply by a child's
weight without calling the child. A view answers all of these and holds no floats.
"""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.compat import torch_private
from qbench_quantizers.forms import Form
from qbench_quantizers.layers.weight_source import RowSlice, Source, convolve
from qbench_quantizers.packed import PackedTensor

_METADATA = frozenset({"size", "dim", "ndimension", "numel", "nelement", "is_floating_point", "is_complex", "__len__"})
_MUTATORS = frozenset({"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"})
_ATTENTION = inspect.signature(torch.nn.functional.multi_head_attention_forward)
_ATTENTION_INPUTS = {"query": "q_proj_weight", "key": "k_proj_weight", "value": "v_proj_weight"}


class WeightView(Tensor):
    """A read-only float tensor over packed bytes. Matmuls and lookups stay packed; anything else decodes it first."""

    source: Source
    form: Form
    matrix: int | None
    # Makes isinstance(view, nn.Parameter) true, so that `get_parameter`, and with it weight tying, finds the view.
    _is_param = True

    @staticmethod
    def __new__(
        cls: type["WeightView"],
        source: Source,
        form: Form,
        dtype: torch.dtype,
        device: torch.device,
        matrix: int | None = None,
    ) -> "WeightView":
        view: WeightView = torch_private.make_wrapper_subclass(cls, form.shape, dtype=dtype, device=device)
        view.source, view.form, view.matrix = source, form, matrix
        return view

    @property
    def packed(self) -> PackedTensor:
        packed: PackedTensor = cast(Any, self.source).tensor(self.matrix)
        return packed

    def decode(self) -> Tensor:
        return self.form.restore(self.source.decode(self.dtype, self.matrix))

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if is_dynamo_compiling():
            return _outside_graph(func, args, kwargs or {})
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        is_attribute = name == "__get__"
        if is_attribute:
            name = func.__self__.__name__  # type: ignore[attr-defined]
        with torch_private.disable_torch_function():
            if name in _SHORTCUTS and "out" not in kwargs:
                result = _SHORTCUTS[name](*args, **kwargs)
                if result is not NotImplemented:
                    return result
            if is_attribute or name in _METADATA:
                return func(*args, **kwargs)
            in_place = name in _MUTATORS or (name.endswith("_") and not name.endswith("__"))
            if isinstance(kwargs.get("out"), cls) or (in_place and isinstance([*args, *kwargs.values()][0], cls)):
                raise _read_only(name)
            if name in _CASTS and (view := _cast(func, *args, **kwargs)) is not None:
                return view
            args, kwargs = _decoded((args, kwargs))
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:  # type: ignore[override]
        """Reached only by callers that bypass `__torch_function__`."""
        if torch_private.is_mutating(func) and isinstance(args[0], cls):
            raise _read_only(func.__name__)
        args, kwargs = _decoded((args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        format = getattr(self.source, "format", None)
        return f"WeightView({format.name if format else 'float'}, shape={tuple(self.shape)}, dtype={self.dtype})"


@torch_private.disable_dynamo
def _outside_graph(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


def packed_product(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The result, if a packed weight among the operands multiplies by itself. NotImplemented if it would be decoded."""
    if name not in _SHORTCUTS or "out" in kwargs:
        return NotImplemented
    with torch_private.disable_torch_function():
        return _SHORTCUTS[name](*args, **kwargs)


def _decoded(tree: Any) -> Any:
    return torch_private.tree_map_only(WeightView, WeightView.decode, tree)


def _read_only(operation: str) -> QbenchError:
    return QbenchError(f"{operation}: a packed weight is read-only. Change the float model, then quantize it.")


def _is_view(value: object, *, transposed: bool, axes: int = 2) -> TypeGuard[WeightView]:
    if not isinstance(value, WeightView):
        return False
    return value.form.holds_matrices and value.form.transposed == transposed and len(value.form.shape) == axes


def _is_matrix(value: object) -> TypeGuard[WeightView]:
    return _is_view(value, transposed=False) or _is_view(value, transposed=True)


def _reads_inputs(value: object) -> TypeGuard[WeightView]:
    return isinstance(value, WeightView) and value.source.reads_inputs


def _are_plain(*operands: object) -> bool:
    return not any(isinstance(operand, WeightView) for operand in operands)


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if _is_view(weight, transposed=False) and _are_plain(input, bias):
        return weight.source.multiply(input, bias, weight.matrix)
    return NotImplemented


def _matmul(input: Any, other: Any) -> Any:
    if _is_view(other, transposed=True) and _are_plain(input):
        return other.source.multiply(input, None, other.matrix)
    if _is_view(input, transposed=False) and _are_plain(other):
        if other.dim() == 1:
            return input.source.multiply(other, None, input.matrix)
        return input.source.multiply(other.mT, None, input.matrix).mT.contiguous()
    if _is_view(other, transposed=True, axes=3) and _are_plain(input) and input.shape[:-2] == other.shape[:1]:
        return torch.stack([other.source.multiply(x, None, matrix) for matrix, x in enumerate(input)])
    return NotImplemented


def _mm(input: Any, mat2: Any, *options: Any, **named_options: Any) -> Any:
    return NotImplemented if options or named_options else _matmul(input, mat2)


def _addmm(input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    """Serves the call in Conv1D's own forward, which a subclass or a wrapper may still make."""
    product = _matmul(mat1, mat2)
    if product is NotImplemented:
        return product
    product = product if alpha == 1 else alpha * product
    return product.add(_decoded(input), alpha=beta) if beta else product


def _einsum(equation: Any, *operands: Any) -> Any:
    """Serves an einsum of two operands, of which one is a weight matrix that is summed over its input axis alone."""
    operands = tuple(operands[0]) if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    given, arrow, result = str(equation).replace(" ", "").partition("->")
    if not (arrow and len(operands) == 2 and given.count(",") == 1):
        return NotImplemented
    pairs = sorted(zip(given.split(","), operands, strict=True), key=lambda pair: isinstance(pair[1], WeightView))
    (axes, x), (weight_axes, weight) = pairs
    if not (_is_matrix(weight) and _are_plain(x) and len(set(weight_axes) - {"."}) == len(weight_axes) == 2):
        return NotImplemented
    row, column = tuple(weight_axes)[:: -1 if weight.form.transposed else 1]
    if row in axes or column in result or axes.count(column) != 1:
        return NotImplemented
    before, _, after = axes.partition(column)
    x = x.movedim(-1 - len(after) if "." in before else len(before), -1)
    return torch.einsum(f"{before}{after}{row}->{result}", weight.source.multiply(x, None, weight.matrix))


def _convolution(input: Any, weight: Any, bias: Any = None, *options: Any, **named_options: Any) -> Any:
    """Convolves by patches if the input is quantized or watched. Otherwise decoding the kernel costs less."""
    if not (_reads_inputs(weight) and _are_plain(input, bias)) or weight.form.swap or len(weight.form.packed_shape) > 2:
        return NotImplemented
    return convolve(input, weight.source, weight.form.shape[2:], bias, *options, **named_options)


def _attention(*args: Any, **kwargs: Any) -> Any:
    """Runs nn.MultiheadAttention's projections outside its one fused call, which gets identities in their place."""
    if not any(map(_reads_inputs, (*args, *kwargs.values()))):
        return NotImplemented
    given = _ATTENTION.bind(*args, **kwargs).arguments
    query = given["query"]
    identity = torch.eye(query.shape[-1], dtype=query.dtype, device=query.device)
    if _reads_inputs(fused := given["in_proj_weight"]):
        inputs = {id(given[key]): given[key] for key in _ATTENTION_INPUTS}
        products = {key: _linear(x, fused).chunk(3, -1) for key, x in inputs.items()}
        for part, (key, name) in enumerate(_ATTENTION_INPUTS.items()):
            given[key], given[name] = products[id(given[key])][part], identity
        given |= {"in_proj_weight": None, "use_separate_proj_weight": True}
    for key, name in _ATTENTION_INPUTS.items():
        if _reads_inputs(given.get(name)):
            given[key], given[name] = _linear(given[key], given[name]), identity
    weight, bias = given["out_proj_weight"], given["out_proj_bias"]
    if not _reads_inputs(weight):
        return torch.nn.functional.multi_head_attention_forward(**_decoded(given))
    given |= {"out_proj_weight": identity, "out_proj_bias": None}
    attended, attention = torch.nn.functional.multi_head_attention_forward(**_decoded(given))
    return _linear(attended, weight, bias), attention


def _embedding(input: Any, weight: Any, *options: Any, **named_options: Any) -> Any:
    """Looks up packed rows. Of the options, only max_norm acts outside training, and it would rewrite rows."""
    max_norm = options[1] if len(options) > 1 else named_options.get("max_norm")
    if max_norm:
        raise _read_only("max_norm")
    if _is_view(weight, transposed=False) and weight.matrix is None:
        return weight.source.lookup(input, weight.dtype)
    return NotImplemented


def _item(input: Any, index: Any) -> Any:
    """One expert of a stack, or some output channels of a matrix."""
    if _is_matrix(input) and input.source.reads_inputs:
        parts = (*index, slice(None))[:2] if isinstance(index, tuple) and 0 < len(index) < 3 else (index, slice(None))
        rows, columns = parts[:: -1 if input.form.transposed else 1]
        takes_rows = isinstance(rows, slice) and isinstance(columns, slice) and columns == slice(None)
        return _some_rows(input, rows) if takes_rows else NotImplemented
    if torch.is_tensor(index) and index.ndim == 0 and index.dtype in (torch.int32, torch.int64):
        index = int(index)
    if not (isinstance(input, WeightView) and input.form.holds_matrices and input.ndim == 3 and type(index) is int):
        return NotImplemented
    form = Form.of_matrices(input.form.packed_shape[1:], transposed=input.form.transposed)
    return WeightView(input.source, form, input.dtype, input.device, range(len(input))[index])


def _some_rows(input: WeightView, rows: slice) -> WeightView:
    height, width = input.form.packed_shape
    form = Form.of_matrices((len(range(height)[rows]), width), transposed=input.form.transposed)
    return WeightView(RowSlice(input.source, rows), form, input.dtype, input.device, input.matrix)


def _cutting(cut: Callable[..., Any]) -> Callable[..., Any]:
    """`chunk` or `split`, when it runs along the output channels."""

    def shortcut(input: Any, *args: Any, **kwargs: Any) -> Any:
        if not (_is_matrix(input) and input.source.reads_inputs):
            return NotImplemented
        shapes = [part.shape for part in cut(torch.empty(input.shape, device="meta"), *args, **kwargs)]
        axis = int(input.form.transposed)
        if any(shape[1 - axis] != input.shape[1 - axis] for shape in shapes):
            return NotImplemented
        edges = itertools.accumulate((shape[axis] for shape in shapes), initial=0)
        return tuple(_some_rows(input, slice(*ends)) for ends in itertools.pairwise(edges))

    return shortcut


def _swap_last_two(input: WeightView) -> Any:
    if not input.form.holds_matrices:
        return NotImplemented
    form = Form.of_matrices(input.form.packed_shape, transposed=not input.form.transposed)
    return WeightView(input.source, form, input.dtype, input.device, input.matrix)


def _reverse_axes(input: WeightView) -> Any:
    return _swap_last_two(input) if input.ndim == 2 else input.decode().T


def _transpose(input: WeightView, dim0: Any, dim1: Any) -> Any:
    axes = range(input.ndim)
    is_last_two = dim0 in range(-len(axes), len(axes)) and {axes[dim0], axes[dim1]} == set(axes[-2:])
    return _swap_last_two(input) if is_last_two else NotImplemented


def _same(input: WeightView, *_: Any, **__: Any) -> WeightView:
    """Returns the view itself as its alias, so that a write through the alias is refused and not lost."""
    return input


def _cast(func: Callable[..., Any], input: Any, *args: Any, **kwargs: Any) -> WeightView | None:
    """Keeps a cast weight a view if its inputs are read: `linear(x, weight.to(x.dtype))` must still quantize x."""
    if not (_reads_inputs(input) and _are_plain(*args)) or kwargs.get("copy") or "memory_format" in kwargs:
        return None
    probe = func(torch.empty(0, dtype=input.dtype, device=input.device), *args, **kwargs)
    if not probe.is_floating_point() or probe.device != input.device:
        return None
    return WeightView(input.source, input.form, probe.dtype, input.device, input.matrix)


_CASTS = frozenset({"to", "type_as", "float", "double", "half", "bfloat16", "contiguous"})
_SHORTCUTS: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    "embedding": _embedding,
    "matmul": _matmul,
    "__matmul__": _matmul,
    "mm": _mm,
    "bmm": _mm,
    "addmm": _addmm,
    "einsum": _einsum,
    "chunk": _cutting(torch.chunk),
    "split": _cutting(torch.split),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _convolution),
    "multi_head_attention_forward": _attention,
    "__getitem__": _item,
    "T": _reverse_axes,
    "t": _reverse_axes,
    "mT": lambda input: _swap_last_two(input) if input.form.holds_matrices else input.decode().mT,
    "transpose": _transpose,
    "data": _same,
    "detach": _same,
}

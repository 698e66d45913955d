"""The module that holds one packed weight, and through which every layer multiplies by it."""

import math
import operator
import re
import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from qbench_kernels import matmul, ops
from qbench_quantizers.compat.torch_private import keeping_dtype
from qbench_quantizers.forms import Form
from qbench_quantizers.layers.user_kernels import KERNELS
from qbench_quantizers.layers.weight_source import grouped_product
from qbench_quantizers.layers.weight_view import WeightView
from qbench_quantizers.packed import PackedTensor, linear


class PackedWeight(nn.Module):
    """Owns one packed tensor's bytes. Tied layers share this module, so a move or a copy keeps them tied.

    Two optional children act on a matmul's input, in this order:

    `transform(x, matrix)` undoes what a method did to the weight's columns before it was packed, and
    `transform.restore(rows, matrix)` does the same to decoded rows.
    `activations.multiply(x, packed, bias, matrix)` quantizes the input and gives the product, and
    `activations(x, matrix)` gives the values of the quantized input.

    `matrix` is the index of an expert in a stack, or None.
    """

    floats: torch.Tensor | None
    home: Any = None  # in a model that is split into blocks, the `blocks.Home` that loads the planes

    def __init__(self, packed: PackedTensor, like: torch.Tensor, *, keep_float: bool = False) -> None:
        """`like` is the float weight, [..., out, in], before any transform."""
        super().__init__()
        packed = _outside_inference_mode(packed)
        self.transform: Any = None
        self.activations: Any = None
        self.enabled = True  # False runs `floats` instead, with neither child
        self.floats = like.detach() if keep_float else None
        self.format = packed.format
        self.shape = packed.shape
        # Empty, but it follows `.half()` and `.to()` as the float weight did. It gives lookups their dtype, and
        # transformers a parameter from which to read `model.dtype` and `model.device`.
        self.placeholder = nn.Parameter(like.new_empty(0), requires_grad=False)
        # int8 and fp8, or q4_0 and q4_k, fill buffers of the same shape: only the keys stop one loading as the other.
        prefix = re.sub(r"\W", "_", packed.format.name)
        self._keys = {plane: f"{prefix}_{plane}" for plane in packed.planes}
        for plane, key in self._keys.items():
            self.register_buffer(key, packed.planes[plane])
        layout, cols = packed.format.layout, packed.shape[-1]
        # Plain constants for the compiler to read.
        self._operand_keys = tuple(self._keys[plane] for plane in layout.plane_bytes(cols)) if layout else ()
        self._operand_layout = (layout.kind, layout.block, cols) if layout else ()
        self._packed: PackedTensor | None = None
        self._bound: tuple[torch.Tensor, ...] = ()
        self._matrices: dict[int, PackedTensor] = {}
        self._view: weakref.ref[WeightView] | None = None
        if packed.device.type != "cpu":
            self._packed, self._bound = packed, tuple(packed.planes.values())

    @property
    def nbytes(self) -> int:
        """The bytes that it and its children store. Kept floats are for debugging, and are never saved."""
        return sum(one.nbytes for one in self.state_dict().values() if isinstance(one, torch.Tensor))

    @property
    def has_operators(self) -> bool:
        """Whether torch operators serve it. A format with no kernel, or with a user's, breaks a compiled graph."""
        return bool(self._operand_keys) and self.format.name not in KERNELS

    @property
    def reads_inputs(self) -> bool:
        return self.enabled and self.activations is not None

    def tensor(self, matrix: int | None = None) -> PackedTensor:
        """The packed tensor over the current buffers, which loading and offloading may replace at any time."""
        packed = self._packed
        if packed is None or not all(map(operator.is_, self._bound, self._buffers.values())):
            if self.home is not None:
                self.home.fetch()
            self._forget()
            planes = self.planes()
            self._bound = tuple(planes.values())
            packed = self._packed = PackedTensor(self.format, self.shape, planes)
        if matrix is None:
            return packed
        if matrix not in self._matrices:
            self._matrices[matrix] = _one_matrix(packed, matrix)
        return self._matrices[matrix]

    def planes(self) -> dict[str, torch.Tensor]:
        return {plane: self.get_buffer(key) for plane, key in self._keys.items()}

    def replace_planes(self, planes: dict[str, torch.Tensor]) -> None:
        self._forget()
        self._buffers.update({self._keys[plane]: data for plane, data in planes.items()})

    def operands(self) -> tuple[Any, ...]:
        """The arguments that stand for this weight in a call of one of the kernels' torch operators."""
        return [getattr(self, key) for key in self._operand_keys], *self._operand_layout

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None = None, matrix: int | None = None) -> torch.Tensor:
        if not self.enabled:
            return nn.functional.linear(x, self._kept(matrix).to(x), bias)
        if self.transform is not None:
            x = self.transform(x, matrix)
        if self.activations is not None:
            product: torch.Tensor = self.activations.multiply(x, self.tensor(matrix), bias, matrix)
            return product
        if is_dynamo_compiling() and self.has_operators and matrix is None:
            return ops.linear(x, bias, *self.operands())
        return linear(x, self.tensor(matrix), bias)

    def multiply_groups(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """A grouped convolution's product, for x [..., groups, in]."""
        if not self.reads_inputs:
            return grouped_product(x, self.decode(x.dtype), bias)
        if self.transform is not None:
            x = self.transform(x, None)
        return grouped_product(self.activations(x, None), self.tensor().decode(x.dtype), bias)

    def decode(self, dtype: torch.dtype | None = None, matrix: int | None = None) -> torch.Tensor:
        """The float weight that this one acts as, apart from what it does to its inputs."""
        dtype = dtype or self.placeholder.dtype
        if not self.enabled:
            return self._kept(matrix).to(dtype, copy=True)
        wide = self._decoding_dtype(dtype)
        if is_dynamo_compiling() and self.has_operators and matrix is None:
            return self._restored(ops.decode(None, wide, *self.operands()).view(self.shape), dtype, None)
        return self._restored(self.tensor(matrix).decode(wide), dtype, matrix)

    def lookup(self, indices: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        dtype = dtype or self.placeholder.dtype
        if not self.enabled:
            return nn.functional.embedding(indices, self._kept(None)).to(dtype)
        wide = self._decoding_dtype(dtype)
        if is_dynamo_compiling() and self.has_operators:
            return self._restored(ops.decode(indices, wide, *self.operands()), dtype, None)
        return self._restored(self.tensor().decode_rows(indices, wide), dtype, None)

    def view(self, form: Form) -> WeightView:
        # A view holds this module. Holding the view in turn would keep the bytes until a garbage collection.
        view, like = None if self._view is None else self._view(), self.placeholder
        if view is None or view.form != form:
            view = WeightView(self, form, like.dtype, like.device)
            self.__dict__["_view"] = weakref.ref(view)
        return view

    def describe(self, name: str) -> str:
        """Its entry in a printed module."""
        parts = {name: self, "activations": self.activations, "transform": self.transform}
        return ", ".join(f"{key}={part.extra_repr()}" for key, part in parts.items() if part is not None)

    def _kept(self, matrix: int | None) -> torch.Tensor:
        assert self.floats is not None
        return self.floats if matrix is None else self.floats[matrix]

    def _decoding_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if self.transform is None else torch.promote_types(dtype, torch.float32)

    def _restored(self, rows: torch.Tensor, dtype: torch.dtype, matrix: int | None) -> torch.Tensor:
        return rows if self.transform is None else self.transform.restore(rows, matrix).to(dtype)

    def _forget(self) -> None:
        self.__dict__.update(_packed=None, _bound=(), _matrices={}, _view=None)

    def _bind_on_device(self) -> None:
        """Binds the kernel early, since a forward must not wait for the GPU. Not if offloading has split the planes."""
        devices = {buffer.device for buffer in self.buffers()}
        if self.home is None and len(devices) == 1 and devices.pop().type not in ("cpu", "meta"):
            self.tensor()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        keep_bytes = keeping_dtype(fn, lambda one: one.dtype == torch.uint8)  # `Module.type` casts integers too.
        self._forget()
        super()._apply(keep_bytes, recurse)  # type: ignore[no-untyped-call]
        if self.floats is not None:
            self.floats = fn(self.floats)
        self._bind_on_device()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if self.floats is not None and not all(self._holds(key, state_dict.get(prefix + key)) for key in self._buffers):
            self.floats = None  # They are another weight's.
        self._forget()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._bind_on_device()
        if self._operand_keys:
            matmul.planes_rewritten(self.get_buffer(self._operand_keys[0]))

    def _holds(self, key: str, loaded: torch.Tensor | None) -> bool:
        own = self._buffers[key]
        if loaded is None or own is None or key not in self._keys.values():
            return True
        return not (own.is_meta or loaded.is_meta) and torch.equal(own, loaded.to(own.device))

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {**state, "enabled": True, "_packed": None, "_bound": (), "_matrices": {}, "_view": None}

    def extra_repr(self) -> str:
        rows, cols = self.shape[-2:]
        bits = 8 * self.format.nbytes(rows, cols) / (rows * cols)
        return f"{self.format.name}[{self.format.granularity}, {bits:.2f} bpw]"


def _outside_inference_mode(packed: PackedTensor) -> PackedTensor:
    """The same bytes in tensors that autograd may keep, as it does in any later forward that is not under no_grad."""
    if not any(plane.is_inference() for plane in packed.planes.values()):
        return packed
    with torch.inference_mode(False):
        planes = {
            name: torch.empty(0, dtype=one.dtype, device=one.device).set_(
                one.untyped_storage(), one.storage_offset(), one.shape, one.stride()
            )
            for name, one in packed.planes.items()
        }
    return PackedTensor(packed.format, packed.shape, planes)


def _one_matrix(stack: PackedTensor, index: int) -> PackedTensor:
    """One matrix of a stack, sharing its bytes. Every plane gives each matrix an equal run of its first axis."""
    count = math.prod(stack.shape[:-2])
    planes = {name: torch.unflatten(plane, 0, (count, -1))[index] for name, plane in stack.planes.items()}
    return PackedTensor(stack.format, stack.shape[-2:], planes)

"""Puts a weight's codes in a graph, with the standard operators that decode them.

The plain form is a DequantizeLinear of whole initializers, which is what other tools read and integer kernels need.
The compact form takes the bytes that the format itself does:

- Codes of a width that ONNX has no type for are stored as fields of 4, 2 and 1 bits, and joined by shifts.
- The scales of groups are stored in float16, and cast.
- A table's rows are looked up first, so that only those are decoded.

All that comes before a matrix's DequantizeLinear is constant, so a runtime computes it once, as it loads the file.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper

from qbench_quantizers.forms import swapped
from qbench_quantizers.onnx.graph.files import Model, bytes_in_file, nbytes
from qbench_quantizers.onnx.graph.graphs import Names
from qbench_quantizers.onnx.graph.rewriting import drop_inputs
from qbench_quantizers.onnx.quantizing.codes import Codes
from qbench_quantizers.onnx.quantizing.decoding import ROWS
from qbench_quantizers.onnx.quantizing.weights import Weight

_FLOAT, _FLOAT8 = TensorProto.FLOAT, TensorProto.FLOAT8E4M3FN
_BYTE_TYPES: dict[int, int] = {TensorProto.INT4: TensorProto.INT8, TensorProto.UINT4: TensorProto.UINT8}
_LEAST_SAVED = 512  # bytes, about what the nodes that unpack a tensor take


def store(model: Model, packed: Iterable[tuple[Weight, Codes]], compact: bool) -> dict[str, int]:
    """Replace the weights in the graph, and return the bytes that each now takes, by its label."""
    names, sizes = Names(model.proto.graph), {}
    for weight, codes in packed:
        graph, new = weight.graph, _Replacement(model, names, weight, codes, compact)
        sizes[weight.label] = sum(map(nbytes, new.stored))
        drop_inputs(graph, {weight.tensor.name})
        weight.tensor.CopyFrom(new.stored[0])
        graph.initializer.extend([*new.stored[1:], *new.constants])
        start = 0
        if new.lookup is not None:
            start = next(index for index, node in enumerate(graph.node) if node.output == new.lookup.output)
            del graph.node[start]
        for index, node in enumerate(new.nodes, start):
            graph.node.insert(index, node)
    return sizes


def growth(weight: Weight, codes: Codes, compact: bool) -> int:
    """The bytes that `store` would add to the file for this weight. It is negative where they shrink it."""
    scratch = Model(ModelProto())
    new = _Replacement(scratch, Names(scratch.proto.graph), weight, codes, compact)
    added = sum(map(bytes_in_file, (*new.stored, *new.constants))) + sum(map(bytes_in_file, new.nodes))
    return added - bytes_in_file(weight.tensor) - (0 if new.lookup is None else bytes_in_file(new.lookup))


class _Replacement:
    """The tensors and nodes that take a weight's place. The last node gives its values, or those of `lookup`."""

    def __init__(self, model: Model, names: Names, weight: Weight, codes: Codes, compact: bool) -> None:
        self._model, self._names, self._weight, self._codes = model, names, weight, codes
        self._name, self._compact = weight.tensor.name, compact and codes.data_type != _FLOAT8
        self.stored: list[TensorProto] = []  # the codes first
        self.constants: list[TensorProto] = []
        self.nodes: list[NodeProto] = []
        self.lookup = _only_lookup(weight) if self._compact else None
        values = self._matrix() if self.lookup is None else self._rows()
        if weight.tensor.data_type != _FLOAT:
            self._step("Cast", values, to=weight.tensor.data_type)  # the scales stay float32, and so exact
        self.nodes[-1].output[0] = self._name if self.lookup is None else names.new(self._name + ROWS)
        if self.lookup is not None:
            self.nodes.append(helper.make_node("Identity", self.nodes[-1].output, self.lookup.output))

    def _matrix(self) -> str:
        codes, form = self._codes, self._weight.form
        swap, rank = form.swap or (0, 0), len(form.shape)
        axis = max(one % rank for one in swap)
        values, scales, zeros, factors = codes.values, codes.scales, codes.zeros, codes.factors
        if factors is not None and not codes.block:
            scales, zeros = (scales * factors).astype(np.float32), np.broadcast_to(zeros, factors.shape)
            factors = None
        # A block runs across the other axes, which DequantizeLinear can follow only in a matrix.
        is_flat = rank > 2 and bool(codes.block or (self._compact and codes.bits not in (4, 8)))
        if is_flat:
            axis, is_turned = 0, axis > 0
        else:
            values, is_turned = values.reshape(swapped(form.shape, swap)).swapaxes(*swap), False
            if codes.block:
                scales, zeros = scales.swapaxes(*swap), zeros.swapaxes(*swap)
        attributes = {"axis": 1 - axis, "block_size": codes.block} if codes.block else {"axis": axis}
        operands = [self._integers("quantized", values), self._scales(scales)]
        if factors is not None:
            by_row = self._keep("factors", np.expand_dims(factors.astype(np.float32), 1 - axis))
            operands[1] = self._small_step("Mul", operands[1], by_row)
        # ONNX Runtime's integer kernels want a zero point even where it is 0. They take no blocks.
        if zeros.any() or not (codes.block or codes.data_type == _FLOAT8):
            operands.append(self._integers("zero_point", zeros))
        found = self._step("DequantizeLinear", *operands, **attributes if scales.ndim else {})
        if is_flat:
            found = self._step("Reshape", found, self._constant(np.array(swapped(form.shape, swap), np.int64), "shape"))
        return self._step("Transpose", found, perm=swapped(tuple(range(rank)), swap)) if is_turned else found

    def _rows(self) -> str:
        codes = self._codes
        by_row = (-1, 1) if codes.scales.ndim == 1 else codes.scales.shape
        values, scales = self._integers("quantized", codes.values), self._scales(codes.scales.reshape(by_row))
        zeros = [self._integers("zero_point", codes.zeros.reshape(by_row))] if codes.zeros.any() else []
        if codes.scales.ndim != 1:
            attributes = {"axis": -1, "block_size": codes.block} if codes.block else {}
            return self._step("DequantizeLinear", values, scales, *zeros, **attributes)
        # DequantizeLinear's scales follow one axis, and the rows that are looked up may have several.
        floats = [self._small_step("Cast", one, to=_FLOAT) for one in (values, *zeros)]
        return self._small_step("Mul", self._small_step("Sub", *floats) if zeros else floats[0], scales)

    def _scales(self, scales: NDArray[Any]) -> str:
        if self._compact and self._codes.block:
            return self._small_step("Cast", self._keep("scale", scales.astype(np.float16)), to=_FLOAT)
        return self._keep("scale", scales)

    def _integers(self, suffix: str, values: NDArray[Any]) -> str:
        """Codes or zero points, in their own type if that has their width, and else in fields."""
        codes = self._codes
        # No standard operator gathers 4-bit numbers.
        kind = codes.data_type if self.lookup is None else _BYTE_TYPES.get(codes.data_type, codes.data_type)
        whole = 4 if kind in _BYTE_TYPES else 8
        widths = range(codes.bits, whole) if self._compact and values.ndim else ()
        width = next((one for one in widths if values.shape[-1] * _fields(one)[-1] % 8 == 0), whole)
        if values.size * (whole - width) // 8 < _LEAST_SAVED:
            raw = codes.raw(values) if whole == 4 else values.tobytes()
            return self._read(self._model.tensor(self._names.new(f"{self._name}_{suffix}"), kind, values.shape, raw))
        offset = 1 << codes.bits - 1 if values.dtype == np.int8 else 0
        unsigned, joined = (values + offset).view(np.uint8), None
        for bits in _fields(width):
            width -= bits
            field = self._field(suffix, unsigned >> width & (1 << bits) - 1, bits)
            if joined is not None:
                raised = self._small_step("BitShift", joined, self._constant(np.uint8(bits)), direction="LEFT")
                field = self._small_step("BitwiseOr", raised, field)
            joined = field
        assert joined is not None
        if offset:
            wide = self._small_step("Cast", joined, to=TensorProto.INT32)
            joined = self._small_step("Sub", wide, self._constant(np.int32(offset)))
        return joined if kind == TensorProto.UINT8 else self._small_step("Cast", joined, to=kind)

    def _field(self, suffix: str, values: NDArray[Any], bits: int) -> str:
        """Stores each row's second half in the bits above its first half, repeatedly, until the bytes are full."""
        shifts = [shift for shift in (1, 2, 4) if shift >= bits]
        for shift in shifts:
            low, high = np.split(values, 2, -1)
            values = low | high << shift
        found = self._keep(suffix, values)
        for shift in reversed(shifts):
            upper = self._small_step("BitShift", found, self._constant(np.uint8(shift)), direction="RIGHT")
            found = self._small_step("Concat", found, upper, axis=-1)
        return self._small_step("BitwiseAnd", found, self._constant(np.uint8((1 << bits) - 1)))

    def _keep(self, suffix: str, values: NDArray[Any]) -> str:
        return self._read(self._model.tensor_of(self._names.new(f"{self._name}_{suffix}"), values))

    def _read(self, tensor: TensorProto) -> str:
        """Stores a tensor, and returns its name, or for a table that of the rows which are looked up."""
        self.stored.append(tensor)
        if self.lookup is None or not tensor.dims:
            return str(tensor.name)
        return self._small_step("Gather", tensor.name, self.lookup.input[1])

    def _constant(self, value: Any, suffix: str | None = None) -> str:
        name = self._names.new(f"{self._name}_{suffix}") if suffix else self._short_name()
        self.constants.append(self._model.tensor_of(name, np.asarray(value)))
        return name

    def _step(self, kind: str, *inputs: str, **options: Any) -> str:
        output, name = (self._names.new(f"{self._name}_{kind}{end}") for end in ("_output", ""))
        self.nodes.append(helper.make_node(kind, inputs, [output], name, **options))
        return output

    def _small_step(self, kind: str, *inputs: str, **options: Any) -> str:
        """A node with no name and a short output, since a weight may have dozens."""
        self.nodes.append(helper.make_node(kind, inputs, [output := self._short_name()], **options))
        return output

    def _short_name(self) -> str:
        return self._names.new(f"w{self._weight.number}_{len(self.nodes) + len(self.constants)}")


def _fields(width: int) -> list[int]:
    return [bits for bits in (4, 2, 1) if width & bits]


def _only_lookup(weight: Weight) -> NodeProto | None:
    """The Gather that reads a table itself, in the table's own graph, if nothing else reads it."""
    name = weight.tensor.name
    readers = [node for node in weight.graph.node if name in node.input]
    is_alone = weight.operators == ["Gather"] and len(weight.uses) == len(readers) == 1
    return readers[0] if is_alone and readers[0].op_type == "Gather" else None

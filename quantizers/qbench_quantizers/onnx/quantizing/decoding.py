"""The values that a quantized file holds for its original's weights, from its stored bytes."""

from collections import Counter
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, helper

from qbench_quantizers.onnx.graph.files import Model
from qbench_quantizers.onnx.graph.graphs import all_graphs, attribute, integer, operator

ROWS = "_rows"  # after a table's name, the rows that are looked up, where only those are decoded

_Source = TensorProto | NodeProto
_PAIRWISE = {"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "Sub": np.subtract, "Mul": np.multiply}
_KINDS = ("DequantizeLinear", "Reshape", "Transpose", "Cast", "Identity", "Gather", "Concat", "BitShift", *_PAIRWISE)


class Decoder:
    """Reads our files, and those of ONNX Runtime's quantize_static and quantize_dynamic."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._places: dict[str, tuple[dict[str, _Source], str]] = {}
        seen: Counter[str] = Counter()
        for graph in all_graphs(model.proto.graph):
            sources = _sources(graph)
            for name in sources:
                seen[name] += 1
                self._places[name if seen[name] == 1 else f"{name}#{seen[name]}"] = sources, name

    def weight(self, label: str, shape: tuple[int, ...]) -> tuple[NDArray[Any], int] | None:
        """Return a weight's values and the type that they are stored in, or None if the file has no such weight."""
        if place := self._places.get(label) or self._places.get(label + ROWS):
            found = self._value(*place)
        elif f"{label}_quantized" in self._places:
            found = self._renamed(*self._places[f"{label}_quantized"])
        else:
            return None
        return found if found and found[0].shape == shape else None

    def _renamed(self, sources: dict[str, _Source], name: str) -> tuple[NDArray[Any], int] | None:
        readers = (one for one in sources.values() if isinstance(one, NodeProto) and one.input[:1] == [name])
        if reader := next((one for one in readers if one.op_type == "DequantizeLinear"), None):
            return self._value(sources, reader.output[0])
        # MatMulInteger reads the codes, and a later node applies the scale.
        stem = name.removesuffix("_quantized")
        node = helper.make_node("DequantizeLinear", [name, f"{stem}_scale", f"{stem}_zero_point"], [stem], axis=-1)
        return self._value(sources | {stem: node}, stem)

    def _value(self, sources: dict[str, _Source], name: str) -> tuple[NDArray[Any], int] | None:
        source = sources.get(name)
        if isinstance(source, TensorProto):
            return self._model.array(source), source.data_type
        kind = source and operator(source).removeprefix("com.microsoft.")
        if source is None or kind not in _KINDS:
            return None
        inputs = source.input[:1] if kind == "Gather" else source.input  # as if every row were looked up
        found = [self._value(sources, operand) for operand in inputs if operand]
        operands = [one for one in found if one]
        if not operands or len(operands) < len(found):
            return None
        (values, stored), rest = operands[0], [one[0] for one in operands[1:]]
        try:
            match kind:
                case "DequantizeLinear":
                    values = _dequantize(source, values, *rest)
                case "Reshape":
                    values = values.reshape(rest[0])
                case "Transpose":
                    values = values.transpose(cast("list[int] | None", attribute(source, "perm")))
                case "Cast":
                    values = values.astype(helper.tensor_dtype_to_np_dtype(integer(source, "to")))
                case "Concat":
                    values = np.concatenate([values, *rest], integer(source, "axis"))
                case "BitShift":
                    values = values << rest[0] if attribute(source, "direction") == b"LEFT" else values >> rest[0]
                case _ if kind in _PAIRWISE:
                    values = _PAIRWISE[kind](values, rest[0])
        except (ValueError, IndexError, TypeError):
            return None
        return values, stored


def _sources(graph: GraphProto) -> dict[str, _Source]:
    made: dict[str, _Source] = {name: node for node in graph.node for name in node.output}
    return made | {tensor.name: tensor for tensor in graph.initializer}


def _dequantize(
    node: NodeProto, codes: NDArray[Any], scales: NDArray[Any], zeros: NDArray[Any] | None = None
) -> NDArray[Any]:
    axis, block = integer(node, "axis", 1), integer(node, "block_size")

    def spread(values: NDArray[Any]) -> NDArray[np.float32]:
        values = values.astype(np.float32)
        if block:
            return values.take(np.arange(codes.shape[axis]) // block, axis)
        return values.reshape([-1 if one == axis % codes.ndim else 1 for one in range(codes.ndim)])

    values = codes.astype(np.float32)
    if zeros is not None:
        values -= spread(zeros)
    values *= spread(scales)
    return values.astype(scales.dtype, copy=False)

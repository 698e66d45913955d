"""The compact form of a weight: what ONNX Runtime makes of it, and the bytes that it is predicted to take."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from onnx_graphs import node, normal, run, save, value
from qbench_quantizers.formats import get_format
from qbench_quantizers.onnx.graph.files import read_model
from qbench_quantizers.onnx.graph.rewriting import raise_opset
from qbench_quantizers.onnx.quantizing.codes import any_codes, codes_of
from qbench_quantizers.onnx.quantizing.decoding import Decoder
from qbench_quantizers.onnx.quantizing.storing import growth, store
from qbench_quantizers.onnx.quantizing.weights import find_weights

ROWS, COLS = 136, 64
SHARINGS = ("group=32", "group=32,symmetric=true", "scale=channel,symmetric=false", "scale=tensor,symmetric=true")
IDS = np.arange(ROWS).reshape(2, -1)


def reader(kind, matrix):
    """A graph that returns its weight, its input, and how to turn its output into [rows, cols]."""
    if kind == "table":
        inputs = [value("x", ("a", "b"), TensorProto.INT64)]
        return save("m.onnx", [node("Gather", ["w", "x"], ["y"])], {"w": matrix}, inputs), IDS, lambda y: y
    eye = np.eye(COLS, dtype=np.float32)
    if kind == "matmul":
        return save("m.onnx", [node("MatMul", ["x", "w"], ["y"])], {"w": matrix.T.copy()}, eye.shape), eye, np.transpose
    path = save("m.onnx", [node("Conv", ["x", "w"], ["y"])], {"w": matrix.reshape(ROWS, -1, 2, 2)}, (COLS, 16, 2, 2))
    return path, eye.reshape(COLS, 16, 2, 2), lambda y: y[..., 0, 0].T


@pytest.mark.parametrize("kind", ["table", "matmul", "conv"])
@pytest.mark.parametrize("bits", range(2, 9))
def test_a_weight_keeps_its_values_and_takes_the_predicted_bytes(kind, bits):
    matrix = normal(ROWS, COLS, seed=bits)
    factors = normal(ROWS).astype(np.float64) if kind == "conv" else None
    for sharing in SHARINGS:
        path, x, as_matrix = reader(kind, matrix)
        model, format = read_model(Path(path)), get_format(f"int{bits}:{sharing}")
        raise_opset(model.proto, 21, shapes=False)
        model.save(Path("float.onnx"))
        [weight], planes = find_weights(model.proto.graph), format.encode(matrix)
        predicted = growth(weight, replace(any_codes(format.name, ROWS, COLS), factors=factors), compact=True)
        sizes = store(model, [(weight, replace(codes_of(format.name, planes, COLS), factors=factors))], compact=True)
        model.save(Path("out.onnx"))

        onnx.checker.check_model("out.onnx", full_check=True)
        expected = format.decode(planes, COLS) * (1 if factors is None else factors[:, None])
        np.testing.assert_allclose(as_matrix(run("out.onnx", x=x)).reshape(ROWS, COLS), expected, rtol=1e-6, atol=1e-7)
        np.testing.assert_allclose(as_matrix(run("out.onnx", True, x=x)).reshape(ROWS, COLS), expected, 1e-4, 1e-5)
        read, _ = Decoder(read_model(Path("out.onnx"))).weight("w", tuple(onnx.load(path).graph.initializer[0].dims))
        np.testing.assert_allclose(read.T if kind == "matmul" else read.reshape(ROWS, COLS), expected, rtol=1e-6)
        assert 0 <= Path("float.onnx").stat().st_size + predicted - Path("out.onnx").stat().st_size <= 1
        assert sizes["w"] <= format.nbytes(ROWS, COLS) + 9 * ROWS  # factors, and zero points in whole bytes


def test_the_runtime_unpacks_a_matrix_once_and_decodes_only_a_tables_rows():
    for kind, left in (("matmul", {"DequantizeLinear", "MatMul", "MatMulNBits"}), ("table", None)):
        model, format = read_model(Path(reader(kind, matrix := normal(ROWS, COLS))[0])), get_format("int5:group=32")
        raise_opset(model.proto, 21)
        store(model, [(find_weights(model.proto.graph)[0], codes_of(format.name, format.encode(matrix), COLS))], True)
        model.save(Path("out.onnx"))
        run("out.onnx", True, "optimized.onnx", x=reader(kind, matrix)[1])
        graph = onnx.load("optimized.onnx").graph
        large = {one.name for one in graph.initializer if len(one.dims) == 2}
        assert {one.op_type for one in graph.node if left or large & set(one.input)} <= (left or {"Gather"})

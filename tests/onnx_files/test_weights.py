"""Which tensors are packed, along which axis, and that ONNX Runtime reads back the torch path's values."""

import numpy as np
import onnx
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import qbench
from onnx_graphs import cnn, graph, node, normal, run, save, stored, value, weight_in
from qbench import QbenchError
from qbench.onnx import quantize

OUT = "model_quantized.onnx"
# The operator with its attributes, its operands, the shapes of x and w, and w's output axis.
CONSUMERS = {
    "MatMul": ("MatMul", {}, "xw", (2, 32), (32, 32), 1),
    "MatMul from the left": ("MatMul", {}, "wx", (32, 2), (32, 32), 0),
    "MatMul by a stack": ("MatMul", {}, "xw", (2, 5, 32), (2, 32, 32), 2),
    "Gemm": ("Gemm", {}, "xw", (2, 32), (32, 32), 1),
    "Gemm with transB": ("Gemm", {"transB": 1}, "xw", (2, 32), (32, 32), 0),
    "Gemm with transA": ("Gemm", {"transA": 1}, "wx", (32, 2), (32, 32), 1),
    "Conv": ("Conv", {}, "xw", (1, 8, 4, 4), (8, 8, 2, 2), 0),
    "Conv in groups": ("Conv", {"group": 2}, "xw", (1, 16, 6), (8, 8, 4), 0),
    "ConvTranspose": ("ConvTranspose", {}, "xw", (1, 8, 4, 4), (8, 8, 2, 2), 1),
    "Einsum": ("Einsum", {"equation": "bi,io->bo"}, "xw", (2, 32), (32, 32), 1),
}
SCHEMES = {
    "int8:symmetric=false,scale=tensor": {},
    "int8": {"per_channel": True, "symmetric": True},
    "int4:scale=channel": {"bits": 4, "per_channel": True},
    "int4": {"bits": 4, "block_size": 32},
    "int4:symmetric=true,group=16": {"bits": 4, "block_size": 16, "symmetric": True},
    "int8:symmetric=false,group=32": {"block_size": 32},
}


def as_torch_packs(weight, axis, format):
    turned = weight.swapaxes(0, axis)
    decoded = qbench.encode(torch.tensor(turned.reshape(len(turned), -1)), format).decode()
    return decoded.numpy().reshape(turned.shape).swapaxes(0, axis)


def errors(result):
    return [one["relative_error"] for key in ("optimizer_off", "optimizer_on") for one in result["check"][key].values()]


def reasons(result):
    return {one["name"]: one["reason"] for one in result["tensors"] if not one["format"]}


@pytest.mark.parametrize("format", SCHEMES)
@pytest.mark.parametrize("consumer", CONSUMERS)
def test_the_channel_axis_comes_from_the_consumer(consumer, format):
    kind, attributes, operands, shape, weight_shape, axis = CONSUMERS[consumer]
    sizes = np.geomspace(0.01, 1, weight_shape[axis], dtype=np.float32)
    weight = (normal(*weight_shape).swapaxes(axis, -1) * sizes).swapaxes(axis, -1)
    nodes = [node(kind, [*operands], ["y"], **attributes)]
    result = quantize(save("m.onnx", nodes, {"w": weight}, shape), **SCHEMES[format])

    expected, x = as_torch_packs(weight, axis, format), normal(*shape, seed=1)
    onnx.checker.check_model(OUT, full_check=True)
    np.testing.assert_array_equal(weight_in(OUT, "w"), expected)
    assert result["weight_mse"] == pytest.approx(np.mean((expected.astype(float) - weight) ** 2))
    exact = run(save("exact.onnx", nodes, {"w": expected}, shape), x=x)
    np.testing.assert_allclose(run(OUT, x=x), exact, atol=1e-5)
    # The optimizer may swap in a kernel that rounds activations to 8 bits.
    assert np.linalg.norm(run(OUT, True, x=x) - exact) < 0.02 * np.linalg.norm(exact)


@settings(max_examples=25, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.integers(1, 9), st.integers(1, 70), st.sampled_from(list(SCHEMES)), st.integers(-20, 8))
def test_any_shape_and_size_is_stored_as_reported(rows, cols, format, power):
    weight = normal(cols, rows) * np.float32(2.0**power)
    weight[:, 0] = 0
    result = quantize(save("m.onnx", [node("MatMul", ["x", "w"], ["y"])], {"w": weight}, (1, cols)), **SCHEMES[format])
    (row,) = result["tensors"]
    np.testing.assert_array_equal(weight_in(OUT, "w"), as_torch_packs(weight, 1, row["format"]))
    assert row["bytes"] == sum(len(one.raw_data) for one in stored(OUT).values())


def test_four_bits_take_half_a_byte_and_biases_stay_float():
    result = quantize(cnn("m.onnx"), bits=4, block_size=32)
    tensors = stored(OUT)
    assert tensors["block.weight_quantized"].data_type == TensorProto.UINT4
    assert len(tensors["block.weight_quantized"].raw_data) == 32 * 32 * 9 // 2
    assert tensors["block.bias"] == stored("m.onnx")["block.bias"]
    assert set(reasons(result)) == {"stem.bias", "block.bias", "fc.bias"}
    assert result["coverage"] == pytest.approx(1 - 74 / (74 + 864 + 9216 + 320))
    stem = result["tensors"][0]
    assert stem["format"] == "int8"
    assert "width 27 is not a multiple of 32" in stem["reason"]


@pytest.mark.parametrize(("options", "opset"), [({"per_channel": True}, 13), ({"bits": 4, "per_channel": True}, 21)])
def test_softmax_on_rank_3_keeps_its_opset_11_meaning(options, opset):
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("Softmax", ["a"], ["y"], axis=1)]
    result = quantize(save("m.onnx", nodes, {"w": normal(40, 40) / 6}, (2, 5, 40), opset=11, ir_version=6), **options)
    assert (result["input"]["opset"], result["output"]["opset"]) == (11, opset)
    x = normal(2, 5, 40)
    exact = run(save("exact.onnx", nodes, {"w": weight_in(OUT, "w")}, (2, 5, 40), opset=11), x=x)
    np.testing.assert_allclose(exact.sum((1, 2)), 1, rtol=1e-5)
    np.testing.assert_allclose(run(OUT, x=x), exact, atol=1e-6)


def test_constants_and_the_weights_of_both_branches_are_packed():
    def branch(seed):
        nodes = [node("MatMul", ["a", "w"], [f"b{seed}"]), node("MatMul", [f"b{seed}", "outer"], [f"c{seed}"])]
        return graph(nodes, {"w": normal(32, 32, seed=seed)}, outputs=[f"c{seed}"])

    nodes = [
        node("Constant", [], ["k"], value=numpy_helper.from_array(normal(32, 32, seed=3))),
        node("MatMul", ["x", "k"], ["a"]),
        node("If", ["flag"], ["y"], then_branch=branch(1), else_branch=branch(2)),
    ]
    inputs = [value("x", (2, 32)), value("flag", (), TensorProto.BOOL)]
    result = quantize(save("m.onnx", nodes, {"outer": normal(32, 32)}, inputs, opset=12), per_channel=True)
    assert result["coverage"] == 1
    assert {one["name"] for one in result["tensors"] if 38 < one["sqnr_db"] < 55} == {"k", "outer", "w", "w#2"}
    for flag in (True, False):
        expected, found = (run(path, True, x=normal(2, 32), flag=np.array(flag)) for path in ("m.onnx", OUT))
        assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


def test_a_tied_table_is_stored_once_and_positions_stay_float():
    nodes = [
        node("Gather", ["table", "ids"], ["a"]),
        node("Gather", ["wpe", "position_ids"], ["b"]),
        node("Add", ["a", "b"], ["c"]),
        node("Identity", ["table"], ["same"]),
        node("Transpose", ["same"], ["head"]),
        node("MatMul", ["c", "head"], ["y"]),
    ]
    inputs = [value(name, ("n", "tokens"), TensorProto.INT64) for name in ("ids", "position_ids")]
    table = normal(50, 32)
    result = quantize(save("m.onnx", nodes, {"table": table, "wpe": normal(64, 32)}, inputs), per_channel=True)
    assert reasons(result) == {"wpe": "position embedding"}
    assert len(stored(OUT)) == 4
    np.testing.assert_array_equal(weight_in(OUT, "table"), as_torch_packs(table, 0, "int8:symmetric=false"))
    assert max(errors(result)) < 0.02


def test_what_is_not_a_weight_is_listed_with_its_reason():
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("MatMul", ["a", "both"], ["b"]), node("Add", ["b", "both"], ["y"])]
    result = quantize(save("m.onnx", nodes, dict.fromkeys(["w", "both", "idle"], normal(32, 32)), (32, 32)))
    assert reasons(result) == {"both": "read by Add, and not as a weight", "idle": "unused"}
    assert "66.7% of parameters are not covered" in result["notices"][0]


def test_a_recurrent_layer_has_a_scale_for_each_gate_row():
    weights = {"w": normal(1, 64, 8) / 3, "r": normal(1, 64, 16) / 4}
    result = quantize(
        save("m.onnx", [node("LSTM", ["x", "w", "r"], ["y"], hidden_size=16)], weights, (5, 1, 8)), per_channel=True
    )
    assert stored(OUT)["r_scale"].dims == [64]
    assert max(errors(result)) < 0.02


def test_half_precision_keeps_its_type():
    inputs, outputs = ([value(name, (2, 32), TensorProto.FLOAT16)] for name in "xy")
    weight = normal(32, 32).astype(np.float16)
    result = quantize(save("m.onnx", [node("MatMul", ["x", "w"], ["y"])], {"w": weight}, inputs, outputs=outputs))
    assert result["weight_mse"] == pytest.approx(np.mean((weight_in(OUT, "w").astype(float) - weight) ** 2))
    assert max(errors(result)) < 0.02


def test_old_files_whose_weights_are_inputs_too():
    inputs = [value("x", (2, 32)), value("w", (32, 32)), value("b", (32,))]
    weights = {"w": normal(32, 32), "b": normal(32)}
    quantize(save("m.onnx", [node("Gemm", ["x", "w", "b"], ["y"])], weights, inputs, opset=8, ir_version=3))
    assert [one.name for one in onnx.load(OUT).graph.input] == ["x"]


def test_a_weight_that_a_local_function_multiplies_by():
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("own", 1)]
    function = helper.make_function("own", "Layer", ["a", "b"], ["c"], [node("MatMul", ["a", "b"], ["c"])], opsets[:1])
    body = graph([node("Layer", ["x", "w"], ["y"], domain="own")], {"w": normal(32, 32)}, [value("x", (2, 32))])
    model = helper.make_model(body, opset_imports=opsets, functions=[function], ir_version=8)
    helper.set_model_props(model, {"author": "someone"})
    onnx.save(model, "m.onnx")
    assert max(errors(quantize("m.onnx", bits=4, block_size=32))) < 0.15
    assert onnx.load(OUT).metadata_props == model.metadata_props


def test_tensors_are_chosen_by_name_node_pattern_and_size():
    def formats(**options):
        found = quantize(cnn("m.onnx"), **options)["tensors"]
        return [one["format"][:4] if one["format"] else one["reason"] for one in found if "weight" in one["name"]]

    assert formats(exclude="fc.weight") == ["int8", "int8", "--exclude fc.weight"]
    assert formats(exclude=["/block[0]/Conv"]) == ["int8", "--exclude /block[0]/Conv", "int8"]
    assert formats(layer_bits={"class:Conv": 4}, exclude=["st*"]) == ["--exclude st*", "int4", "int8"]
    assert formats(min_elements=864) == ["int8", "int8", "fewer than 864 elements"]
    with pytest.raises(QbenchError, match=r'--exclude fc.wieght: .*matches no.*"fc.weight"'):
        formats(exclude=["fc.wieght"])
    with pytest.raises(QbenchError, match=r"--layer-bits fc.bias: .*no weight that can be packed"):
        formats(layer_bits={"fc.bias": 4})


def test_nothing_to_quantize_is_an_error(tmp_path):
    with pytest.raises(QbenchError, match="nothing to quantize: it has no weights"):
        quantize(save("m.onnx", [node("Relu", ["x"], ["y"])], {}, (2,)))
    with pytest.raises(QbenchError, match="fewer than 100,000 elements"):
        quantize(cnn("m.onnx"), min_elements=100_000)
    with pytest.raises(QbenchError, match="packs nothing"):
        quantize("m.onnx", exclude="*")
    assert [file.name for file in tmp_path.iterdir()] == ["m.onnx"]
    quantize("m.onnx", "once.onnx")
    with pytest.raises(QbenchError, match="already quantized"):
        quantize("once.onnx")


def test_a_weight_that_is_not_finite_is_named(tmp_path):
    with pytest.raises(QbenchError, match=r'm.onnx: tensor "fc.weight": holds NaN'):
        quantize(cnn("m.onnx", weights={"fc.weight": np.full((10, 32), np.nan, np.float32)}))
    assert [file.name for file in tmp_path.iterdir()] == ["m.onnx"]

"""Small ONNX models, and running them in stock ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node as node

__all__ = ["cnn", "node", "normal", "run", "save", "stored", "value", "weight_in"]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def value(name, shape=None, kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, shape)


def graph(nodes, weights, inputs=(), outputs=("y",)):
    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    return helper.make_graph(
        nodes, "g", inputs, [value(one) if isinstance(one, str) else one for one in outputs], tensors
    )


def save(path, nodes, weights, shape, *, outputs=("y",), opset=17, ir_version=8, **options):
    """`shape` is that of the input "x", or a list of the inputs."""
    inputs = shape if isinstance(shape, list) else [value("x", shape)]
    model = helper.make_model(graph(nodes, weights, inputs, outputs), opset_imports=[helper.make_opsetid("", opset)])
    model.ir_version = ir_version
    onnx.save(onnx.shape_inference.infer_shapes(model), path, **options)
    return path


def cnn(path, **changes):
    """A stem, one residual block and a classifier."""
    weights = {
        "stem.weight": normal(32, 3, 3, 3) / 5,
        "stem.bias": normal(32, seed=1) / 5,
        "block.weight": normal(32, 32, 3, 3, seed=2) / 17,
        "block.bias": normal(32, seed=3) / 5,
        "fc.weight": normal(10, 32, seed=4) / 6,
        "fc.bias": normal(10, seed=5) / 5,
    }
    nodes = [
        node("Conv", ["x", "stem.weight", "stem.bias"], ["a"], "/stem/Conv", pads=[1] * 4),
        node("Relu", ["a"], ["b"]),
        node("MaxPool", ["b"], ["c"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", ["c", "block.weight", "block.bias"], ["d"], "/block[0]/Conv", pads=[1] * 4),
        node("Add", ["c", "d"], ["e"]),
        node("Relu", ["e"], ["f"]),
        node("GlobalAveragePool", ["f"], ["g"]),
        node("Flatten", ["g"], ["h"]),
        node("Gemm", ["h", "fc.weight", "fc.bias"], ["y"], "/fc/Gemm", transB=1),
    ]
    return save(path, nodes, weights | changes.pop("weights", {}), changes.pop("shape", ("n", 3, 16, 16)), **changes)


def run(path, optimize=False, optimized_path=None, **feed):
    options = onnxruntime.SessionOptions()
    levels = onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_EXTENDED if optimize else levels.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(optimized_path or "")
    source = path if isinstance(path, bytes) else str(path)
    return onnxruntime.InferenceSession(source, options).run(None, feed)[0]


def stored(path):
    return {tensor.name: tensor for tensor in onnx.load(path).graph.initializer}


def weight_in(path, name):
    """What ONNX Runtime itself makes of a packed weight."""
    model = onnx.load(path)
    kept = [one for one in model.graph.node if one.output[0].startswith(name)]
    part = helper.make_graph(kept, "g", [], [onnx.ValueInfoProto(name=name)], model.graph.initializer)
    return run(
        helper.make_model(part, opset_imports=model.opset_import, ir_version=model.ir_version).SerializeToString()
    )

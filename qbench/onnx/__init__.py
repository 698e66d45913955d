"""The `qbench onnx` commands as functions. Each returns what `--format json` prints, and none imports torch."""

from qbench.onnx._benchmark import benchmark
from qbench.onnx._info import info
from qbench.onnx._quantize import quantize

__all__ = ["benchmark", "info", "quantize"]

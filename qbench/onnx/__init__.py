"""The `qbench onnx` commands as functions. Each returns what `--format json` prints, and none imports torch."""

from qbench.onnx._inspect import benchmark, info
from qbench.onnx._quantize import quantize

__all__ = ["benchmark", "info", "quantize"]

"""The ONNX Runtime backend, for classifiers and embedders."""

"""The search of a classifier or an embedder, for an ONNX file."""

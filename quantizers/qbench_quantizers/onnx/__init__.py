"""ONNX files: reading them, finding their weights, and storing those packed. Nothing here imports torch."""

"""Reading, walking, rewriting and writing ONNX graphs."""

"""`qbench onnx`: the commands that quantize, compare and inspect ONNX files."""

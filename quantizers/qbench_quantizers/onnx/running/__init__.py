"""Running a file in ONNX Runtime, on the user's samples or on random inputs."""

"""The small kernels that run between the matmuls of a fused decode step."""

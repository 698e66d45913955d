"""The kernels that pack weights and activations, to the same bytes as the CPU."""

"""Quantizing a graph's weights and activations, and reading the quantized weights back."""

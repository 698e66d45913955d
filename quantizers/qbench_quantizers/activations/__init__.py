"""Quantizers for what flows through a model: layers' inputs and outputs, and the KV cache."""

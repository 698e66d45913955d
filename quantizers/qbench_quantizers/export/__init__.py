"""Writes a quantized model for other runtimes, with the codes and scales that it has."""

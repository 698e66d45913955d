"""Builds the CUDA sources in kernels/cuda at first use, caches the machine code, and launches it."""

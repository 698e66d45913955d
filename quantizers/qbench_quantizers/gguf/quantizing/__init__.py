"""Quantizes one GGUF file into another, as llama-quantize does. On a CPU it needs no torch."""

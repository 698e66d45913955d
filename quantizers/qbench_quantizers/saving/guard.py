"""Pickles of quantized models that version 0.2.0 wrote name these two here."""

from qbench_quantizers.compat.save_pretrained import _Mark, refuse_to_save  # noqa: F401

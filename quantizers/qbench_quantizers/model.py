"""Pickles of quantized transformers models that version 0.1.0 wrote name this function here."""

from qbench_quantizers.compat.save_pretrained import refuse_to_save as _refuse_to_save  # noqa: F401

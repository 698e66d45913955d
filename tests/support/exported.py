"""Quantized tiny models, and what other runtimes make of their exports."""

import pytest
import torch

from gguf_models import uneven_model
from qbench_quantizers.dispatch import quantize
from qbench_quantizers.planning.scheme import parse_scheme
from tiny_models import token_ids

IDS = token_ids(1, 24)


def quantized(scheme, architecture="llama", dtype=torch.float32, **config):
    model = uneven_model(architecture, **config).to(dtype)
    calibration = [token_ids(4, 32, seed=1)] if parse_scheme(scheme).takes_calibration else None
    quantize(model, scheme, calibration=calibration)
    return model


def logits(model):
    with torch.no_grad():
        return model(IDS).logits[0].float()


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


def loaded(folder, **options):
    """By stock transformers, which must use every tensor of the checkpoint and make up none."""
    from transformers import AutoModelForCausalLM

    pytest.importorskip("compressed_tensors")
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    logits(model)  # the first call decodes the weights
    return model

"""A kernel that fails its first check warns, the reference runs instead, and the path says so."""

from functools import partial

import numpy as np
import pytest
import torch

from gpu_weights import on_device
from packed_planes import expected_weights, random_planes
from qbench_kernels.gpu import trust, tuning
from qbench_kernels.gpu.products import checks, weight
from qbench_kernels.gpu.trust import KernelWarning
from qbench_kernels.layouts import layout
from qbench_quantizers.packed import encode, linear

SPEC = layout("int8")
PLANES = random_planes(SPEC, 24, 64)
DENSE = torch.from_numpy(expected_weights(SPEC, PLANES))
X = torch.randn(2, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _nothing_checked_yet(monkeypatch):
    monkeypatch.setattr(trust, "_verdicts", {})


def offer(monkeypatch, **products):
    bound = {name: lambda operands, shape, call=call: partial(call, operands) for name, call in products.items()}
    monkeypatch.setattr(weight, "variants", lambda *shape: dict(bound))
    monkeypatch.setattr(weight, "special", lambda *shape: None)


def right(operands, x, bias):
    return x @ DENSE.to(x.device).T + (0 if bias is None else bias)


def last_row_wrong(operands, x, bias):
    return right(operands, x, bias) * torch.tensor([1.0] * 23 + [1.05], device=x.device)


def without_bias(operands, x, bias):
    return right(operands, x, None)


def uncompilable(operands, x, bias):
    raise RuntimeError("ptxas is missing")


@pytest.mark.parametrize(
    ("product", "words"), [(last_row_wrong, "not match"), (without_bias, "not match"), (uncompilable, "ptxas")]
)
def test_a_faulty_product_gives_way_to_the_reference(device, monkeypatch, recwarn, product, words):
    offer(monkeypatch, faulty=product)
    bias, weights = torch.ones(24), [on_device(SPEC, PLANES, 64, device) for _ in range(2)]
    for bound in weights * 2:
        torch.testing.assert_close(bound.linear(X.to(device), bias.to(device)).cpu(), X @ DENSE.T + bias)
        assert bound.path() == "torch reference"
    (message,) = [str(warning.message) for warning in recwarn if warning.category is KernelWarning]
    assert words in message
    assert "int8" in message


def test_a_fast_but_faulty_variant_gives_way_to_a_sound_one(device, monkeypatch):
    offer(monkeypatch, sound=right, fast=last_row_wrong)
    monkeypatch.setattr(tuning, "best", lambda *arguments: "fast")
    bound = on_device(SPEC, PLANES, 64, device)
    with pytest.warns(KernelWarning, match="by fast"):
        torch.testing.assert_close(bound.linear(X.to(device)).cpu(), X @ DENSE.T)
    assert bound.path() == "triton"


def test_a_faulty_decoder_gives_way_and_both_paths_are_named(device, monkeypatch):
    sound = checks.decode
    monkeypatch.setattr(checks, "decode", lambda *arguments: sound(*arguments) * 1.001)
    bound = on_device(SPEC, PLANES, 64, device)
    with pytest.warns(KernelWarning, match="decoding int8"):
        assert torch.equal(bound.decode().cpu(), DENSE)
    bound.linear(X.to(device))
    assert bound.path() == "triton and torch reference"


def test_a_weight_of_zeros_cannot_vouch_for_a_kernel(device, monkeypatch):
    offer(monkeypatch, faulty=last_row_wrong)
    zeros = on_device(SPEC, {name: np.zeros_like(plane) for name, plane in PLANES.items()}, 64, device)
    assert not zeros.linear(X.to(device)).any()
    with pytest.warns(KernelWarning):
        on_device(SPEC, PLANES, 64, device).linear(X.to(device))


def test_the_check_leaves_the_random_state_alone(device):
    before = torch.get_rng_state()
    on_device(SPEC, PLANES, 64, device).linear(X.to(device), torch.ones(24, device=device))
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_sound_product_passes_on_a_weight_drawn_like_the_checks_own_tokens(device, monkeypatch, dtype):
    cols = 28672
    packed = encode(0.02 * torch.randn(16, cols, generator=torch.Generator().manual_seed(0)), "int8")
    dense = packed.decode().to(device)
    offer(monkeypatch, sound=lambda operands, x, bias: (x.float() @ dense.T).to(x.dtype))
    packed = packed.to(device)
    linear(torch.ones(16, cols, dtype=dtype, device=device), packed)
    assert packed.kernel_path() == "triton"

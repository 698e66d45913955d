"""Merged projections give each layer's own output, and keep no second copy of a weight."""

import copy

import pytest
import torch
from torch import nn

from qbench_quantizers.dispatch import quantize
from qbench_quantizers.inference.merging import MergedLinear

X = torch.randn(2, 3, 256, generator=torch.Generator().manual_seed(1))


class Projections(nn.Module):
    def __init__(self, scheme=None, widths=(256, 128, 128)):
        super().__init__()
        torch.manual_seed(0)
        self.q, self.k, self.v = (nn.Linear(256, width) for width in widths)
        self.requires_grad_(False)
        if scheme:
            quantize(self, scheme, calibration=[X] if "static" in str(scheme) else None)

    def forward(self, x):
        return [layer(x) for layer in self.children()]


def storage_bytes(model):
    storages = [one.untyped_storage() for one in model.state_dict().values()]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize(
    ("scheme", "products"),
    [
        (None, 1),
        *((name, 1) for name in ("int4", "q4_k", "mxfp4", "int8-w8a8", "fp8:scale=block")),
        ({"weights": "int8", "activations": "int8:static=true"}, 1),
        ({"weights": "q4_k", "rules": [{"match": "v", "weights": "q6_k"}]}, 2),
        ("fp8:scale=tensor", 3),
    ],
    ids=str,
)
def test_it_gives_each_layers_output_and_leaves_the_model_as_it_was(scheme, products):
    model = Projections(scheme)
    before, size = copy.deepcopy(model), storage_bytes(model)
    with torch.inference_mode():
        merged = MergedLinear(list(model.children()))
    assert len(merged.products) == products
    torch.testing.assert_close(merged(X), before(X))
    torch.testing.assert_close(model(X), before(X), rtol=0, atol=0)
    assert storage_bytes(model) == size


@pytest.mark.parametrize("scheme", [None, "int4"])
def test_merging_again_moves_nothing_and_shares_the_layers_memory(scheme):
    model = Projections(scheme)
    first = MergedLinear(list(model.children()))
    addresses = [one.data_ptr() for one in model.state_dict().values()]
    second = MergedLinear(list(model.children()))
    assert [one.data_ptr() for one in model.state_dict().values()] == addresses
    for tensor in model.k.state_dict().values():
        tensor.zero_()
    assert not first(X)[1].any()
    torch.testing.assert_close(second(X), model(X))


def test_a_layer_with_a_hook_or_a_ragged_band_of_scales_is_called_by_itself():
    model = Projections("fp8:scale=block", widths=(130, 128, 128))
    model.v.register_forward_hook(lambda _, __, out: -out)
    merged = MergedLinear(list(model.children()))
    assert len(merged.products) == 3
    torch.testing.assert_close(merged(X), model(X))

import pytest
import torch

from qbench_quantizers.formats import get_format
from qbench_quantizers.methods.joined import at_peak
from qbench_quantizers.packed import encode


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nvfp4_under_a_shared_peak_has_the_joined_matrixs_bytes(device, dtype):
    joined = torch.randn(9, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    joined[5:] *= 7
    format = at_peak(get_format("nvfp4"), float(joined.abs().max()))
    part = encode(joined[:5].to(device), format).to("cpu").planes
    whole = get_format("nvfp4").encode(joined.float().numpy())
    assert all((part[name].numpy() == plane[:5]).all() for name, plane in whole.items())

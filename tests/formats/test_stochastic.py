"""mx4's stochastic exponents and stochastic casting."""

import numpy as np
import pytest
import torch

from packed_planes import LEVELS
from qbench_kernels.rounding import noise, scramble
from qbench_quantizers.packed import encode

pytestmark = pytest.mark.usefixtures("back_end")


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("element", ["e2m1", "e3m0"])
@pytest.mark.parametrize("rounding", ["even", "floor", "nearest", "ceil", "stochastic"])
def test_casting_is_unbiased(rounding, element):
    # Peaks that the rule alone would let saturate, and values under the least level, are where a bias would be.
    row = torch.cat([torch.linspace(-1, 1, 32) ** 3 * peak for peak in (4.0, 5.5, 6.5, 6.99, 7.9)])
    draws = 4000
    decoded = encode(
        row.expand(draws, -1), f"mx4:rounding={rounding},element={element},stochastic_casting=true"
    ).decode()
    errors = (decoded - row).double()
    # A draw's variance is at most its distance from 0 times a step, and no step is over 4.
    assert (errors.mean(0).abs() <= 4.5 * (errors.var(0).maximum(row.abs() / 16) / draws).sqrt()).all()
    assert abs((errors * row.sign()).mean()) <= 4 * errors.std() / errors.numel() ** 0.5


@pytest.mark.parametrize("element", ["e2m1", "e3m0"])
def test_casting_takes_one_of_the_two_nearest_levels(element):
    weight = randn(64, 32)
    weight[0, :8] = torch.tensor(LEVELS[element])
    packed = encode(weight, f"mx4:element={element},stochastic_casting=true")
    scales = 2.0 ** (packed.planes["data"][:, -1:].double() - 127)
    sizes, levels = (weight.abs() / scales).numpy(), np.array(LEVELS[element])
    found = (packed.decode() * weight.sign() / scales).numpy()
    below, above = levels[np.searchsorted(levels, sizes, "right") - 1], levels[np.searchsorted(levels, sizes)]
    assert ((found == below) | (found == above)).all()


@pytest.mark.parametrize(
    ("element", "peak", "low", "share"),
    [("e2m1", 5.9, 127, 0), ("e2m1", 6.5, 127, 0.25), ("e2m1", 7.5, 127, 0.75), ("e3m0", 10, 127, 0.25)],
)
def test_an_exponent_goes_up_as_often_as_the_peak_would_round_to_the_next_power(element, peak, low, share):
    packed = encode(torch.full((100, 200), float(peak)), f"mx4:group=2,rounding=stochastic,element={element}")
    raised = packed.planes["data"][:, 1::2].double() - low
    assert set(raised.unique().tolist()) <= {0, 1}
    assert abs(raised.mean() - share) <= 4 * (share * (1 - share) / raised.numel()) ** 0.5


def test_draws_are_independent_across_rows_columns_and_seeds():
    weight = torch.full((256, 256), 5.0)  # halfway between two levels
    first, *others = (encode(weight, f"mx4:stochastic_casting=true,seed={s}").decode() - 5 for s in (0, 1, 1 << 32))
    for other in (*others, first.T.roll(1, 0), *(first.roll(by, axis) for by in (1, 2, 32) for axis in (0, 1))):
        assert abs((first * other).mean()) < 4 / 256


@pytest.mark.parametrize("options", ["rounding=stochastic", "stochastic_casting=true"])
def test_the_seed_alone_decides_the_bytes(options, monkeypatch):
    weight = randn(3, 50, 75)
    expected = encode(weight, f"mx4:{options},seed=5").to_bytes()
    assert encode(weight, f"mx4:{options},seed=6").to_bytes() != expected
    monkeypatch.setattr("qbench_quantizers.layers.encoding.CHUNK_WEIGHTS", 1)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(123)
        assert encode(weight, f"mx4:{options},seed=5").to_bytes() == expected


def test_the_hash_is_murmur3s_finalizer():
    # MurmurHash3's published values for an empty input, which are the finalizer of the seed.
    assert [scramble(seed) for seed in (0, 1, 0xFFFFFFFF)] == [0, 0x514E28B7, 0x81F16F39]
    rows = [0, 7, (1 << 32) - 1, (1 << 40) + 3]
    assert noise(0xDEADBEEF, torch.tensor(rows), torch.tensor(9)).tolist() == [noise(0xDEADBEEF, r, 9) for r in rows]

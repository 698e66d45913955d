"""Range estimators, against numpy, brute force and torch's observers."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.ao.quantization import HistogramObserver, MinMaxObserver, MovingAverageMinMaxObserver

from qbench import QbenchError
from qbench_quantizers.activations.quantizer import Quantizer
from qbench_quantizers.ranges import estimated_range, estimator_maker, estimator_name

NAMES = ["minmax", "smoothed", "percentile", "mse", "entropy"]


def heavy_tailed(count=60_000, seed=0):
    return (np.random.default_rng(seed).standard_t(4, count) + 0.5).astype(np.float32)


def estimate(name, batches, format="int8:static"):
    estimator = estimator_maker(name)()
    for batch in batches:
        estimator.observe(np.atleast_2d(batch))
    low, high = estimated_range(estimator, format, len(np.atleast_2d(batches[0])))
    return (float(low[0]), float(high[0])) if len(low) == 1 else (low, high)


def error(values, low, high, format):
    quantizer, x = Quantizer(format), torch.from_numpy(values)
    quantizer.set_range(torch.tensor([low]), torch.tensor([high]))
    return float((quantizer(x) - x).double().square().mean())


@pytest.mark.parametrize(
    ("name", "make"),
    [("minmax", MinMaxObserver), ("smoothed:momentum=0.8", lambda: MovingAverageMinMaxObserver(0.2))],
)
def test_minmax_and_smoothed_equal_torchs_observers(name, make):
    batches, observer = np.split(heavy_tailed(), 20), make()
    for batch in batches:
        observer(torch.from_numpy(batch))
    assert estimate(name, batches) == pytest.approx((float(observer.min_val), float(observer.max_val)), rel=1e-6)


@pytest.mark.parametrize("percent", [50, 99, 99.9, 100])
def test_percentile_equals_numpys(percent):
    values, name = heavy_tailed(), f"percentile:percent={percent}"
    batches, tail, near = np.split(values, 7 + 5), (100 - percent) / 2, {"abs": float(np.abs(values).max()) / 2**13}
    peak = np.percentile(np.abs(values), percent, method="inverted_cdf")
    assert estimate(name, batches) == pytest.approx((-peak, peak), **near)
    ends = np.percentile(values, [tail, 100 - tail], method="inverted_cdf")
    assert estimate(name, batches, "int8:static,symmetric=false") == pytest.approx(ends, rel=0.01, **near)


@pytest.mark.parametrize("format", ["int8:static", "int4:static,symmetric=true", "int4:static", "fp8:static"])
def test_mse_is_as_good_as_a_brute_force_search(format):
    values = heavy_tailed(8000)
    low, high, shares = values.min(), values.max(), np.geomspace(0.03, 1, 120)
    if format == "int4:static":
        tried = [(low * one, high * other) for one in shares[::6] for other in shares[::6]]
    else:
        tried = [(low * share, high * share) for share in shares]
    found = error(values, *estimate("mse", np.split(values, 4), format), format)
    assert found <= 1.01 * min(error(values, *ends, format) for ends in tried)
    assert found <= (0.6 if format.startswith("int4") else 1.001) * error(values, low, high, format)


def test_mse_is_no_worse_than_torchs_histogram_observer():
    values, observer, format = heavy_tailed(), HistogramObserver(), "int8:static,symmetric=false"
    observer(torch.from_numpy(values))
    scale, zero = observer.calculate_qparams()
    theirs = torch.fake_quantize_per_tensor_affine(torch.from_numpy(values), float(scale), int(zero), 0, 255).numpy()
    assert error(values, *estimate("mse", [values], format), format) <= np.square(theirs - values).mean()


def divergence_by_definition(values, threshold):
    """KL(clipped values || the same with 128 levels), over a histogram of 2048 bins."""
    counts, edges = np.histogram(np.abs(values), 2048, (0, np.abs(values).max()))
    kept = round(threshold / edges[1])
    real, quantized = counts[:kept].astype(float), np.zeros(kept)
    real[-1] += counts[kept:].sum()
    for bins in np.array_split(np.arange(kept), 128):
        filled = bins[real[bins] > 0]
        quantized[filled] = max(counts[bins].sum(), 1e-4) / max(len(filled), 1)
    real, quantized = real[real > 0] / real.sum(), quantized[real > 0] / quantized.sum()
    return (real * np.log(real / quantized)).sum()


def test_entropy_finds_the_least_divergence_and_so_drops_outliers():
    values = np.random.default_rng(0).laplace(size=200_000).astype(np.float32)
    values[:3] = 100, -90, 80
    low, high = estimate("entropy", np.split(values, 8))
    tried = {one: divergence_by_definition(values, one) for one in np.linspace(6.5, 100, 60)}
    assert low == -high
    assert high == pytest.approx(min(tried, key=tried.get), rel=0.35)
    assert divergence_by_definition(values, high) < tried[100] / 20


@pytest.mark.parametrize("format", ["int8:static", "int8:static,symmetric=false", "int4:static", "fp8:static"])
def test_entropy_keeps_the_bulk_of_a_flat_distribution_and_of_a_relu(format):
    generator = np.random.default_rng(0)
    assert estimate("entropy", [generator.uniform(-2, 2, 100_000).astype(np.float32)], format)[1] > 1.9
    assert estimate("entropy", [generator.normal(size=100_000).clip(0).astype(np.float32)], format)[1] > 2.3


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(["minmax", "percentile:percent=90", "mse"]), st.integers(0, 99), st.integers(-30, 30))
def test_the_range_does_not_depend_on_how_the_stream_is_cut(name, seed, power):
    values = heavy_tailed(600, seed) * np.float32(10.0**power)
    rising = values[np.abs(values).argsort()]
    assert estimate(name, np.split(rising, 6)) == estimate(name, [values])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("format", ["int8:static", "int8:static,symmetric=false"])
@pytest.mark.parametrize("constant", [0.0, 3.0, -1e-40, -1e30])
def test_a_constant_stays_itself(name, format, constant):
    values = np.full(50, constant, np.float32)
    assert error(values, *estimate(name, [values], format), format) <= (0.01 * constant) ** 2


@pytest.mark.parametrize("name", NAMES)
def test_each_group_has_its_own_range_and_memory_does_not_grow(name):
    values, estimator = heavy_tailed(3000), estimator_maker(name)()
    sizes = []
    for _ in range(4):
        estimator.observe(np.stack([values, values * 64]))
        sizes.append(len(pickle.dumps(estimator)))
    low, high = estimated_range(estimator, "int8:static,scale=channel", 2)
    assert (low[1], high[1]) == pytest.approx((64 * low[0], 64 * high[0]))
    assert len(set(sizes)) == 1


@pytest.mark.parametrize("result", [None, 3.0, (1.0, -1.0), (0, np.inf), ([0, 0, 0], [1, 1, 1]), ("a", "b")])
def test_a_faulty_range_is_refused(result):
    own = type("Own", (), {"range": lambda self, format: result})()
    with pytest.raises(QbenchError, match=r"Own\.range returned"):
        estimated_range(own, "int8:static", 2)


def test_an_installed_estimator_is_found_by_name_with_its_options(tmp_path, monkeypatch):
    (tmp_path / "fixed_range.py").write_text(
        "class Fixed:\n    def __init__(self, peak=1.0): self.peak = peak\n    def observe(self, values): pass\n"
        "    def range(self, format): return -self.peak, self.peak\n"
    )
    (info := tmp_path / "fixed_range-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: fixed-range\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[qbench.estimators]\nfixed = fixed_range:Fixed\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert estimate(estimator_name("Fixed:peak=6"), [heavy_tailed(9)]) == (-6, 6)


def test_estimators_need_no_torch():
    code = (
        "import sys, numpy, qbench_quantizers.ranges as e\n"
        f"for name in {NAMES}:\n"
        "    one = e.estimator_maker(name)(); one.observe(numpy.ones((1, 4))); e.estimated_range(one, 'int8', 1)\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0

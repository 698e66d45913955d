"""The k-quant searches where their quick rounding must give way to ggml's."""

import numpy as np
import pytest

from llama_cpp_reference import ggml_quantize
from qbench_quantizers.formats import get_format


@pytest.mark.usefixtures("back_end")
@pytest.mark.parametrize("kind", ["q2_k", "q4_k", "q5_k", "q4_1", "q5_1"])
def test_an_unimportant_outlier_millions_of_levels_away_equals_llama_cpp(kind):
    # The fit closes in on the small values, until the outlier's level is so large that ggml's rounding wraps around.
    rng, outliers = np.random.default_rng(0), np.arange(256) % 16 == 0
    weight = np.float32(np.where(outliers, -1, -1e-6 * rng.random((40, 256))))
    importance = np.float32(np.where(outliers, 1e-14, rng.random(256)))
    found = get_format(kind).encode(weight, importance)["data"]
    np.testing.assert_array_equal(found, ggml_quantize(kind, weight, importance))

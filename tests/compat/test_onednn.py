"""oneDNN's matmuls give float32's results, in place of MKL's and only inside the context."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import profile

from qbench_quantizers.compat.onednn import is_available, quick_matmuls


def laid_out(rows, cols, layout):
    return {
        "rows": lambda: torch.randn(rows, cols),
        "columns": lambda: torch.randn(cols, rows).T,
        "slice": lambda: torch.randn(rows + 1, 2 * cols + 3)[1:, 3::2],
        "repeated": lambda: torch.randn(1, cols).expand(rows, cols),
    }[layout]()


LAYOUTS = st.sampled_from(["rows", "columns", "slice", "repeated"])


@settings(max_examples=40, derandomize=True, deadline=None)
@given(LAYOUTS, LAYOUTS, st.sampled_from([0, 3, 211]), st.sampled_from([1, 0, -0.5]), st.sampled_from([1, -2.0]))
def test_products_and_gradients_are_those_of_float64(left, right, rows, beta, alpha):
    torch.manual_seed(0)
    narrow = [one.requires_grad_() for one in (torch.randn(257), laid_out(rows, 199, left), laid_out(199, 257, right))]
    wide = [one.detach().double().requires_grad_() for one in narrow]

    def results(added, first, second):
        outputs = [first @ second, torch.addmm(added, first, second, beta=beta, alpha=alpha)]
        return [*outputs, *torch.autograd.grad(sum(one.square().sum() for one in outputs), (added, first, second))]

    with quick_matmuls():
        found = results(*narrow)
    for one, expected in zip(found, results(*wide), strict=True):
        assert (one.dtype, one.shape) == (torch.float32, expected.shape)
        assert (one - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.skipif(not is_available(), reason="this torch has no oneDNN for x86")
def test_onednn_runs_inside_the_outermost_context_only():
    def uses_onednn():
        with profile() as calls:
            torch.nn.functional.linear(torch.ones(2, 128, 256), torch.ones(256, 256))
        return any("mkldnn" in one.name for one in calls.events())

    with quick_matmuls():
        with quick_matmuls():
            assert uses_onednn()
        assert uses_onednn()
    assert not uses_onednn()


def test_shapes_that_do_not_fit_are_still_refused():
    with quick_matmuls(), pytest.raises(RuntimeError, match="cannot be multiplied"):
        torch.ones(256, 256) @ torch.ones(257, 256)

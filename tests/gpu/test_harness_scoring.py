"""Task scoring and fidelity on a GPU, against the CPU's figures for the same model. Without one, on the CPU."""

import copy
import io

import pytest
import torch

from gpu_device import DEVICE

pytest.importorskip("pydantic")
pytest.importorskip("transformers")

from qbench.backends.torch.scoring import continuations as scoring
from qbench.backends.torch.scoring import reference
from qbench.measurements import divergence as fidelity
from qbench.workloads.text.windows import cut_windows
from qbench_quantizers.methods.imatrix import collect_squares
from tiny_models import tiny_model, token_ids


def lively():
    return tiny_model("llama", initializer_range=0.1).requires_grad_(False)


def ignore(_):
    pass


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.2)])
@pytest.mark.parametrize("shared", [0, 40])
def test_log_likelihoods_are_the_cpus(shared, dtype, tolerance):
    model, stem = lively(), token_ids(1, shared, seed=1)[0].tolist()
    requests = [(stem + row[: 1 + number % 5], row[5:]) for number, row in enumerate(token_ids(24, 7).tolist())]
    expected = scoring.score_continuations(model, requests, 128, ignore)
    actual = scoring.score_continuations(model.to(DEVICE, dtype), requests, 128, ignore)
    assert [score for score, _ in actual] == pytest.approx([score for score, _ in expected], abs=tolerance)


def test_a_copy_that_changes_nothing_has_a_kl_of_exactly_zero():
    model, file = lively().to(DEVICE, torch.bfloat16), io.BytesIO()
    windows = cut_windows(token_ids(1, 100)[0].tolist(), 100, 32, model)
    fidelity.measure_fidelity(fidelity.record_baseline(model, windows, file), windows, ignore)
    assert all(frame.keys() == {"hidden"} for frame in reference.read_frames(file))
    pairs = fidelity.against_reference(copy.deepcopy(model), reference.float_head(model), windows, file)
    assert fidelity.measure_fidelity(pairs, windows, ignore).samples.fidelity.kl == [0, 0, 0, 0]


def test_calibration_sums_are_the_cpus():
    model = lively()
    layers = {"down": [model.model.layers[1].mlp.down_proj]}
    expected = collect_squares(model, layers, token_ids(4, 16))["down"]
    actual = collect_squares(model.to(DEVICE), layers, token_ids(4, 16))["down"]
    assert (actual.tokens, actual.sums) == (64, pytest.approx(expected.sums, rel=1e-3))

"""Task scoring and fidelity on a GPU, against the CPU's figures for the same model. Without one, on the CPU."""

import copy

import pytest
import torch

from gpu_device import DEVICE
from loaded_models import against_stored_baseline

pytest.importorskip("pydantic")
pytest.importorskip("transformers")

from qbench.backends.torch.scoring import continuations as scoring
from qbench.backends.torch.scoring import reference
from qbench.workloads.text.windows import cut_windows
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
    model = lively().to(DEVICE, torch.bfloat16)
    windows = cut_windows(token_ids(1, 100)[0].tolist(), 100, 32, model)
    samples, file = against_stored_baseline(model, copy.deepcopy(model), windows)
    assert all(frame.keys() == {"hidden"} for frame in reference.read_frames(file))
    assert samples.kl == [0, 0, 0, 0]

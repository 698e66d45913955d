"""Pickled models and a recipe that version 0.1.0 wrote, which must open for ever.

Do not write released/ again: a failure here means that users' files break. The pickle holds small quantized networks
with their outputs on IDS, and a packed tensor with its values.
"""

import pickle
import shutil
from pathlib import Path

import pytest
import torch

import qbench

FOLDER = Path(__file__).with_name("released")
IDS = torch.arange(12).view(2, 6)


def pickled(name):
    return pickle.loads((FOLDER / "models.pickle").read_bytes())[name]


@pytest.mark.parametrize("name", ["int4", "static", "hadamard", "nvfp4"])
def test_a_pickled_model_gives_its_outputs_and_pickles_again(name):
    model, outputs = pickled(name)
    for one in (model, pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(one(IDS), outputs)


def test_a_pickled_tensor_decodes_to_its_values():
    packed, values = pickled("tensor")
    assert torch.equal(packed.decode(), values)


def test_a_recipe_runs_and_has_the_size_that_its_search_found(project):
    results = qbench.run(shutil.copy(FOLDER / "recipe.toml", project))
    assert results.passed
    assert results.cells[1].value("weight_bytes") == 83136

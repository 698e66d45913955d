"""Pickled models, a saved model, a recipe and results that version 0.1.0 wrote, which must open for ever.

Do not write released/ again: a failure here means that users' files break. The pickles hold small quantized networks
with their outputs on IDS, and a packed tensor with its values.
other_models.pickle holds the other kinds of model, each with an input and its output.
"""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch

import qbench
from qbench_quantizers.formats.registry import export_format

FOLDER = Path(__file__).with_name("released")
IDS = torch.arange(12).view(2, 6)


def pickled(name, file="models"):
    return pickle.loads((FOLDER / f"{file}.pickle").read_bytes())[name]


@pytest.mark.parametrize(
    ("file", "name"),
    [
        *(("models", name) for name in ("int4", "static", "hadamard", "nvfp4")),
        *(("layers", name) for name in ("convolution", "attention", "attached", "simulated", "loaded")),
    ],
)
@torch.no_grad()
def test_a_pickled_model_gives_its_outputs_and_pickles_again(file, name):
    model, outputs = pickled(name, file)
    for one in (model, pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(one(IDS), outputs)


def other_model(name):
    return pickle.loads((FOLDER / "other_models.pickle").read_bytes())[name]


@pytest.mark.parametrize("name", ["experts", "attention", "gpt2", "edges", "recurrent", "simulated"])
def test_every_other_kind_of_pickled_model_gives_its_outputs_and_pickles_again(name):
    model, inputs, outputs = other_model(name)
    for one in (model, pickle.loads(pickle.dumps(model))):
        found = one(inputs)
        torch.testing.assert_close(found if torch.is_tensor(found) else found[0], outputs)


def test_a_pickled_simulated_model_freezes_to_its_outputs():
    model, inputs, outputs = other_model("simulated")
    qbench.freeze(model)
    torch.testing.assert_close(model(inputs), outputs)


def test_a_pickled_format_has_todays_grid_and_exports():
    model, outputs = pickled("int4")
    layer = next(one for one in model.modules() if hasattr(one, "weight_packed"))
    assert export_format(layer.weight_packed.format, "gguf").name == "int4"
    qbench.simulate(model)
    assert layer.weight_packed.log_scale is not None
    torch.testing.assert_close(model(IDS), outputs)


def test_a_pickled_transformers_model_still_refuses_save_pretrained(tmp_path):
    with pytest.raises(qbench.QbenchError, match="save_pretrained"):
        other_model("gpt2")[0].save_pretrained(tmp_path)


def test_the_guard_in_pickles_of_version_0_2_is_found():
    mark = pickle.loads(b"cqbench_quantizers.saving.guard\n_Mark\n)R.")
    assert type(mark).__name__ == "_Mark"
    with pytest.raises(qbench.QbenchError, match="save_pretrained"):
        pickle.loads(b"cqbench_quantizers.saving.guard\nrefuse_to_save\n.")()


def test_a_pickled_tensor_decodes_to_its_values():
    packed, values = pickled("tensor")
    assert torch.equal(packed.decode(), values)


def test_a_recipe_runs_and_has_the_size_that_its_search_found(project):
    results = qbench.run(shutil.copy(FOLDER / "recipe.toml", project))
    assert results.passed
    assert results.cells[1].value("weight_bytes") == 83136


def test_a_saved_model_gives_its_logits():
    """A tied Llama, by AWQ and GPTQ. Another processor may round one of its activations to the next code."""
    wanted = torch.tensor([1.923, -0.52, -0.788, 0.191, -0.637, 0.635, -0.495, 0.025, 0.673, 1.524, -0.859, 1.821])
    assert (qbench.load(FOLDER / "saved")(IDS).logits[0, -1] - wanted).norm() < 0.02 * wanted.norm()


def test_results_of_three_runtimes_are_judged_reported_and_ranked(tmp_path, cli):
    copy = shutil.copy(FOLDER / "results.json", tmp_path)
    judged = cli("gate", copy)
    assert (judged.code, judged.output.splitlines()[-1]) == (0, "6 passed")
    assert cli("report", copy).code == 0
    assert all(name in (tmp_path / "report.md").read_text() for name in ("llama.cpp", "onnxruntime"))
    assert cli("leaderboard", copy, "--out", tmp_path / "site").code == 0
    rows = json.loads((tmp_path / "site/leaderboard.json").read_text())["rows"]
    assert {row["scheme"] for row in rows} == {"baseline", "int4", "llama-cpp", "ort"}

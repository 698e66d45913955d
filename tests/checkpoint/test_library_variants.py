"""Variants of compressed-tensors that qbench does not read, and leaves to the library."""

import math
import sys

import pytest
import torch

import qbench
from qbench import QbenchError
from qbench.backends.torch.kernel_log import scales_across_tokens, third_party_notices
from qbench.backends.torch.loading import checkpoints, quantized
from quantized_checkpoints import edit_settings, edit_tensors, library_model, save_compressed
from suite_files import CLOZE, FIDELITY, SPEED, language_model, write_suite
from tiny_models import token_ids

pytest.importorskip("compressed_tensors")

CPU = torch.device("cpu")
FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
BY_HEAD = FP8 | {"strategy": "attn_head"}
VARIANTS = {
    "outputs": {"outputs": FP8},
    "queries": {"attention": FP8},
    "heads": {"attention": BY_HEAD},
    "cache": {"kv_cache": BY_HEAD},
    "dynamic": {"inputs": {"dynamic": True}},
    "uncompressed": {},
}


def small(architecture="llama"):
    return language_model(architecture, num_hidden_layers=1)


def load(folder):
    return quantized.load_checkpoint(folder, None, CPU, False)


@torch.no_grad()
def loss(model):
    return float(model(ids := token_ids(2, 12), labels=ids).loss)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_has_the_loss_of_the_model_that_the_library_saved(tmp_path, variant):
    floats, options, compress = small(), VARIANTS[variant], variant != "uncompressed"
    save_compressed(floats, tmp_path, "FP8", compress=compress, **options)
    quantized.check_checkpoint(floats, tmp_path, False)
    model, plan = load(tmp_path)
    expected, without = loss(library_model(floats, "FP8", **options)), library_model(floats, "FP8")
    assert loss(model) == pytest.approx(expected, abs=2e-6)
    assert loss(without if compress else floats) != pytest.approx(expected, abs=2e-5)
    assert scales_across_tokens(model) == (variant == "dynamic")
    assert ("decodes all" if compress else "saved uncompressed") in str([plan.notices, third_party_notices(model)])
    with pytest.raises(QbenchError, match=r"cannot read compressed-tensors checkpoints with .* cannot be the model"):
        checkpoints.load_model(tmp_path, None, CPU, False)


def test_uncompressed_weights_in_bfloat16_are_still_rounded(tmp_path):
    save_compressed(small().bfloat16(), tmp_path, "W4A16", compress=False, group_size=32)
    theirs = type(small()).from_pretrained(tmp_path, dtype=torch.float32)
    assert loss(load(tmp_path)[0]) == pytest.approx(loss(theirs), abs=2e-6)


def test_without_the_library_the_error_names_the_variant_and_what_to_install(tmp_path, monkeypatch):
    save_compressed(small(), tmp_path, outputs=FP8)
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    with pytest.raises(QbenchError, match=r"with output_activations\. .*`pip install compressed-tensors`"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"transform_config": {"config_groups": {"u": {"apply": [{"location": "input"}]}}}}, "rotates the input"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ({"kv_cache_scheme": FP8 | {"strategy": "group", "group_size": 16}}, "static activations under .* group"),
        pytest.param({"ignore": ["re:(.|.|.)*(.*)*\\d{9}"]}, r"\\d\{9\}", marks=pytest.mark.slow),
    ],
)
def test_what_the_library_cannot_run_is_refused_beside_a_variant_that_it_can(tmp_path, settings, message):
    save_compressed(small(), tmp_path, outputs=FP8)
    edit_settings(tmp_path, **settings)
    with pytest.raises(QbenchError, match=message):
        quantized.check_checkpoint(small(), tmp_path, False)


def test_act_order_groups_that_the_library_would_pass_over_are_refused(tmp_path):
    save_compressed(small(), tmp_path, "W4A16", group_size=32, outputs=FP8)
    groups = {"model.layers.0.mlp.up_proj.weight_g_idx": (torch.arange(64) % 2).int()}
    edit_tensors(tmp_path, lambda tensors: tensors.update(groups))
    with pytest.raises(QbenchError, match="weight_g_idx"):
        load(tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_experts_whose_activations_the_library_would_leave_float_are_refused(tmp_path):
    qbench.quantize(model := small("mixtral"), {"weights": "int8"})
    qbench.save(model, tmp_path / "q", to="transformers", tokenizer=False)
    group = {"targets": ["Linear"], "weights": {"strategy": "channel"}, "input_activations": FP8 | {"dynamic": True}}
    edit_settings(tmp_path / "q", config_groups={"group_0": group})
    with pytest.raises(QbenchError, match="rounds in experts"):
        load(tmp_path / "q")


@pytest.mark.slow
def test_variants_are_cells_of_a_suite(project):
    save_compressed(language_model(), "heads", "FP8", attention=BY_HEAD, kv_cache=BY_HEAD, outputs=FP8)
    save_compressed(language_model(), "dense", "W4A16", compress=False, group_size=32)
    save_compressed(language_model(), "packed", "W4A16", group_size=32)
    names = ["heads", "dense", "packed"]
    tables = [f'[scheme.{name}]\ncheckpoint = "./{name}"\n' for name in names]
    baseline, heads, dense, packed = qbench.run(
        write_suite(project, *tables, FIDELITY, CLOZE, SPEED, schemes=names)
    ).cells
    assert [cell.reason for cell in (heads, dense) if cell.status != "passed"] == []
    assert (heads.kv_cache, heads.activations) == ("fp8 static", "input fp8 static, output fp8 static")
    assert list(heads.kernels.values()) == ["float32, decoded on loading"]
    assert 0 < heads.value("weight_mse") < math.inf
    assert dense.value("kl") == pytest.approx(packed.value("kl"), rel=1e-3)
    assert (dense.value("weight_mse"), dense.value("coverage")) == (None, 0)
    assert dense.value("weight_bytes") >= baseline.value("weight_bytes")
    assert "saved uncompressed" in str(dense.notices)

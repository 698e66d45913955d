"""Which files come from the hub, and from which commit."""

import json

import pytest
import torch
from safetensors.torch import save_file

import qbench
from mock_hub import serving
from qbench import QbenchError
from qbench.artifacts.models import locate, model_ref
from qbench.data import hub as hub_module
from qbench.data.hub import Hub
from qbench.store.cache import Cache
from suite_files import language_model, write_suite
from tiny_models import token_ids


@pytest.fixture
def hub(project, monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "hub") as hub:
        yield hub


def source(project, revision=None):
    return locate(model_ref("org/model", project, revision=revision), Cache(), Hub())


@pytest.fixture
def commits(project, hub):
    """The first is downloaded, and the main branch has since moved to the second."""
    old = hub.push("org/model", project / "tiny")
    source(project).fetch()
    language_model(seed=1).save_pretrained(project / "tiny")
    return old, hub.push("org/model", project / "tiny")


def test_the_index_picks_the_weights(project, hub):
    folder = project / "tiny"
    (folder / "model.safetensors").rename(folder / "part[1].safetensors")
    save_file({"mtp.fc.weight": torch.ones(2)}, folder / "mtp.safetensors")
    index = {
        "metadata": {},
        "weight_map": {"lm_head.weight": "part[1].safetensors", "mtp.fc.weight": "mtp.safetensors"},
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    nested = ["additional_chat_templates/tools.jinja", "1_Pooling/config.json", "2_Dense/model.safetensors"]
    unwanted = ["model-00001-of-00009.safetensors", "consolidated.safetensors", "pytorch_model.bin", "onnx/config.json"]
    for name in ("modules.json", *nested, *unwanted, "2_Dense/pytorch_model.bin"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    hub.push("org/model", folder)
    snapshot = source(project).fetch(weights=False)
    assert all((snapshot / name).is_file() for name in nested)
    hub.downloaded.clear()
    source(project).fetch()
    assert sorted(hub.downloaded) == ["mtp.safetensors", "part[1].safetensors"]
    assert not any((snapshot / name).exists() for name in (*unwanted, "2_Dense/pytorch_model.bin"))


def test_a_slow_hub_is_waited_for(project, hub, commits, monkeypatch):
    monkeypatch.setattr(hub_module, "_BRIEF_SECONDS", 0.05)
    hub.delay = 0.3
    found = source(project)
    assert (found.commit, found.notices) == (commits[1], ())


@pytest.mark.slow
@pytest.mark.parametrize(("trouble", "cause"), [({"delay": 1}, "did not answer"), ({"status": 503}, "HTTP 503")])
def test_the_earlier_copy_is_never_used_without_a_word(project, hub, commits, monkeypatch, cli, trouble, cause):
    monkeypatch.setattr(hub_module, "_PATIENT_SECONDS", 0.3)
    vars(hub).update(trouble)
    for _ in ("measured", "cached"):
        results = qbench.run(write_suite(project, models=["org/model"]))
        assert all(any(commits[0][:7] in one and cause in one for one in cell.notices) for cell in results.cells)
    assert commits[0][:7] in cli("plan", "org/model", "int8").output


def test_a_pinned_commit_or_an_offline_setting_uses_the_copy_on_purpose(project, hub, commits, monkeypatch):
    hub.status = 503
    assert source(project, commits[0]).notices == ()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    hub.requests.clear()
    found = source(project)
    assert (found.fetch().name, found.notices) == (commits[0], ())
    qbench.load("org/model", scheme="int8")
    with pytest.raises(QbenchError, match="HF_HUB_OFFLINE"):
        qbench.load("org/other", scheme="int8")
    assert hub.requests == []


def test_load_takes_a_revision_and_a_saved_model_from_the_hub(project, hub, commits):
    qbench.quantize(expected := language_model(), "int8")
    qbench.save(expected, "saved")
    hub.push("org/saved", project / "saved")
    for model in (qbench.load("org/model", scheme="int8", revision=commits[0]), qbench.load("org/saved")):
        assert torch.equal(model(token_ids()).logits, expected(token_ids()).logits)
    hub.downloaded.clear()
    with pytest.raises(QbenchError, match='pass scheme="int8"'):
        qbench.load("org/model")
    assert hub.downloaded == []

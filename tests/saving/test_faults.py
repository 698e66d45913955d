"""Damaged folders, wrong skeletons, interrupted writes, and code that a folder names."""

import errno
import json
import os
import shutil
import stat
from pathlib import Path

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

import qbench
from qbench import QbenchError
from saved_models import NET_IDS, files_in, meta_net, net, rewrite_manifest
from tiny_models import tiny_llama, token_ids


def quantized(model, scheme="int8"):
    qbench.quantize(model, scheme)
    return model


@pytest.fixture
def folder(tmp_path):
    qbench.save(quantized(tiny_llama()), tmp_path / "saved")
    return tmp_path / "saved"


def weights(folder):
    return next(folder.glob("*.safetensors"))


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit(weights(f), lambda data: data[:-1]), r"safetensors: it has [\d,]+ bytes, and was saved with"),
        (lambda f: edit(weights(f), lambda data: data[:-1] + bytes([data[-1] ^ 1])), "safetensors: it was edited"),
        (lambda f: edit(weights(f), lambda _: b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda f: weights(f).unlink(), "safetensors: cannot read the file: No such file"),
        (lambda f: edit(f / "qbench.json", lambda data: data[:900]), "qbench.json: it is cut short"),
        (lambda f: edit(f / "qbench.json", lambda data: data.replace(b"int8", b"fp8")), "qbench.json: it was edited"),
        (lambda f: edit(f / "qbench.json", lambda _: b"[]"), "did not write this file"),
        (lambda f: (f / "qbench.json").unlink(), "it has no qbench.json. Name a folder"),
        (
            lambda f: edit(f / "config.json", lambda data: data.replace(b"1e-06", b"1e-05")),
            "config.json: it was edited",
        ),
        (lambda f: edit(f / "generation_config.json", lambda _: b"{"), "generation_config.json: it is cut short"),
        (
            lambda f: edit(f / "qbench.json", lambda data: data.replace(b'version": 1', b'version": 2')),
            "format_version 2, and this qbench reads up to 1. Upgrade",
        ),
        (lambda f: rewrite_manifest(f, lambda body: body["packed"][0].pop("shape")), "packed.0.shape: Field required"),
        (lambda f: rewrite_manifest(f, lambda body: body.pop("plan")), "plan"),
        (lambda f: rewrite_manifest(f, lambda body: body["plan"]["entries"].pop()), "plan"),
        (lambda f: rewrite_manifest(f, lambda body: body["packed"][0]["planes"].pop()), "do not hold a weight"),
        (lambda f: rewrite_manifest(f, lambda body: body.update(other_files=["../notes"])), "other_files.0"),
    ],
)
def test_a_damaged_folder_is_refused_by_name(folder, damage, message):
    damage(folder)
    with pytest.raises(QbenchError, match=message):
        qbench.load(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_that_an_editor_or_git_wrote_again_still_loads(folder, encoding):
    wanted = qbench.load(folder)(token_ids()).logits
    for path in folder.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True), encoding, newline="\r\n")
    assert torch.equal(qbench.load(folder)(token_ids()).logits, wanted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: setattr(model, "conv", nn.Conv1d(32, 32, 3)), r"conv.weight is \[32, 32, 3\], but was saved"),
        (lambda model: setattr(model, "extra", nn.LayerNorm(4)), "its extra.weight is not in the folder"),
        (lambda model: delattr(model, "mix"), "it has no mix"),
        (lambda model: setattr(model, "first", Conv1D(32, 32)), "reads first.weight along another axis"),
        (lambda model: qbench.quantize(model, "int8"), "already quantized"),
    ],
)
def test_a_skeleton_that_does_not_fit_is_refused_and_unchanged(tmp_path, change, message):
    qbench.save(quantized(net()), tmp_path)
    skeleton = net(seed=1)
    change(skeleton)
    before = repr(skeleton), skeleton.embed.weight.clone()
    with pytest.raises(QbenchError, match=message):
        qbench.load(tmp_path, model=skeleton)
    assert repr(skeleton) == before[0]
    assert torch.equal(skeleton.embed.weight, before[1])


def test_wrong_arguments(folder, tmp_path):
    qbench.save(quantized(net()), tmp_path / "net")
    tiny_llama().save_pretrained(tmp_path / "float")
    for call, message in [
        (lambda: qbench.save(folder, net()), r"The order is save\(model, folder\)"),
        (lambda: qbench.save(net(), ""), "expected the path of a folder"),
        (lambda: qbench.save(net(), folder / "qbench.json"), "this is a file"),
        (lambda: qbench.save(net(), folder / "qbench.json" / "below"), "cannot write there"),
        (lambda: qbench.save(meta_net(), tmp_path / "meta"), "has no values"),
        (lambda: qbench.save(net(), folder, only="weights"), 'expected "calibration"'),
        (lambda: qbench.save(net(), folder, overwrite=False), "already holds a saved model"),
        (lambda: qbench.load(tmp_path / "net"), "Pass one as model="),
        (lambda: qbench.load(tmp_path / "savd"), 'no such folder. Did you mean "saved"'),
        (lambda: qbench.load(tmp_path / "float"), "pass scheme="),
        (lambda: qbench.load(folder / "qbench.json"), "Name the folder that holds it"),
        (lambda: qbench.load(folder, scheme="int4"), "already quantized"),
        (lambda: qbench.load(folder, dtype=torch.int8), "dtype: "),
        (lambda: qbench.load(folder, revision="main"), "has no revision"),
    ]:
        with pytest.raises(QbenchError, match=message):
            call()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["float", "net", "saved"]


def test_saving_again_replaces_our_files_and_keeps_the_users(folder):
    (folder / "README.md").write_text("mine")
    (folder / "weights-notes.safetensors").write_text("mine too")
    model = quantized(net())
    qbench.save(model, folder)
    names = {path.name for path in folder.iterdir()}
    assert len(names) == 4
    assert {"README.md", "weights-notes.safetensors", "qbench.json"} < names
    assert torch.equal(qbench.load(folder, meta_net())(NET_IDS), model(NET_IDS))


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "config.json", "qbench.json"])
def test_a_file_that_is_not_ours_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(QbenchError, match=name):
        qbench.save(quantized(tiny_llama()), tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert (tmp_path / name).read_text() == "{}"


def test_a_full_disk_leaves_the_old_folder_and_no_new_one(folder, monkeypatch):
    def fill(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = files_in(folder.parent)
    monkeypatch.setattr("qbench_quantizers.checkpoint.tensors.save_file", fill)
    for target in (folder, folder.parent / "new"):
        with pytest.raises(QbenchError, match="No space left"):
            qbench.save(quantized(tiny_llama(1)), target)
    assert files_in(folder.parent) == before
    assert list(folder.parent.iterdir()) == [folder]


def test_a_kill_at_any_step_leaves_the_old_model_or_the_new(folder, tmp_path, monkeypatch):
    new = quantized(tiny_llama(1, rms_norm_eps=0.1), "int4")
    outputs = [model(token_ids()).logits for model in (qbench.load(folder), new)]
    moments = []

    def copying_first(operation):
        def run(*args, **kwargs):
            moments.append(shutil.copytree(folder, tmp_path / f"moment{len(moments)}"))
            return operation(*args, **kwargs)

        return run

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copying_first(Path.replace))
        patch.setattr(Path, "unlink", copying_first(Path.unlink))
        qbench.save(new, folder)
    found = [[torch.equal(qbench.load(moment)(token_ids()).logits, one) for one in outputs] for moment in moments]
    assert {tuple(pair) for pair in found} == {(True, False), (False, True)}
    for moment in moments:
        qbench.save(new, moment)


def test_files_are_as_readable_as_any_other(folder):
    assert len({stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}) == 1


OWN_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({mark!r}).touch()


class OwnConfig(LlamaConfig):
    model_type = "own"


class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_checkpoints_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    source, mark = tmp_path / "source", tmp_path / "ran"
    tiny_llama().save_pretrained(source)
    (source / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
    own = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "architectures": ["OwnModel"], "auto_map": own})
    )
    with pytest.raises(QbenchError, match="trust_remote_code=True"):
        qbench.load(source, scheme="int8")
    assert not mark.exists()

    model = quantized(AutoModelForCausalLM.from_pretrained(source, trust_remote_code=True))
    qbench.save(model, tmp_path / "saved")
    mark.unlink()
    with pytest.raises(QbenchError, match="trust_remote_code=True"):
        qbench.load(tmp_path / "saved")
    assert not mark.exists()
    for loaded in (
        qbench.load(tmp_path / "saved", trust_remote_code=True),
        qbench.load(source, scheme="int8", trust_remote_code=True),
    ):
        assert type(loaded).__name__ == "OwnModel"
        assert torch.equal(loaded(token_ids()).logits, model(token_ids()).logits)


def test_a_folder_names_only_model_classes_and_built_in_kernels(folder, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    rewrite_manifest(folder, lambda body: body["transformers"].update(attention={"": "someone/kernel"}))
    with pytest.warns(UserWarning, match="someone/kernel"):
        assert qbench.load(folder).config._attn_implementation == "sdpa"
    rewrite_manifest(folder, lambda body: body["transformers"].update(model_class="set_seed"))
    with pytest.raises(QbenchError, match='has no model "set_seed"'):
        qbench.load(folder)

import errno
import json
import warnings

import pytest
import torch
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    T5Config,
    T5ForConditionalGeneration,
    Wav2Vec2Config,
    Wav2Vec2ForCTC,
)

import qbench
from exported import distance, loaded, logits, quantized
from gguf_models import uneven_model
from qbench import QbenchError
from qbench_quantizers.export.compressed import folder as compressed_folder
from suite_files import save_checkpoint, tiny_tokenizer
from tiny_models import token_ids

TARGETS = ["gguf", "compressed-tensors"]


def save(model, path, to="compressed-tensors", **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        qbench.save(model, path, to=to, **{"tokenizer": False, **options})


def test_the_tokenizer_comes_from_the_models_checkpoint(tmp_path):
    source = save_checkpoint(tmp_path / "source", bos="added")
    (source / "notes.txt").write_text("private")
    model = AutoModelForCausalLM.from_pretrained(source)
    qbench.quantize(model, "int8")
    before = logits(model), model.config.to_dict()
    qbench.save(model, tmp_path / "out", to="compressed-tensors")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode("a b") == tiny_tokenizer("added").encode("a b")
    assert not (tmp_path / "out" / "notes.txt").exists()
    assert torch.equal(logits(model), before[0])
    assert model.config.to_dict() == before[1]
    assert len({file.stat().st_mode for file in (*(tmp_path / "out").iterdir(), source / "notes.txt")}) == 1


@pytest.mark.parametrize("to", TARGETS)
def test_a_missing_tokenizer_is_noticed_and_a_wrong_one_refused(tmp_path, to):
    model = quantized("int8:group=32")
    with pytest.warns(UserWarning, match="gives no tokenizer") as caught:
        qbench.save(model, tmp_path / "out", to=to)
    assert caught[0].filename == __file__
    for wrong in (tmp_path / "nowhere", tmp_path, 3):
        with pytest.raises(QbenchError, match="tokenizer: "):
            qbench.save(model, tmp_path / "other", to=to, tokenizer=wrong)


@pytest.mark.parametrize("to", TARGETS)
def test_a_saved_and_loaded_model_exports_the_same_bytes(tmp_path, to):
    model = quantized({"weights": "int4", "method": "awq+gptq"})
    qbench.save(model, tmp_path / "saved")
    (first := tmp_path / "first").mkdir()
    (second := tmp_path / "second").mkdir()
    save(model, first / "out", to)
    again = qbench.load(tmp_path / "saved")
    again.config.name_or_path = model.config.name_or_path
    save(again, second / "out", to)
    name = "out" if to == "gguf" else "out/model.safetensors"
    assert (first / name).read_bytes() == (second / name).read_bytes()


def test_a_head_that_was_untied_by_hand_stays_so(tmp_path):
    model = uneven_model(tie_word_embeddings=True)
    model.lm_head.weight = nn.Parameter(model.lm_head.weight * 2)
    qbench.quantize(model, "int8")
    save(model, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"] is False
    assert distance(logits(loaded(tmp_path)), logits(model)) < 1e-5


def changed(change, scheme="int4", **options):
    model = uneven_model()
    qbench.quantize(model, scheme, **options)
    change(model)
    return model


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (uneven_model, "nothing in it is quantized"),
        (lambda: nn.Linear(4, 4), "this is a Linear"),
        (lambda: changed(lambda model: model.model.add_module("norm", nn.Identity())), "has no Identity here"),
        (lambda: changed(lambda model: model.model.layers.pop(1)), "layers.1.*the model lacks it"),
        (lambda: changed(lambda model: model.register_buffer("extra", torch.ones(1))), "extra: .*no such tensor"),
        (lambda: changed(lambda model: setattr(model.config, "vocab_size", 9)), "the config calls for"),
        (lambda: changed(lambda model: model.model.norm.weight.fill_(torch.nan)), "holds NaN"),
        (lambda: changed(lambda model: model.to("meta")), "meta device"),
        (lambda: changed(lambda model: qbench.attach(model, "*.mlp", output="int8")), "quantizes only the inputs"),
        (lambda: changed(qbench.simulate), "Call qbench.freeze"),
        (lambda: changed(id, {"weights": "int4", "method": "hadamard"}), "hadamard rotates"),
        (lambda: changed(id, {"weights": "int4", "method": "awq:fold=never"}, calibration=[token_ids()]), "fold=only"),
        (lambda: changed(id, {"weights": "int4", "activations": "int8:static"}), "has no range"),
    ],
)
def test_a_model_that_a_loader_would_not_rebuild_is_refused(tmp_path, to, make, cause):
    with pytest.raises(QbenchError, match=cause):
        save(make(), tmp_path / "out", to)
    assert not list(tmp_path.iterdir())


def test_a_model_is_not_exported_while_its_quantization_is_off(tmp_path):
    model = changed(id, keep_float=True)
    with qbench.disable_quantization(model), pytest.raises(QbenchError, match="switched off"):
        save(model, tmp_path)
    save(model, tmp_path)
    assert distance(logits(loaded(tmp_path)), logits(model)) < 1e-5


def test_only_an_earlier_export_is_ever_replaced(tmp_path):
    model, out = quantized("int4"), tmp_path / "out"
    with pytest.raises(QbenchError, match="not an earlier export's"):
        save(model, save_checkpoint(tmp_path / "float"), overwrite=True)
    save(model, out)
    with pytest.raises(QbenchError, match="pass overwrite=True"):
        save(model, out)
    (out / "README.md").write_text("My model card")
    with pytest.raises(QbenchError, match=r"such as README\.md"):
        save(model, out, overwrite=True)


def test_a_link_to_the_input_is_refused_and_any_other_stays_a_link(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save_checkpoint(tmp_path / "source"))
    qbench.quantize(model, "int8")
    (tmp_path / "back").symlink_to(tmp_path / "source")
    (tmp_path / "away").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(QbenchError, match="would overwrite the input"):
        save(model, tmp_path / "back", overwrite=True)
    save(model, tmp_path / "away")
    assert (tmp_path / "away").is_symlink()
    assert (tmp_path / "elsewhere" / "config.json").is_file()


def test_a_full_disk_leaves_the_earlier_export_whole(tmp_path, monkeypatch):
    save(quantized("int8"), tmp_path / "out")
    before = {file: file.read_bytes() for file in (tmp_path / "out").iterdir()}

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(compressed_folder, "copy_companions", full)
    with pytest.raises(QbenchError, match="Free some space"):
        save(quantized("int4"), tmp_path / "out", overwrite=True)
    assert [one.name for one in tmp_path.iterdir()] == ["out"]
    assert {file: file.read_bytes() for file in (tmp_path / "out").iterdir()} == before


def test_a_head_that_transformers_always_ties_must_stay_float(tmp_path):
    def t5(scheme):
        torch.manual_seed(0)
        config = T5Config(vocab_size=96, d_model=32, d_ff=32, d_kv=8, num_layers=1, num_heads=4)
        model = T5ForConditionalGeneration(config).eval()
        qbench.quantize(model, scheme)
        return model

    with pytest.raises(QbenchError, match=r'always ties .* head = "keep"'):
        save(t5({"weights": "int8", "head": "int8"}), tmp_path)
    pytest.importorskip("compressed_tensors")
    save(model := t5("int8"), tmp_path)
    ours, theirs = (
        one(token_ids(), decoder_input_ids=token_ids()).logits.detach()
        for one in (model, T5ForConditionalGeneration.from_pretrained(tmp_path))
    )
    assert distance(theirs, ours) < 1e-5


def test_an_architecture_with_a_parametrized_layer(tmp_path):
    pytest.importorskip("compressed_tensors")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = Wav2Vec2ForCTC(Wav2Vec2Config(**sizes, conv_dim=[32], conv_stride=[2], conv_kernel=[3])).eval()
    qbench.quantize(model, {"rules": [{"match": "*.attention", "weights": "int8"}]})
    save(model, tmp_path)
    sound = torch.randn(1, 32)
    ours, theirs = (one(sound).logits.detach() for one in (model, Wav2Vec2ForCTC.from_pretrained(tmp_path)))
    assert distance(theirs, ours) < 1e-5

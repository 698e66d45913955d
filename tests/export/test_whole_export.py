"""An export has all of its checkpoint's tensors, that revision's files, and nothing else."""

import copy
import json
import shutil
import warnings

import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import qbench
from exported import distance, logits
from gguf_models import uneven_model
from qbench import QbenchError
from suite_files import save_checkpoint, tiny_tokenizer

TEXT = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
QWEN = {
    "text_config": TEXT
    | {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16, "linear_value_head_dim": 16}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "vision_config": {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    | {"patch_size": 4, "num_position_embeddings": 16},
}
EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
QWEN_MOE = QWEN | {"text_config": QWEN["text_config"] | EXPERTS}
GEMMA = {
    "text_config": TEXT,
    "vision_config": {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    | {"image_size": 28, "patch_size": 14},
    "mm_tokens_per_image": 4,
}


def add_tensors(folder, **shapes):
    more = {name.replace("__", "."): torch.randn(shape) for name, shape in shapes.items()}
    save_file(tensors_in(folder) | more, folder / "model.safetensors", {"format": "pt"})


def tensors_in(folder):
    return {name: one.clone() for file in folder.glob("*.safetensors") for name, one in load_file(file).items()}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def files_in(folder):
    return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}


def multimodal(folder, kind="qwen3_5"):
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        kind, **copy.deepcopy({"qwen3_5": QWEN, "qwen3_5_moe": QWEN_MOE, "gemma3": GEMMA}[kind])
    )
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny_tokenizer("added").save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"do_resize": false}')
    if kind != "gemma3":
        add_tensors(folder, mtp__fc__weight=(64, 128), mtp__layers__0__mlp__experts__down_proj=(2, 64, 8))
    return folder


def packed(source, scheme="int8", auto=AutoModelForCausalLM, **options):
    model = auto.from_pretrained(source, **options)
    qbench.quantize(model, scheme)
    return model


def assert_whole(source, out, model):
    """The text model's matrices are packed, and every other tensor is as it was."""
    had, has = tensors_in(source), tensors_in(out)
    for name, values in had.items():
        is_packed = f"{name}_packed" in has
        assert "language_model" in name if is_packed else torch.equal(has[name].to(values.dtype), values), name
    assert config_in(out)["architectures"] == config_in(source)["architectures"]
    assert (out / "preprocessor_config.json").is_file()
    pytest.importorskip("compressed_tensors")
    theirs, report = AutoModelForImageTextToText.from_pretrained(out, output_loading_info=True)
    assert not any(report.values()), report
    assert distance(logits(theirs), logits(model)) < 1e-4


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe", "gemma3"])
def test_the_command_keeps_towers_and_predictors(cli, project, kind):
    source = multimodal(project / "source", kind)
    done = cli("export", "source", "int8", "--to", "compressed-tensors", "-o", "out")
    assert done.code == 0, done.output
    assert_whole(source, project / "out", packed(source))


def test_a_saved_folder_keeps_them_for_a_later_export(tmp_path):
    model = packed(source := multimodal(tmp_path / "source"))
    qbench.save(model, tmp_path / "saved")
    moved = source.rename(tmp_path / "moved")
    qbench.save(qbench.load(tmp_path / "saved"), tmp_path / "saved")
    qbench.save(qbench.load(tmp_path / "saved"), tmp_path / "out", to="compressed-tensors")
    assert_whole(moved, tmp_path / "out", model)
    assert (tmp_path / "out" / "tokenizer.json").read_bytes() == (moved / "tokenizer.json").read_bytes()
    ignored = config_in(tmp_path / "out")["quantization_config"]["ignore"]
    assert {"mtp.fc", r"re:mtp\.layers\.0\.mlp\.experts\..*", "model.visual.merger.linear_fc1"} <= set(ignored)

    (tmp_path / "saved" / "rest" / "model.safetensors").unlink()
    with pytest.raises(QbenchError, match=r"rest.*partial=True"):
        qbench.save(qbench.load(tmp_path / "saved"), tmp_path / "other", to="compressed-tensors")


@pytest.mark.parametrize("to", [None, "compressed-tensors"])
def test_the_text_model_alone_is_written_when_asked_for(tmp_path, to):
    qbench.save(packed(multimodal(tmp_path / "source")), tmp_path / "out", to=to, partial=True)
    assert config_in(tmp_path / "out")["architectures"] == ["Qwen3_5ForCausalLM"]
    names = [name for file in (tmp_path / "out").rglob("*.safetensors") for name in load_file(file)]
    assert not [name for name in names if "visual" in name or "mtp" in name]


def test_a_model_that_was_loaded_without_its_head_gets_it_back(tmp_path):
    uneven_model().save_pretrained(tmp_path / "source")
    qbench.save(packed(tmp_path / "source", auto=AutoModel), tmp_path / "out", to="compressed-tensors", tokenizer=False)
    pytest.importorskip("compressed_tensors")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert distance(logits(theirs), logits(packed(tmp_path / "source"))) < 1e-5


def test_a_layer_that_the_user_left_out_stays_out(tmp_path):
    uneven_model().save_pretrained(tmp_path / "source")
    model = packed(tmp_path / "source", num_hidden_layers=1)
    qbench.save(model, tmp_path / "out", to="compressed-tensors", tokenizer=False)
    assert not [name for name in tensors_in(tmp_path / "out") if "layers.1" in name]


def test_a_checkpoint_that_is_gone_is_missed_only_if_it_held_more(tmp_path):
    add_tensors(save_checkpoint(tmp_path / "more"), mtp__fc__weight=(4, 4))
    save_checkpoint(tmp_path / "plain")
    more, plain, options = packed(tmp_path / "more"), packed(tmp_path / "plain"), {"tokenizer": False}
    for name in ("more", "plain"):
        shutil.rmtree(tmp_path / name)
    with pytest.raises(QbenchError, match=r"no longer there.*mtp\.fc\.weight.*partial=True"):
        qbench.save(more, tmp_path / "out", to="compressed-tensors", **options)
    with pytest.warns(UserWarning, match=r"mtp\.fc\.weight, so the model is saved without"):
        qbench.save(more, tmp_path / "saved")
    qbench.save(more, tmp_path / "out", to="compressed-tensors", partial=True, **options)
    qbench.save(plain, tmp_path / "whole", to="compressed-tensors", **options)
    assert tensors_in(tmp_path / "out").keys() == tensors_in(tmp_path / "whole").keys()


def test_pickled_weights_are_carried_too(tmp_path):
    (model := uneven_model()).config.save_pretrained(tmp_path / "source")
    head = torch.randn(1, 64)
    torch.save(model.state_dict() | {"v_head.weight": head}, tmp_path / "source" / "pytorch_model.bin")
    qbench.save(packed(tmp_path / "source"), tmp_path / "out", to="compressed-tensors", tokenizer=False)
    assert torch.equal(tensors_in(tmp_path / "out")["v_head.weight"], head)


@pytest.mark.parametrize("to", ["gguf", "onnx"])
def test_what_a_file_cannot_hold_is_refused_unless_the_rest_is_asked_for(cli, project, to):
    add_tensors(project / "tiny", mtp__fc__weight=(8, 8), model__rotary_emb__inv_freq=(4,))
    arguments = ("export", "tiny", "q8_0" if to == "gguf" else "int8", "--to", to, "-o", f"out.{to}")
    done = cli(*arguments)
    assert (done.code, (project / f"out.{to}").exists()) == (4, False)
    assert "1 more tensor, such as mtp.fc.weight" in done.output
    assert "--partial" in done.output
    assert cli(*arguments, "--partial").code == 0


@pytest.mark.parametrize("head", ["TokenClassification", "MaskedLM", "QuestionAnswering"])
def test_an_onnx_export_has_the_encoders_head(cli, project, head):
    onnxruntime = pytest.importorskip("onnxruntime")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.BertConfig(vocab_size=512, num_labels=2 if head == "QuestionAnswering" else 9, **sizes)
    (model := getattr(transformers, f"BertFor{head}")(config).eval()).save_pretrained(project / "bert")
    tiny_tokenizer("added").save_pretrained(project / "bert")
    done = cli("export", "bert", "int8", "--to", "onnx", "-o", "out.onnx")
    if head == "QuestionAnswering":
        assert (done.code, "qa_outputs" in done.output) == (4, True), done.output
        return
    assert done.code == 0, done.output
    session, ids = onnxruntime.InferenceSession("out.onnx"), torch.arange(5, 12)[None]
    feed = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
    [found] = session.run(None, {port.name: feed[port.name].numpy() for port in session.get_inputs()})
    assert distance(torch.from_numpy(found), model(ids).logits.detach()) < 0.05


@pytest.mark.parametrize("to", [None, "compressed-tensors"])
def test_only_the_files_that_loading_needs_are_copied(tmp_path, to):
    source = save_checkpoint(tmp_path / "source", bos="added")
    before = files_in(source)
    code = {"AutoModelForCausalLM": "modeling_x.X", "AutoConfig": "org/other--configuration_y.Y"}
    (source / "config.json").write_text(json.dumps(config_in(source) | {"auto_map": code}))
    needed = {
        "modeling_x.py": "from .layers.attention import A\nfrom . import rope",
        "layers/attention.py": "from ..kernels import k",
        "rope.py": "from .modeling_x import X",
        "kernels.py": "",
        "additional_chat_templates/tools.jinja": "tools",
        "modules.json": '[{"path": ""}, {"path": "1_Pooling"}]',
        "1_Pooling/config.json": "{}",
    }
    private = ("train.py", "layers/debug.py", "tokenizer_old.json", "tokenizer.model.bak", "1_Pooling/notes.txt")
    for name, text in (needed | dict.fromkeys((*private, "additional_chat_templates/notes.txt"), "KEY = 1")).items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(text)
    qbench.save(packed(source), tmp_path / "out", to=to)
    weights = {name for name in files_in(tmp_path / "out") if name.startswith(("weights-", "qbench.json"))}
    assert (files_in(tmp_path / "out") - weights) | {"model.safetensors"} == before | needed.keys()

    if to:
        qbench.save(packed(source), tmp_path / "out", to=to, overwrite=True)
        (tmp_path / "out" / "serve.py").write_text("mine")
        with pytest.raises(QbenchError, match=r"such as serve\.py"):
            qbench.save(packed(source), tmp_path / "out", to=to, overwrite=True)


@pytest.fixture
def revisions(tmp_path, monkeypatch):
    """Makes org/model in a hub cache, with the revisions main and v1."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub" / "models--org--model"

    def make(differs):
        (repository / "refs").mkdir(parents=True)
        for index, revision in enumerate(("main", "v1")):
            (repository / "refs" / revision).write_text(commit := "ab"[index] * 40)
            model, tokenizer, folder = uneven_model(), tiny_tokenizer("added"), repository / "snapshots" / commit
            model.model.norm.weight.data += index * (differs == "weights")
            model.generation_config.eos_token_id = [2, 3 + index * (differs == "stop tokens")]
            tokenizer.chat_template = f"template of {revision}"
            model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            if differs != "file":  # as the hub's cache holds equal files once
                blob = repository / f"blob-{index * (differs == 'weights')}"
                shutil.move(folder / "model.safetensors", blob)
                (folder / "model.safetensors").symlink_to(blob)
        damaged = shutil.copytree(folder, folder.with_name("c" * 40))
        (damaged / "model.safetensors").write_bytes(b"cut short")
        return {"cache_dir": tmp_path / "hub", "local_files_only": True}

    return make


@pytest.mark.parametrize("revision", ["main", "v1"])
@pytest.mark.parametrize(
    ("differs", "dtype"), [("file", torch.float32), ("weights", torch.bfloat16), ("stop tokens", torch.float32)]
)
def test_the_tokenizer_is_that_of_the_revision_that_was_loaded(tmp_path, revisions, revision, differs, dtype):
    model = packed("org/model", revision=revision, dtype=dtype, **revisions(differs))
    for to in (None, "compressed-tensors"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            qbench.save(model, tmp_path / str(to), to=to)
        assert (tmp_path / str(to) / "chat_template.jinja").read_text() == f"template of {revision}"


def test_a_revision_that_cannot_be_told_is_not_guessed(tmp_path, revisions):
    options = revisions("template") | {"revision": "v1"}
    model = packed("org/model", **options)
    vars(model.config).pop("_commit_hash", None)  # an older transformers records it
    vars(model).pop("_qbench_sources")
    with pytest.raises(QbenchError, match="revisions aaaaaaaa and bbbbbbbb of org/model"):
        qbench.save(model, tmp_path / "out", to="compressed-tensors")
    with pytest.warns(UserWarning, match="saved without its tokenizer"):
        qbench.save(model, tmp_path / "saved")
    tokenizer = AutoTokenizer.from_pretrained("org/model", **options)
    qbench.save(model, tmp_path / "out", to="compressed-tensors", tokenizer=tokenizer)
    assert (tmp_path / "out" / "chat_template.jinja").read_text() == "template of v1"


def test_a_gguf_file_stops_where_the_model_does(tmp_path):
    gguf = pytest.importorskip("gguf")
    model = packed(save_checkpoint(tmp_path / "source", bos="added"), "q8_0")
    model.generation_config.eos_token_id = [2, 1]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        qbench.save(model, tmp_path / "out.gguf", to="gguf", tokenizer=tiny_tokenizer("added"))
    fields = gguf.GGUFReader(tmp_path / "out.gguf").fields
    keys = (f"tokenizer.ggml.{kind}_token_id" for kind in ("eos", "eot", "eom"))
    assert {fields[key].contents() for key in keys if key in fields} == {1, 2}


@pytest.mark.parametrize("to", ["gguf", "onnx"])
def test_a_file_replaces_only_one_of_its_kind(cli, project, to):
    weights = save_checkpoint(project / "other") / "model.safetensors"
    before = weights.read_bytes()
    done = cli("export", "tiny", "int4", "--to", to, "-o", weights, "--overwrite")
    assert (done.code, "does not replace it" in done.output, weights.read_bytes()) == (4, True, before)


def test_a_good_export_is_not_replaced_by_a_lesser_one(tmp_path):
    source, out = save_checkpoint(tmp_path / "source", bos="added"), tmp_path / "out.gguf"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        qbench.save(packed(source, "q8_0"), out, to="gguf")
        from_file, before = packed(source, {"file": str(out)}), out.read_bytes()
    with pytest.raises(QbenchError, match="would overwrite the input"):
        qbench.save(from_file, out, to="gguf", overwrite=True)
    qbench.quantize(no_tokenizer := uneven_model(), "q8_0")
    with pytest.raises(QbenchError, match="only if you pass tokenizer=False"):
        qbench.save(no_tokenizer, out, to="gguf", overwrite=True)
    assert out.read_bytes() == before


def test_a_model_that_has_diverged_does_not_replace_its_last_save(tmp_path):
    qbench.quantize(model := uneven_model(), "int8")
    qbench.save(model, tmp_path)
    expected = logits(model)
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(QbenchError, match=r"model\.norm\.weight holds NaN"):
        qbench.save(model, tmp_path)
    assert torch.equal(logits(qbench.load(tmp_path)), expected)

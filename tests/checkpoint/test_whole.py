"""A checkpoint is loaded whole and as it is meant, or refused by name, at each entry point."""

import json
import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import qbench
from qbench import QbenchError
from qbench.backends.torch.loading import checkpoints as loading
from qbench.backends.torch.loading import quantized as outside
from qbench.backends.torch.loading.checkpoints import check_causal
from qbench_quantizers.checkpoint.models import checkpoint_notices, left_out, read_model
from qbench_quantizers.gguf.conversion.convert import convert
from qbench_quantizers.planning.scheme import parse_scheme
from suite_files import FIDELITY, language_model, save_checkpoint, write_suite
from tiny_models import ARCHITECTURES, tiny_model, token_ids

CPU = torch.device("cpu")
ENTRY_POINTS = {
    "baseline": lambda folder: loading.load_model(folder, None, CPU, False),
    "streamed": lambda folder: loading.load_packed(folder, None, CPU, False, parse_scheme("int8")),
    "embeddings": lambda folder: loading.load_as(transformers.AutoModel, folder, None, CPU, False, "pooler."),
    "load": lambda folder: qbench.load(folder, scheme="int8"),
    "gguf": lambda folder: convert(folder, folder.parent / "model.gguf", tokenizer=False),
}
UP = "model.layers.1.mlp.up_proj.weight"


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | change(tensors), folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def adding(*names):
    return lambda folder: edit_tensors(folder, lambda _: {name: torch.ones(64) for name in names})


def stored_as(dtype):
    return lambda folder: edit_tensors(folder, lambda tensors: {UP: (100 * tensors[UP]).to(dtype)})


def pickled_codes(folder):
    stored_as(torch.int8)(folder)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def without_a_shard(folder):
    (folder / "model.safetensors").unlink()
    language_model().save_pretrained(folder, max_shard_size="200KB")
    next(folder.glob("model-00002-*")).unlink()


FAULTS = {
    "int8": (stored_as(torch.int8), f"{UP} is stored as int8"),
    "uint8": (stored_as(torch.uint8), f"{UP} is stored as uint8"),
    "int32": (stored_as(torch.int32), f"{UP} is stored as int32"),
    "bool": (stored_as(torch.bool), f"{UP} is stored as bool"),
    "fp8": (stored_as(torch.float8_e4m3fn), f"{UP} is stored as float8_e4m3"),
    "pickled codes": (pickled_codes, f"{UP} is stored as int8"),
    "fewer layers": (lambda folder: edit_config(folder, num_hidden_layers=1), r"9 tensors .* \S*layers\.1\."),
    "bias": (adding("model.layers.0.self_attn.o_proj.bias"), r"no place for, such as \S*o_proj\.bias"),
    "scale": (adding(f"{UP}_scale"), r"no place for, such as \S*weight_scale"),
    "norm": (adding("model.layers.0.self_attn.q_norm.weight"), r"no place for, such as \S*q_norm"),
    "unmerged": (adding("model.layers.0.mlp.up_proj.lora_A.weight"), r"no place for, such as \S*lora_A"),
    "shape": (lambda folder: edit_config(folder, vocab_size=400), r"weight has the shape \[384, 64\].*\[400, 64\]"),
    "pointer": (
        lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n"),
        "model.safetensors is a Git LFS pointer",
    ),
    "shard": (without_a_shard, r"model-00002-\S* is missing"),
    "config": (lambda folder: (folder / "config.json").write_text("[1]"), "config.json cannot be read"),
}


@pytest.fixture
def folder(project):
    return project / "tiny"


@pytest.mark.parametrize("entry", ENTRY_POINTS)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_checkpoint_that_is_not_the_model_is_refused_by_name(folder, fault, entry):
    spoil, message = FAULTS[fault]
    spoil(folder)
    with pytest.raises(QbenchError, match=message):
        ENTRY_POINTS[entry](folder)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_architecture_loads_whole_is_causal_and_is_refused_with_any_stray_tensor(tmp_path, architecture):
    (saved := tiny_model(architecture)).save_pretrained(tmp_path)
    model = read_model(transformers.AutoModelForCausalLM, tmp_path)
    check_causal(model)
    assert torch.equal(model(token_ids()).logits, saved(token_ids()).logits)
    assert checkpoint_notices(model) == []
    owner = random.Random(architecture).choice(sorted(load_file(tmp_path / "model.safetensors"))).rpartition(".")[0]
    adding(f"{owner}.gain")(tmp_path)
    with pytest.raises(QbenchError, match=r"no place for, such as \S*gain"):
        read_model(transformers.AutoModelForCausalLM, tmp_path)


def test_an_expert_of_another_shape_is_named(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: {next(one for one in tensors if "experts.3.w2" in one): torch.ones(2, 2)})
    with pytest.raises(QbenchError, match=r"cannot be joined into \S*experts\.down_proj"):
        read_model(transformers.AutoModelForCausalLM, tmp_path)


@pytest.mark.parametrize(
    ("architecture", "name", "tensor"),
    [
        ("gpt2", "transformer.h.0.attn.bias", torch.ones(1, 1, 8, 8, dtype=torch.uint8)),
        ("gpt2", "transformer.h.0.attn.masked_bias", torch.tensor(-1e4)),
        ("gpt_neox", "gpt_neox.layers.0.attention.bias", torch.ones(1, 1, 8, 8, dtype=torch.bool)),
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq", torch.ones(8)),
        ("llama", "model.position_ids", torch.arange(8)),
    ],
)
def test_buffers_that_older_code_saved_are_passed_over(tmp_path, architecture, name, tensor):
    tiny_model(architecture).save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda _: {name: tensor})
    assert left_out(read_model(transformers.AutoModelForCausalLM, tmp_path)) == {}


@pytest.mark.slow
def test_towers_heads_and_predictors_are_named_and_change_no_figure(project, folder):
    suite = write_suite(project, FIDELITY)
    clean = qbench.run(suite)
    adding("mtp.layers.0.norm.weight", "model.visual.blocks.0.weight", "v_head.weight", "model.layers.2.enorm.weight")(
        folder
    )
    edit_config(folder, num_nextn_predict_layers=1)
    parts = "model.layers.2, model.visual, mtp, v_head"
    for cell, before in zip(qbench.run(suite).cells, clean.cells, strict=True):
        assert cell.value("perplexity") == before.value("perplexity")
        assert any(parts in notice for notice in cell.notices)
    converted = convert(folder, project / "model.gguf", tokenizer=False, partial=True)
    assert any(parts in notice for notice in converted.notices)
    with pytest.warns(UserWarning, match=parts):
        qbench.load(folder, scheme="int8")


def test_an_embedder_may_come_from_a_checkpoint_with_a_head(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.RobertaForMaskedLM(transformers.RobertaConfig(vocab_size=32, **sizes)).save_pretrained(tmp_path)
    assert set(left_out(ENTRY_POINTS["embeddings"](tmp_path)[0]).values()) == {"lm_head"}
    edit_config(tmp_path, num_hidden_layers=1)
    with pytest.raises(QbenchError, match=r"no place for, such as \S*encoder\.layer\.1"):
        ENTRY_POINTS["embeddings"](tmp_path)


def test_a_config_that_is_not_causal_is_refused_before_any_weights_are_read(project, folder, cli):
    edit_config(folder, is_causal=False)
    (folder / "model.safetensors").write_text("never read")
    done = cli("run", write_suite(project, FIDELITY))
    assert (done.code, "is_causal" in done.output) == (4, True)
    with pytest.raises(QbenchError, match="is_causal"):
        ENTRY_POINTS["gguf"](folder)


@pytest.mark.parametrize(
    "changes",
    [
        {"architectures": ["LlamaForSequenceClassification"]},
        {"architectures": ["LlamaEncoderModel"], "auto_map": {"AutoModel": "modeling_encoder.LlamaEncoderModel"}},
    ],
)
def test_a_reward_model_or_an_embedder_with_its_own_code_gets_no_perplexity(project, folder, cli, changes):
    edit_config(folder, **changes)
    done = cli("run", write_suite(project, FIDELITY))
    assert (done.code, changes["architectures"][0] in done.output) == (4, True)


def test_a_layer_that_an_unknown_class_added_is_not_taken_for_a_head(folder):
    edit_config(folder, architectures=["ColBERT"])
    adding("linear.weight")(folder)
    with pytest.raises(QbenchError, match=r"no place for, such as linear\.weight"):
        ENTRY_POINTS["embeddings"](folder)


def test_a_model_that_sees_later_tokens_is_refused_though_its_config_does_not_say_so():
    model = language_model()
    model.model.layers[0].register_forward_hook(lambda _, __, states: states + 0.2 * states.mean(1, keepdim=True))
    with pytest.raises(QbenchError, match="see the text after it"):
        check_causal(model)


@pytest.mark.slow
def test_logs_and_results_in_a_models_folder_are_not_part_of_it(project, folder, measured):
    suite = write_suite(folder, models=["."])
    assert qbench.run(suite, out=folder).passed
    (folder / "log.txt").write_text("more")
    (folder / "train.py").write_text("pass")
    measured.clear()
    assert qbench.run(suite, out=folder).passed
    assert measured == []
    save_checkpoint(folder, bos="added")
    qbench.run(suite, out=folder)
    assert measured != []


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: edit_config(folder, quantization_config={"quant_method": "new"}), "that new quantized"),
        (adding("model.layers.0.self_attn.o_proj.bias"), r"no place for, such as \S*o_proj\.bias"),
    ],
)
def test_a_quantized_checkpoint_that_would_not_run_as_it_is_meant_is_refused(tmp_path, spoil, message):
    pytest.importorskip("compressed_tensors")
    from quantized_checkpoints import save_compressed

    save_compressed(language_model(), tmp_path)
    spoil(tmp_path)
    with pytest.raises(QbenchError, match=message):
        outside.load_checkpoint(tmp_path, "float32", CPU, False)


@pytest.mark.slow
def test_a_quantized_checkpoints_pattern_that_would_hang_is_refused(folder):
    edit_config(
        folder, quantization_config={"quant_method": "compressed-tensors", "ignore": ["re:(.|.|.)*(.*)*\\d{9}"]}
    )
    with pytest.raises(QbenchError, match=r"\\d\{9\}"):
        outside.check_checkpoint(language_model(), folder, False)

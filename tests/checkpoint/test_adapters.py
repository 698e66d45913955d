"""An adapter gives the figures of the model that it makes. The reference is peft's own model, never merged."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from gguf import GGUFReader
from safetensors.torch import load_file, save_file

import qbench
from mock_hub import serving
from qbench import QbenchError
from qbench.artifacts.models import fetcher, locate, model_ref
from qbench.data.hub import Hub
from qbench.store.cache import Cache
from qbench_quantizers.checkpoint.adapters import merge_adapter
from qbench_quantizers.checkpoint.models import left_out, read_model
from suite_files import FIDELITY, VOCABULARY, language_model, save_checkpoint, tiny_tokenizer, write_suite
from tiny_models import token_ids

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def lora(**settings):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": ["o_proj"], **settings})


def train(model, settings, folder, base="tiny", **saving):
    """Moves every trainable parameter, saves the adapter, and returns peft's model."""
    torch.manual_seed(1)
    adapted = peft.get_peft_model(model, settings)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(folder, **{"save_embedding_layers": False, **saving})
    edit(folder, base_model_name_or_path=str(base))
    return adapted.eval()


def edit(folder, **changes):
    path = Path(folder, "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def merged(project, kind=transformers.AutoModelForCausalLM):
    merge_adapter(project / "tuned", project / "tiny", project / "out", False)
    return read_model(kind, project / "out")


def assert_same(model, reference):
    torch.testing.assert_close(model(token_ids())[0], reference(input_ids=token_ids())[0], atol=1e-4, rtol=1e-4)


def merged_by_hand(adapter, folder, seed=0):
    model, parts = language_model(seed=seed), load_file(Path(adapter, "adapter_model.safetensors"))
    for name in (one for one in parts if "lora_A" in one):
        weight = model.get_parameter(name.removeprefix("base_model.model.").replace(".lora_A", ""))
        weight.data += 8 / 4 * parts[name.replace("lora_A", "lora_B")] @ parts[name]
    return save_checkpoint(folder, model)


KINDS = {
    "lora": lambda: lora(task_type="CAUSAL_LM", target_modules="all-linear"),
    "dora and rslora": lambda: lora(use_dora=True, use_rslora=True, rank_pattern={"layers.0.self_attn.o_proj": 2}),
    "pissa": lambda: lora(init_lora_weights="pissa"),
    "ia3": lambda: peft.IA3Config(task_type="CAUSAL_LM"),
    "head": lambda: lora(target_modules=["lm_head"]),
    "embedding": lambda: lora(target_modules=["embed_tokens"]),
    "whole modules": lambda: lora(modules_to_save=["lm_head", "input_layernorm"]),
    "some tokens": lambda: lora(trainable_token_indices=token_ids().unique().tolist()),
}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_merged_model_computes_what_the_adapted_one_does(project, kind, tied):
    (base := language_model(tie_word_embeddings=tied)).save_pretrained("tiny")
    reference = train(base, KINDS[kind](), "tuned")
    assert_same(model := merged(project), reference)
    stays_tied = tied and kind not in ("head", "embedding", "whole modules")
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == stays_tied


def test_an_adapter_may_add_tokens(project):
    (base := language_model()).resize_token_embeddings(VOCABULARY + 8)
    reference = train(base, lora(), "tuned", save_embedding_layers=True, safe_serialization=False)
    assert_same(merged(project), reference)


def test_an_adapter_may_bring_a_classifier(project):
    base = transformers.AutoModelForSequenceClassification.from_pretrained("tiny", num_labels=5)
    reference = train(base, lora(task_type="SEQ_CLS"), "tuned")
    assert_same(merged(project, transformers.AutoModelForSequenceClassification), reference)


@pytest.mark.parametrize("task", ["SEQ_CLS", None])
def test_an_adapters_classifier_may_replace_one_with_other_labels(project, task):
    kind = transformers.AutoModelForSequenceClassification
    kind.from_pretrained("tiny", num_labels=3).save_pretrained("other")
    shutil.copytree("other", "tiny", dirs_exist_ok=True)
    base = kind.from_pretrained("other", num_labels=5, ignore_mismatched_sizes=True)
    reference = train(base, lora(task_type=task, modules_to_save=["score"]), "tuned")
    assert_same(merged(project, kind), reference)


def test_an_adapter_may_be_of_the_model_without_its_head(project):
    reference = train(transformers.AutoModel.from_pretrained("tiny"), lora(task_type="FEATURE_EXTRACTION"), "tuned")
    assert_same(merged(project, transformers.AutoModel), reference)


def test_the_merged_checkpoint_keeps_the_dtype_and_the_extra_predictor(project):
    train(language_model(), lora(), "tuned")
    tensors = {name: one.bfloat16() for name, one in load_file("tiny/model.safetensors").items()}
    save_file(tensors | {"mtp.fc.weight": torch.ones(4, 4)}, "tiny/model.safetensors", {"format": "pt"})
    model = merged(project)
    assert (model.dtype, left_out(model)) == (torch.bfloat16, {"mtp.fc.weight": "mtp"})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_modules": ["o_proj", "up_proj"]}, "missing adapter keys.*up_proj"),
        ({"layers_to_transform": [0]}, r"unexpected adapter keys.*layers\.1"),
        ({"r": 8}, "size mismatch.*o_proj"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication shares weights"),
        ({"peft_type": "NEW"}, 'no adapter of type "NEW"'),
        ({"use_new_trick": True}, "does not know the setting use_new_trick"),
        ({"alora_invocation_tokens": [5]}, "acts on prompts"),
    ],
)
def test_an_adapter_that_cannot_be_applied_whole_is_refused(project, changes, message):
    train(language_model(), lora(), "tuned")
    edit("tuned", **changes)
    with pytest.raises(QbenchError, match=message):
        merged(project)


def test_a_tuned_prompt_is_refused(project):
    train(language_model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "tuned")
    with pytest.raises(QbenchError, match=r"adapter \(PROMPT_TUNING\) acts on prompts"):
        merged(project)


@pytest.mark.slow
def test_a_suite_scores_an_adapter_alone_or_beside_its_weights_and_follows_its_base(project, measured):
    train(language_model(), lora(), "alone")
    shutil.copytree("alone", shutil.copytree("tiny", "beside"), dirs_exist_ok=True)
    merged_by_hand("alone", "expected")
    suite = write_suite(project, FIDELITY, models=["./alone", "./beside", "./expected"])
    cells = qbench.run(suite).cells
    for cell, expected in zip(cells[:4], 2 * cells[4:], strict=True):
        assert cell.value("perplexity") == pytest.approx(expected.value("perplexity"), rel=1e-4)
    assert "The adapter is merged into tiny." in cells[0].notices

    language_model(seed=2).save_pretrained("tiny")
    measured.clear()
    qbench.run(suite)
    assert {cell for cell, _ in measured} == {"alone::baseline", "alone::int8"}


@pytest.mark.slow
def test_convert_export_and_load_take_an_adapter(project, cli):
    train(language_model(), lora(), "tuned")
    merged_by_hand("tuned", "expected")
    assert_same(qbench.load("tuned", scheme="int8"), qbench.load("expected", scheme="int8"))
    for name in ("tuned", "expected"):
        assert cli("export", name, "int8", "--to", "compressed-tensors", "-o", f"{name}-out").code == 0
        assert cli("gguf", "convert", name, "-o", f"{name}.gguf", "--outtype", "f32").code == 0
    torch.testing.assert_close(*(load_file(f"{name}-out/model.safetensors") for name in ("tuned", "expected")))
    ours, theirs = (
        {one.name: torch.tensor(one.data) for one in GGUFReader(f"{name}.gguf").tensors}
        for name in ("tuned", "expected")
    )
    torch.testing.assert_close(ours, theirs)


def test_a_quantized_model_is_not_saved_among_its_adapters_files(project):
    train(language_model(), lora(), "tuned")
    before = sorted(Path("tuned").iterdir())
    with pytest.raises(QbenchError, match=r"another checkpoint \(adapter_model"):
        qbench.save(qbench.load("tuned", scheme="int8"), "tuned")
    assert sorted(Path("tuned").iterdir()) == before


def test_the_adapters_tokenizer_and_template_win_and_a_damaged_merge_is_made_again(project):
    train(language_model(), lora(), "tuned")
    Path("tiny/chat_template.jinja").write_text("old")
    tiny_tokenizer("added").save_pretrained("tuned")
    settings = Path("tuned/tokenizer_config.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": "new"}))
    folder = (fetch := fetcher(model_ref("tuned", project)))(True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert (tokenizer.chat_template, tokenizer("a").input_ids[0]) == ("new", 1)
    whole = (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes(whole[:-4] + b"junk")
    assert (fetch(True) / "model.safetensors").read_bytes() == whole


def test_an_adapter_on_the_hub_is_pinned_with_its_base(project, monkeypatch, tmp_path):
    reference = train(language_model(), lora(), "tuned", base="org/base")
    with serving(monkeypatch, tmp_path / "hub") as hub:

        def source():
            return locate(model_ref("org/tuned", project), Cache(), Hub())

        first = hub.push("org/base", project / "tiny")
        hub.push("org/tuned", project / "tuned")
        assert_same(read_model(transformers.AutoModelForCausalLM, (before := source()).fetch()), reference)
        assert before.notices == (f"The adapter is merged into org/base at commit {first[:7]}.",)
        hub.push("org/base", save_checkpoint("other", language_model(seed=2)))
        assert source().fingerprint != before.fingerprint
        edit("tuned", revision=first)
        hub.push("org/tuned", project / "tuned")
        assert source().base.commit == first


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: edit("tuned", base_model_name_or_path=None), "does not say which model it adapts"),
        (lambda: edit("tuned", base_model_name_or_path="/content/llama"), 'no such folder: "/content/llama"'),
        (lambda: edit("tuned", base_model_name_or_path="./tuned"), "holds an adapter too"),
        (lambda: Path("tuned/adapter_model.safetensors").unlink(), "no adapter_model.safetensors"),
        (lambda: Path("tuned/adapter_config.json").unlink(), "no adapter_config.json"),
    ],
)
def test_an_adapter_without_its_base_or_one_of_its_files_is_a_usage_error(project, cli, spoil, message):
    train(language_model(), lora(), "tuned")
    spoil()
    done = cli("run", write_suite(project, models=["./tuned"]))
    assert (done.code, message in " ".join(done.output.split())) == (4, True), done.output


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.slow
def test_a_base_with_its_own_code_is_merged_only_when_trusted(project, cli):
    train(language_model(), lora(), "tuned")
    merged_by_hand("tuned", "expected")
    Path("tiny/own.py").write_text(OWN_CODE)
    own = {"model_type": "own", "architectures": ["OwnModel"]}
    own["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    Path("tiny/config.json").write_text(json.dumps(json.loads(Path("tiny/config.json").read_text()) | own))
    suite = write_suite(project, FIDELITY, models=["./tuned", "./expected"], schemes=["baseline"])
    refused = cli("run", suite)
    assert (refused.code, "--trust-remote-code" in refused.output) == (4, True)
    ours, expected = qbench.run(suite, trust_remote_code=True).cells
    assert ours.value("perplexity") == pytest.approx(expected.value("perplexity"), rel=1e-4)

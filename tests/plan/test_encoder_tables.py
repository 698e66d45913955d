"""In an encoder, a format's name packs the token table too."""

import pytest
import torch
import transformers as hf

import qbench
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.planning.scheme import parse_scheme
from qbench_quantizers.saving.origin import origin_of
from tiny_models import token_ids

SIZES = {"vocab_size": 2048, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "pad_token_id": 0}


def build(kind, model_type, **changes):
    torch.manual_seed(0)
    return kind.from_config(hf.AutoConfig.for_model(model_type, **SIZES, intermediate_size=128, **changes)).eval()


def table_format(model, scheme):
    entries = plan_model(model, parse_scheme(scheme)).entries
    return next(entry.format for entry in entries if entry.role in ("embedding", "head") and entry.numel == 2048 * 64)


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        ("int4", "int8"),
        ("nvfp4", "int8"),
        ("fp8", "int8"),
        ("int8-w8a8", "int8"),
        ({"weights": "int4"}, None),
        ({"weights": "int4", "head": "keep"}, None),
        ({"weights": "int4", "head": "fp8"}, "fp8"),
    ],
)
def test_a_name_packs_the_table_and_a_table_of_keys_says_what_it_means(scheme, expected):
    assert table_format(build(hf.AutoModel, "bert"), scheme) == expected


@pytest.mark.parametrize(
    ("kind", "model_type", "expected"),
    [
        (hf.AutoModel, "mpnet", "int8"),
        (hf.AutoModelForSequenceClassification, "roberta", "int8"),
        (hf.AutoModelForSequenceClassification, "llama", "int8"),
        (hf.AutoModelForTextEncoding, "t5", "int8"),
        (hf.AutoModelForMaskedLM, "bert", None),
        (hf.AutoModelForCausalLM, "llama", None),
        (hf.AutoModel, "llama", None),
        (hf.AutoModel, "t5", None),
    ],
)
def test_a_table_that_serves_or_may_serve_an_output_head_stays_float(kind, model_type, expected):
    with torch.device("meta"):
        assert table_format(build(kind, model_type), "int4") == expected


def test_the_packed_table_is_what_runs_and_is_recorded_as_the_schemes_head(tmp_path):
    named, spelt = build(hf.AutoModel, "bert"), build(hf.AutoModel, "bert")
    named.save_pretrained(tmp_path)
    plan = qbench.quantize(named, "int4")
    assert plan == qbench.quantize(spelt, {"weights": "int4", "head": "int8"})
    assert plan.entries[0].nbytes == 2048 * (64 + 4)
    assert origin_of(named).scheme["head"] == "int8"
    for model in (named, qbench.load(tmp_path, scheme="int4")):
        assert torch.equal(model(token_ids()).last_hidden_state, spelt(token_ids()).last_hidden_state)


def test_a_model_of_images_gets_no_notice_about_a_head():
    config = hf.ViTConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
    assert qbench.quantize(hf.ViTForImageClassification(config), "int8").notices == ()

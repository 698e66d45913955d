"""The quantized KV cache."""

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForSeq2SeqLM, DynamicCache, StaticCache

import qbench
from qbench import QbenchError
from tiny_models import tiny_llama, tiny_model, token_ids


class RoundingCache(DynamicCache):
    """int8 by its definition, in floats."""

    def update(self, keys, values, *args, **kwargs):
        scales = [x.abs().amax(-1, keepdim=True) / 127 for x in (keys, values)]
        return super().update(*((x / s).round() * s for x, s in zip((keys, values), scales, strict=True)), *args)


def quantized(format, architecture="llama", **overrides):
    model = tiny_model(architecture, **overrides)
    qbench.quantize(model, {"kv_cache": format}, calibration=[token_ids()] if "static" in format else None)
    return model


def cache_of(output):
    return output.get("cache") or output["past_key_values"]


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gptj", "gpt_neox", "falcon", "bloom", "opt", "gemma2"])
@torch.no_grad()
def test_with_a_cache_or_without_it_equals_the_definition(architecture):
    floats, model, ids = tiny_model(architecture), quantized("int8", architecture), token_ids()
    expected = floats(ids, past_key_values=RoundingCache(config=floats.config)).logits
    assert not torch.equal(expected, floats(ids).logits)
    assert torch.equal(model(ids, use_cache=True).logits, expected)
    assert torch.equal(model(ids, use_cache=False).logits, expected)


@pytest.mark.parametrize(
    ("format", "row_bytes"),
    [("int8", 64 + 4), ("fp8:static", 64), ("int4:scale=32", 32 + 2 * 5), ("int3", 24 + 5), ("mxfp4", 32 + 2)],
)
def test_the_cache_holds_only_packed_bytes(format, row_bytes):
    cache = cache_of(quantized(format, head_dim=64)(token_ids(2, 7), use_cache=True))
    held = [one for layer in cache.layers for one in vars(layer).values() if torch.is_tensor(one)]
    assert {one.dtype for one in held} == {torch.uint8}
    assert sum(one.untyped_storage().nbytes() for one in held) == 2 * 2 * (2 * 2 * 7) * row_bytes
    assert cache.get_seq_length() == 7


@pytest.mark.parametrize("format", ["int4", "fp8:static"])
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3}, {"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 2}]
)
def test_generate_gives_what_it_gives_with_no_cache(format, options):
    model, ids = quantized(format, "mistral", sliding_window=6).double(), token_ids(1, 4).repeat(1, 2)
    settings = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "attention_mask": torch.ones_like(ids)}
    expected = model.generate(ids, use_cache=False, num_beams=options.get("num_beams", 1), **settings)
    assert torch.equal(model.generate(ids, **options, **settings), expected)


@pytest.mark.slow
@torch.no_grad()
def test_steps_over_a_static_cache_compile_into_one_graph():
    model, ids = quantized("int4", num_hidden_layers=1).double(), token_ids()
    cache = StaticCache(model.config, 16)
    model(ids[:, :-1], past_key_values=cache)
    torch.compiler.reset()
    step = torch.compile(model, backend="eager", fullgraph=True)
    logits = step(ids[:, -1:], past_key_values=cache, position_ids=torch.tensor([[6]])).logits
    torch.testing.assert_close(logits[:, 0], model(ids, use_cache=False).logits[:, -1], atol=1e-5, rtol=0)
    assert cache.layers[0].keys.dtype == torch.uint8


def test_gradients_reach_the_keys_through_the_cache():
    model, ids = quantized("int8"), token_ids()
    weight = model.model.layers[0].self_attn.k_proj.weight
    cached, plain = (
        torch.autograd.grad(model(ids, labels=ids, use_cache=use).loss, weight)[0] for use in (True, False)
    )
    assert plain.any()
    torch.testing.assert_close(cached, plain)


def test_a_rule_keeps_one_layer_in_floats():
    model = tiny_llama()
    plan = qbench.quantize(model, {"kv_cache": "int8", "rules": [{"match": "*.layers.0", "kv_cache": "keep"}]})
    assert plan.quantizers == (("model.layers.1.self_attn", "kv_cache", "int8"),)
    assert [layer.keys.dtype for layer in cache_of(model(token_ids())).layers] == [torch.float32, torch.uint8]


def test_a_cache_of_the_other_kind_is_refused():
    model, ids = quantized("int8"), token_ids()
    packed = cache_of(model(ids))
    with qbench.disable_quantization(model):
        floats = cache_of(model(ids))
        with pytest.raises(QbenchError, match="holds packed bytes"):
            model(ids, past_key_values=packed)
    with pytest.raises(QbenchError, match=r"layers\.0\.self_attn \(kv_cache\): this cache holds floats"):
        model(ids, past_key_values=floats)


def test_a_layer_that_goes_around_its_cache_is_never_taken_for_lossless():
    class Attention(nn.Linear):
        layer_idx = 0

        def forward(self, x, cache=None, use_cache=False):
            return cache.update(x, x, 0)[0] if use_cache else x

    model = Attention(4, 4)
    qbench.quantize(model, {"kv_cache": "int4"})
    x = torch.randn(1, 1, 3, 4)
    assert not torch.equal(model(x, None, True), x)
    with pytest.raises(QbenchError, match="did not pass its keys and values"):
        model(x)


def test_models_with_no_such_cache_are_refused():
    with pytest.raises(QbenchError, match=r"^kv_cache: no layer"):
        quantized("int8", "mamba")
    config = AutoConfig.for_model("t5", d_model=8, d_ff=8, d_kv=4, num_layers=1, num_heads=2, vocab_size=16)
    with pytest.raises(QbenchError, match=r"^kv_cache: .*cross-attention"):
        qbench.quantize(AutoModelForSeq2SeqLM.from_config(config), {"kv_cache": "int8"})


@pytest.mark.parametrize("format", ["int8:static", "fp8:scale=channel", "int4:static"])
def test_a_static_range_does_not_hide_a_nan_key(format):
    model = tiny_model("llama", attn_implementation="eager")
    qbench.quantize(model, {"kv_cache": format}, calibration=[token_ids()])
    first_row = torch.tensor([torch.nan, 1])[:, None, None]
    model.model.layers[0].self_attn.k_proj.register_forward_hook(lambda _, args, keys: keys * first_row)
    with torch.no_grad():
        logits = model(token_ids(), use_cache=True).logits
    assert logits[0].isnan().all()
    assert logits[1].isfinite().all()

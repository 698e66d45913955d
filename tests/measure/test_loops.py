"""Every decode loop against transformers' `generate`, and the count of the bytes that a step reads."""

import gc
import weakref

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from qbench.backends.torch.decode import compiling, loops
from qbench.backends.torch.decode.traffic import weight_bytes_per_step
from qbench_kernels.errors import QbenchError
from qbench_quantizers.dispatch import quantize
from tiny_models import ARCHITECTURES, VOCABULARY, tiny_model, token_ids

STEPS = 9
WITH_HEAD = {"weights": "int8", "head": "int8"}


def lively(architecture, scheme=None, **overrides):
    """Its weights are large enough that the next token depends on the context."""
    model = tiny_model(architecture, initializer_range=0.2, **overrides).requires_grad_(False)
    if scheme:
        quantize(model, scheme)
    return model


def generated(model, ids):
    model.generation_config = GenerationConfig()
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=STEPS + 1)[:, ids.shape[1] :]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_eager_loop_gives_generates_tokens(architecture):
    model, ids = lively(architecture, WITH_HEAD), token_ids(batch=3)
    loop = loops.eager_loop(model)
    assert loop.name == ("generate" if architecture == "mamba" else "static")
    assert torch.equal(loop.run(ids, STEPS).tokens, generated(model, ids))


@pytest.mark.parametrize("architecture", ["mistral", "gemma2"])
@pytest.mark.parametrize("window", [3, 7, 10, 15, 16, 17])
def test_a_window_may_end_in_the_prompt_among_the_steps_or_after_them(architecture, window):
    model, ids = lively(architecture, sliding_window=window, tie_word_embeddings=False), token_ids(batch=4)
    assert torch.equal(loops.eager_loop(model).run(ids, STEPS).tokens, generated(model, ids))


@pytest.mark.parametrize("architecture", ["rwkv", "recurrent_gemma", "jamba"])
def test_models_with_other_state_are_left_to_generate(architecture):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, num_hidden_layers=5))
    assert loops.eager_loop(model).name == "generate"


@pytest.mark.parametrize(
    ("architecture", "scheme", "options"),
    [
        ("gpt2", "q4_0", {"n_layer": 1}),
        ("opt", None, {"num_hidden_layers": 1}),
        ("qwen2", WITH_HEAD, {"num_hidden_layers": 1}),
        ("mistral", None, {"num_hidden_layers": 1, "sliding_window": 10}),
        ("gemma2", WITH_HEAD, {"sliding_window": 4, "tie_word_embeddings": False}),
    ],
)
def test_the_compiled_loop_gives_generates_tokens_and_compiles_once(architecture, scheme, options):
    model = lively(architecture, scheme, **options)
    loop = loops.CompiledLoop(model, token_ids(batch=3), STEPS, backend="aot_eager")
    with torch.compiler.set_stance("fail_on_recompile"):
        for seed, steps in ((0, STEPS), (1, 2), (2, STEPS)):
            ids = token_ids(batch=3, seed=seed)
            assert torch.equal(loop.run(ids, steps).tokens, generated(model, ids)[:, : steps + 1])


def test_a_step_that_would_decode_a_whole_weight_is_not_compiled():
    model = lively("qwen2", WITH_HEAD, num_hidden_layers=1)
    head = model.lm_head
    head.forward = lambda hidden: hidden @ head.weight.transpose(0, 1)
    with pytest.raises(QbenchError, match="computes with a packed weight directly"):
        loops.CompiledLoop(model, token_ids(batch=1), STEPS, backend="aot_eager")


@pytest.mark.slow
def test_a_compiled_bfloat16_model_keeps_its_dtype_and_is_freed_with_its_loop():
    model, ids = lively("qwen2", WITH_HEAD, num_hidden_layers=1).bfloat16(), token_ids(batch=1)
    loop = loops.CompiledLoop(model, ids, STEPS, backend="aot_eager")
    assert loop._replay.first_result.dtype == torch.bfloat16
    alive = weakref.ref(model), weakref.ref(next(model.lm_head.buffers()))
    del model, loop
    gc.collect()
    assert [reference() for reference in alive] == [None, None]


def test_what_cannot_be_compiled_is_an_error():
    with pytest.raises(QbenchError, match=r'"mamba" cannot decode over a static cache.*Remove `compile = true`'):
        loops.CompiledLoop(lively("mamba"), token_ids(), STEPS)
    model = lively("llama", num_hidden_layers=1)
    model.model.embed_tokens.register_forward_hook(lambda _, __, out: out if out.sum() > 0 else -out)
    with pytest.raises(QbenchError, match=r"cannot be compiled.*Remove `compile = true`"):
        loops.CompiledLoop(model, token_ids(), STEPS, backend="aot_eager")


def test_a_graph_that_computes_something_else_is_an_error(monkeypatch):
    monkeypatch.setattr(compiling, "_attend_from_one_position", lambda query, *_, **__: query.clone())
    with pytest.raises(QbenchError, match="logits differ"):
        loops.CompiledLoop(lively("llama", num_hidden_layers=1), token_ids(), STEPS, backend="eager")


def step_bytes(model, batch=1):
    return weight_bytes_per_step(model, lambda: loops.eager_loop(model).run(token_ids(batch), 3))


def stored_bytes(model):
    planes = (buffer for buffer in model.buffers() if buffer.dtype == torch.uint8)
    return sum(tensor.nbytes for tensor in (*model.parameters(), *planes))


@pytest.mark.parametrize(("scheme", "row_bytes"), [(None, 4 * 64), (WITH_HEAD, 64 + 4)])
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "falcon", "mamba"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_step_reads_one_row_of_an_untied_table_and_a_tied_one_once(architecture, tied, scheme, row_bytes):
    model = lively(architecture, scheme, tie_word_embeddings=tied)
    assert step_bytes(model) == stored_bytes(model) - (0 if tied else (VOCABULARY - 1) * row_bytes)


def test_a_step_reads_one_position_for_the_whole_batch_and_no_unused_layer():
    model = lively("gpt2")
    expected = stored_bytes(model) - 127 * 4 * 64
    model.unused = torch.nn.Linear(64, 64)
    assert step_bytes(model, batch=3) == expected


def test_a_step_reads_only_the_chosen_experts():
    model = lively("mixtral", tie_word_embeddings=True, num_experts_per_tok=2)
    one_expert_in_both_layers = 2 * 3 * 64 * 96 * 4
    assert step_bytes(model) == stored_bytes(model) - 6 * one_expert_in_both_layers
    assert step_bytes(model) < step_bytes(model, batch=8) <= stored_bytes(model)

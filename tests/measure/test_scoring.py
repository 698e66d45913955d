"""Our model behind lm-eval's interface, against lm-eval's own `HFLM` on float models."""

import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from tokenizers import normalizers

import qbench
from qbench.backends.torch.scoring import continuations as scoring
from qbench.data.python_docs import evaluation_text
from qbench.measurements.harness.lm import ScoredModel
from qbench.store.cache import Cache
from qbench.system.errors import NotFiniteError
from qbench.workloads.text.tokens import TEMPLATE_DATE, Encoder, apply_template
from suite_files import VOCABULARY, language_model, tiny_tokenizer

TEXT = evaluation_text()
PAIRS = [
    ("The value", " is"),
    ("The value", " of"),
    ("The value", " of an expression"),
    ("The value", " of an object that is assigned"),
    ("Assignment statements are used to ", "bind names"),
    ("", "Names refer to objects"),
    (TEXT[:900], " and more"),  # longer than the model's context
    (TEXT[:900], " or less than that"),
]


def requests(kind, arguments):
    return [Instance(kind, {}, one, number) for number, one in enumerate(arguments)]


def both(model, bos="unused"):
    tokenizer = tiny_tokenizer(bos)
    return ScoredModel(model, tokenizer, lambda _: None), HFLM(model, tokenizer=tokenizer, batch_size=1, device="cpu")


@pytest.mark.parametrize(
    ("architecture", "bos", "overrides"),
    [
        ("gpt2", "unused", {}),
        ("llama", "added", {}),
        ("llama", "none", {}),
        ("mistral", "unused", {"sliding_window": 4}),
        ("gemma2", "added", {"final_logit_softcapping": 1.0, "sliding_window": 4}),
        ("bloom", "unused", {}),
        ("opt", "unused", {}),
        ("mamba", "unused", {}),
    ],
)
def test_loglikelihoods_equal_lm_evals(architecture, bos, overrides):
    ours, theirs = both(language_model(architecture, **overrides), bos)
    # lm-eval drops the BOS from a prompt that it cuts short. test_special_tokens.py covers those.
    pairs = requests("loglikelihood", [pair for pair in PAIRS if bos != "added" or len(pair[0]) < 128])
    actual, expected = (lm.loglikelihood(pairs, disable_tqdm=True) for lm in (ours, theirs))
    assert [score for score, _ in actual] == pytest.approx([score for score, _ in expected], abs=1e-4)
    assert [greedy for _, greedy in actual] == [greedy for _, greedy in expected]


@pytest.mark.parametrize("positions", [50, 4096])
def test_rolling_loglikelihoods_equal_lm_evals(positions, monkeypatch):
    monkeypatch.setattr("qbench.backends.torch.scoring.logits._SLICE_ELEMENTS", positions * VOCABULARY)
    ours, theirs = both(language_model())
    documents = requests("loglikelihood_rolling", [(TEXT[:1500],), ("short",)])
    assert ours.loglikelihood_rolling(documents) == pytest.approx(theirs.loglikelihood_rolling(documents), rel=1e-5)


def test_generation_equals_lm_evals():
    ours, theirs = both(language_model())
    prompts = [
        (text, {"until": stops, "max_gen_toks": 12}) for text in ("The", TEXT[:900]) for stops in (["e"], ["~~"])
    ]
    answers = ours.generate_until(requests("generate_until", prompts))
    assert answers == theirs.generate_until(requests("generate_until", prompts))
    assert len(answers[1]) > len(answers[0])


@pytest.mark.parametrize(("bos", "count"), [("added", 1), ("unused", 0), ("none", 0)])
def test_the_tokenizers_bos_policy_is_followed_and_recorded(bos, count):
    ours = ScoredModel(language_model(), tiny_tokenizer(bos), lambda _: None)
    assert ours.tok_encode("some text").count(1) == count
    assert ours.bos_policy.startswith("one BOS" if count else "no BOS")


def test_no_input_ever_holds_two_bos_tokens():
    model, seen = language_model(), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: seen.extend(args[0].tolist()))
    ours = ScoredModel(model, tiny_tokenizer("added"), lambda _: None)
    ours.loglikelihood(requests("loglikelihood", [("<s>The", " end")]), disable_tqdm=True)
    ours.loglikelihood(requests("loglikelihood", [("", "<s>The end")]), disable_tqdm=True)
    ours.loglikelihood_rolling(requests("loglikelihood_rolling", [("The end",)]))
    assert [row.count(1) for row in seen] == [1, 1, 1]


def test_requests_score_the_same_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr("qbench.measurements.harness.lm._PART_CHARACTERS", 30)
    ours, theirs = both(language_model())
    pairs = requests("loglikelihood", PAIRS[::-1] + PAIRS[:2])
    actual, expected = (lm.loglikelihood(pairs, disable_tqdm=True) for lm in (ours, theirs))
    assert [score for score, _ in actual] == pytest.approx([score for score, _ in expected], abs=1e-4)


def test_text_is_tokenized_once_for_each_tokenizer_content(tmp_path, monkeypatch):
    model, encoded, plain = language_model(), [], Encoder.plain
    monkeypatch.setattr(Encoder, "plain", lambda encoder, text: encoded.append(text) or plain(encoder, text))

    def score(tokenizer, pairs):
        ours = ScoredModel(model, tokenizer, lambda _: None, Cache(tmp_path))
        encoded.clear()
        return ours.loglikelihood(requests("loglikelihood", pairs)), bool(encoded)

    first, _ = score(tiny_tokenizer(), PAIRS)
    assert score(tiny_tokenizer(), PAIRS) == (first, False)
    assert score(tiny_tokenizer(), PAIRS[1:])[1]
    lowering = tiny_tokenizer()
    lowering.backend_tokenizer.normalizer = normalizers.Lowercase()
    assert score(lowering, PAIRS)[0] != first


def test_a_chat_template_loses_a_system_message_that_it_refuses_and_never_sees_todays_date():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
        "{% macro on(form) %}{{ strftime_now(form) }}{% endmacro %}"
        "{{ strftime_now('%Y') }} {{ on('%d %b') }} {{ messages[0].content }}"
    )
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    assert ScoredModel(language_model(), tokenizer, lambda _: None).apply_chat_template(chat) == "2024 26 Jul Why?"


@pytest.mark.parametrize("form", ["%d %b %Y", "%A, %B %-d, %Y", "on %F %H:%M, 100%% %%d", ""])
@pytest.mark.parametrize("start", ["", "\n", "  {% if true %}\n{% endif %}"])
def test_the_fixed_date_is_written_as_python_writes_it_and_nothing_else_changes(form, start):
    tokenizer, chat = tiny_tokenizer(), [{"role": "user", "content": "Why?"}]
    tokenizer.chat_template = start + "{{ date }}."
    expected = tokenizer.apply_chat_template(chat, tokenize=False, date=TEMPLATE_DATE.strftime(form))
    tokenizer.chat_template = start + "{{ strftime_now(form) if strftime_now is defined }}."
    assert apply_template(tokenizer, chat, form=form) == expected


def test_prompts_score_the_same_alone_and_batched():
    model = language_model()
    qbench.quantize(model, {"weights": "int8", "head": "int8"})
    ids = list(range(10, 60))
    pairs = [(ids[: length - 2], ids[length - 2 : length]) for length in (3, 9, 40)]
    together = scoring.score_continuations(model, pairs, 128, lambda _: None)
    alone = [scoring.score_continuations(model, [pair], 128, lambda _: None)[0] for pair in pairs]
    assert [score for score, _ in together] == pytest.approx([score for score, _ in alone], abs=1e-3)


def test_a_packed_tied_head_is_what_gets_scored():
    model = language_model("gpt2")
    qbench.quantize(model, {"weights": "int8", "head": "mxfp4"})
    ours = ScoredModel(model, tiny_tokenizer(), lambda _: None)
    ids = ours.tok_encode("The value is")
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0, -2].log_softmax(0)[ids[-1]]
    [(score, _)] = ours.loglikelihood(requests("loglikelihood", [("The value", " is")]), disable_tqdm=True)
    assert score == pytest.approx(float(expected), abs=1e-3)
    assert "mxfp4" in repr(model.lm_head)


def test_a_nan_is_never_scored_as_a_wrong_answer():
    model = language_model()
    model.model.norm.weight.data[0] = torch.nan
    ours = ScoredModel(model, tiny_tokenizer(), lambda _: None)
    with pytest.raises(NotFiniteError):
        ours.loglikelihood(requests("loglikelihood", PAIRS[:1]), disable_tqdm=True)
    with pytest.raises(NotFiniteError):
        ours.generate_until(requests("generate_until", [("The", {"until": [], "max_gen_toks": 2})]))


def test_half_precision_logits_are_scored_in_float32_and_summed_in_float64():
    model, ids = language_model().bfloat16(), list(range(10, 110))
    row = (3 * torch.randn(VOCABULARY, generator=torch.Generator().manual_seed(0))).bfloat16()
    model.lm_head.register_forward_hook(lambda _module, _args, logits: row.expand_as(logits).contiguous())
    [(score, _)] = scoring.score_continuations(model, [([5], ids)], 128, lambda _: None)
    assert score == pytest.approx(float(row.float().log_softmax(0)[ids].double().sum()), abs=1e-9)

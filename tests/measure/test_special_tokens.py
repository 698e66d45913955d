"""Every input starts with what the tokenizer puts before a text, once."""

import random

import pytest
import torch
from lm_eval.api.instance import Instance
from tokenizers import processors

import qbench
from qbench.data.python_docs import evaluation_text
from qbench.explain import attribution
from qbench.explain.attribution import quantize_copy
from qbench.measurements.harness.lm import ScoredModel
from qbench.store.suite_schema import Calibration
from qbench.workloads.text.windows import calibration_windows, text_windows
from qbench_kernels.errors import QbenchError
from qbench_quantizers.planning.scheme import parse_scheme
from suite_files import language_model, tiny_tokenizer, write_suite

TEXT = evaluation_text()[:3000]
PREFIXES = pytest.mark.parametrize("prefix", [[], [1], [0], [0, 1]], ids=["none", "bos", "not-the-bos", "two"])


def tokenizer_with(prefix):
    """It also ends each text with </s>, which no window may get."""
    tokenizer, names = tiny_tokenizer(), ["<pad>", "<s>", "</s>"]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        " ".join([*(names[id] for id in prefix), "$A </s>"]), special_tokens=[(names[id], id) for id in range(3)]
    )
    return tokenizer


def plain(text):
    return tiny_tokenizer().encode(text)


@torch.no_grad()
def log_likelihood(model, context, continuation):
    logits = model(torch.tensor([context + continuation[:-1]])).logits[0, len(context) - 1 :]
    return float(logits.log_softmax(1)[range(len(continuation)), continuation].sum())


def requests(*arguments):
    return [Instance("loglikelihood", {}, one, number) for number, one in enumerate(arguments)]


@PREFIXES
def test_windows_hold_the_prefix_and_between_them_each_token_of_the_text_once(prefix):
    tokenizer, model, draw = tokenizer_with(prefix), language_model(), random.Random(0)
    for _ in range(20):
        tokens, context = draw.randrange(3, 300), draw.randrange(3, 70)
        windows = text_windows(tokenizer, TEXT, tokens, context, "prefixed-windows", model)
        text = [id for ids in windows.ids for id in ids[len(prefix) :]]
        assert {tuple(ids[: len(prefix)]) for ids in windows.ids} == {tuple(prefix)}
        assert text == plain(TEXT)[: len(text)]
        assert all(len(ids) == context for ids in windows.ids[:-1])
        assert 0 <= tokens - sum(map(len, windows.ids)) <= max(1, len(prefix))
        assert windows.notices == []


@pytest.mark.parametrize("prefix", [[1], [0, 1]])
def test_a_prefix_that_the_text_spells_out_is_not_doubled(prefix):
    tokenizer, document = tokenizer_with(prefix), plain(TEXT)[:10]
    text = (tokenizer.decode(prefix) + tokenizer.decode(document)) * 8
    windows = text_windows(
        tokenizer, text, 4 * len(prefix + document), 10 + len(prefix), "prefixed-windows", language_model()
    )
    assert list(map(list, windows.ids)) == [prefix + document] * 4


@PREFIXES
def test_calibration_has_the_prefix_and_the_papers_protocol_has_none(prefix):
    tokenizer, model = tokenizer_with(prefix), language_model()
    for ids in calibration_windows(tokenizer, TEXT, Calibration(tokens=64, context=16), model).ids:
        assert [id for id in ids if id < 3] == list(ids[: len(prefix)]) == prefix
    papers = text_windows(tokenizer, TEXT, 64, 16, "consecutive-windows", model)
    assert ([id for ids in papers.ids for id in ids], papers.special_tokens) == (plain(TEXT)[:64], "none added")


def test_a_window_that_the_prefix_fills_is_refused():
    with pytest.raises(QbenchError, match=r"fidelity\.context: the tokenizer puts 2 tokens before a text"):
        text_windows(tokenizer_with([0, 1]), TEXT, 64, 2, "prefixed-windows", language_model())


@pytest.mark.parametrize("prefix", [[1], [0], [0, 1]])
def test_task_prompts_keep_the_prefix_when_empty_spelled_out_or_cut_short(prefix):
    model, tokenizer = language_model(max_position_embeddings=32), tokenizer_with(prefix)
    answer, long, spelled = plain(" the"), TEXT[:400].rstrip(), tokenizer.decode(prefix) + "It is"
    contexts = [[], plain("It is"), plain("It is"), plain(long)[len(prefix) + len(answer) - 33 :]]
    scored = ScoredModel(model, tokenizer, lambda _: None)
    found = scored.loglikelihood(requests(*((text, " the") for text in ("", "It is", spelled, long))))
    expected = [log_likelihood(model, prefix + context, answer) for context in contexts]
    assert [score for score, _ in found] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("prefix", [[1], [0, 1]])
def test_rolling_and_generating_keep_the_prefix_in_every_window(prefix, monkeypatch):
    model, pairs, inputs = language_model(max_position_embeddings=32), [], []
    scored = ScoredModel(model, tokenizer_with(prefix), lambda _: None)
    monkeypatch.setattr(
        "qbench.measurements.harness.lm.score_continuations",
        lambda _, asked, *__: pairs.extend(asked) or [(0, True)] * len(asked),
    )
    scored.loglikelihood_rolling(requests((TEXT[:300],)))
    assert [id for _, continuation in pairs for id in continuation] == plain(TEXT[:300])
    assert all(context[: len(prefix)] == prefix and len(context + rest) == 33 for context, rest in pairs)

    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: inputs.extend(args[0].tolist()))
    scored.generate_until(requests((TEXT[:300], {"until": ["~"], "max_gen_toks": 4})))
    assert inputs[0] == prefix + plain(TEXT[:300])[len(prefix) - 28 :]


def test_explain_ablates_only_the_positions_that_are_scored():
    model, ids = language_model().requires_grad_(False), [0, 1, *plain(TEXT)[:14]]
    name = "model.layers.0.mlp.up_proj.weight"
    scheme = parse_scheme({"rules": [{"match": name.removesuffix(".weight"), "weights": "int4"}]})
    quantized, _, changes = quantize_copy(model, scheme, None)
    p, q = (one(torch.tensor([ids])).logits[0, 1:-1].log_softmax(1) for one in (model, quantized))
    found = attribution.ablate(model, changes, [ids], lambda _: None, [range(1, len(ids) - 1)])
    assert found[name] == pytest.approx(float((p.exp() * (p - q)).sum(1).mean()), rel=1e-2)


def test_a_suite_scores_the_text_after_a_prefix_of_two_by_default(project):
    tokenizer_with([0, 1]).save_pretrained(project / "tiny")
    (project / "text.txt").write_text(TEXT)
    cell = qbench.run(
        write_suite(project, '[fidelity]\ntext = "text.txt"\ntokens = 64\ncontext = 16'), keyword="baseline"
    ).cells[0]
    total = sum(log_likelihood(language_model(), [0, 1], plain(TEXT)[at : at + 14]) for at in range(0, 56, 14))
    assert cell.value("perplexity") == pytest.approx(float(torch.tensor(-total / 56).exp()), rel=1e-4)
    protocol = cell.protocol["fidelity"]
    assert (protocol["name"], protocol["special_tokens"]) == ("prefixed-windows", "<pad> <s> first in each window")

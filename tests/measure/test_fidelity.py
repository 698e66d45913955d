import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special
from tokenizers import normalizers

import qbench
from loaded_models import against_stored_baseline as measure
from qbench.backends.torch.scoring import reference
from qbench.data import python_docs
from qbench.measurements import divergence as fidelity
from qbench.system.errors import NotFiniteError
from qbench.workloads.text.tokens import first_tokens
from qbench.workloads.text.windows import cut_windows
from suite_files import VOCABULARY, language_model, tiny_tokenizer
from tiny_models import ARCHITECTURES

IDS = torch.randint(3, 300, (70,), generator=torch.Generator().manual_seed(0)).tolist()


def log_probabilities(model, ids):
    with torch.no_grad():
        return special.log_softmax(model(input_ids=torch.tensor([ids])).logits[0, :-1].double().numpy(), axis=1)


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [("gpt2", {}), ("phi", {}), ("mamba", {}), ("gemma2", {"final_logit_softcapping": 1.0})],
)
@pytest.mark.parametrize("positions", [31, 7, 512])
def test_figures_equal_a_float64_computation_on_both_models_logits(architecture, overrides, positions, monkeypatch):
    monkeypatch.setattr("qbench.backends.torch.scoring.logits._SLICE_ELEMENTS", positions * VOCABULARY)
    baseline = language_model(architecture, **overrides)
    model = copy.deepcopy(baseline)
    qbench.quantize(model, {"weights": "int4", "head": "int4"})
    windows = cut_windows(IDS, 70, 32, baseline)
    samples, file = measure(baseline, model, windows)
    assert samples.positions == [31, 31, 5]
    every_kl = []
    for number, ids in enumerate(windows.ids):
        log_p, log_q = log_probabilities(baseline, ids), log_probabilities(model, ids)
        every_kl.append(special.rel_entr(np.exp(log_p), np.exp(log_q)).sum(axis=1))
        assert samples.kl[number] == pytest.approx(every_kl[-1].mean(), rel=1e-4)
        assert samples.nll[number] == pytest.approx(-log_q[np.arange(len(ids) - 1), ids[1:]].mean(), rel=1e-6)
        assert samples.top1[number] == pytest.approx((log_p.argmax(1) == log_q.argmax(1)).mean())
    assert samples.kl_p99 == pytest.approx(np.quantile(np.concatenate(every_kl), 0.99), rel=1e-4)
    assert max(frame["hidden"].shape[1] for frame in reference.read_frames(file)) == min(positions, 32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("positions", [7, 512])
def test_a_model_that_changes_nothing_has_a_kl_of_exactly_zero(dtype, positions, monkeypatch):
    monkeypatch.setattr("qbench.backends.torch.scoring.logits._SLICE_ELEMENTS", positions * VOCABULARY)
    baseline = language_model().to(dtype)
    samples, _ = measure(baseline, copy.deepcopy(baseline), cut_windows(IDS, 64, 32, baseline))
    assert (samples.kl, samples.kl_p99, samples.top1) == ([0, 0], 0, [1, 1])


@pytest.mark.parametrize("positions", [7, 512])
def test_logits_are_stored_whole_when_the_head_cannot_be_replayed(positions, monkeypatch):
    monkeypatch.setattr("qbench.backends.torch.scoring.logits._SLICE_ELEMENTS", positions * VOCABULARY)

    def by_position(_model, _args, kwargs, output):
        output.logits = output.logits * (1 + kwargs["input_ids"][..., None] % 2)

    baseline = language_model()
    baseline.register_forward_hook(by_position, with_kwargs=True)
    samples, file = measure(baseline, baseline, cut_windows(IDS, 64, 32, baseline))
    assert samples.kl == [0, 0]
    assert samples.nll[0] == pytest.approx(-log_probabilities(baseline, IDS[:32])[range(31), IDS[1:32]].mean())
    assert all("logits" in frame for frame in reference.read_frames(file))


def test_a_tiny_kl_over_a_large_vocabulary_is_not_lost_to_rounding():
    generator = torch.Generator().manual_seed(1)
    expected = 3 * torch.randn(16, 50_000, generator=generator) - 100
    actual = expected + 2e-3 * torch.randn(16, 50_000, generator=generator)
    log_p, log_q = (logits.double().log_softmax(1) for logits in (expected, actual))
    kl = fidelity.compare_logits(expected, actual, torch.zeros(16, dtype=torch.long))[0]
    assert float(kl.mean()) == pytest.approx(float((log_p.exp() * (log_p - log_q)).sum(1).mean()), rel=0.01)


def test_tokens_that_a_model_masks_add_nothing():
    logits = torch.tensor([[0.0, 1.0, -torch.inf]])
    assert fidelity.compare_logits(logits, logits, torch.tensor([1]))[0].item() == 0


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_are_no_figure(poison):
    baseline, model = language_model(), language_model()
    model.model.norm.weight.data[0] = poison
    with pytest.raises(NotFiniteError, match="window 1"):
        measure(baseline, model, cut_windows(IDS, 64, 32, baseline))


def test_windows_are_consecutive_and_a_short_text_is_never_silent():
    model = language_model()
    assert list(map(list, cut_windows(IDS, 65, 32, model).ids)) == [IDS[:32], IDS[32:64]]
    assert "only 70 of the 100 tokens" in cut_windows(IDS, 100, 32, model).notices[0]
    with pytest.raises(qbench.QbenchError, match="70 tokens, less than one window of 80"):
        cut_windows(IDS, 100, 80, model)
    with pytest.raises(qbench.QbenchError, match="do not match"):
        cut_windows([5, 9999], 2, 2, model)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    runs=st.lists(
        st.tuples(st.sampled_from(["the value ", " ", "\n", "-", "é日本🙂", "</s>", "in"]), st.integers(1, 90))
    ),
    count=st.integers(1, 3000),
    prefixed=st.booleans(),
)
def test_text_tokenized_in_pieces_gives_the_ids_of_the_whole(runs, count, prefixed):
    text, tokenizer = "".join(word * times for word, times in runs), tiny_tokenizer("added")
    if prefixed:  # as SentencePiece does, at the start of whatever it is given
        tokenizer.backend_tokenizer.normalizer = normalizers.Prepend(" ")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("qbench.workloads.text.tokens._PIECE", 130)
        patch.setattr("qbench.workloads.text.tokens._MARGIN", 25)
        assert list(first_tokens(tokenizer, text, count)) == tokenizer.encode(text, add_special_tokens=False)[:count]


def test_a_huge_text_is_tokenized_only_as_far_as_needed(monkeypatch):
    tokenizer, lengths = tiny_tokenizer(), []
    encode = type(tokenizer).__call__
    monkeypatch.setattr(
        type(tokenizer), "__call__", lambda self, text, **more: lengths.append(len(text)) or encode(self, text, **more)
    )
    assert len(first_tokens(tokenizer, python_docs.evaluation_text() * 50, 1000)) == 1000
    assert 0 < sum(lengths) < 200_000


def test_the_built_in_text_has_no_repeats_and_keeps_calibration_apart():
    parts = [python_docs.paragraphs(), python_docs.paragraphs(calibration=True)]
    paragraphs = [" ".join(paragraph.split()) for part in parts for paragraph in part]
    assert len(set(paragraphs)) == len(paragraphs)
    assert min(map(len, parts)) > 100


def test_cloze_items_are_last_words_of_the_evaluation_text():
    text, items = " ".join(python_docs.evaluation_text().split()), python_docs.cloze_items()
    assert len(items) > 500
    assert all(f"{item['passage']} {item['word']}." in text for item in items)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_logits_are_widened_before_the_softmax(dtype):
    expected, actual = (3 * torch.randn(2, 8, 5000, generator=torch.Generator().manual_seed(0))).to(dtype)
    log_p, log_q = (logits.double().log_softmax(1) for logits in (expected, actual))
    kl, nll, _ = fidelity.compare_logits(expected, actual, torch.zeros(8, dtype=torch.long))
    torch.testing.assert_close(kl, (log_p.exp() * (log_p - log_q)).sum(1), rtol=1e-5, atol=0)
    torch.testing.assert_close(nll, -log_q[:, 0], rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("architecture", "overrides"), [("cohere", {"logit_scale": 0.25}), ("granite", {"logits_scaling": 4.0})]
)
def test_a_transform_after_the_head_is_part_of_the_reference(architecture, overrides, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, architecture, ARCHITECTURES["llama"])
    baseline = language_model(architecture, **overrides)
    samples, file = measure(baseline, copy.deepcopy(baseline), cut_windows(IDS, 64, 32, baseline))
    assert samples.kl == [0, 0]
    assert samples.nll[0] == pytest.approx(-log_probabilities(baseline, IDS[:32])[range(31), IDS[1:32]].mean())
    assert all("hidden" in frame for frame in reference.read_frames(file))

"""Shared prefixes, against each sequence run alone through the model's plain forward pass."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny_models
from model_variants import VARIANTS, variant
from qbench.backends.torch.scoring import continuations as scoring
from qbench.backends.torch.scoring import sharing
from suite_files import language_model

MAX_LENGTH = 128
SHARING = [name for name in tiny_models.ARCHITECTURES if name not in ("bloom", "mamba")]


def questions(seed, shots=0, items=8, longest=20, choices=4):
    """Multiple-choice requests after `shots` common tokens. Few distinct tokens, so that answers overlap too."""
    rng = random.Random(seed)

    def tokens(count):
        return rng.choices(range(3, 12), k=count)

    examples = tokens(shots)
    contexts = [examples + tokens(rng.randint(1, longest)) for _ in range(items)]
    return [(context, tokens(rng.randint(1, 5))) for context in contexts for _ in range(choices)]


@torch.no_grad()
def alone(model, context, continuation):
    ids = torch.tensor([(context + continuation)[-MAX_LENGTH - 1 : -1]])
    rows = model(input_ids=ids, use_cache=False).logits[0, -len(continuation) :].double().log_softmax(1)
    return float(rows[range(len(continuation)), continuation].sum()), rows.argmax(1).tolist() == continuation


def share_of_tokens_run(model, requests, tolerance=1e-4):
    """Checks every score. Returns the tokens that the model was given, over those of the requests."""
    counts, done = [], []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, args: counts.append(args[0].numel())):
        actual = scoring.score_continuations(model, requests, MAX_LENGTH, done.append)
    expected = [alone(model, *request) for request in requests]
    assert [score for score, _ in actual] == pytest.approx([score for score, _ in expected], abs=tolerance)
    assert [greedy for _, greedy in actual] == [greedy for _, greedy in expected]
    assert done[-1] == pytest.approx(1)
    return sum(counts) / sum(map(len, {tuple((context + answer)[:-1]) for context, answer in requests}))


@pytest.mark.parametrize("name", VARIANTS)
def test_every_architecture_scores_as_unshared(name):
    share = share_of_tokens_run(variant(name), questions(0, shots=10, longest=50))
    assert share < 0.6 or name not in SHARING


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    name=st.sampled_from([name for name in VARIANTS if name not in ("mamba", "jamba", "rwkv")]),
    scheme=st.sampled_from([None, "int4"]),
    chunk=st.sampled_from([1, 7, 30, 384]),
    requests=st.builds(
        questions,
        st.integers(0, 999),
        shots=st.sampled_from([0, 3, 30, 110]),
        items=st.integers(1, 5),
        longest=st.sampled_from([2, 25]),
    ),
)
def test_any_requests_in_any_chunks_score_as_unshared(name, scheme, chunk, requests):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharing, "_CPU_CHUNK_TOKENS", chunk)
        patch.setattr(scoring, "_WORTH_SHARING", float("inf"))
        share_of_tokens_run(variant(name, scheme), requests, tolerance=1e-3)


@settings(derandomize=True, deadline=None, database=None)
@given(st.sets(st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple), min_size=1), st.integers(1, 9))
def test_a_tree_holds_each_prefix_once_and_each_node_sees_just_its_own(sequences, size):
    tree = sharing.merge((ids, len(ids)) for ids in sequences)
    expected = sorted({ids[:end] for ids in sequences for end in range(1, len(ids) + 1)})
    seen = []
    for earlier, own in tree.chunks(size, max_keys=6):
        keys = torch.tensor([*earlier, *own]).numpy()
        assert len(keys) <= 6
        seen += [tuple(tree.tokens[keys[row]]) for row in tree.sees(own, keys)]
    assert seen == expected
    assert all(expected[tree.tails[ids][-1]] == ids for ids in sequences)


@pytest.mark.parametrize("scheme", [None, "int8", "mxfp4"])
def test_few_shot_examples_are_run_once(scheme):
    assert share_of_tokens_run(variant("llama", scheme), questions(1, shots=60, items=30), tolerance=1e-3) < 0.15


def test_half_precision_shares_too_and_differs_only_by_its_rounding():
    assert share_of_tokens_run(language_model().half(), questions(2, shots=30), tolerance=0.02) < 0.5


def ignoring(*names):
    def drop(_model, args, inputs):
        return args, {key: value for key, value in inputs.items() if key not in names}

    model = language_model()
    model.register_forward_pre_hook(drop, with_kwargs=True)
    return model


def with_undeclared(name, **overrides):
    """The model keeps a limit that its outer config no longer shows."""
    model = language_model(VARIANTS[name][0], **VARIANTS[name][1] | overrides)
    model.config = tiny_models.tiny_config("llama", vocab_size=model.config.vocab_size)
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda: ignoring("attention_mask"),
        lambda: ignoring("position_ids"),
        lambda: ignoring("cache", "past_key_values"),
        lambda: with_undeclared("short window", sliding_window=60),
    ],
    ids=["mask", "positions", "cache", "window"],
)
def test_a_model_that_sharing_would_change_is_caught_by_its_logits(build):
    rng = random.Random(0)
    one_long_item = [([90, *rng.choices(range(3, 90), k=70)], [token, 5]) for token in (3, 4)]
    assert share_of_tokens_run(build(), questions(3, shots=10, items=12) + one_long_item) > 1


def test_sequences_within_a_declared_window_are_still_shared():
    requests = questions(4, shots=10, items=20) + questions(5, shots=60, items=1)
    assert share_of_tokens_run(variant("long window"), requests) < 0.5

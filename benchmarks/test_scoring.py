"""ARC-Easy's requests in float32, beside lm-eval's `hf` model at its best batch size. Tokenizing is timed on both."""

import time

import numpy as np
import pytest
import torch
from lm_eval.models.huggingface import HFLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from qbench.measurements.harness.lm import ScoredModel
from real_tasks import task_requests

ITEMS = 100
TUNING_ITEMS = 16
BATCH_SIZES = (8, 16, 32, 64)


def answers(requests, scores):
    """Each item's choice by `acc` and by `acc_norm`."""
    items = {}
    for request, (score, _) in zip(requests, scores, strict=True):
        items.setdefault(request.doc_id, []).append((score, score / len(request.args[1].removeprefix(" "))))
    return [np.argmax(choices, axis=0).tolist() for choices in items.values()]


def fastest_batch_size(peer, requests):
    seconds = {}
    for peer.batch_size_per_gpu in (BATCH_SIZES[0], *BATCH_SIZES):  # the first warms up
        start = time.perf_counter()
        peer.loglikelihood(requests, disable_tqdm=True)
        seconds[peer.batch_size] = time.perf_counter() - start
    return min(seconds, key=seconds.get)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"], ids=["gpt2", "SmolLM2-135M"])
def test_arc_easy(against_peer, tmp_path, name):
    requests = task_requests("arc_easy", ITEMS, tmp_path)
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    ours, peer = ScoredModel(model, tokenizer, lambda _: None), HFLM(model, tokenizer=tokenizer, device="cpu")
    # lm-eval batches by length, so its best size is sought on requests as close in length as those of a whole run.
    by_length = sorted(requests, key=lambda request: len("".join(request.args)))
    peer.batch_size_per_gpu = fastest_batch_size(peer, by_length[len(requests) // 2 :][: 4 * TUNING_ITEMS])
    scores = {}

    def scoring(lm):
        return lambda: scores.update({lm: lm.loglikelihood(requests, disable_tqdm=True)})

    against_peer(scoring(ours), scoring(peer), "lm-eval's hf model", rounds=2, items=ITEMS, batch=peer.batch_size)
    if peer not in scores:  # with --benchmark-disable
        scoring(peer)()
    assert answers(requests, scores[ours]) == answers(requests, scores[peer])
    assert [score for score, _ in scores[ours]] == pytest.approx([score for score, _ in scores[peer]], abs=1e-3)

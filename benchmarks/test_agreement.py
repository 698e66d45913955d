"""Generation, rolling perplexity and chat templates on real models and data, beside lm-eval's `hf` model."""

import pytest
import torch
from lm_eval.models.huggingface import HFLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from qbench.measurements.harness.lm import ScoredModel
from real_tasks import data_folder, task_requests

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def both(name):
    data_folder()  # skips before a model is downloaded
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    return ScoredModel(model, tokenizer, lambda _: None), HFLM(model, tokenizer=tokenizer, device="cpu")


def test_gsm8k_answers_are_the_same_text(tmp_path):
    ours, peer = both(INSTRUCT)
    requests = task_requests("gsm8k", 2, tmp_path, fewshot=2)
    answers = ours.generate_until(requests)
    assert all(answers)
    assert answers == peer.generate_until(requests)


def test_wikitext_documents_have_the_same_log_likelihood(tmp_path):
    ours, peer = both("openai-community/gpt2")
    requests = task_requests("wikitext", 1, tmp_path)
    assert len(ours.tok_encode(requests[0].args[0])) > ours.max_length
    assert ours.loglikelihood_rolling(requests) == pytest.approx(peer.loglikelihood_rolling(requests), rel=1e-6)


def test_few_shot_chats_have_the_same_log_likelihoods(tmp_path):
    scores = [
        [score for score, _ in lm.loglikelihood(task_requests("arc_easy", 6, tmp_path, 1, lm.apply_chat_template))]
        for lm in both(INSTRUCT)
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)

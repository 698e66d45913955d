"""gsm8k's replies in batches, beside lm-eval's `hf` model on one prompt at a time. It takes about three minutes."""

import time

import torch
from lm_eval.models.huggingface import HFLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from qbench.measurements.harness.lm import ScoredModel
from real_tasks import task_requests

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ITEMS, SHOTS, NEW_TOKENS = 16, 1, 96


def test_gsm8k(tmp_path, capsys, request):
    requests = task_requests("gsm8k", ITEMS, tmp_path, fewshot=SHOTS)
    for one in requests:
        one.args[1]["max_gen_toks"] = NEW_TOKENS
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        AutoTokenizer.from_pretrained(MODEL),
    )
    # Processor time on one thread, which other work on the machine disturbs least.
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(1)
    replies, seconds = [], []
    for lm in (ScoredModel(model, tokenizer, lambda _: None), HFLM(model, tokenizer=tokenizer, device="cpu")):
        start = time.process_time()
        replies.append(lm.generate_until(requests, disable_tqdm=True))
        seconds.append(time.process_time() - start)
    with capsys.disabled():
        print("\nbatched {:.1f} s, one at a time {:.1f} s: {:.2f}x".format(*seconds, seconds[1] / seconds[0]))
    assert all(replies[0])
    assert replies[0] == replies[1]

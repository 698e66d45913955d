"""gsm8k's replies in batches, beside lm-eval's `hf` model on one prompt at a time. It takes about two minutes."""

import time

import torch
from lm_eval.models.huggingface import HFLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from qbench.measurements.harness.lm import ScoredModel
from real_tasks import data_folder, task_requests

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ITEMS, NEW_TOKENS = 16, 96


def test_gsm8k(tmp_path, capsys, request):
    data_folder()  # skips before a model is downloaded
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        AutoTokenizer.from_pretrained(MODEL),
    )
    ours, peer = ScoredModel(model, tokenizer, lambda _: None), HFLM(model, tokenizer=tokenizer, device="cpu")
    requests = task_requests("gsm8k", ITEMS, tmp_path, 0, ours.apply_chat_template)
    for one in requests:
        one.args[1]["max_gen_toks"] = NEW_TOKENS
    # Processor time on one thread, which other work on the machine disturbs least.
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(1)
    replies, seconds = [], []
    for lm in (ours, peer):
        start = time.process_time()
        replies.append(lm.generate_until(requests, disable_tqdm=True))
        seconds.append(time.process_time() - start)
    with capsys.disabled():
        print("\nbatched {:.1f} s, one at a time {:.1f} s: {:.2f}x".format(*seconds, seconds[1] / seconds[0]))
    assert all(replies[0])
    assert replies[0] == replies[1]

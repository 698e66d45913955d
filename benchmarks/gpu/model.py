"""The 8B Llama of suites/gpu.toml, timed as a suite times it. It needs transformers and pydantic."""

import copy
import gc
import json
import statistics
import sys
import tomllib
from pathlib import Path

import torch

SCHEMES = "q4_k_m", "int4", "int8-w8a8"
BATCHES, PROMPTS = (1, 16), (256, 4096)
NEEDS = "transformers", "pydantic"
_ROUNDS = 7


def float_model(**sizes):
    import transformers

    suite = tomllib.loads((Path(__file__).parents[2] / "suites" / "gpu.toml").read_text(encoding="utf-8"))
    config = transformers.AutoConfig.for_model(**suite["models"][0]["config"] | sizes)
    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # as a suite's workers do
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)


def quantized(baseline, scheme):
    from qbench_quantizers.dispatch import quantize

    model = copy.deepcopy(baseline)
    quantize(model, scheme)
    return model


def decoding(model, batch):
    from qbench.backends.torch.decode.speed import forget_loops, time_generation
    from qbench.store.suite_schema import Speed

    speed = Speed(prompt=PROMPTS[0], generate=32)
    rounds = [time_generation(model, speed, batch, speed.generate) for _ in range(_ROUNDS)]
    setup, took = rounds[0].setup, statistics.median(one.decode for one in rounds)
    forget_loops(model)
    if setup.unfused or setup.uncaptured:
        raise RuntimeError(f"the step cannot be fused and captured: {setup.unfused or setup.uncaptured}")
    return {"tokens_per_second": batch * speed.generate / took, "joules_per_token": setup.joules_per_token}


def prompt_share(model, baseline, tokens):
    """The model's speed on a prompt, over the baseline's. The two take turns."""
    from qbench.backends.torch.decode.loops import eager_loop

    ids = torch.randint(model.config.vocab_size, (1, tokens), device="cuda")
    pairs = [[eager_loop(one).run(ids, 0).seconds.prefill for one in (model, baseline)] for _ in range(1 + _ROUNDS)]
    own, theirs = (statistics.median(times) for times in zip(*pairs[1:], strict=True))
    return {"seconds": own, "of_bf16": theirs / own}


def measure(schemes=SCHEMES):
    baseline = float_model()
    for scheme in ("bf16", *schemes):
        model = baseline if scheme == "bf16" else quantized(baseline, scheme)
        for batch in BATCHES:
            yield {"kernel": "decoding", "format": scheme, "batch": batch, **decoding(model, batch)}
        for tokens in PROMPTS * (model is not baseline):
            yield {"kernel": "prompt", "format": scheme, "tokens": tokens, **prompt_share(model, baseline, tokens)}
        del model
        gc.collect()


if __name__ == "__main__":
    for row in measure(sys.argv[1:] or SCHEMES):
        print(json.dumps(row))

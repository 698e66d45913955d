"""Times one prefill, and the decode steps that follow it."""

import time
from typing import Any

import torch
from transformers import GenerationConfig

from qbench.measure.inputs import Round


class _Clock:
    """A streamer. `generate` hands it the prompt and then each token, on the CPU, so the device has finished."""

    def __init__(self) -> None:
        self.ticks: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.ticks.append(time.perf_counter())

    def end(self) -> None:
        pass


@torch.inference_mode()
def time_generation(model: Any, batch: int, prompt: int, generate: int) -> Round:
    vocabulary = model.config.get_text_config().vocab_size
    ids = torch.randint(vocabulary, (batch, prompt), generator=torch.Generator().manual_seed(0)).to(model.device)
    clock, forwards = _Clock(), []
    # The checkpoint's own settings would bring an end-of-text token, and perhaps sampling or beams.
    own_settings, model.generation_config = model.generation_config, GenerationConfig()
    try:
        with model.register_forward_pre_hook(lambda *_: forwards.append(time.perf_counter())):
            start = time.perf_counter()
            model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=generate + 1,
                do_sample=False,
                use_cache=True,
                streamer=clock,
            )
    finally:
        model.generation_config = own_settings
    first, *rest = clock.ticks[1:]
    if len(rest) != generate:
        raise RuntimeError(f"the model generated {len(rest)} tokens after its first, where {generate} were asked for")
    return Round(first - start, first - forwards[0], rest[-1] - first)

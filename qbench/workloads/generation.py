"""The workloads that generate text. They read tokens, and lm-eval scores their tasks."""

from typing import NamedTuple

from qbench.store.results import SEQ2SEQ

CAUSAL_LM = "causal-lm"


class Generation(NamedTuple):
    """A workload that generates text. It reads tokens, and lm-eval scores its tasks."""

    model_class: str  # the class in transformers that loads a checkpoint
    sections: tuple[str, ...]  # those of a suite that say what it is scored and calibrated on
    has_fast_loops: bool  # whether its decode step can be compiled, or captured in a CUDA graph
    output: str = "logits"


GENERATION = {
    CAUSAL_LM: Generation("AutoModelForCausalLM", ("fidelity", "tasks", "calibration"), has_fast_loops=True),
    SEQ2SEQ: Generation("AutoModelForSeq2SeqLM", ("tasks", "calibration"), has_fast_loops=False),
}

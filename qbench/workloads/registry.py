"""Finds a workload by name, among the built-in ones and those that installed packages register."""

from typing import NamedTuple

from qbench.store.results import SEQ2SEQ
from qbench.workloads import Workload
from qbench.workloads.built_in import Embeddings, ImageClassification, TextClassification
from qbench_quantizers.common.errors import QbenchError, did_you_mean
from qbench_quantizers.common.options import family_of, given_options
from qbench_quantizers.common.plug_ins import Registry

CAUSAL_LM = "causal-lm"
_BUILT_IN = {
    "image-classification": ImageClassification,
    "text-classification": TextClassification,
    "embeddings": Embeddings,
}
_MEMBERS = ("model_class", "output", "unit", "column", "scores", "inputs", "made_up", "vectors", "score")
WORKLOADS = Registry[Workload]("workload", _BUILT_IN, _MEMBERS)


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


def workload_name(text: str) -> str | None:
    """The canonical spelling of a text such as "embeddings:pooling=cls". None is a causal language model."""
    if (family := family_of(text)) in GENERATION:
        given_options(text, {})
        return None if family == CAUSAL_LM else family
    if family not in (names := [*GENERATION, *WORKLOADS.names()]):
        raise QbenchError(f'unknown workload "{family}".{did_you_mean(family, names)} Use one of: {", ".join(names)}.')
    return WORKLOADS.parse(text)[0]


def get_workload(text: str) -> Workload:
    return WORKLOADS.get(text)

"""Finds a workload by name, among the built-in ones and those that installed packages register."""

from qbench.workloads import Workload
from qbench.workloads.classifiers import ImageClassification, TextClassification
from qbench.workloads.embeddings import Embeddings
from qbench.workloads.generation import CAUSAL_LM, GENERATION
from qbench_quantizers.common.errors import QbenchError, did_you_mean
from qbench_quantizers.common.options import family_of, given_options
from qbench_quantizers.common.plug_ins import Registry

_BUILT_IN = {
    "image-classification": ImageClassification,
    "text-classification": TextClassification,
    "embeddings": Embeddings,
}
_MEMBERS = ("model_class", "output", "unit", "column", "scores", "inputs", "made_up", "vectors", "score")
WORKLOADS = Registry[Workload]("workload", _BUILT_IN, _MEMBERS)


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

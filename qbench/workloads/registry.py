"""Finds a workload by name, among the built-in ones and those that installed packages register."""

import inspect
from collections.abc import Callable

from qbench.store.results import SEQ2SEQ
from qbench.workloads import Workload
from qbench.workloads.classifiers import ImageClassification, TextClassification
from qbench.workloads.embeddings import Embeddings
from qbench_quantizers.common import plug_ins
from qbench_quantizers.common.errors import QbenchError, did_you_mean
from qbench_quantizers.common.options import family_of, given_options
from qbench_quantizers.formats.base import canonical_name

ENTRY_POINT_GROUP = "qbench.workloads"
# This and SEQ2SEQ generate text, and are scored by lm-eval.
CAUSAL_LM = "causal-lm"

_BUILT_IN: dict[str, Callable[..., Workload]] = {
    "image-classification": ImageClassification,
    "text-classification": TextClassification,
    "embeddings": Embeddings,
}
_MEMBERS = ("model_class", "output", "unit", "column", "scores", "inputs", "made_up", "vectors", "score")


def workload_name(text: str) -> str | None:
    """The canonical spelling of a text such as "embeddings:pooling=cls". None is a causal language model."""
    if (family := family_of(text)) in (CAUSAL_LM, SEQ2SEQ):
        given_options(text, {})
        return SEQ2SEQ if family == SEQ2SEQ else None
    get_workload(text)
    defaults = _defaults(_maker(family))
    given = given_options(text, defaults)
    return canonical_name(family, **{key: (given.get(key, value), value) for key, value in defaults.items()}).lower()


def get_workload(text: str) -> Workload:
    make = _maker(family := family_of(text))
    options = given_options(text, _defaults(make))
    try:
        workload = make(**options)
    except TypeError as error:
        raise plug_ins.broken("workload", family, f"cannot be made: {error}") from None
    if missing := [member for member in _MEMBERS if not hasattr(workload, member)]:
        raise plug_ins.broken("workload", family, f"lacks {' and '.join(missing)}")
    return workload


def _defaults(make: Callable[..., Workload]) -> dict[str, object]:
    parameters = inspect.signature(make).parameters.values()
    return {one.name: one.default for one in parameters if one.default is not one.empty}


def _maker(family: str) -> Callable[..., Workload]:
    if family in _BUILT_IN:
        return _BUILT_IN[family]
    points = plug_ins.installed(ENTRY_POINT_GROUP)
    if family not in points:
        names = [CAUSAL_LM, SEQ2SEQ, *_BUILT_IN, *points]
        raise QbenchError(f'unknown workload "{family}".{did_you_mean(family, names)} Use one of: {", ".join(names)}.')
    make: Callable[..., Workload] = plug_ins.load("workload", points[family])
    return make

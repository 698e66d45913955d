"""What a model was quantized with. It travels with the model, so that a saved folder can say."""

from dataclasses import dataclass
from typing import Any

from qbench_quantizers.plan import Plan
from qbench_quantizers.planning.scheme import Scheme

_ATTRIBUTE = "_qbench_origin"


@dataclass(frozen=True)
class Origin:
    scheme: dict[str, Any] | None
    plan: Plan


def remember(model: object, scheme: Scheme | dict[str, Any] | None, plan: Plan) -> None:
    vars(model)[_ATTRIBUTE] = Origin(scheme.to_dict() if isinstance(scheme, Scheme) else scheme, plan)


def origin_of(model: object) -> Origin | None:
    return vars(model).get(_ATTRIBUTE)

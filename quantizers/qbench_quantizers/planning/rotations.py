"""The options of `rotate` and `spinquant`, whose arithmetic is in `qbench_quantizers.methods.rotating`."""

import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Rotate:
    needs_data: ClassVar[bool] = False

    untie: bool = False

    def rotate(self, model: "nn.Module", scheme: Any, inputs: Iterable[Any] | None) -> list[str]:
        rotate_model = pkgutil.resolve_name("qbench_quantizers.methods.rotating.api:rotate_model")
        notices: list[str] = rotate_model(model, scheme, inputs)
        return notices


@dataclass(frozen=True)
class SpinQuant(Rotate):
    needs_data: ClassVar[bool] = True

    steps: int = 50
    tokens: int = 4096

    def __post_init__(self) -> None:
        if self.steps < 0:
            raise ValueError(f"steps is {self.steps}. Give 0 or more.")
        if self.tokens < 1:
            raise ValueError(f"tokens is {self.tokens}. Give 1 or more.")


def unties(step: object) -> bool:
    """Whether a method's first step gives a tied head a weight of its own."""
    return isinstance(step, Rotate) and step.untie

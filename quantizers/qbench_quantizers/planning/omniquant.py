"""The options of the method "omniquant". Its arithmetic is in `methods.clipping`, which needs torch."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.formats import Format
from qbench_quantizers.formats.base import KernelFormat, has_grid


@dataclass(frozen=True)
class OmniQuant:
    steps: int = 24
    lr: float = 0.02

    def __post_init__(self) -> None:
        if self.steps < 1:
            raise QbenchError(f"omniquant: steps is {self.steps}. Give 1 or more.")
        if not 0 < self.lr <= 1:
            raise QbenchError(f"omniquant: lr is {self.lr}. Give a number above 0, and at most 1.")

    def serves(self, format: Format) -> bool:
        is_plain = type(format) is KernelFormat and has_grid(format)
        return is_plain and format.layout is not None and format.layout.family in ("int8", "int4", "intn")

    def clip(self, stage: Any, refs: Mapping[str, Any], results: Mapping[str, Any], steps: Any) -> None:
        pkgutil.resolve_name("qbench_quantizers.methods.clipping:learn_clipping")(stage, refs, results, steps, self)

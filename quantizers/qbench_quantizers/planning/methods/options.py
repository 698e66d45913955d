"""The built-in methods and their options. Schemes are read without torch, so each loads its arithmetic when it runs."""

import math
import pkgutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.common.options import require_choice
from qbench_quantizers.formats import Format
from qbench_quantizers.formats.base import has_grid
from qbench_quantizers.formats.ggml import block_type_of

if TYPE_CHECKING:
    from torch import Tensor

    from qbench_quantizers.methods.statistics import Inputs
    from qbench_quantizers.packed import PackedTensor

LARGEST_BLOCK = 4096
FOLDS = ("auto", "only", "never")


@dataclass(frozen=True)
class Imatrix:
    pass


@dataclass(frozen=True)
class Gptq:
    damp: float = 0.01
    actorder: bool = True

    def __post_init__(self) -> None:
        _require("gptq", "damp", self.damp, 0 <= self.damp <= 100, "a number from 0 to 100")

    def serves(self, format: Format) -> bool:
        return has_grid(format) or block_type_of(format) is not None

    def encode(self, weight: "Tensor", format: Format, hessian: "Tensor | None") -> "PackedTensor":
        encode = pkgutil.resolve_name("qbench_quantizers.methods.gptq:encode_gptq")
        packed: PackedTensor = encode(weight, format, hessian, self.damp, self.actorder)
        return packed


@dataclass(frozen=True)
class Awq:
    steps: int = 20
    fold: str = "auto"

    def __post_init__(self) -> None:
        _require("awq", "steps", self.steps, 2 <= self.steps <= 1000, "a whole number from 2 to 1000")
        require_choice("awq", "fold", self.fold, FOLDS)

    def scales(self, weights: "Sequence[Tensor]", inputs: "Inputs") -> "Iterable[Tensor]":
        return (inputs.means ** (step / self.steps) for step in range(self.steps))


@dataclass(frozen=True)
class SmoothQuant:
    needs_hessian: ClassVar[bool] = False

    alpha: float = 0.5
    fold: str = "auto"

    def __post_init__(self) -> None:
        _require("smoothquant", "alpha", self.alpha, 0 <= self.alpha <= 1, "a number from 0 to 1")
        require_choice("smoothquant", "fold", self.fold, FOLDS)

    def scales(self, weights: "Sequence[Tensor]", inputs: "Inputs") -> "Iterable[Tensor]":
        largest = weights[0].abs().amax(0)
        for weight in weights[1:]:
            largest = largest.maximum(weight.abs().amax(0))
        return [inputs.peaks**self.alpha / largest ** (1 - self.alpha)]


@dataclass(frozen=True)
class Hadamard:
    block: int = 128
    balance: float = 0.5

    def __post_init__(self) -> None:
        fits = 2 <= self.block <= LARGEST_BLOCK and self.block.bit_count() == 1
        _require("hadamard", "block", self.block, fits, f"a power of two from 2 to {LARGEST_BLOCK}")
        _require("hadamard", "balance", self.balance, 0 <= self.balance <= 1, "a number from 0 to 1")


@dataclass(frozen=True)
class Finetune:
    steps: int = 100
    lr: float = 1e-4
    scale_lr: float = 1e-3

    def __post_init__(self) -> None:
        _require("finetune", "steps", self.steps, self.steps >= 1, "1 or more")
        _require("finetune", "lr", self.lr, 0 < self.lr < math.inf, "a number above 0")
        _require("finetune", "scale_lr", self.scale_lr, 0 <= self.scale_lr < math.inf, "0 or a number above it")

    def serves(self, format: Format) -> bool:
        return has_grid(format)


def _require(method: str, option: str, value: object, holds: bool, expected: str) -> None:
    if not holds:
        raise QbenchError(f"{method}: {option} is {value}. Give {expected}.")

"""The methods' protocols and options, and what schemes and plans need to know of them.

Schemes are read without torch, so each method loads its arithmetic from `qbench_quantizers.methods` when it runs.
"""

import functools
import math
import pkgutil
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, runtime_checkable

from qbench_quantizers.common.errors import QbenchError, described
from qbench_quantizers.common.options import family_of, require_choice
from qbench_quantizers.common.plug_ins import Registry
from qbench_quantizers.formats import Format, get_format
from qbench_quantizers.formats.base import has_grid, needs_importance
from qbench_quantizers.formats.ggml import block_type_of, codebook_type_of, with_effort
from qbench_quantizers.plan import PlanEntry
from qbench_quantizers.planning.mixes import MIXES
from qbench_quantizers.planning.roles import Role

if TYPE_CHECKING:
    from torch import Tensor, nn

    from qbench_quantizers.methods.calibration import Inputs
    from qbench_quantizers.packed import PackedTensor


LARGEST_BLOCK = 4096
FOLDS = ("auto", "only", "never")
IMATRIX = "imatrix"

_LOOKUP_ROLES = (Role.EMBEDDING, Role.POSITION_EMBEDDING, Role.LOOKUP)


@runtime_checkable
class Basis(Protocol):
    """Rotates the float weights so that the model computes the same, and leaves nothing to do at run time."""

    @property
    def needs_data(self) -> bool: ...

    def rotate(self, model: "nn.Module", scheme: Any, inputs: Iterable[Any] | None) -> list[str]:
        """Changes the model in place, and returns any notices."""


@runtime_checkable
class Scaler(Protocol):
    """Moves magnitude between a weight's columns and its input. It may have `fold` and `needs_hessian` as well."""

    def scales(self, weights: "Sequence[Tensor]", inputs: "Inputs") -> "Iterable[Tensor]":
        """Candidates [in] to multiply the columns by, for float32 weights [out, in] that share one input.

        Of several, the one with the least error in the quantized layers' outputs is taken.
        """


@runtime_checkable
class Clipper(Protocol):
    """Narrows the ranges that an integer format's scales are fitted to."""

    def clip(self, stage: Any, refs: Mapping[str, Any], results: Mapping[str, Any], steps: "Steps") -> None:
        """Sets the `clipping` in the results of a stage's weights."""


@runtime_checkable
class Rounder(Protocol):
    """Chooses a weight's codes. It may have `needs_data` and `serves(format)` as well."""

    def encode(self, weight: "Tensor", format: Format, hessian: "Tensor | None") -> "PackedTensor":
        """Packs a float32 weight [out, in]. `hessian` is the mean of x xᵀ, or None if the method needs no data."""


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
        return has_grid(format) or (block_type_of(format) or codebook_type_of(format)) is not None

    def encode(self, weight: "Tensor", format: Format, hessian: "Tensor | None") -> "PackedTensor":
        encode = pkgutil.resolve_name("qbench_quantizers.methods.gptq:encode_gptq")
        packed: PackedTensor = encode(weight, format, hessian, self.damp, self.actorder)
        return packed


@dataclass(frozen=True)
class Qronos:
    """GPTQ's feedback, on weights that were first corrected to give the float model's outputs."""

    damp: float = 0.01
    tokens: int = 0

    def __post_init__(self) -> None:
        name = type(self).__name__.lower()
        _require(name, "damp", self.damp, 0 <= self.damp <= 100, "a number from 0 to 100")
        _require(name, "tokens", self.tokens, self.tokens >= 0, "1 or more, or 0 for all")

    def serves(self, format: Format) -> bool:
        return Gptq().serves(format)

    def encode(
        self, weight: "Tensor", format: Format, hessian: "Tensor | None", curvature: "Sequence[Tensor] | None" = None
    ) -> "PackedTensor":
        encode = pkgutil.resolve_name("qbench_quantizers.methods.feedback:encode_with_feedback")
        packed: PackedTensor = encode(weight, format, hessian, self.damp, curvature)
        return packed


@dataclass(frozen=True)
class Yaqa(Qronos):
    """The same, with errors weighed by the curvature of the model's loss, and fed back along the outputs too."""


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
    lr: float = 0.0  # 0: codes that a rounder chose stay, and others get a rate that suits their format
    scale_lr: float = 1.5e-3

    def __post_init__(self) -> None:
        _require("finetune", "steps", self.steps, self.steps >= 1, "1 or more")
        _require("finetune", "lr", self.lr, 0 <= self.lr < math.inf, "0 or a number above it")
        _require("finetune", "scale_lr", self.scale_lr, 0 <= self.scale_lr < math.inf, "0 or a number above it")

    def serves(self, format: Format) -> bool:
        return Gptq().serves(format)


def _require(method: str, option: str, value: object, holds: bool, expected: str) -> None:
    if not holds:
        raise QbenchError(f"{method}: {option} is {value}. Give {expected}.")


NEAREST = "rtn"
_BUILT_IN = (Imatrix, Gptq, Qronos, Yaqa, Awq, SmoothQuant, Hadamard, Finetune)
_ELSEWHERE = {
    "rotate": "qbench_quantizers.planning.rotations:Rotate",
    "spinquant": "qbench_quantizers.planning.rotations:SpinQuant",
    "omniquant": "qbench_quantizers.planning.omniquant:OmniQuant",
}
METHODS = Registry[Any]("method", {NEAREST: None} | {one.__name__.lower(): one for one in _BUILT_IN} | _ELSEWHERE)

# In the order in which they act.
_KINDS = {
    "basis": Basis,
    "scaler": Scaler,
    "rotation": Hadamard,
    "clipper": Clipper,
    "rounder": Rounder,
    "finetune": Finetune,
    "imatrix": Imatrix,
}
_PLUS = re.compile(r"\+(?![0-9])")  # not the one in 1e+2


@dataclass(frozen=True)
class Steps:
    """The steps of a scheme's method. With none, weights are rounded to nearest."""

    name: str | None = None
    basis: Basis | None = None
    scaler: Scaler | None = None
    rotation: Hadamard | None = None
    clipper: Clipper | None = None
    rounder: Rounder | None = None
    finetune: Finetune | None = None
    imatrix: Imatrix | None = None

    @property
    def rounds_with_data(self) -> bool:
        return self.rounder is not None and bool(getattr(self.rounder, "needs_data", True))

    @property
    def works_by_layer(self) -> bool:
        return self.scaler is not None or self.clipper is not None or self.rounds_with_data


@functools.cache
def steps_of(method: str | None) -> Steps:
    parts = [_parse_step(part) for part in _PLUS.split(method.lower())] if method is not None else []
    order, found, names = list(_KINDS), dict[str, Any](), dict[str, str]()
    for name, step in parts:
        if step is None:
            continue
        kind = next(kind for kind, protocol in _KINDS.items() if isinstance(step, protocol))
        if kind == "imatrix" and sum(not isinstance(other, Basis) for _, other in parts) > 1:
            raise QbenchError('"imatrix" goes with no other method. Name it alone, or after "rotate" or "spinquant".')
        if kind in found:
            raise QbenchError(f'"{names[kind]}" and "{name}" do the same job. Keep one.')
        if later := next((other for other in found if order.index(other) > order.index(kind)), None):
            raise QbenchError(f'"{name}" acts before "{names[later]}". Write "{name}+{names[later]}".')
        found[kind], names[kind] = step, name
    if "rounder" in found and any(step is None for _, step in parts):
        raise QbenchError(f'"{NEAREST}" and "{names["rounder"]}" do the same job. Keep one.')
    if "clipper" in found and isinstance(found.get("rounder"), Qronos):
        raise QbenchError(f'"{names["clipper"]}" and "{names["rounder"]}" both choose each group\'s range. Keep one.')
    return Steps("+".join(names.values()) or None, **found)


def _parse_step(text: str) -> tuple[str, Any]:
    """The canonical name and the method, which is None for rounding to nearest."""
    family, (name, step) = family_of(text), METHODS.parse(text)
    if family not in METHODS.built_in and isinstance(step, Scaler) == isinstance(step, Rounder):
        raise METHODS.broken(family, "must have either `scales` or `encode`")
    require_choice(family, "fold", getattr(step, "fold", FOLDS[0]), FOLDS)
    return name, step


def parse_method(value: object) -> str | None:
    """The canonical spelling, which this reads back. None is rounding to nearest."""
    parts = value if isinstance(value, list | tuple) and value else [value]
    if not all(isinstance(part, str) for part in parts):
        raise QbenchError(f'expected a name such as "gptq" or "smoothquant+gptq", not {described(value)}.')
    return steps_of("+".join(map(str, parts))).name


def needs_data(method: str | None) -> bool:
    steps = steps_of(method)
    learns = steps.finetune is not None or (steps.basis is not None and steps.basis.needs_data)
    return steps.works_by_layer or steps.imatrix is not None or learns


def gives_importance(method: str | None) -> bool:
    return steps_of(method).imatrix is not None


def _weighs(steps: Steps, format: Format) -> bool:
    """Whether the rounder gives the format its importance, which is the diagonal of the Hessian."""
    return steps.rounds_with_data and _serves(steps.rounder, format)


def check_formats(named: Mapping[str, str], method: str | None, mix: str | None, effort: str | None) -> None:
    """Refuses a method that suits none of a scheme's formats. `named` holds those formats, by key."""
    formats = {key: get_format(with_effort(name, effort)) for key, name in named.items()}
    listed = " and ".join(sorted(set(named.values())))
    if gives_importance(method):
        if not mix and not any(format.uses_importance for format in formats.values()):
            raise QbenchError(
                f'method: "{method}" has nothing to steer, as {listed or "a float weight"} takes no importance. '
                'Remove method, or use a format that does, such as "q4_k".'
            )
        return
    remedy = f'needs an importance matrix. Write the scheme as a table, with method = "{IMATRIX}".'
    steps = steps_of(method)
    if mix and MIXES[mix].needs_importance and not _weighs(steps, get_format(MIXES[mix].base)):
        raise QbenchError(f'the mix "{mix}" {remedy}')
    for key, format in formats.items():
        if needs_importance(format) and not _weighs(steps, format):
            raise QbenchError(f'{key}: the format "{named[key]}" {remedy}')
    if method is None:
        return
    offered = [*formats.values(), *([get_format(MIXES[mix].base)] if mix else [])]
    if not offered:
        raise QbenchError(f'method: "{method}" acts on packed weights, and the scheme has none. Set weights.')
    _check_served(method, offered)


def is_lookup(entry: PlanEntry) -> bool:
    """Whether it is a table that is only looked up."""
    return entry.role in _LOOKUP_ROLES


def transforms(entry: PlanEntry) -> bool:
    """Whether scaling and rotation act on this entry. A head is left in its own space, as its input is often read."""
    return entry.format is not None and entry.role not in (*_LOOKUP_ROLES, Role.HEAD)


def clips(entry: PlanEntry, method: str | None) -> bool:
    clipper = steps_of(method).clipper
    return clipper is not None and transforms(entry) and _serves(clipper, get_format(str(entry.format)))


def rounds(entry: PlanEntry, method: str | None) -> bool:
    """Whether the method's rounder chooses this entry's codes."""
    steps = steps_of(method)
    needs_inputs = steps.rounds_with_data and not isinstance(steps.rounder, Qronos)
    if steps.rounder is None or entry.format is None or (needs_inputs and is_lookup(entry)):
        return False
    return _serves(steps.rounder, get_format(entry.format))


def takes_importance(entry: PlanEntry, method: str | None, mix: str | None) -> bool:
    """Whether the method's importance matrix steers this entry."""
    if not gives_importance(method) or entry.format is None:
        return False
    format = get_format(entry.format)
    # llama-imatrix leaves the head out, and a mix has the bytes that llama.cpp's tools would give it.
    wanted = entry.role != Role.HEAD or not mix or needs_importance(format)
    return format.uses_importance and entry.role not in _LOOKUP_ROLES and wanted


def method_applies(entry: PlanEntry, method: str | None, mix: str | None) -> bool:
    """Whether the scheme's method has a say in this entry's codes."""
    steps = steps_of(method)
    if steps.name is None or entry.format is None:
        return False
    moved = steps.basis is not None or ((steps.scaler is not None or steps.rotation is not None) and transforms(entry))
    learned = steps.finetune is not None and _serves(steps.finetune, get_format(entry.format))
    return moved or learned or clips(entry, method) or rounds(entry, method) or takes_importance(entry, method, mix)


def check_plan(entries: Sequence[PlanEntry], method: str | None, mix: str | None) -> None:
    for entry in entries:
        is_weighed = takes_importance(entry, method, mix) or rounds(entry, method)
        if entry.format and needs_importance(get_format(entry.format)) and not is_weighed:
            raise QbenchError(
                f'{entry.name}: "{entry.format}" needs an importance, and a table that is only looked up has none. '
                'Give it another format, as with head = "q4_k".'
            )
    if method is None:
        return
    formats = sorted({entry.format for entry in entries if entry.format})
    if not any(method_applies(entry, method, mix) for entry in entries):
        lack = "takes an importance" if gives_importance(method) else "is one that it acts on"
        raise QbenchError(
            f'method: "{method}" has nothing to steer: this model is packed as {" and ".join(formats)}, '
            f"and no matmul weight {lack}. Remove method."
        )
    _check_served(method, [get_format(name) for name in formats])


def unserved_notices(entries: Sequence[PlanEntry], method: str | None) -> list[str]:
    rounder = steps_of(method).rounder
    left = [one for one in entries if one.format and not _serves(rounder, get_format(one.format))]
    if not left:
        return []
    formats = " or ".join(sorted({str(entry.format) for entry in left}))
    return [
        f'"{method}" cannot choose codes for {formats}, so {len(left)} weights, such as {left[0].name}, '
        "are rounded to nearest"
    ]


def _check_served(method: str, formats: Sequence[Format]) -> None:
    steps = steps_of(method)
    for step in (steps.clipper, steps.rounder, steps.finetune):
        if step is not None and not any(_serves(step, format) for format in formats):
            listed = " or ".join(sorted({format.name for format in formats}))
            other = f'use "{IMATRIX}"' if any(format.uses_importance for format in formats) else "remove method"
            raise QbenchError(f'method: "{method}" cannot choose codes for {listed}. Change the format, or {other}.')


def _serves(step: object, format: Format) -> bool:
    serves = getattr(step, "serves", None)
    return serves is None or bool(serves(format))

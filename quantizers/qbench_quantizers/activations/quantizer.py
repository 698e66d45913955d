"""The module that rounds one stream of activations, and strict mode, in which it lets no floats through."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from qbench_kernels import w8a8
from qbench_quantizers.activations import rounding
from qbench_quantizers.activations.formats import UPSTREAM, ActivationFormat, activation_format
from qbench_quantizers.activations.rounding import Scales
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.compat.torch_private import has_forward_hooks, write_count
from qbench_quantizers.packed import PackedTensor, linear

_MARK = "_qbench_rounded"

_is_strict: ContextVar[bool] = ContextVar("strict", default=True)
ATTRIBUTE = "_qbench_quantizers"  # on a module: its quantizers, by kind
ENDS = ("low", "high")
NO_RANGE = "its static quantizer is not calibrated", "Run the model on some inputs under qbench.estimate_ranges(model)"


class strict:
    """Switches strict mode for this thread: for good as a call, and until the block ends as a context manager.

    In strict mode, the default, a static quantizer with no range raises, and so does a layer that expects quantized
    input and gets floats. Outside it they warn, and let the floats through.
    """

    def __init__(self, enabled: bool = True) -> None:
        if not isinstance(enabled, bool):
            raise QbenchError(f"strict: expected True or False, not a {type(enabled).__name__}.")
        self._enabled, self._before = enabled, _is_strict.get()
        _is_strict.set(enabled)

    def __enter__(self) -> None:
        _is_strict.set(self._enabled)

    def __exit__(self, *exception: object) -> None:
        _is_strict.set(self._before)


def complain(place: str, cause: str, remedy: str, *, lenient: bool) -> None:
    if not lenient and _is_strict.get():
        raise QbenchError(f"{place}: {cause}. {remedy}, or allow floats with qbench.strict(False).")
    warnings.warn(f"{place}: {cause}, so it runs in floats", stacklevel=2)


def mark_rounded(x: Tensor) -> Tensor:
    """The mark is on the memory, so that views of x have it too."""
    if not is_dynamo_compiling():
        with suppress(RuntimeError):  # Under vmap a tensor has no memory of its own.
            setattr(x.untyped_storage(), _MARK, write_count(x))
    return x


def is_rounded(x: Tensor) -> bool:
    """Whether x is a quantizer's result, and was not written to since. A compiled graph cannot tell."""
    if is_dynamo_compiling():
        return True
    try:
        return getattr(x.untyped_storage(), _MARK, None) == write_count(x)
    except RuntimeError:
        return True


class Observer(Protocol):
    def see(self, quantizer: "Quantizer", x: Tensor) -> None: ...


class BaseQuantizer(nn.Module):
    """The base class of every module that qbench adds to a model for its activations."""

    def __init__(self, format: ActivationFormat | str, place: str, *, lenient: bool = False) -> None:
        """`place` names it in errors. A `lenient` one is never in strict mode."""
        super().__init__()
        # None: the input must arrive quantized.
        self.format = None if format == UPSTREAM else activation_format(format) if isinstance(format, str) else format
        self.place, self.lenient = place, lenient
        self.enabled = True
        self.observer: Observer | None = None  # while it is set, a static quantizer shows it floats, and rounds none

    @property
    def format_name(self) -> str:
        return self.format.name if self.format else UPSTREAM

    @property
    def static(self) -> bool:
        return self.format is not None and self.format.static

    @property
    def calibrated(self) -> bool:
        """Whether it has its static ranges, or needs none."""
        parts = self.parts().values()
        return not self.static or (bool(parts) and all(part.calibrated for part in parts))

    def parts(self) -> "dict[str, Quantizer]":
        """The quantizers that hold its ranges."""
        return {name: child for name, child in self._modules.items() if isinstance(child, Quantizer)}

    def extra_repr(self) -> str:
        notes = ", uncalibrated" * (not self.calibrated) + ", off" * (not self.enabled)
        return f"{str(self.format)[:-1]}{notes}]" if self.format else UPSTREAM

    def __repr__(self) -> str:
        return self.extra_repr()

    def __getstate__(self) -> dict[str, Any]:
        """Resets what context managers have set, since they would never restore a copy."""
        return {**super().__getstate__(), "observer": None, "enabled": True}  # type: ignore[no-untyped-call]


class Quantizer(BaseQuantizer):
    """Fake-quantizes activations [..., channels]: it returns the values that their codes stand for."""

    # A static range, [groups]. Empty until it is calibrated.
    low: Tensor
    high: Tensor

    def __init__(
        self, format: ActivationFormat | str, place: str = "quantizer", *, lenient: bool = False, token_axis: int = 1
    ) -> None:
        """`token_axis` is where an input of four axes is likelier to have its tokens: 2 after the heads are split."""
        super().__init__(format, place, lenient=lenient)
        self.token_axis = token_axis
        self.log_gain: nn.Parameter | None
        self.register_parameter("log_gain", None)
        for end in ENDS if self.static else ():
            self.register_buffer(end, torch.empty(0, dtype=torch.float32, device="cpu"))
        # The kernel for both operands in eight bits, if the weight has this name too.
        kind = self.format_name.removesuffix(":static=true")
        self._kernel = kind if kind in w8a8.KINDS else None

    @property
    def calibrated(self) -> bool:
        return not self.static or self.low.numel() > 0

    def parts(self) -> "dict[str, Quantizer]":
        return {"": self}

    def set_range(self, low: Tensor, high: Tensor) -> None:
        with torch.inference_mode(False):
            self.low, self.high = (end.detach().to(torch.float32, copy=True).flatten() for end in (low, high))
            if self.log_gain is not None:
                self.log_gain.data.zero_()

    def range(self) -> tuple[Tensor, Tensor]:
        if not (self.static and self.calibrated):
            raise QbenchError(f"{self.place}: only a static quantizer that has been calibrated has a range.")
        if self.log_gain is None:
            return self.low, self.high
        gain = self.log_gain.exp().to(self.low.device)
        return self.low * gain, self.high * gain

    def scales(self) -> Scales:
        """A static quantizer's scale and zero point, [groups]."""
        low, high = self.range()
        assert self.format is not None
        return rounding.range_scales(low, high, self.format)

    def learn(self) -> None:
        """Gives a static range a trainable factor, until `settle`."""
        if self.static and self.log_gain is None:
            self.log_gain = nn.Parameter(torch.zeros((), dtype=torch.float32, device=self.low.device))

    def settle(self) -> None:
        if self.log_gain is not None and self.calibrated:
            low, high = self.range()
            self.log_gain = None
            self.set_range(low, high)
        self.log_gain = None

    def admits(self, x: Tensor) -> bool:
        """Whether x is to be rounded. If it is to be observed or checked instead, that is done here."""
        if not self.enabled or not x.numel():
            return False
        if self.format is None:
            if not is_rounded(x):
                cause = "it expects quantized input, and got floats"
                remedy = "Attach a quantizer to the output that feeds it, or give it a format of its own"
                complain(self.place, cause, remedy, lenient=self.lenient)
            return False
        if not self.format.static:
            return True
        if self.observer is not None:
            self.observer.see(self, x)
            return False
        if not self.calibrated:
            complain(self.place, *NO_RANGE, lenient=self.lenient)
            return False
        if (groups := rounding.group_count(x.shape[-1], self.format)) != len(self.low):
            raise QbenchError(
                f"{self.place}: its range has {len(self.low)} groups of channels, and this input has {groups}. "
                "Where the width varies, use one scale for the tensor."
            )
        return True

    def static_scales(self, x: Tensor) -> Scales | None:
        if not self.static:
            return None
        if self.low.device != x.device and not x.is_meta:
            with torch.inference_mode(False):
                self.low, self.high = self.low.to(x.device), self.high.to(x.device)
        return self.scales()

    def forward(self, x: Tensor, matrix: int | None = None) -> Tensor:
        """Rounds x. One range serves every `matrix` of a stack."""
        if not self.admits(x):
            return x
        assert self.format is not None
        return rounding.rounded(x, self.format, self.static_scales(x))

    def multiply(self, x: Tensor, packed: PackedTensor, bias: Tensor | None, matrix: int | None = None) -> Tensor:
        if not self._is_fused(packed):
            return linear(self(x), packed, bias)
        if not self.admits(x):
            return linear(x, packed, bias)
        scales = self.static_scales(x)
        return linear(x, packed, bias, activations=self._kernel, scale=None if scales is None else scales.scale)

    def kernel_path(self, packed: PackedTensor) -> str:
        """The code that `multiply` runs."""
        if not self.enabled or self.format is None or not self.calibrated:
            return packed.kernel_path()
        if self._is_fused(packed):
            return packed.kernel_path(activations=self._kernel, static=self.static)
        return f"{self.format.family} rounding in torch + {packed.kernel_path()}"

    def _is_fused(self, packed: PackedTensor) -> bool:
        # A hook on this module wants to see the rounded input, which the kernel never makes.
        return packed.format.name == self._kernel and self.log_gain is None and not has_forward_hooks(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves a range with the model, but keeps it float32."""
        super()._apply(lambda tensor: tensor.to(fn(tensor).device), recurse)  # type: ignore[no-untyped-call]
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if self.static and all(prefix + end in state_dict for end in ENDS):
            self.set_range(*(state_dict[prefix + end] for end in ENDS))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

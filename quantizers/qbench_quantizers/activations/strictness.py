"""Strict mode: a model raises where it would otherwise run floats in a quantizer's place."""

import warnings
from contextlib import suppress
from contextvars import ContextVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.compat.torch_private import write_count

_MARK = "_qbench_rounded"

_is_strict: ContextVar[bool] = ContextVar("strict", default=True)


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

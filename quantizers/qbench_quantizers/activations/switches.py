"""`qbench.disable_quantization`, for debugging a quantized model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from qbench_quantizers.activations.places import placed
from qbench_quantizers.activations.selection import Selection, Target, select
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.layers.parameters import check_model


@contextmanager
def disable_quantization(model: nn.Module, layers: Target | None = None, *, weights: bool = True) -> Iterator[None]:
    """Inside the block the model, or some of its `layers`, runs in floats: weights, activations and the KV cache.

    `layers` is a pattern, a list of patterns that must all hold, a module, or what `qbench.find` returned.
    Packed weights need `quantize(..., keep_float=True)`. With weights=False they stay packed, and need no floats.
    """
    check_model(model, "Pass the model first.")
    selection = Selection(model, [""]) if layers is None else select(model, layers)
    packed = selection.packed_weights
    switched: list[Any] = [one for _, one in placed(model, selection.covers)]
    if weights:
        if name := next((name for name, weight in packed.items() if weight.floats is None), None):
            raise QbenchError(
                f"{name}: its float weight was not kept, so it cannot be switched off. Quantize with keep_float=True, "
                "or pass weights=False to switch off only the activations' quantizers."
            )
        switched += packed.values()
    if not switched:
        where = "the model" if layers is None else "these layers"
        what = "nothing is quantized" if weights else "no activation is quantized"
        raise QbenchError(f"disable_quantization: {what} in {where}. print(model) shows what is.")
    with ExitStack() as stack:
        for one in dict.fromkeys(switched):
            stack.callback(setattr, one, "enabled", one.enabled)
            one.enabled = False
        yield

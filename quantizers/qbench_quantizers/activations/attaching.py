"""`qbench.attach` and `qbench.disable_quantization`: add quantizers to some modules, or switch theirs off."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from qbench_quantizers.activations.formats import UPSTREAM, activation_format
from qbench_quantizers.activations.places import INPUT, OUTPUT, QuantizerLocation, existing, is_called, placed, put
from qbench_quantizers.activations.quantizer import Quantizer
from qbench_quantizers.activations.selection import Selection, Target, select
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.layers.discovery import is_bypassed
from qbench_quantizers.layers.parameters import check_model
from qbench_quantizers.methods.distilling.vectors import unlearned


def attach(
    model: nn.Module, layers: Target | None = None, *, input: str | None = None, output: str | None = None
) -> dict[str, Quantizer]:
    """Puts a quantizer on the input or the output of some modules, or of `model` itself if `layers` is left out.

    `layers` is a pattern, a list of patterns that must all hold, a module, or what `qbench.find` returned.
    `input` and `output` are activation formats, such as "int8" or "fp8:static". With input="upstream" nothing is
    rounded, and strict mode checks that the input is already quantized.
    Returns the new quantizers, under names such as "mlp.output".
    """
    check_model(model, "Pass the model first.")
    formats = {kind: _parsed(kind, text) for kind, text in ((INPUT, input), (OUTPUT, output)) if text is not None}
    if not formats:
        raise QbenchError('attach: no format is given. Pass input="int8", output="int8" or both.')
    names = [""] if layers is None else module_names(model, select(model, layers), "layers")
    places = [QuantizerLocation(name, kind, format) for name in names for kind, format in formats.items()]
    for place in places:
        if (there := existing(model, place)) is not None:
            raise QbenchError(f"{place}: it already has the quantizer {there!r}. Leave this module out.")
    return {f"{place.name}.{place.kind}".removeprefix("."): put(model, place) for place in places}


def module_names(model: nn.Module, selection: Selection, place: str) -> list[str]:
    """One name for each module that was found and has a forward."""
    names: dict[nn.Module, str] = {}
    for name, value in selection:
        if isinstance(value, nn.Module) and is_called(value):
            names.setdefault(value, name)
    if not names:
        raise QbenchError(
            f'{place}: it finds no module with a forward, only the likes of "{selection.names[0]}". '
            "Name a module, and not a parameter or a list of modules."
        )
    if bypassed := next((name for name in names.values() if is_bypassed(model, name)), None):
        raise QbenchError(
            f'{place}: "{bypassed}" is never called, as its parent multiplies by its weight. Leave it out, or pack it '
            "and give it activations."
        )
    return list(names.values())


def _parsed(kind: str, text: object) -> str:
    if kind == INPUT and isinstance(text, str) and text.strip().lower() == UPSTREAM:
        return UPSTREAM
    with at(kind):
        return activation_format(text).name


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
        if weights:
            stack.enter_context(unlearned(model, selection.covers))
        yield

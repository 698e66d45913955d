"""What there is to export: an outline, which a plan gives before any work, and a quantized model's contents."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.activations.formats import activation_format
from qbench_quantizers.activations.places import ACTIVATIONS, INPUT, KV_CACHE, placed
from qbench_quantizers.activations.quantizer import BaseQuantizer
from qbench_quantizers.activations.rounding import Scales
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.compat.model_building import is_transformers
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.export.bits import narrowest
from qbench_quantizers.layers.parameters import packed_names
from qbench_quantizers.layers.stored_dtypes import usual_dtype
from qbench_quantizers.layers.tying import untying
from qbench_quantizers.modules import float_class
from qbench_quantizers.packed_weight import PackedWeight
from qbench_quantizers.plan import PlanEntry, PlannedQuantizer
from qbench_quantizers.planning.methods import steps_of
from qbench_quantizers.planning.roles import Role
from qbench_quantizers.planning.rotations import unties
from qbench_quantizers.planning.scheme import Scheme
from qbench_quantizers.saving.architecture import edited_settings, edited_table, rebuilt
from qbench_quantizers.saving.contents import check_at_rest
from qbench_quantizers.saving.origin import origin_of
from qbench_quantizers.saving.rest import Rest

# What a forward pass, a new pad token or a resized vocabulary leaves out of step with the config.
_HARMLESS = ("max_seq_len_cached", "padding_idx", "vocab_size")
_ROTATES = (
    "hadamard rotates each layer's input as the model runs, which an export cannot ask of a loader. "
    'Use "spinquant" or "rotate", which fold into the weights.'
)
_SCALES = (
    "scales that are not folded into the layer before act as the model runs, which an export cannot ask of a loader. "
    'Give the method the option fold=only, as in "awq:fold=only".'
)

# By the module, and then "input", "k" or "v".
Ranges = dict[tuple[str, str], Scales]

_SIDES = {"": "input", "keys": "k", "values": "v"}


@dataclass(frozen=True)
class Outline:
    """What an export would hold, without any values."""

    skeleton: Any  # the float model, on the meta device
    name: str
    dtype: torch.dtype  # of what stays float
    entries: tuple[PlanEntry, ...]  # one for each name of each parameter
    caches: Mapping[str, str]  # by attention module, the format of its KV cache
    mix: str | None
    rest: Rest | None = field(default=None, kw_only=True)  # the checkpoint's tensors that the model does not hold


@dataclass(frozen=True)
class Contents(Outline):
    """An outline with values. Each tensor is in `packed` or `floats` under all of its names, or else in `rest`."""

    packed: Mapping[str, PackedWeight]
    floats: Mapping[str, Tensor]
    ranges: Ranges
    generation_config: Any
    notices: tuple[str, ...]
    source: Path | None = None  # the checkpoint that the model was loaded from

    def shared(self, first: str, second: str) -> bool:
        if first in self.floats and second in self.floats:
            return self.floats[first].is_set_to(self.floats[second])
        return self.packed.get(first) is self.packed.get(second)


def refusal(entry: PlanEntry, target: str, cause: str) -> QbenchError:
    what = " with ".join(filter(None, [entry.format, entry.activations and f"{entry.activations} activations"]))
    fallback = f" (the fallback from {entry.requested} at this width)" if entry.fell_back else ""
    return QbenchError(f"{entry.name}: {target} cannot express {what}{fallback}: {cause}")


def outline_of(skeleton: Any, scheme: Scheme) -> Outline:
    if scheme.outside:
        raise QbenchError("the scheme is another library's, and so are its tensors. Export one of qbench's schemes.")
    plan, steps = plan_model(skeleton, scheme), steps_of(scheme.method)
    entries, caches = _sort_quantizers(skeleton, plan.entries, plan.quantizers)
    if steps.rotation:
        raise QbenchError(f"method: {_ROTATES}")
    fold = getattr(steps.scaler, "fold", "auto") if steps.scaler else "only"
    if fold == "never" or (fold == "auto" and any(one.format and one.role == Role.EXPERTS for one in entries)):
        raise QbenchError(f"method: {_SCALES}")
    dtype = usual_dtype(skeleton) or skeleton.dtype
    if unties(steps.basis):
        with untying(skeleton := copy.deepcopy(skeleton)):
            pass
    return Outline(skeleton, _name_of(skeleton.config), dtype, entries, caches, scheme.mix)


def _name_of(config: Any) -> str:
    """The last part of the model's path or hub id. A snapshot's own name is a commit's."""
    path = Path(config.name_or_path or config.model_type)
    return path.parents[1].name.rpartition("--")[2] if path.parent.name == "snapshots" else path.name


def check_transform(name: str, weight: PackedWeight) -> None:
    if weight.transform is not None:
        raise QbenchError(f"{name}: {_ROTATES if weight.transform.block else _SCALES}")


def read_contents(model: Any) -> Contents:
    """Collect a model's tensors. Refuse any that a loader, which builds the model from its config, would lose."""
    if not is_transformers(model):
        raise QbenchError(
            f"model: an export is of a transformers model, and this is a {type(model).__name__}. "
            "Leave `to` out to save any module."
        )
    if getattr(model.config, "quantization_config", None):
        raise QbenchError("model: another library quantized it. Quantize the float original with qbench.")
    skeleton = rebuilt(model)
    check_at_rest(model)
    packed = {name: weight for weight, names in packed_names(model).items() for name in names}
    for name, weight in packed.items():
        check_transform(name, weight)
        if type(weight) is not PackedWeight:
            raise QbenchError(f"{name}: it is simulated, and has no fixed codes yet. Call qbench.freeze first.")
    quantizers, ranges = _quantizers(model)
    if not (packed or quantizers):
        raise QbenchError("model: nothing in it is quantized. Call qbench.quantize first.")
    floats = _float_tensors(model, skeleton, packed)

    origin = origin_of(model)
    planned = {name: one for one in (origin.plan.entries if origin else ()) for name in (one.name, *one.aliases)}
    for name in (name for name, values in floats.items() if values.ndim == 1 and name in planned):
        floats[name] = narrowest(floats[name], (getattr(torch, planned[name].dtype),))  # as the plan counts it
    entries = []
    for entry in _sort_quantizers(skeleton, plan_model(skeleton, None).entries, ())[0]:
        if (held := packed.get(entry.name)) is not None:
            format, earlier, inputs = held.format.name, planned.get(entry.name), held.activations
            requested = earlier.requested if earlier and earlier.format == format else format
            entry = replace(entry, format=format, requested=requested, activations=inputs and inputs.format_name)
            if inputs is not None and inputs.static:
                ranges[entry.name.rpartition(".")[0], "input"] = inputs.scales()
        entries.append(entry)
    sorted_entries, caches = _sort_quantizers(skeleton, entries, quantizers)
    return Contents(
        skeleton=skeleton,
        name=_name_of(model.config),
        dtype=usual_dtype(model) or model.dtype,
        entries=sorted_entries,
        caches=caches,
        mix=(origin.scheme or {}).get("mix") if origin else None,
        packed=packed,
        floats=floats,
        ranges=ranges,
        generation_config=getattr(model, "generation_config", None),
        notices=_edit_notices(model, skeleton),
    )


def _edit_notices(model: nn.Module, skeleton: nn.Module) -> tuple[str, ...]:
    edits = edited_settings(model, skeleton)
    if name := next((name for name in edits if not name.endswith(_HARMLESS)), None):
        ours, theirs = edits[name]
        return (f"{name} is {ours!r} in the model, and a loader will take {theirs!r} from the config",)
    if name := edited_table(model):
        return (f"{name} has other values in the model than a loader will compute from the config",)
    return ()


def _is_kind_of(module: nn.Module, other: nn.Module) -> bool:
    """Whether `module` is an instance of `other`'s class. It compares names, as parametrizing makes new classes."""
    return any(base.__name__ == type(other).__name__ for base in float_class(module).__mro__)


def _float_tensors(model: nn.Module, skeleton: nn.Module, packed: Mapping[str, PackedWeight]) -> dict[str, Tensor]:
    remedy = "Export the model as transformers builds it, or leave `to` out."
    expected, modules = skeleton.state_dict(), dict(skeleton.named_modules(remove_duplicate=False))
    parameters = dict(skeleton.named_parameters(remove_duplicate=False))
    ours: list[str] = []
    for path, module in model.named_modules(remove_duplicate=False):
        if ours and path.startswith(ours[-1]):
            continue
        if isinstance(module, PackedWeight | BaseQuantizer):
            ours.append(f"{path}.")
        elif path not in modules or not _is_kind_of(module, modules[path]):
            raise QbenchError(f"{path}: the architecture has no {type(module).__name__} here. {remedy}")
    floats = {name: one for name, one in model.state_dict().items() if not name.startswith(tuple(ours))}
    for name in sorted(floats.keys() | packed.keys() | expected.keys()):
        if name not in expected or not (name in floats or name in packed):
            cause = "the model lacks it" if name in expected else "the architecture has no such tensor"
            raise QbenchError(f"{name}: {cause}. {remedy}")
        held = floats[name] if name in floats else packed[name]
        if held.shape != expected[name].shape and (name in floats or held.shape.numel() != expected[name].numel()):
            wanted = list(expected[name].shape)
            raise QbenchError(f"{name}: its shape is {list(held.shape)}, and the config calls for {wanted}. {remedy}")
        if any(one.is_meta for one in ([held] if isinstance(held, Tensor) else held.buffers())):
            raise QbenchError(f"{name}: it is offloaded or on the meta device. Load the whole model into memory.")
        # A buffer may be a mask of infinities.
        if isinstance(held, Tensor) and name in parameters and not held.isfinite().all():
            raise QbenchError(f"{name} holds NaN or Inf. Repair the weights.")
    return floats


def _sort_quantizers(
    skeleton: nn.Module, entries: Iterable[PlanEntry], quantizers: Iterable[PlannedQuantizer]
) -> tuple[tuple[PlanEntry, ...], dict[str, str]]:
    """Return an entry for each name of each parameter, with its input's format; and each KV cache's format."""
    by_name = {name: replace(one, name=name, aliases=()) for one in entries for name in (one.name, *one.aliases)}
    modules, caches = dict(skeleton.named_modules()), {}
    for module, kind, format in quantizers:
        weight = by_name.get(f"{module}.weight") if isinstance(modules.get(module), nn.Linear) else None
        if kind == KV_CACHE:
            caches[module] = format
        elif kind == INPUT and weight and not weight.activations and not _has_own_axis(format):
            by_name[weight.name] = replace(weight, activations=format)
        else:
            raise QbenchError(
                f"{module or 'the model'} ({kind}): an export quantizes only the inputs of Linear layers, once each, "
                "and the KV cache. Export without this quantizer."
            )
    return tuple(by_name.values()), caches


def _has_own_axis(format: str) -> bool:
    return "axis=" in format and activation_format(format).axis != -1


def _quantizers(model: nn.Module) -> tuple[list[PlannedQuantizer], Ranges]:
    """Return the model's activation quantizers, except those that packed weights hold, and their static ranges."""
    quantizers, ranges = [], Ranges()
    for place, quantizing in placed(model):
        if not quantizing.calibrated:
            raise QbenchError(f"{place}: its static quantizer has no range. Run the model under estimate_ranges first.")
        if place.kind != ACTIVATIONS:
            quantizers.append(PlannedQuantizer(place.name, place.kind, place.format))
        if place.kind in (INPUT, KV_CACHE):
            ranges |= {(place.name, _SIDES[key]): one.scales() for key, one in quantizing.parts().items() if one.static}
    return quantizers, ranges

"""What there is to export: an outline, which a plan can give before any work, and a quantized model's contents."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.errors import QbenchError
from qbench_quantizers.export.flows import NO_PLACE, Range, read_flows
from qbench_quantizers.export.sources import source_folder
from qbench_quantizers.methods.registry import steps_of
from qbench_quantizers.model import plan_model
from qbench_quantizers.modules import float_class, packed_weights
from qbench_quantizers.packed_weight import PackedWeight
from qbench_quantizers.plan import PlanEntry
from qbench_quantizers.roles import Role
from qbench_quantizers.saving.architecture import meta_model
from qbench_quantizers.saving.origin import origin_of
from qbench_quantizers.scheme import Scheme

_ROTATES = "hadamard rotates each layer's input as the model runs, which an export cannot ask of a loader. Remove it."
_SCALES = (
    "scales that are not folded into the layer before act as the model runs, which an export cannot ask of a loader. "
    'Give the method the option fold=only, as in "awq:fold=only".'
)


@dataclass(frozen=True)
class Outline:
    skeleton: Any  # the float model, on the meta device
    name: str
    dtype: torch.dtype
    entries: tuple[PlanEntry, ...]
    mix: str | None
    kv_cache: str | None  # its format
    cached: frozenset[str] | None  # the attention modules that quantize theirs. None: all


@dataclass(frozen=True)
class Contents(Outline):
    """Each of the skeleton's tensors is in `packed` or in `floats`, under every name that it has."""

    packed: Mapping[str, PackedWeight]
    floats: Mapping[str, Tensor]
    input_ranges: Mapping[str, Range]  # by the weight that the input is multiplied by
    cache_ranges: Mapping[tuple[str, str], Range]  # by the attention module, and "k" or "v"
    generation_config: Any
    source: Path | None  # the checkpoint that the model was loaded from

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
    for key in scheme.activation_formats:
        if key.endswith(("matmuls", "input", "output")):
            raise QbenchError(f"{key}: {NO_PLACE}. Export a scheme without it.")
    if any(rule.kv_cache for rule in scheme.rules):
        raise QbenchError("rules: an export has one format for the cache of every layer. Set kv_cache without rules.")
    entries, steps = plan_model(skeleton, scheme).entries, steps_of(scheme.method)
    if steps.rotation:
        raise QbenchError(f"method: {_ROTATES}")
    fold = getattr(steps.scaler, "fold", "auto") if steps.scaler else "only"
    if fold == "never" or (fold == "auto" and any(one.format and one.role == Role.EXPERTS for one in entries)):
        raise QbenchError(f"method: {_SCALES}")
    name = Path(skeleton.config.name_or_path).name
    return Outline(skeleton, name, skeleton.dtype, entries, scheme.mix, scheme.kv_cache, None)


def check_weight(name: str, weight: PackedWeight) -> None:
    if weight.transform is not None:
        raise QbenchError(f"{name}: {_ROTATES if weight.transform.block else _SCALES}")
    if not weight.enabled:
        raise QbenchError(f"{name}: its quantization is switched off. Export outside disable_quantization.")


def read_contents(model: Any) -> Contents:
    """Everything that the model holds is accounted for, since a loader builds the architecture from the config."""
    skeleton = _skeleton_of(model)
    packed: dict[str, PackedWeight] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        packed |= {f"{path}.{name}".lstrip("."): weight for name, weight in packed_weights(module).items()}
    for name, weight in packed.items():
        check_weight(name, weight)
    flows = read_flows(model, packed)
    if not (packed or flows.inputs or flows.cached):
        raise QbenchError("model: nothing in it is quantized. Call qbench.quantize first, or freeze after simulate.")
    floats = _float_tensors(model, skeleton, packed, flows.modules)

    origin = origin_of(model)
    requested = {entry.name: entry for entry in origin.plan.entries} if origin else {}
    entries = []
    for entry in plan_model(skeleton, None).entries:
        for name in (entry.name, *entry.aliases):
            format = packed[name].format.name if name in packed else None
            planned = requested.get(name)
            wanted = planned.requested if planned and planned.format == format else format
            inputs = flows.inputs.get(name)
            entries.append(replace(entry, name=name, aliases=(), format=format, requested=wanted, activations=inputs))
    return Contents(
        skeleton=skeleton,
        name=Path(model.config.name_or_path or model.config.model_type).name,
        dtype=model.dtype,
        entries=tuple(entries),
        mix=(origin.scheme or {}).get("mix") if origin else None,
        kv_cache=flows.kv_cache,
        cached=flows.cached,
        packed=packed,
        floats=floats,
        input_ranges=flows.input_ranges,
        cache_ranges=flows.cache_ranges,
        generation_config=getattr(model, "generation_config", None),
        source=source_folder(model.config),
    )


def _skeleton_of(model: Any) -> Any:
    if not (isinstance(model, nn.Module) and hasattr(model, "config") and hasattr(model, "_from_config")):
        raise QbenchError(
            f"model: an export is of a transformers model, and this is a {type(model).__name__}. "
            "Leave `to` out to save any module."
        )
    if getattr(model.config, "quantization_config", None):
        raise QbenchError("model: another library quantized it. Quantize the float original with qbench.")
    return meta_model(float_class(model), copy.deepcopy(model.config), model.dtype)


def _float_tensors(
    model: nn.Module, skeleton: nn.Module, packed: Mapping[str, PackedWeight], quantizers: Collection[nn.Module]
) -> dict[str, Tensor]:
    remedy = "Export the model as transformers builds it, or leave `to` out."
    known = {*packed.values(), *quantizers}
    expected, modules = skeleton.state_dict(), dict(skeleton.named_modules(remove_duplicate=False))
    parameters = dict(skeleton.named_parameters(remove_duplicate=False))
    ours: list[str] = []
    for path, module in model.named_modules(remove_duplicate=False):
        if ours and path.startswith(ours[-1]):
            continue
        if module in known:
            ours.append(f"{path}.")
        elif path not in modules or not issubclass(float_class(module), type(modules[path])):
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

"""Lists all that a model's outputs depend on, as a manifest and the tensors that it names."""

import hashlib
import json
import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.activations.places import describe_activations, is_quantizer
from qbench_quantizers.activations.quantizer import BaseQuantizer
from qbench_quantizers.common.devices import dtype_name
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.compat.torch_private import is_persistent
from qbench_quantizers.formats import get_format
from qbench_quantizers.layers.blocks import host_tensors
from qbench_quantizers.layers.parameters import packed_names, use_at
from qbench_quantizers.packed_weight import PackedWeight
from qbench_quantizers.plan import Plan, PlanEntry, PlannedQuantizer
from qbench_quantizers.planning.methods import steps_of
from qbench_quantizers.planning.roles import Role
from qbench_quantizers.saving.manifest import Manifest, PackedRecord, Slot, TensorRecord, plan_record
from qbench_quantizers.saving.origin import origin_of
from qbench_quantizers.simulated_weight import SimulatedWeight

QUANTIZERS = "/quantizers/"
EXTRA_STATE = "_extra_state"
# Plain attributes that say what state a module's tensors are in: RWKV's weights, and a rotary table that grows.
STATE_ATTRIBUTES = ("layers_are_rescaled", "max_seq_len_cached")

Contents = tuple[Manifest, dict[str, Tensor]]


def dotted(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def own_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The model's modules under each of their names, without those that qbench put in."""
    yield path, module
    for name, child in module._modules.items():
        if child is not None and not isinstance(child, PackedWeight) and not is_quantizer(child):
            yield from own_modules(child, dotted(path, name))


def slots(model: nn.Module) -> Iterator[tuple[str, Slot, Tensor]]:
    for path, module in own_modules(model):
        for name, parameter in module._parameters.items():
            if parameter is not None:
                yield dotted(path, name), "parameter", parameter
        for name, buffer in module._buffers.items():
            if buffer is not None:
                yield dotted(path, name), "buffer" if is_persistent(module, name) else "non-persistent buffer", buffer
        # A mask or a table that was never registered is lost on the meta device like any other tensor.
        for name, value in vars(module).items():
            if type(value) is Tensor and value.layout == torch.strided and value.grad_fn is None:
                yield dotted(path, name), "attribute", value


def model_contents(model: nn.Module) -> Contents:
    _check_frozen(model)
    weights = packed_names(model)
    tensors: dict[str, Tensor] = {}
    packed = [_packed_record(model, names, weight, tensors) for weight, names in weights.items()]
    records = _tensor_records(model, tensors)
    state = _state(model, tensors)
    quantizers, ranges = describe_activations(model)
    tensors |= {QUANTIZERS + key: tensor for key, tensor in ranges.items()}
    for key, tensor in tensors.items():
        _check_plain(key, tensor)
    scheme, plan = _account(model, packed, [weight.nbytes for weight in weights], records)
    plan = _with_quantizers(plan, quantizers)
    manifest = Manifest(
        content="model",
        scheme=scheme,
        plan=plan_record(plan),
        packed=packed,
        tensors=records,
        quantizers=quantizers,
        state=state,
        training=[path for path, module in own_modules(model) if module.training],
    )
    return manifest, tensors


def current_plan(model: nn.Module) -> Plan:
    """The plan of a model that is packed already."""
    return model_contents(model)[0].model_plan()


def calibration_contents(model: nn.Module) -> Contents:
    _check_frozen(model)
    quantizers, ranges = describe_activations(model)
    if not ranges:
        raise QbenchError(
            'only="calibration": the model has no calibrated ranges. Run qbench.estimate_ranges on static quantizers. '
            "What a method such as GPTQ learns is in the weights: save the whole model."
        )
    origin = origin_of(model)
    scheme = origin.scheme if origin else None
    steps = steps_of(scheme.get("method") if scheme else None)
    digest = weights_digest(model) if steps.scaler or (steps.basis and steps.basis.needs_data) else None
    manifest = Manifest(content="calibration", scheme=scheme, quantizers=quantizers, ranges_of=digest)
    return manifest, {QUANTIZERS + key: tensor for key, tensor in ranges.items()}


def weights_digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for weight in packed_names(model):
        for _, plane in sorted(weight.tensor().planes.items()):
            digest.update(plane.cpu().contiguous().numpy().data)
    return digest.hexdigest()


def check_at_rest(model: nn.Module) -> None:
    """Refuse a model inside `disable_quantization` or `estimate_ranges`, where it differs from what is saved."""
    for name, module in model.named_modules():
        if isinstance(module, PackedWeight | BaseQuantizer) and not module.enabled:
            raise QbenchError(f"{name}: its quantization is switched off. Save outside disable_quantization.")
        if isinstance(module, BaseQuantizer) and module.observer is not None:
            raise QbenchError(f"{module.place}: it gets its range when estimate_ranges ends. Save after that block.")


def _check_frozen(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, SimulatedWeight):
            raise QbenchError(f"{name}: this weight is simulated. Call qbench.freeze(model), then save.")


def _packed_record(
    model: nn.Module, names: list[str], weight: PackedWeight, tensors: dict[str, Tensor]
) -> PackedRecord:
    name = names[0]
    _check_plain(name, weight.placeholder)
    try:
        get_format(weight.format.name)
    except QbenchError:
        raise QbenchError(
            f'{name}: its format "{weight.format.name}" is not registered, so it could not be loaded again. '
            "Install it as a plug-in."
        ) from None
    planes, transform = host_tensors(weight), weight.transform
    tensors |= {f"{name}/{plane}": data for plane, data in planes.items()}
    if transform is not None:
        tensors |= {f"{name}/transform/{key}": tensor for key, tensor in transform.state_dict().items()}
    form = use_at(model, name).form
    return PackedRecord(
        names=names,
        float_shape=list(form.shape),
        dtype=dtype_name(weight.placeholder.dtype),
        format=weight.format.name,
        shape=list(weight.shape),
        swap=None if form.swap is None else list(form.swap),
        planes=list(planes),
        transform=None if transform is None else transform.describe(),
    )


def _tensor_records(model: nn.Module, tensors: dict[str, Tensor]) -> list[TensorRecord]:
    records: dict[Hashable, TensorRecord] = {}
    for name, slot, tensor in slots(model):
        if slot == "attribute" and tensor.is_meta:
            continue
        _check_plain(name, tensor)
        place = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if (identity := (slot, place if tensor.numel() else id(tensor))) in records:
            records[identity].names.append(name)
            continue
        tensors[name] = tensor = host_tensors(tensor)[""]
        records[identity] = TensorRecord(
            names=[name],
            slot=slot,
            dtype=dtype_name(tensor.dtype),
            shape=list(tensor.shape),
            axes=_axes(tensor),
            requires_grad=slot == "parameter" and tensor.requires_grad,
        )
    return list(records.values())


def _axes(tensor: Tensor) -> list[int] | None:
    """Return the axes' order in memory, if unusual. A channels-last weight takes a kernel that rounds differently."""
    axes = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])
    return axes if not tensor.is_contiguous() and tensor.permute(axes).is_contiguous() else None


def _check_plain(name: str, tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise QbenchError(f"{name}: it is lazy, offloaded or on the meta device, and has no values. Load them first.")
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_quantized:
        raise QbenchError(
            f"{name}: a sparse tensor, or another library's {type(tensor).__name__}, cannot be saved by qbench. "
            "Make it a plain tensor, or use that library's own way of saving."
        )


def _state(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Any]:
    state = {}
    for path, module in own_modules(model):
        for name, value in vars(module).items():
            if name.endswith(STATE_ATTRIBUTES) and isinstance(value, int):
                state[dotted(path, name)] = value
        if type(module).get_extra_state is nn.Module.get_extra_state:
            continue
        name, value = dotted(path, EXTRA_STATE), module.get_extra_state()
        if isinstance(value, Tensor):
            tensors[f"/state/{name}"] = value
        elif _survives_json(value):
            state[name] = value
        else:
            raise QbenchError(f"{name}: get_extra_state gives what only pickle could store. Return JSON or a tensor.")
    return state


def _survives_json(value: object) -> bool:
    try:
        return bool(json.loads(json.dumps(value, allow_nan=False)) == value)
    except (TypeError, ValueError):
        return False


def _account(
    model: nn.Module, packed: list[PackedRecord], sizes: list[int], tensors: list[TensorRecord]
) -> tuple[dict[str, Any] | None, Plan]:
    """The scheme and the plan. Formats and bytes are read from the model, which may have changed since `quantize`."""
    origin = origin_of(model)
    planned = {entry.name: entry for entry in origin.plan.entries} if origin else {}
    found = [_entry(one, one.float_shape, one.format, size) for one, size in zip(packed, sizes, strict=True)]
    for one in (one for one in tensors if one.slot == "parameter"):
        found.append(_entry(one, one.shape, None, math.prod(one.shape) * getattr(torch, one.dtype).itemsize))
    by_name = {name: entry for entry in found for name in (entry.name, *entry.aliases)}
    unchanged = len(found) == len(planned) and all(
        name in by_name and _essence(by_name[name]) == _essence(entry) for name, entry in planned.items()
    )
    if origin is None or not unchanged:
        return None, Plan(tuple(found))
    entries = [replace(one, dtype=by_name[name].dtype, nbytes=by_name[name].nbytes) for name, one in planned.items()]
    return json.loads(json.dumps(origin.scheme)), replace(origin.plan, entries=tuple(entries))


def _with_quantizers(plan: Plan, records: list[dict[str, Any]]) -> Plan:
    """Add the quantizers that the plan does not list, such as those that `attach` put in."""
    inputs = {one["at"]: one["format"] for one in records if one["kind"] == "activations"}
    entries = tuple(replace(one, activations=inputs.get(one.name, one.activations)) for one in plan.entries)
    floats = [one for one in entries if one.activations and not one.format]
    told = {(name.rpartition(".")[0], "input") for one in floats for name in (one.name, *one.aliases)}
    told |= {(name, kind) for name, kind, _ in plan.quantizers}
    others = [one for one in records if one["kind"] != "activations" and (one["at"], one["kind"]) not in told]
    added = (PlannedQuantizer(one["at"], one["kind"], one["format"]) for one in others)
    return replace(plan, entries=entries, quantizers=(*plan.quantizers, *added))


def _essence(entry: PlanEntry) -> object:
    return entry.format, entry.shape, {entry.name, *entry.aliases}


def _entry(record: PackedRecord | TensorRecord, shape: list[int], format: str | None, nbytes: int) -> PlanEntry:
    (name, *aliases), dtype, numel, role = record.names, record.dtype, math.prod(shape), Role.OTHER.value
    return PlanEntry(name, tuple(aliases), tuple(shape), numel, role, None, format, format, dtype, nbytes, "saved")

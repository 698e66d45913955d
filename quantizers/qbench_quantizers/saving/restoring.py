"""Fills a skeleton from a saved folder. A packed weight goes from its bytes to its layer, and is never decoded."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from qbench_quantizers.activations.places import is_quantizer, restore_activations
from qbench_quantizers.common.devices import dtype_name
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.common.plug_ins import UnknownNameError
from qbench_quantizers.compat.save_pretrained import guard_saving
from qbench_quantizers.compat.torch_private import collected_tensors
from qbench_quantizers.formats import get_format
from qbench_quantizers.forms import Form, Kind
from qbench_quantizers.kinds import Use
from qbench_quantizers.layers.parameters import install, use_at
from qbench_quantizers.methods.transforms import restore_transform
from qbench_quantizers.packed import PackedTensor
from qbench_quantizers.packed_weight import PackedWeight
from qbench_quantizers.plan import Plan, PlanEntry
from qbench_quantizers.saving.contents import EXTRA_STATE, QUANTIZERS, STATE_ATTRIBUTES, dotted, own_modules, slots
from qbench_quantizers.saving.edits import is_setting
from qbench_quantizers.saving.folder import Shards
from qbench_quantizers.saving.manifest import AGAIN, MANIFEST, Manifest, PackedRecord, TensorRecord
from qbench_quantizers.saving.origin import remember
from qbench_quantizers.saving.placement import Placement


class MisfitError(QbenchError):
    """The skeleton is not built as the saved model was."""

    cause: str

    @classmethod
    def of(cls, cause: str) -> Self:
        error = cls(f"model: {cause}. Pass a skeleton that is built as the saved model was.")
        error.cause = cause
        return error


def check_fit(model: nn.Module, manifest: Manifest) -> None:
    """Raises unless the saved tensors fill the skeleton exactly."""
    for name, module in model.named_modules():
        if isinstance(module, PackedWeight) or is_quantizer(module):
            raise QbenchError(f"model: {name} is already quantized. Pass a fresh float skeleton.")
    modules = dict(own_modules(model))
    present = {name: (slot, tensor) for name, slot, tensor in slots(model)}
    saved = {name: ("parameter", one.float_shape) for one in manifest.packed for name in one.names}
    saved |= {name: (one.slot, one.shape) for one in manifest.tensors for name in one.names}
    packed = {name for one in manifest.packed for name in one.names}
    for name, (slot, shape) in saved.items():
        path, _, attribute = name.rpartition(".")
        if name in present:
            own_slot, own = present[name]
            if nn.parameter.is_lazy(own):
                raise QbenchError(f"model: {name} is lazy, and has no shape yet. Run the skeleton once first.")
            if (slot == "parameter") != (own_slot == "parameter"):
                raise MisfitError.of(f"{name} is its {own_slot}, but was saved as a {slot}")
            # A cache or a table that is not persistent may have grown.
            if slot in ("parameter", "buffer") and list(own.shape) != shape:
                raise MisfitError.of(f"{name} is {list(own.shape)}, but was saved as {shape}")
        elif path not in modules or name in packed or not _can_take(modules[path], attribute, slot):
            raise MisfitError.of(f"it has no {name}, which was saved")
    for name, (slot, own) in present.items():
        if name not in saved and (slot in ("parameter", "buffer") or own.is_meta):
            raise MisfitError.of(f"its {name} is not in the folder, and would have no saved values")
    for record in manifest.packed:
        _use(model, record)


def _check_collections(path: str, module: nn.Module) -> None:
    """Refuse meta tensors in lists and dicts: torch would multiply by them, and return whatever was in memory."""
    for name, tensor in collected_tensors(module):
        if tensor.is_meta:
            raise QbenchError(
                f"model: the tensors in its {type(getattr(module, name)).__name__} {dotted(path, name)} are not saved, "
                "and have no values on the meta device. Register them as buffers, or build it on a real device."
            )


def packed_bytes(manifest: Manifest) -> dict[tuple[str, ...], int]:
    sizes = {name: entry.nbytes for entry in manifest.model_plan().entries for name in (entry.name, *entry.aliases)}
    return {tuple(one.names): sizes[one.names[0]] for one in manifest.packed}


def restore(
    model: nn.Module, folder: Path, manifest: Manifest, shards: Shards, placement: Placement, dtype: torch.dtype | None
) -> None:
    """Fill the skeleton. Everything is read first, so a damaged folder leaves it unchanged."""
    for path, module in own_modules(model):
        _check_collections(path, module)
    casts = {} if dtype is None else {_main_dtype(manifest): dtype}
    own = {name: tensor.dtype for name, _, tensor in slots(model)}
    try:
        weights = [_read_packed(record, shards, placement, casts) for record in manifest.packed]
        tensors = [_read_tensor(record, shards, placement, casts, own) for record in manifest.tensors]
        ranges, state = shards.under(QUANTIZERS), manifest.state | shards.under("/state/")
        plan = _recast(manifest.model_plan(), manifest, weights, tensors)
        modules = dict(own_modules(model))
        for path, module in modules.items():
            module.training = path in manifest.training
        for record, tensor in zip(manifest.tensors, tensors, strict=True):
            for path, _, attribute in (name.rpartition(".") for name in record.names):
                _set(modules[path], attribute, record, tensor)
        for packed, weight in zip(manifest.packed, weights, strict=True):
            install(model, packed.names, weight, _use(model, packed))
        for name, value in state.items():
            path, _, attribute = name.rpartition(".")
            if attribute == EXTRA_STATE and path in modules:
                modules[path].set_extra_state(value)
            elif path in modules and _is_settable(modules[path], attribute, value):
                setattr(modules[path], attribute, value)
        restore_activations(model, manifest.quantizers, ranges)
    except QbenchError as error:
        where = "" if str(error).startswith(str(folder)) else f"{folder / MANIFEST}: "
        raise QbenchError(f"{where}{error}") from None
    placement.finish(model)
    guard_saving(model)
    remember(model, manifest.scheme, plan)


def _is_settable(module: nn.Module, attribute: str, value: object) -> bool:
    has_setting = attribute in vars(module) and is_setting(vars(module)[attribute]) and not attribute.startswith("_")
    return is_setting(value) and (has_setting or attribute.endswith(STATE_ATTRIBUTES))


def _use(model: nn.Module, record: PackedRecord) -> Use:
    """Return how a packed weight is read: a bare parameter as it was packed, and a layer's as the layer reads it."""
    swap = None if record.swap is None else (record.swap[0], record.swap[1])
    own, form = use_at(model, record.names[0]), Form(tuple(record.float_shape), tuple(record.shape), swap)
    if own.kind != Kind.BARE and own.form != form:
        raise MisfitError.of(f"it reads {record.names[0]} along another axis than the saved one did")
    return Use(own.kind, form)


def _can_take(module: nn.Module, attribute: str, slot: str) -> bool:
    """Whether a module can take a tensor that it lacks: it declared it as None, or makes it on its first forward."""
    if attribute in (module._parameters if slot == "parameter" else module._buffers):
        return True
    own = getattr(module, attribute, None)
    return slot in ("attribute", "non-persistent buffer") and (own is None or isinstance(own, int | float))


def _main_dtype(manifest: Manifest) -> str:
    counts: Counter[str] = Counter()
    for entry in manifest.model_plan().entries:
        counts[entry.dtype] += entry.numel * _dtype(entry.dtype).is_floating_point
    return counts.most_common(1)[0][0] if counts else "float32"


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise QbenchError(f'torch {torch.__version__} has no dtype "{name}". Upgrade it.')
    return dtype


def _read_packed(
    record: PackedRecord, shards: Shards, placement: Placement, casts: dict[str, torch.dtype]
) -> PackedWeight:
    name = record.names[0]
    device = placement.device(name)
    planes = {plane: placement.put(name, shards.read(f"{name}/{plane}")) for plane in record.planes}
    try:
        packed = PackedTensor(get_format(record.format), record.shape, planes)
        like = torch.empty(0, dtype=casts.get(record.dtype) or _dtype(record.dtype), device=device)
        weight = PackedWeight(packed, like=like)
        if record.transform is not None:
            parts = shards.under(f"{name}/transform/")
            weight.transform = restore_transform(record.transform, parts, tuple(record.shape), device)
    except QbenchError as error:
        hint = " If it is a plug-in's, install that." * isinstance(error, UnknownNameError)
        raise QbenchError(f"{name}: {error}{hint}") from None
    return weight


def _read_tensor(
    record: TensorRecord,
    shards: Shards,
    placement: Placement,
    casts: dict[str, torch.dtype],
    own: dict[str, torch.dtype],
) -> Tensor:
    name, dtype = record.names[0], _dtype(record.dtype)
    tensor = shards.read(name)
    if dtype.is_complex and tensor.is_floating_point() and tensor.shape[-1:] == (2,):
        tensor = torch.view_as_complex(tensor)
    if (tensor.dtype, list(tensor.shape)) != (dtype, record.shape):
        raise QbenchError(f"{name}: the file has {tensor.dtype} {list(tensor.shape)}, not {record.shape}. {AGAIN}")
    # What a skeleton of the new dtype holds in float32 on purpose, such as rotary frequencies, stays so.
    if record.dtype in casts and (record.slot == "parameter" or own.get(name) == casts[record.dtype]):
        tensor = tensor.to(casts[record.dtype])
    if record.axes is not None:
        tensor = torch.empty_permuted(tensor.shape, record.axes, dtype=tensor.dtype, device="cpu").copy_(tensor)
    tensor = placement.put(name, tensor)
    return nn.Parameter(tensor, record.requires_grad) if record.slot == "parameter" else tensor


def _set(module: nn.Module, attribute: str, record: TensorRecord, tensor: Tensor) -> None:
    if record.slot == "parameter" or attribute in module._buffers or attribute in vars(module):
        setattr(module, attribute, tensor)  # which RNNs watch
    elif record.slot == "attribute":
        vars(module)[attribute] = tensor
    else:
        module.register_buffer(attribute, tensor, persistent=False)


def _recast(plan: Plan, manifest: Manifest, weights: list[PackedWeight], tensors: list[Tensor]) -> Plan:
    """The plan with the dtypes that were asked for."""
    floats = {name: tensor for one, tensor in zip(manifest.tensors, tensors, strict=True) for name in one.names}
    packed = {name: weight for one, weight in zip(manifest.packed, weights, strict=True) for name in one.names}

    def recast(entry: PlanEntry) -> PlanEntry:
        if entry.name in packed:
            return replace(entry, dtype=dtype_name(packed[entry.name].placeholder.dtype))
        return replace(entry, dtype=dtype_name(floats[entry.name].dtype), nbytes=floats[entry.name].nbytes)

    return replace(plan, entries=tuple(map(recast, plan.entries)))

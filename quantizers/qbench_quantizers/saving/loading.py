"""Loads the folder that `qbench.load` was given: a saved model, or a float checkpoint to quantize as it is read.

A saved model fills a skeleton. A packed weight goes from its bytes to its layer, and is never decoded.
"""

import os
import warnings
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from qbench_quantizers.activations.places import is_quantizer, load_ranges, restore_activations
from qbench_quantizers.checkpoint.files import CONFIG, has_adapter, is_hub_id
from qbench_quantizers.checkpoint.models import read_config, read_model, refusing, saved_class
from qbench_quantizers.common.devices import dtype_name
from qbench_quantizers.common.errors import QbenchError, at, did_you_mean
from qbench_quantizers.common.files import folder_argument
from qbench_quantizers.common.plug_ins import UnknownNameError
from qbench_quantizers.compat.model_building import compute_buffers, meta_model
from qbench_quantizers.compat.save_pretrained import guard_saving
from qbench_quantizers.compat.torch_private import collected_tensors, uncompiled
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.formats import get_format
from qbench_quantizers.forms import Form, Kind
from qbench_quantizers.kinds import Use
from qbench_quantizers.layers.parameters import install, use_at
from qbench_quantizers.methods.transforms import restore_transform
from qbench_quantizers.packed import PackedTensor
from qbench_quantizers.packed_weight import PackedWeight
from qbench_quantizers.plan import Plan, PlanEntry
from qbench_quantizers.planning.scheme import Scheme
from qbench_quantizers.saving import architecture, contents, streaming
from qbench_quantizers.saving.architecture import is_setting
from qbench_quantizers.saving.contents import QUANTIZERS, dotted, own_modules, slots
from qbench_quantizers.saving.folder import Shards, reading_shards
from qbench_quantizers.saving.manifest import (
    AGAIN,
    MANIFEST,
    Manifest,
    PackedRecord,
    TensorRecord,
    is_saved,
    read_json,
    read_manifest,
)
from qbench_quantizers.saving.origin import origin_of, remember
from qbench_quantizers.saving.placement import Placement

_DTYPES = {"float64": torch.float64, "float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_CONSENT = "trust_remote_code=True"

_ByName = dict[str, torch.dtype]


def load_saved(
    folder: Path,
    model: nn.Module | None,
    dtype: object,
    trust_remote_code: bool,
    *,
    mapped: bool = False,
    **placing: Any,
) -> Any:
    """Load the model, or the calibration, that `save` wrote. `placing` has the options of `Placement`.

    With `mapped`, the matrices stay in their files, and must not be written to.
    """
    chosen = _parse_dtype(dtype)
    given = None if model is None else checked_model(model)
    _check_saved(folder)
    manifest = read_manifest(folder)
    if manifest.content == "calibration":
        if any(option is not None for option in (chosen, *placing.values())):
            raise QbenchError(f"{folder}: it holds calibration alone, which follows the model. Pass only model=.")
        _load_calibration(folder, manifest, given)
        return model
    if given is not None:
        check_fit(given, manifest)
    filled: Any = _skeleton(folder, manifest, chosen, trust_remote_code) if given is None else given
    saved = manifest.transformers
    generation = saved and hasattr(filled, "generation_config") and architecture.generation_config(folder, saved)
    placement = Placement(filled, packed_bytes(manifest), **placing)
    with reading_shards(folder, manifest.weights, mapped=mapped) as shards:
        restore(filled, folder, manifest, shards, placement, chosen)
    if generation:
        filled.generation_config = generation
    if model is None and saved is not None:
        filled.eval()
        if saved.use_kernels:  # transformers' hub kernels round differently
            with suppress(ImportError, ValueError):  # They are not installed here, or are switched off.
                filled.set_use_kernels(True)
    return filled if model is None else model


def load_quantizing(
    folder: Path, scheme: Scheme, dtype: object, trust_remote_code: bool, **placing: Any
) -> streaming.Streamed:
    """Load a float checkpoint, and pack each weight as it is read."""
    if is_saved(folder):
        raise QbenchError(f"scheme: {folder} is already quantized. Leave scheme out to load it as it was saved.")
    if not (folder / CONFIG).is_file():
        raise QbenchError(f"{folder}: it has no {CONFIG}. Name a folder written by `save_pretrained`.")
    chosen = _parse_dtype(dtype)
    with at(folder):
        config = read_config(folder, trust_remote_code, _CONSENT)
        with refusing(f"its {CONFIG} cannot be read", _CONSENT):
            kind = saved_class(folder, config, trust_remote_code)
        with refusing(f"no {kind.__name__} can be built from its {CONFIG}", _CONSENT):
            skeleton = meta_model(kind, config, chosen or config.dtype or torch.float32)

    def read() -> Any:
        with at(folder), refusing("its weights cannot be loaded", _CONSENT):
            return read_model(kind, folder, dtype=chosen or "auto", trust_remote_code=trust_remote_code)

    placement = Placement(skeleton, streaming.packed_bytes(plan_model(skeleton, scheme)), **placing)
    return streaming.stream(read, skeleton, scheme, placement)


def checked_model(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        order = " The order is save(model, folder), and load(folder, model)." * isinstance(model, str | os.PathLike)
        raise QbenchError(f"model: expected a torch.nn.Module, not a {type(model).__name__}.{order}")
    if isinstance(model, torch.jit.ScriptModule):
        raise QbenchError("model: a TorchScript module's layers are fixed. Pass the eager model.")
    return uncompiled(model)


def _parse_dtype(dtype: object) -> torch.dtype | None:
    name = str(dtype).strip().lower().removeprefix("torch.")
    if dtype is None or name == "auto":
        return None
    if name not in _DTYPES:
        raise QbenchError(f'dtype: "{dtype}" is not one of {", ".join(_DTYPES)}.{did_you_mean(name, _DTYPES)}')
    return _DTYPES[name]


def _skeleton(folder: Path, manifest: Manifest, dtype: torch.dtype | None, trust_remote_code: bool) -> Any:
    if manifest.transformers is None:
        raise QbenchError(
            f"{folder}: the saved model is not from transformers, so only you can build it. "
            "Pass one as model=, on the meta device if you like."
        )
    skeleton = architecture.build_skeleton(folder, manifest.transformers, dtype, trust_remote_code)
    compute_buffers(skeleton, {name for one in manifest.tensors for name in one.names})
    try:
        check_fit(skeleton, manifest)
    except MisfitError as error:
        remedy = architecture.version_note(manifest.transformers) or "Build it yourself, and pass it as model=."
        raise QbenchError(f"{folder}: the model that its config builds does not fit: {error.cause}. {remedy}") from None
    return skeleton


def _load_calibration(folder: Path, manifest: Manifest, model: nn.Module | None) -> None:
    if model is None:
        raise QbenchError(f"{folder}: it holds calibration alone. Quantize the model as before, and pass it as model=.")
    origin = origin_of(model)
    if origin and origin.scheme and manifest.scheme and _packing(origin.scheme) != _packing(manifest.scheme):
        raise QbenchError(
            f"{folder}: it was calibrated under the scheme {manifest.scheme}, and the model has {origin.scheme}. "
            "Quantize the model with the first."
        )
    with reading_shards(folder, manifest.weights) as shards:
        ranges = shards.under(QUANTIZERS)
    with at(folder):
        load_ranges(model, manifest.quantizers, ranges)
    if manifest.ranges_of and manifest.ranges_of != contents.weights_digest(model):
        warnings.warn(
            f"{folder}: the ranges were estimated on other packed weights. The method's scales change what reaches "
            "each quantizer, so they fit only if it had the same calibration data. Otherwise run estimate_ranges "
            "again.",
            stacklevel=4,
        )


def _packing(scheme: Mapping[str, Any]) -> dict[str, Any]:
    """Return the scheme without the keys that do not change what reaches a quantizer."""
    return {key: value for key, value in scheme.items() if key not in ("ranges", "strict")}


def local_folder(source: object, revision: str | None) -> Path | None:
    """Return the folder that `source` names, or None if it is a hub id."""
    folder = folder_argument(source, "folder")
    if folder.is_dir():
        if revision is not None:
            raise QbenchError(f"revision: {folder} is a folder, so it has no revision. Leave it out.")
        return folder
    if folder.exists():
        raise QbenchError(f"{folder}: this is a file. Name the folder that holds it.")
    # A misspelt "out/model" is not looked for on the hub.
    if isinstance(source, str) and is_hub_id(source) and not ("/" in source and folder.parent.is_dir()):
        return None
    raise QbenchError(f"{folder}: no such folder.{folder_hint(folder)} Name a folder, or a model on the hub.")


def _check_saved(folder: Path) -> None:
    if has_adapter(folder):
        remedy = 'To merge and quantize an adapter of a float model, pass scheme="int8", say.'
        raise QbenchError(f"{folder}: it holds an adapter, which cannot be merged into packed weights. {remedy}")
    if is_saved(folder):
        return
    if (folder / CONFIG).is_file() and not any(folder.glob("weights-*.safetensors")):
        remedy = 'To quantize it, pass scheme="int8", say.'
        if isinstance(config := read_json(folder / CONFIG), dict) and config.get("quantization_config"):
            remedy = "It is quantized for transformers, so load it with from_pretrained."
        raise QbenchError(f"{folder}: qbench.save did not write it, as it has no {MANIFEST}. {remedy}")
    raise QbenchError(f"{folder}: it has no {MANIFEST}. Name a folder that qbench.save wrote, with all of its files.")


def folder_hint(folder: Path) -> str:
    beside = [entry.name for entry in folder.parent.iterdir() if entry.is_dir()] if folder.parent.is_dir() else []
    return did_you_mean(folder.name, beside)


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


def packed_bytes(manifest: Manifest) -> dict[tuple[str, ...], int]:
    sizes = {name: entry.nbytes for entry in manifest.model_plan().entries for name in (entry.name, *entry.aliases)}
    return {tuple(one.names): sizes[one.names[0]] for one in manifest.packed}


def restore(
    model: nn.Module, folder: Path, manifest: Manifest, shards: Shards, placement: Placement, dtype: torch.dtype | None
) -> None:
    """Fill the skeleton. Everything is read first, so a damaged folder leaves it unchanged."""
    for path, module in own_modules(model):
        # torch would multiply by a meta tensor in a list or a dict, and return whatever was in memory.
        if name := next((name for name, tensor in collected_tensors(module) if tensor.is_meta), None):
            raise QbenchError(
                f"model: the tensors in its {type(getattr(module, name)).__name__} {dotted(path, name)} are not saved, "
                "and have no values on the meta device. Register them as buffers, or build it on a real device."
            )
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
            if attribute == contents.EXTRA_STATE and path in modules:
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
    return is_setting(value) and (has_setting or attribute.endswith(contents.STATE_ATTRIBUTES))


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


def _read_packed(record: PackedRecord, shards: Shards, placement: Placement, casts: _ByName) -> PackedWeight:
    name = record.names[0]
    device = placement.device(name)
    planes = {plane: placement.put(name, shards.read_matrix(f"{name}/{plane}")) for plane in record.planes}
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


def _read_tensor(record: TensorRecord, shards: Shards, placement: Placement, casts: _ByName, own: _ByName) -> Tensor:
    name, dtype = record.names[0], _dtype(record.dtype)
    is_matrix = record.slot == "parameter" and len(record.shape) > 1
    tensor = shards.read_matrix(name) if is_matrix else shards.read(name)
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

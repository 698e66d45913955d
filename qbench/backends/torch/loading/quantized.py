"""Checkpoints that are already quantized, by another library or by `qbench.save`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers import AutoHfQuantizer

from qbench.backends.torch.kernel_log import ThirdPartyLayers, note_subclasses, note_third_party
from qbench.backends.torch.loading import checkpoints, dtypes, placement, splitting
from qbench.backends.torch.loading.coded import CodedCheckpoint, float_skeleton
from qbench.backends.torch.loading.room import free_bytes
from qbench.backends.torch.weights import Errors, check_inference, checkpoint_size, describe_weights
from qbench.protocols.inputs import LoadOptions
from qbench.store.measurement_result import MeasurementResult
from qbench.store.results import DECODED
from qbench.system.errors import ran_out
from qbench_quantizers.checkpoint.files import quantization_config, weight_files
from qbench_quantizers.checkpoint.models import auto_config, check_left_out, from_pretrained
from qbench_quantizers.checkpoint.quantized.compressed_config import check_targets
from qbench_quantizers.checkpoint.quantized.folder import candidate_layout
from qbench_quantizers.common.devices import dtype_name
from qbench_quantizers.common.errors import QbenchError, at, first_line
from qbench_quantizers.compat import tensor_subclasses
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.inference.narrowing import narrow
from qbench_quantizers.layers.blocks import blocks_of
from qbench_quantizers.layers.stored_dtypes import note_dtypes
from qbench_quantizers.plan import Plan, PlanEntry
from qbench_quantizers.saving import manifest
from qbench_quantizers.saving.contents import current_plan
from qbench_quantizers.third_party.checkpoints import library_of, plan_checkpoint, read_headers, tied_as

# A model is not whole without these. It may be without others, such as a KV cache's scales or zero points of 0.
_NEEDED = (".weight", ".bias", ".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv", "_g_idx")


def run_dtype(folder: Path, dtype: str | None, device: torch.device, trust_remote_code: bool) -> str | None:
    """The dtype that the float model in `folder` runs in. None is float32, with each weight kept as it is stored."""
    chosen = checkpoints.dtypes_of(folder, dtype, device, trust_remote_code)[1]
    return None if dtypes.keeps_stored_dtypes(dtype, device) else dtype_name(chosen)


def check_checkpoint(original: Any, folder: Path, trust_remote_code: bool) -> None:
    """Refuses, from its config alone, a checkpoint that is no copy of `original`, the float model's skeleton."""
    if not manifest.is_saved(folder):
        settings, layout = _settings(folder), candidate_layout(folder)
        check_targets(settings, dict(original.named_modules()))
        if layout:
            for path, module in original.named_modules():
                layout.float_inputs((path, path), module)
    shapes = [
        {name: tuple(parameter.shape) for name, parameter in model.named_parameters(remove_duplicate=False)}
        for model in (original, float_skeleton(folder, "float32", trust_remote_code))
    ]
    if name := next((name for name in shapes[0] | shapes[1] if shapes[0].get(name) != shapes[1].get(name)), None):
        own, other = (" x ".join(map(str, one.get(name, ()))) or "absent" for one in shapes)
        raise QbenchError(
            f"it is not a copy of this model: {name} is {other} there, and {own} here. "
            "Name the model that it was made from in the scheme's `models`."
        )


def plan_of(folder: Path, dtype: str | None, trust_remote_code: bool, *, is_reference: bool = False) -> Plan:
    """The checkpoint's plan, from its files' headers alone."""
    if manifest.is_saved(folder):
        return manifest.saved_plan(folder)
    if candidate_layout(folder):
        return CodedCheckpoint(folder, dtype, trust_remote_code, is_reference=is_reference).plan
    skeleton, tensors = (
        float_skeleton(folder, dtype or "float32", trust_remote_code),
        read_headers(weight_files(folder)),
    )
    if dtype is None:
        dtypes.note_quantized(skeleton, tensors)
    return plan_checkpoint(plan_model(skeleton, None), tensors, _settings(folder))


def load_checkpoint(
    folder: Path, dtype: str | None, device: torch.device, trust_remote_code: bool, device_map: Any = None
) -> tuple[Any, Plan]:
    """Loads a quantized checkpoint. One that needs its library is run once, which is when some decode their weights."""
    if manifest.is_saved(folder):
        model, _ = checkpoints.load_saved(folder, dtype or "float32", device, trust_remote_code, device_map)
        return model, _as_saved(model, folder, dtype)
    if candidate_layout(folder):
        return CodedCheckpoint(folder, dtype, trust_remote_code).load(device, device_map)
    plan, library = plan_of(folder, dtype, trust_remote_code), library_of(_settings(folder))
    # transformers passes over a method that it does not know, and then casts its codes to floats.
    if not AutoHfQuantizer.supports_quant_method(_settings(folder) | {"quant_method": library}):
        raise QbenchError(f"checkpoint: transformers cannot run weights that {library} quantized. Upgrade it.")
    as_stored, dtype = dtype is None, dtype or "float32"
    try:
        config = auto_config(folder, trust_remote_code)
        model, report = from_pretrained(
            checkpoints.auto_class(config),
            folder,
            dtype=getattr(torch, dtype),
            device_map={"": device} if device_map is None else device_map,
            trust_remote_code=trust_remote_code,
        )
        # A library may make a constant persistent, such as the factor of Gemma's embedding. transformers computes it.
        skeleton = float_skeleton(folder, dtype, trust_remote_code)
        computed = dict(skeleton.named_buffers()).keys() - skeleton.state_dict().keys()
        if not (missing := sorted(set(report["missing_keys"]) - computed)):
            with torch.no_grad():
                model.eval()(input_ids=torch.zeros(1, 2, dtype=torch.long, device=model.device))
            check_inference(model)
    except Exception as error:  # each library has its own
        if ran_out(error):
            raise
        raise QbenchError(f"checkpoint: transformers cannot run it with {library}: {first_line(error)}.") from None
    if missing:
        raise QbenchError(f"checkpoint: it lacks {len(missing)} tensors, such as {missing[0]}; they would be random.")
    with at("checkpoint"):
        check_left_out(model, [name for name in report["unexpected_keys"] if name.endswith(_NEEDED)])
    if as_stored:
        dtypes.note_quantized(model, read_headers(weight_files(folder)))
        narrow(model)
    note_third_party(model, _what_runs(model, plan, library))
    note_subclasses(model, plan)
    return model, plan


def _as_saved(model: Any, folder: Path, dtype: str | None) -> Plan:
    """The plan of a model that `qbench.save` wrote. With no dtype, each float weight is narrowed to its saved one."""
    if dtype is not None:
        return current_plan(model)
    plan = manifest.saved_plan(folder)
    note_dtypes(model, {one.name: getattr(torch, one.dtype) for one in plan.entries if not one.format})
    narrow(model)
    return plan


def load_candidate(folder: Path, options: LoadOptions, device: torch.device) -> tuple[Any, Plan]:
    """A scheme's checkpoint, in the dtype that its model runs in."""
    trust, device_map = options.trust_remote_code, placement.device_map_on(device, options.ref.device_map)
    dtype = run_dtype(options.folder, options.ref.dtype, device, trust)
    if manifest.is_saved(folder):
        model = splitting.load_saved(folder, dtype or "float32", options, device)
        plan = _as_saved(model, folder, dtype)
        return model, replace(plan, notices=(*plan.notices, splitting.NOTICE)) if blocks_of(model) else plan
    if candidate_layout(folder) is None:
        if options.memory is not None and (checkpoint_size(folder) or 0) > free_bytes(device, options.memory):
            raise splitting.refusal("only its own library can read the checkpoint")
        return load_checkpoint(folder, dtype, device, trust, device_map)
    with at("checkpoint"):
        return CodedCheckpoint(folder, dtype, trust).load_within_memory(options, device, device_map)


def is_release(options: LoadOptions) -> bool:
    """Whether the model itself is a quantized checkpoint, as gpt-oss is."""
    return not options.ref.random and quantization_config(options.folder) is not None


def load_release(options: LoadOptions, device: torch.device) -> tuple[Any, MeasurementResult]:
    """The baseline of a model that was released quantized: its own codes and bytes, with float activations."""
    folder, trust, errors = options.folder, options.trust_remote_code, Errors()
    dtype = run_dtype(folder, options.ref.dtype, device, trust)
    release = CodedCheckpoint(folder, dtype, trust, is_reference=True)
    model, plan = release.load_within_memory(options, device, placement.device_map_on(device, options.ref.device_map))
    if not blocks_of(model):  # which is checked as it is split
        checkpoints.check_causal(model)
    errors.sums = {one.name: {"squared_error": 0.0, "squared_weight": 0.0} for one in plan.entries if one.format}
    return model, describe(model, plan, errors, folder, options, dtype)


def describe(
    model: Any, plan: Plan, errors: Errors, folder: Path, options: LoadOptions, dtype: str | None
) -> MeasurementResult:
    """The size of the checkpoint in `folder`, beside that of the model's own."""
    skeleton = checkpoints.load_skeleton(options.folder, dtype, options.trust_remote_code)
    dtypes.note_checkpoint(skeleton, options.folder, label=dtype is None)
    floats, stored = plan_model(skeleton, None), dtypes.checkpoint_dtype(options.folder)
    joined, shown = tied_as(plan, floats)
    errors.sums |= {name: errors.sums[copy] for name, copy in shown.items() if copy in errors.sums}
    measurement = describe_weights(model, joined, errors, None, stored, floats.numel)
    weights = measurement.weights
    assert weights is not None
    weights.file_bytes, weights.head = checkpoint_size(folder), plan.head_format or plan.head_dtype
    weights.checkpoint_bytes = dtypes.checkpoint_bytes(skeleton, floats.numel, stored)
    weights.checkpoint_format, weights.float_dtype = dtypes.checkpoint_format(skeleton), dtypes.kept_dtype(skeleton)
    return measurement


def held_tensor(model: Any, entry: PlanEntry) -> torch.Tensor | None:
    """The entry's tensor, under its last name, which for a tied one is the head's. None if gone or offloaded."""
    path, _, attribute = (entry.name, *entry.aliases)[-1].rpartition(".")
    try:
        tensor = getattr(model.get_submodule(path), attribute)
    except AttributeError:
        return None
    return tensor if isinstance(tensor, torch.Tensor) and not tensor.is_meta else None


def _decoded(model: Any, entry: PlanEntry) -> torch.Tensor | None:
    """The entry's tensor, if the library has decoded it to plain floats."""
    tensor = held_tensor(model, entry)
    return tensor if tensor is not None and tensor_subclasses.is_plain_float(tensor) else None


def _what_runs(model: Any, plan: Plan, library: str) -> ThirdPartyLayers:
    paths: dict[str, set[str]] = {}
    decoded = []
    for entry in (one for one in plan.entries if one.format):
        if (tensor := _decoded(model, entry)) is not None:
            decoded.append(entry)
        path = library if tensor is None else f"{dtype_name(tensor.dtype)}, {DECODED}"
        paths.setdefault(str(entry.format), set()).add(path)
    share = sum(entry.numel for entry in decoded) / (sum(one.numel for one in plan.entries if one.format) or 1)
    notice = (
        f"{library} decodes {'all' if share == 1 else f'{share:.0%}'} of the checkpoint's packed weights to floats "
        "before they run. Size is that of the packed tensors in its files; speed and memory are those of the floats."
    )
    joined = {name: " and ".join(sorted(found)) for name, found in paths.items()}
    return ThirdPartyLayers(joined, [notice] if decoded else [])


def _settings(folder: Path) -> dict[str, Any]:
    """The checkpoint's `quantization_config`, wherever transformers would look for it."""
    if (found := quantization_config(folder)) is None:
        raise QbenchError(
            "it is not quantized: config.json has no quantization_config, and qbench.save did not write it. "
            "A float model belongs in `models`."
        )
    return found

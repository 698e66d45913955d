"""Checkpoints that are already quantized, by another library or by `qbench.save`."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers import AutoHfQuantizer

from qbench.backends.torch.kernel_log import ThirdPartyLayers, note_subclasses, note_third_party
from qbench.backends.torch.loading import checkpoints, dtypes, placement
from qbench.backends.torch.weights import Errors, check_inference, checkpoint_size, describe_weights
from qbench.protocols.inputs import LoadOptions
from qbench.store.measurement_result import MeasurementResult
from qbench.store.results import DECODED
from qbench.system import memory
from qbench.system.errors import ran_out
from qbench_quantizers.checkpoint.files import CONFIG, read_table, weight_files
from qbench_quantizers.checkpoint.models import auto_config, check_left_out, from_pretrained
from qbench_quantizers.common.devices import dtype_name, resolve_device
from qbench_quantizers.common.errors import QbenchError, at, first_line
from qbench_quantizers.compat import tensor_subclasses
from qbench_quantizers.compat.model_building import meta_model
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.inference.narrowing import narrow
from qbench_quantizers.layers.parameters import parameter_ref
from qbench_quantizers.layers.stored_dtypes import note_dtypes
from qbench_quantizers.plan import Plan, PlanEntry
from qbench_quantizers.planning.matching import Expression
from qbench_quantizers.planning.methods import steps_of, transforms
from qbench_quantizers.saving import manifest
from qbench_quantizers.third_party.checkpoints import OTHER_TENSORS, library_of, plan_checkpoint, read_headers, tied_as

_CPU = torch.device("cpu")
# A model is not whole without these. It may be without others, such as a KV cache's scales or zero points of 0.
_NEEDED = (".weight", ".bias", ".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv")
_BFLOAT16_STEP = 2**-7
# Rounding puts about 0.5 / width of a weight's error into rows that grew: under 2% from the least width on.
_GROWTH_SHARE, _LEAST_WIDTH = 0.1, 32
_CHUNK_ELEMENTS = 1 << 20
_RESCALED = (
    "the checkpoint's {} is not the model's, so its weights were rescaled, rotated or trained, and do not compare"
)
_FOLDED = "a method's scales were folded into the checkpoint's weights, which do not compare with the model's"
_ROTATED = "the checkpoint's weights are rotated, and do not compare with the model's"


def run_dtype(folder: Path, dtype: str | None, device: torch.device, trust_remote_code: bool) -> str | None:
    """The dtype that the float model in `folder` runs in. None is float32, with each weight kept as it is stored."""
    chosen = checkpoints.dtypes_of(folder, dtype, device, trust_remote_code)[1]
    return None if dtypes.keeps_stored_dtypes(dtype, device) else dtype_name(chosen)


def check_checkpoint(original: Any, folder: Path, trust_remote_code: bool) -> None:
    """Refuses, from its config alone, a checkpoint that is no copy of `original`, the float model's skeleton."""
    shapes = [
        {name: tuple(parameter.shape) for name, parameter in model.named_parameters(remove_duplicate=False)}
        for model in (original, _skeleton(folder, "float32", trust_remote_code))
    ]
    if name := next((name for name in shapes[0] | shapes[1] if shapes[0].get(name) != shapes[1].get(name)), None):
        own, other = (" x ".join(map(str, one.get(name, ()))) or "absent" for one in shapes)
        raise QbenchError(
            f"it is not a copy of this model: {name} is {other} there, and {own} here. "
            "Name the model that it was made from in the scheme's `models`."
        )
    if not manifest.is_saved(folder):
        _check_patterns(_settings(folder), [name for name, _ in original.named_modules()])


def _check_patterns(settings: object, modules: list[str]) -> None:
    """Tries each `re:` pattern under a time limit, since compressed-tensors matches them with none."""
    if isinstance(settings, dict | list):
        for part in settings.values() if isinstance(settings, dict) else settings:
            _check_patterns(part, modules)
    elif isinstance(settings, str) and settings.startswith("re:"):
        try:
            expression = Expression(settings.removeprefix("re:"))
        except re.error as error:
            raise QbenchError(f'{CONFIG}: "{settings}" is no regular expression: {error}. Correct it.') from None
        for name in modules:
            expression.search(name)


def plan_of(folder: Path, dtype: str | None, trust_remote_code: bool) -> Plan:
    """The checkpoint's plan, from its files' headers alone."""
    if manifest.is_saved(folder):
        return manifest.saved_plan(folder)
    skeleton, tensors = _skeleton(folder, dtype or "float32", trust_remote_code), read_headers(weight_files(folder))
    if dtype is None:
        dtypes.note_quantized(skeleton, tensors)
    return plan_checkpoint(plan_model(skeleton, None), tensors, _settings(folder))


def load_checkpoint(
    folder: Path, dtype: str | None, device: torch.device, trust_remote_code: bool, device_map: Any = None
) -> tuple[Any, Plan]:
    """Loads a quantized checkpoint and runs it once, since that is when some libraries decode their weights."""
    if manifest.is_saved(folder):
        model, plan = checkpoints.load_saved(folder, dtype or "float32", device, trust_remote_code, device_map)
        if dtype is None:  # each float weight stays as it was saved
            plan = manifest.saved_plan(folder)
            note_dtypes(model, {one.name: getattr(torch, one.dtype) for one in plan.entries if not one.format})
            narrow(model)
        return model, plan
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
        skeleton = _skeleton(folder, dtype, trust_remote_code)
        computed = dict(skeleton.named_buffers()).keys() - skeleton.state_dict().keys()
        if not (missing := sorted(set(report["missing_keys"]) - computed)):
            with torch.no_grad(), model.register_forward_pre_hook(partial(_cast_decoded, plan, dtype)):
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
    plan = _as_it_runs(model, plan)
    if as_stored:
        dtypes.note_quantized(model, read_headers(weight_files(folder)))
        narrow(model)
    note_third_party(model, _what_runs(model, plan, library))
    note_subclasses(model, plan)
    return model, plan


def weigh_checkpoint(folder: Path, options: LoadOptions) -> MeasurementResult:
    """The size of the checkpoint in `folder`, and its error beside the float model."""
    original, place, trust_remote_code = options.folder, resolve_device(options.device), options.trust_remote_code
    dtype, device_map = run_dtype(original, options.ref.dtype, place, trust_remote_code), options.ref.device_map
    model, plan = load_checkpoint(folder, dtype, place, trust_remote_code, placement.device_map_on(place, device_map))
    skeleton, errors = checkpoints.load_skeleton(original, dtype, trust_remote_code), Errors()
    stored = dtypes.checkpoint_dtype(original)
    try:
        memory.check_room(sum(parameter.nbytes for parameter in skeleton.parameters()))
        _compare(checkpoints.load_model(original, dtype, _CPU, trust_remote_code)[0], model, plan, folder, errors)
    except Exception as error:
        if not ran_out(error):
            raise
        errors = Errors("the float weights do not fit in memory beside the checkpoint")
    floats = plan_model(skeleton, None)
    joined, shown = tied_as(plan, floats)
    errors.sums |= {name: errors.sums[copy] for name, copy in shown.items() if copy in errors.sums}
    measurement = describe_weights(model, joined, errors, None, stored, floats.numel)
    assert measurement.weights is not None
    measurement.weights.file_bytes = checkpoint_size(folder)
    measurement.weights.head = plan.head_format or plan.head_dtype
    measurement.weights.checkpoint_bytes = dtypes.checkpoint_bytes(skeleton, floats.numel, stored)
    measurement.weights.float_dtype = dtypes.kept_dtype(skeleton)
    return measurement


def _cast_decoded(plan: Plan, dtype: str, model: Any, _: object) -> None:
    """Casts decoded weights to `dtype`. compressed-tensors always decodes MX and NVFP4 to bfloat16."""
    for entry in (one for one in plan.entries if one.format):
        tensor = _decoded(model, entry)
        if tensor is not None and tuple(tensor.shape) == entry.shape and tensor.dtype == torch.bfloat16:
            tensor.data = tensor.data.to(getattr(torch, dtype))


def _compare(original: Any, model: Any, plan: Plan, folder: Path, errors: Errors) -> None:
    ours = manifest.is_saved(folder)
    if not ours and _settings(folder).get("transform_config"):
        errors.unknown = _ROTATED
        return
    for entry in (one for one in plan.entries if not one.format and one.name != OTHER_TENSORS):
        kept, expected = _held(model, entry), original.get_parameter(entry.name).float()
        if kept is not None and not torch.allclose(kept.cpu().float(), expected, _BFLOAT16_STEP, 1e-6):
            errors.unknown = _RESCALED.format(entry.name)
            return
    if ours and _has_folds(model, plan, folder):
        errors.unknown = _FOLDED
        return
    for entry in (one for one in plan.entries if one.format):
        if ours:
            packed, weight = parameter_ref(model, entry).installed(), parameter_ref(original, entry).weight()
            values = None if packed is None else packed.decode(torch.float32)
        else:
            weight, held = original.get_parameter(entry.name), _held(model, entry)
            values = None if held is None else tensor_subclasses.dequantized(held, entry.shape)
        if values is not None and transforms(entry) and _has_grown(weight, values):
            errors.sums.clear()
            errors.unknown = _RESCALED.format(entry.name)
            return
        errors.add_decoded(entry, weight, values)


def _has_folds(model: Any, plan: Plan, folder: Path) -> bool:
    """Whether a method folded scales from one packed layer into the next, which no float parameter shows."""
    method = (manifest.read_manifest(folder).scheme or {}).get("method")
    with suppress(QbenchError):  # A plug-in method need not be installed where its result is measured.
        if steps_of(method).scaler is not None:
            held = (parameter_ref(model, one).installed() for one in plan.entries if one.format and transforms(one))
            return any(one is not None and (one.transform is None or one.transform.scales is None) for one in held)
    return False


def _has_grown(weight: torch.Tensor, values: torch.Tensor) -> bool:
    """Whether whole rows are larger than they were, which folded scales do and rounding does not."""
    width, growth, error = weight.shape[-1], 0.0, 0.0
    if width < _LEAST_WIDTH:
        return False
    chunks = (one.detach().reshape(-1, width).split(max(1, _CHUNK_ELEMENTS // width)) for one in (weight, values))
    for before, after in ((one.cpu().double(), other.cpu().double()) for one, other in zip(*chunks, strict=True)):
        power = before.square().sum(1)
        # One outlier that is rounded up moves the first estimate, and many values near zero the second.
        gain = torch.minimum((after * before).sum(1) / power, (after / before).nanmedian(1).values)
        growth += float(((gain.nan_to_num(1.0) - 1).clamp(min=0).square() * power).sum())
        error += float((after - before).square().sum())
    return growth > _GROWTH_SHARE * error


def _held(model: Any, entry: PlanEntry) -> torch.Tensor | None:
    """The entry's tensor, under its last name, which for a tied one is the head's. None if gone or offloaded."""
    path, _, attribute = (entry.name, *entry.aliases)[-1].rpartition(".")
    try:
        tensor = getattr(model.get_submodule(path), attribute)
    except AttributeError:
        return None
    return tensor if isinstance(tensor, torch.Tensor) and not tensor.is_meta else None


def _decoded(model: Any, entry: PlanEntry) -> torch.Tensor | None:
    """The entry's tensor, if the library has decoded it to plain floats."""
    tensor = _held(model, entry)
    return tensor if tensor is not None and tensor_subclasses.is_plain_float(tensor) else None


def _as_it_runs(model: Any, plan: Plan) -> Plan:
    """The plan without the input quantizers that were lost by decoding a weight into a plain layer or experts."""

    def is_lost(entry: PlanEntry) -> bool:
        if not entry.activations or _decoded(model, entry) is None:
            return False
        layer = model.get_submodule((entry.name, *entry.aliases)[-1].rpartition(".")[0])
        return not hasattr(layer, "quantization_scheme")  # compressed-tensors' mark on a layer whose input it rounds

    if not (lost := [entry for entry in plan.entries if is_lost(entry)]):
        return plan
    notice = (
        f"The checkpoint asks for quantized activations, and transformers leaves float the inputs of {len(lost)} "
        f"weights, such as {lost[0].name}. Quality is better here than where those are quantized."
    )
    entries = tuple(replace(entry, activations=None) if entry in lost else entry for entry in plan.entries)
    return replace(plan, entries=entries, notices=(*plan.notices, notice))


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
    config = read_table(folder / CONFIG)
    text = config.get("text_config")
    found = config.get("quantization_config") or (isinstance(text, dict) and text.get("quantization_config"))
    if not isinstance(found, dict):
        raise QbenchError(
            "it is not quantized: config.json has no quantization_config, and qbench.save did not write it. "
            "A float model belongs in `models`."
        )
    return found


def _skeleton(folder: Path, dtype: str, trust_remote_code: bool) -> Any:
    """The structure that the checkpoint would have as floats."""
    if not manifest.is_saved(folder):
        _settings(folder)
    try:
        config = auto_config(folder, trust_remote_code)
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
        return meta_model(checkpoints.auto_class(config), config, getattr(torch, dtype), trust_remote_code)
    except (OSError, ValueError) as error:
        raise checkpoints.refusal(error, "no causal language model can be built from it") from None

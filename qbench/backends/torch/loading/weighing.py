"""The size of a quantized checkpoint, and its weights' error beside the model's."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from qbench.backends.torch.loading import causal, quantized
from qbench.backends.torch.loading.quantized import held_tensor
from qbench.backends.torch.weights import Errors
from qbench.protocols.inputs import LoadOptions
from qbench.store.measurement_result import UNCOMPRESSED, MeasurementResult
from qbench.system.errors import ran_out
from qbench_quantizers.checkpoint.files import quantization_config
from qbench_quantizers.checkpoint.quantized.compressed_config import is_uncompressed
from qbench_quantizers.checkpoint.quantized.folder import candidate_layout
from qbench_quantizers.common.devices import resolve_device
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.compat import tensor_subclasses
from qbench_quantizers.layers.blocks import home_of, stored_values
from qbench_quantizers.layers.parameters import parameter_ref
from qbench_quantizers.plan import Plan, PlanEntry
from qbench_quantizers.planning.methods import steps_of, transforms
from qbench_quantizers.saving import manifest
from qbench_quantizers.third_party.checkpoints import OTHER_TENSORS

_CPU = torch.device("cpu")
_BFLOAT16_STEP = 2**-7
# Rounding puts about 0.5 / width of a weight's error into rows that grew: under 2% from the least width on.
_GROWTH_SHARE, _LEAST_WIDTH = 0.1, 32
_CHUNK_ELEMENTS = 1 << 20
_RESCALED = (
    "the checkpoint's {} is not the model's, so its weights were rescaled, rotated or trained, and do not compare"
)
_FOLDED = "a method's scales were folded into the checkpoint's weights, which do not compare with the model's"
_ROTATIONS = ("rotation_config", "hadamard_config")  # AutoRound's settings
_ROTATED = "the checkpoint's weights are rotated, and do not compare with the model's"


def weigh_checkpoint(folder: Path, options: LoadOptions) -> MeasurementResult:
    """The size of the checkpoint in `folder`, and its error beside the float model."""
    device, errors = resolve_device(options.device), Errors()
    dtype = quantized.run_dtype(options.folder, options.ref.dtype, device, options.trust_remote_code)
    model, plan = quantized.load_candidate(folder, options, device)
    try:
        # A release's values need float32.
        original = causal.load_floats(options, None if quantized.is_release(options) else dtype, _CPU)
        _compare(original, model, plan, folder, errors)
    except Exception as error:
        if not ran_out(error):
            raise
        errors = Errors("the float weights do not fit in memory beside the checkpoint")
    return quantized.describe(model, plan, errors, folder, options, dtype)


def _compare(original: Any, model: Any, plan: Plan, folder: Path, errors: Errors) -> None:
    is_saved, settings = manifest.is_saved(folder), quantization_config(folder) or {}
    is_ours = is_saved or candidate_layout(folder) is not None  # its layers are qbench's own
    kept: torch.Tensor | None
    values: torch.Tensor | None
    if (settings.get("transform_config") or {}).get("config_groups") or any(map(settings.get, _ROTATIONS)):
        errors.unknown = _ROTATED
        return
    if is_uncompressed(settings):
        errors.unknown = UNCOMPRESSED
        return
    for entry in (one for one in plan.entries if not one.format and one.name != OTHER_TENSORS):
        if is_ours:
            kept, expected = _values(model, entry), _values(original, entry)
        else:
            kept, expected = held_tensor(model, entry), stored_values(original.get_parameter(entry.name))
        if kept is not None and not torch.allclose(kept.cpu().float(), expected.float(), _BFLOAT16_STEP, 1e-6):
            errors.unknown = _RESCALED.format(entry.name)
            return
    if is_saved and _has_folds(model, plan, folder):
        errors.unknown = _FOLDED
        return
    for entry in (one for one in plan.entries if one.format):
        if is_ours:
            weight, values = _values(original, entry), _values(model, entry)
        else:
            weight, held = stored_values(original.get_parameter(entry.name)), held_tensor(model, entry)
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
        if steps_of(method).basis is not None:
            return True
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


def _values(model: Any, entry: PlanEntry) -> torch.Tensor:
    """A parameter's values as [..., out, in], packed or not. Those of a split model are read."""
    if (packed := (ref := parameter_ref(model, entry)).installed()) is None:
        return ref.weight()
    if home := home_of(packed):
        home.fetch()
    return packed.decode(torch.float32)

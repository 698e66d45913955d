"""Quantizes a model, and takes size and error from the bytes that were stored."""

import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qbench.backends.torch.clocks import wait_for
from qbench.backends.torch.kernel_log import note_subclasses, paths_of, third_party_notices
from qbench.backends.torch.loading import checkpoints, dtypes
from qbench.store.measurement_result import MeasurementResult, Weights
from qbench.store.samples import PlanRow
from qbench.system.errors import ran_out
from qbench_quantizers.activations.places import KV_CACHE
from qbench_quantizers.checkpoint.files import weight_files, weight_names
from qbench_quantizers.checkpoint.models import checkpoint_notices
from qbench_quantizers.common.devices import dtype_name
from qbench_quantizers.common.errors import QbenchError, first_line
from qbench_quantizers.compat.tensor_subclasses import allow_views
from qbench_quantizers.dispatch import plan_model, quantize
from qbench_quantizers.inference.narrowing import narrow
from qbench_quantizers.layers.blocks import blocks_of
from qbench_quantizers.packed import PackedTensor
from qbench_quantizers.plan import Plan, PlanEntry
from qbench_quantizers.planning.scheme import Scheme
from qbench_quantizers.quantize import warm_up_encoders
from qbench_quantizers.third_party.running import check_third_party, quantize_third_party

_CHUNK_ELEMENTS, _GPU_CHUNK_ELEMENTS = 1 << 20, 1 << 23


class Errors:
    """The squared error of each packed weight, and the time that finding it took."""

    def __init__(self, unknown: str | None = None) -> None:
        self.sums: dict[str, dict[str, float]] = {}
        self.unknown = unknown  # why some weights have none
        self.seconds = 0.0

    def add_packed(self, entry: PlanEntry, weight: Tensor, packed: PackedTensor) -> None:
        self._add(entry, weight, lambda indices: packed.decode_rows(indices.to(weight.device), torch.float32))

    def add_decoded(self, entry: PlanEntry, weight: Tensor, values: Tensor | None) -> None:
        if values is None:
            self.unknown = f"the library gives no way to the values of {entry.name}"
            return
        rows = values.reshape(-1, weight.shape[-1])
        self._add(entry, weight, lambda indices: rows[indices.to(rows.device)])

    def _add(self, entry: PlanEntry, weight: Tensor, rows_at: Callable[[Tensor], Tensor]) -> None:
        """Sums one weight's squared error. `rows_at` decodes rows, which are numbered through a stack's matrices."""
        wait_for(weight.device)  # or the encoding that is still under way would be taken off too
        start = time.perf_counter()
        *outer, columns = weight.shape
        place, elements = (weight.device, _GPU_CHUNK_ELEMENTS) if weight.is_cuda else ("cpu", _CHUNK_ELEMENTS)
        error, signal = torch.zeros(2, dtype=torch.float64, device=place)
        for indices in torch.arange(weight.numel() // columns, device=weight.device).split(max(1, elements // columns)):
            rows = weight.detach()[torch.unravel_index(indices, outer) if len(outer) > 1 else indices]
            original = rows.to(place).double().flatten()
            difference = rows_at(indices).to(place).flatten() - original
            error, signal = error + difference @ difference, signal + original @ original
        if (error + signal).isfinite():
            self.sums[entry.name] = {"squared_error": float(error), "squared_weight": float(signal)}
        else:
            self.unknown = f"{entry.name} is not finite"
        self.seconds += time.perf_counter() - start


def checkpoint_size(folder: Path) -> int | None:
    """The bytes of the files of weights that transformers reads, or else of those that `qbench.save` wrote."""
    files = weight_files(folder) if weight_names(folder) else folder.rglob("*.safetensors")
    return sum(file.stat().st_size for file in files) or None


def plan_rows(plan: Plan, errors: Mapping[str, dict[str, Any]] | None = None) -> list[PlanRow]:
    fields = [name for name in PlanRow.model_fields if not name.startswith("squared_")]
    return [
        PlanRow(**{name: getattr(entry, name) for name in fields}, **(errors or {}).get(entry.name, {}))
        for entry in plan.entries
    ]


def quantize_and_weigh(
    model: Any,
    scheme: Scheme | None,
    stored_dtype: torch.dtype | None,
    calibration: Iterable[Any] | None = None,
    probe: Callable[[], object] | None = None,
) -> MeasurementResult:
    """Quantizes in place, and returns the size and error. `probe` runs a model that takes more than token ids."""
    errors, floats = Errors(), plan_model(model, None)  # a file may store a tied weight twice
    if scheme is None:
        narrow(model)
        return describe_weights(model, floats, errors, 0.0, stored_dtype, floats.numel)
    device = next(model.parameters()).device
    if device.type == "cuda" and not scheme.outside:
        warm_up_encoders(model, scheme)
    if scheme.outside:
        check_third_party(model, scheme.outside)  # imports the library before the clock starts
    wait_for(device)
    start = _clock(model)
    if scheme.outside:
        plan = quantize_third_party(model, scheme.outside, observe=errors.add_decoded)
    else:
        plan = quantize(model, scheme, calibration=calibration, observe=errors.add_packed)
    if scheme.file and not errors.sums and any(entry.format for entry in plan.entries):
        errors.unknown = "the file's weights are rotated, and do not compare with the model's"
    wait_for(device)
    seconds = None if scheme.file else _clock(model) - start - errors.seconds
    narrow(model)
    if scheme.outside:
        try:
            check_inference(model, probe)
        except Exception as error:  # torchao packs weights that it cannot multiply by, and asserts as well as raises
            if ran_out(error):
                raise
            raise QbenchError(
                f"torchao: it packed this model, and cannot run it in {dtype_name(checkpoints.dtype_of(model))} on "
                f"{device.type}: {first_line(error)}. Choose another config, or leave out what it fails on."
            ) from None
        note_subclasses(model, plan)
    return describe_weights(model, plan, errors, seconds, stored_dtype, floats.numel)


def _clock(model: Any) -> float:
    """Seconds, on a clock that stands still while a split model's blocks are loaded."""
    return time.perf_counter() - (blocks.seconds if (blocks := blocks_of(model)) else 0)


def check_inference(model: Any, probe: Callable[[], object] | None = None) -> None:
    """Runs another library's model as the measurements will, which is in inference mode."""
    if probe is None:
        probe = partial(model, input_ids=torch.zeros(1, 2, dtype=torch.long, device=model.device), use_cache=False)
    with torch.inference_mode():
        try:
            probe()
        except RuntimeError as error:
            if "inference tensor" not in str(error):
                raise
            allow_views(model)
            probe()


def load_and_weigh(
    folder: Path,
    dtype: str | None,
    device: torch.device,
    trust_remote_code: bool,
    scheme: Scheme,
    device_map: Any,
    calibration: Iterable[Any] | None,
) -> tuple[Any, MeasurementResult]:
    """Loads a model over the devices of a `device_map`, packing each weight as it is read."""
    errors = Errors()
    model, stored_dtype, plan, seconds = checkpoints.load_packed(
        folder, dtype, device, trust_remote_code, scheme, device_map, errors.add_packed, calibration=calibration
    )
    narrow(model)
    return model, describe_weights(model, plan, errors, seconds, stored_dtype, plan.numel)


def describe_weights(
    model: Any, plan: Plan, errors: Errors, seconds: float | None, stored_dtype: torch.dtype | None, parameters: int
) -> MeasurementResult:
    """The result of the weights' step. `stored_dtype` and `parameters` are the float checkpoint's."""
    dtype = dtype_name(checkpoints.dtype_of(model))
    elsewhere = [f"{one.kind} {one.format}" for one in plan.quantizers if one.kind != KV_CACHE]
    weights = Weights(
        plan=plan_rows(plan, errors.sums),
        quantize_seconds=seconds,
        unknown_error=errors.unknown,
        dtype=dtype,
        float_dtype=dtypes.kept_dtype(model),
        checkpoint_dtype=None if stored_dtype is None else dtype_name(stored_dtype),
        checkpoint_bytes=None if stored_dtype is None else dtypes.checkpoint_bytes(model, parameters, stored_dtype),
        checkpoint_format=dtypes.checkpoint_format(model),
        head=plan.head_format or plan.head_dtype,
        activations=_listed([*(entry.activations for entry in plan.entries), *elsewhere]),
        kv_cache=_listed(one.format for one in plan.quantizers if one.kind == KV_CACHE),
        kernels=paths_of(model),
    )
    notices = [*plan.notices, *third_party_notices(model), *checkpoint_notices(model)]
    return MeasurementResult(weights=weights, notices=notices)


def _listed(names: Iterable[str | None]) -> str | None:
    return ", ".join(dict.fromkeys(filter(None, names))) or None

"""Quantizes a model, and takes size and error from the bytes that were stored."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from qbench.measure.clocks import wait_for
from qbench.measure.loading import dtype_name
from qbench.store.measurement import Measurement, Weights
from qbench.store.samples import PlanRow
from qbench_quantizers.model import kernel_paths, plan_model, quantize, warm_up_encoders
from qbench_quantizers.packed import PackedTensor
from qbench_quantizers.plan import Plan, PlanEntry
from qbench_quantizers.scheme import Scheme

_CHUNK_ELEMENTS, _GPU_CHUNK_ELEMENTS = 1 << 20, 1 << 23


def plan_rows(plan: Plan, errors: Mapping[str, dict[str, Any]] | None = None) -> list[PlanRow]:
    fields = [name for name in PlanRow.model_fields if not name.startswith("squared_")]
    return [
        PlanRow(**{name: getattr(entry, name) for name in fields}, **(errors or {}).get(entry.name, {}))
        for entry in plan.entries
    ]


def quantize_and_weigh(
    model: Any, scheme: Scheme | None, stored_dtype: torch.dtype | None, calibration: Iterable[Any] | None = None
) -> Measurement:
    dtype = dtype_name(model.dtype)
    errors: dict[str, dict[str, float]] = {}
    seconds, floats = 0.0, plan_model(model, None)  # a file may store a tied weight twice

    def observe(entry: PlanEntry, weight: torch.Tensor, packed: PackedTensor) -> None:
        nonlocal seconds
        wait_for(weight.device)  # or the encoding that is still under way would be taken off too
        start = time.perf_counter()
        errors[entry.name] = _squared_sums(weight, packed)
        seconds -= time.perf_counter() - start

    if scheme is None:
        plan = floats
    else:
        device = model.device
        if device.type == "cuda":
            warm_up_encoders(model, scheme)
        wait_for(device)
        start = time.perf_counter()
        plan = quantize(model, scheme, calibration=calibration, observe=observe)
        wait_for(device)
        seconds += time.perf_counter() - start
    weights = Weights(
        plan=plan_rows(plan, errors),
        quantize_seconds=None if scheme and scheme.file else seconds,
        dtype=dtype,
        checkpoint_dtype=None if stored_dtype is None else dtype_name(stored_dtype),
        checkpoint_bytes=None if stored_dtype is None else floats.numel * stored_dtype.itemsize,
        head=plan.head_format or dtype,
        kernels=kernel_paths(model),
    )
    return Measurement(weights=weights, notices=list(plan.notices))


def _squared_sums(weight: torch.Tensor, packed: PackedTensor) -> dict[str, float]:
    rows, columns = weight.shape
    place, elements = (weight.device, _GPU_CHUNK_ELEMENTS) if weight.is_cuda else ("cpu", _CHUNK_ELEMENTS)
    error, signal = torch.zeros(2, dtype=torch.float64, device=place)
    for indices in torch.arange(rows, device=weight.device).split(max(1, elements // columns)):
        original = weight.detach()[indices].to(place).double().flatten()
        difference = packed.decode_rows(indices, torch.float32).to(place).flatten() - original
        error, signal = error + difference @ difference, signal + original @ original
    return {"squared_error": float(error), "squared_weight": float(signal)}

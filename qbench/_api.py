"""`qbench.quantize` and `qbench.load`, with only their public arguments."""

import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qbench.artifacts.models import ModelRef, locate
from qbench.data.hub import Hub
from qbench.store.cache import Cache
from qbench_kernels.errors import QbenchError
from qbench_quantizers import dispatch
from qbench_quantizers.checkpoint.files import has_adapter
from qbench_quantizers.checkpoint.models import checkpoint_notices
from qbench_quantizers.plan import Plan
from qbench_quantizers.planning.scheme import Scheme, parse_scheme
from qbench_quantizers.saving.loading import folder_hint, load_quantizing, load_saved, local_folder
from qbench_quantizers.saving.manifest import MANIFEST
from qbench_quantizers.saving.placement import DeviceMap, MaxMemory
from qbench_quantizers.saving.streaming import can_stream


def quantize(
    model: nn.Module,
    scheme: str | Mapping[str, Any],
    *,
    calibration: Iterable[Any] | None = None,
    keep_float: bool = False,
) -> Plan:
    """Packs the model's weights in place, and returns what was done to each parameter.

    `scheme` is a name such as "int8" or "q4_k_m", or a dict with the keys of a suite's `[scheme.*]` table.
    `calibration` is for a scheme with a `method`: each item is a tensor, a tuple of arguments or a dict of them.
    `keep_float` keeps the float weights too, for `disable_quantization`.
    """
    parsed = parse_scheme(scheme)
    if parsed.runtime:
        raise QbenchError(f"runtime: a torch model cannot run in {parsed.runtime}. Remove runtime, or use a suite.")
    plan = dispatch.quantize(model, parsed, calibration=calibration, keep_float=keep_float)
    for notice in plan.notices:
        warnings.warn(notice, stacklevel=2)
    return plan


def load(
    folder: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    scheme: str | Mapping[str, Any] | None = None,
    device_map: DeviceMap | None = None,
    dtype: torch.dtype | str | None = None,
    max_memory: MaxMemory | None = None,
    offload_folder: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """The quantized model in a folder or on the hub. Its float weights are never built.

    `model` is a skeleton to fill, which may be on the meta device. A transformers model needs none.
    For a folder of calibration alone, it is the quantized model that takes the ranges.
    With a `scheme`, `folder` is a float transformers checkpoint, which is quantized tensor by tensor as it is read.
    It may also be an adapter, which is first merged into its base model.
    """
    parsed = None if scheme is None else _loading_scheme(scheme, model)
    place = local_folder(folder, revision)
    if place is None or (parsed is not None and has_adapter(place)):
        ref = ModelRef((place.resolve() if place else Path(folder)).name, os.fspath(folder), place, revision)
        place = _fetch(ref, parsed is None, trust_remote_code)
    placing = {"device_map": device_map, "max_memory": max_memory, "offload_folder": offload_folder}
    if parsed is None:
        return load_saved(place, model, dtype, trust_remote_code, mapped=False, **placing)
    done = load_quantizing(place, parsed, dtype, trust_remote_code, **placing)
    for notice in (*done.plan.notices, *checkpoint_notices(done.model)):
        warnings.warn(notice, stacklevel=2)
    return done.model


def _loading_scheme(scheme: str | Mapping[str, Any], model: nn.Module | None) -> Scheme:
    if model is not None:
        raise QbenchError("model: with a scheme, transformers builds the model. For your own, call qbench.quantize.")
    if not can_stream(parsed := parse_scheme(scheme)):
        raise QbenchError(
            "scheme: a method that needs calibration, a file, a runtime or another library cannot quantize while "
            'loading, nor can "rotate". Load the float model, and call qbench.quantize.'
        )
    return parsed


def _fetch(ref: ModelRef, is_saved: bool, trust_remote_code: bool) -> Path:
    try:
        source = locate(ref, Cache(), Hub())
    except QbenchError as error:
        raise QbenchError(f"{error}{'' if ref.folder else folder_hint(Path(ref.path))}") from None
    if is_saved and MANIFEST not in source.files:
        raise QbenchError(
            f'"{ref.path}" is not a folder, and the hub gave no {MANIFEST} for it. To quantize a float checkpoint as '
            'it loads, pass scheme="int8", say.'
        )
    # With a scheme, a saved model is refused, for which its weights are not needed.
    return source.fetch(weights=is_saved or MANIFEST not in source.files, trust_remote_code=trust_remote_code)

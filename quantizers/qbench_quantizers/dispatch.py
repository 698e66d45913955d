"""Plans and quantizes a torch model under any scheme: qbench's own formats, a GGUF file, or a third-party quantizer."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from qbench_quantizers.checkpoint.sources import note_sources
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.compat.save_pretrained import mark_quantized
from qbench_quantizers.methods.packing import Observer
from qbench_quantizers.packed_weight import PackedWeight
from qbench_quantizers.plan import Plan
from qbench_quantizers.planning.methods import IMATRIX
from qbench_quantizers.planning.scheme import Scheme, parse_scheme, refuse_cache_types, refuse_server
from qbench_quantizers.quantize import check_float, check_values_exist, for_model, pack_model, packing, plan_packing
from qbench_quantizers.saving.origin import remember
from qbench_quantizers.third_party.running import plan_third_party, quantize_third_party

if TYPE_CHECKING:
    from qbench_quantizers.gguf.conversion.attach import Attachment


def plan_model(model: nn.Module, scheme: Scheme | None) -> Plan:
    """The plan that `quantize` would carry out, or with no scheme the float baseline's. No weight's values are read."""
    refuse_server(scheme)
    refuse_cache_types(scheme)
    if scheme and scheme.outside:
        return plan_third_party(model, scheme.outside)
    check_float(model)
    return _attachment(model, scheme.path).plan if scheme and scheme.path else plan_packing(model, scheme)


def quantize(
    model: nn.Module,
    scheme: str | Mapping[str, Any] | Scheme,
    *,
    calibration: Iterable[Any] | None = None,
    observe: Observer | None = None,
    keep_float: bool = False,
    ready: Mapping[str, PackedWeight] | None = None,
) -> Plan:
    """Packs the model's weights in place, releasing each float weight, or each block's, before the next is encoded.

    `calibration` holds the model inputs that the scheme's method needs.
    `observe(entry, weight, packed)` sees each original weight, as [..., out, in], while its floats still exist.
    `ready` holds weights that `pack_weight` has packed already, by entry. Their floats may be on the meta device.
    A bad scheme, bad calibration or a weight that cannot be encoded raises before the model changes.
    """
    scheme = scheme if isinstance(scheme, Scheme) else parse_scheme(scheme)
    refuse_server(scheme)
    refuse_cache_types(scheme)
    _check_calibration(scheme, calibration)
    note_sources(model)
    if scheme.outside:
        plan = quantize_third_party(model, scheme.outside, keep_float=keep_float)
        for name in (name for entry in plan.entries if entry.format for name in (entry.name, *entry.aliases)):
            mark_quantized(model.get_submodule(name.rpartition(".")[0]))
        return plan
    check_float(model)
    scheme = for_model(model, scheme)
    if scheme.path:
        plan = _load_file(model, scheme.path, observe)
    else:
        plan = pack_model(model, scheme, calibration, observe, keep_float, ready or {})
    remember(model, scheme, plan)
    return plan


def _check_calibration(scheme: Scheme, calibration: Iterable[Any] | None) -> None:
    if scheme.needs_calibration and calibration is None:
        raise QbenchError(f'calibration: method = "{scheme.method}" needs data. Pass an iterable of model inputs.')
    if calibration is not None and not scheme.takes_calibration:
        cause = f'method = "{scheme.method}" needs none' if scheme.method else "the scheme has no method"
        raise QbenchError(
            f'calibration: {cause}, so the data would go unused. Add a method such as "gptq" or "{IMATRIX}", '
            "or leave it out."
        )


def _attachment(model: nn.Module, path: Path) -> "Attachment":
    from qbench_quantizers.gguf.conversion.attach import Attachment  # The gguf package is slow to import.

    return Attachment(model, path)


def _load_file(model: nn.Module, path: Path, observe: Observer | None) -> Plan:
    attachment = _attachment(model, path)
    plan = attachment.plan
    check_values_exist(model, plan.entries)
    notices = attachment.check_values()
    with packing(model, plan.entries):
        notices += attachment.load(observe)
    return replace(plan, notices=(*plan.notices, *notices))

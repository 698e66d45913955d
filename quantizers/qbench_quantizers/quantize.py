"""Plans and quantizes torch models."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from qbench_quantizers.activations.install import check_activations, install_activations
from qbench_quantizers.activations.places import placed
from qbench_quantizers.checkpoint.sources import note_sources
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.formats import Floats, Format, get_format
from qbench_quantizers.formats.base import needs_importance
from qbench_quantizers.layers.inventory import describe_model, is_encoder
from qbench_quantizers.layers.sites import Site, recount, site_of
from qbench_quantizers.layers.stored_dtypes import note_dtypes, round_to_labels, unlabelled
from qbench_quantizers.methods.calibration import kept_inputs, watch_rows
from qbench_quantizers.methods.imatrix import Recorded, collect_squares, importances
from qbench_quantizers.methods.joined import SharedPeaks
from qbench_quantizers.methods.layerwise import Layerwise
from qbench_quantizers.methods.packing import Learnt, Observer, as_original, balances, pack
from qbench_quantizers.packed import encode
from qbench_quantizers.packed_weight import PackedWeight
from qbench_quantizers.plan import Plan, PlanEntry
from qbench_quantizers.planning.methods.choice import IMATRIX, gives_importance, is_steered, unserved_notices
from qbench_quantizers.planning.methods.registry import Steps, steps_of
from qbench_quantizers.planning.planner import make_plan
from qbench_quantizers.planning.scheme import Scheme, parse_scheme
from qbench_quantizers.saving.guard import guard_saving, mark_quantized
from qbench_quantizers.saving.origin import origin_of, remember

if TYPE_CHECKING:
    from qbench_quantizers.gguf.conversion.attach import Attachment

# Far below 65504, where a float16 value or scale overflows, and far above a trained weight.
_SURELY_ENCODABLE = 1024.0
_WARM_UP_ROWS = 64


def plan_model(model: nn.Module, scheme: Scheme | None) -> Plan:
    """What `quantize` would do. The model may be on the meta device. With no scheme, the float baseline's plan.

    Which of a method's scales fold away is known only once the model has run, so none of those is counted here.
    """
    if scheme and scheme.outside:
        from qbench_quantizers.third_party.running import plan_outside

        return plan_outside(model, scheme.outside)
    _check_float(model)
    if scheme and scheme.path:
        return _attachment(model, scheme.path).plan
    scheme = scheme and _for_model(model, scheme)
    plan = make_plan(*describe_model(model), scheme)
    if scheme is None:
        return plan
    entries = tuple(_with_balance(model, entry, steps_of(scheme.method)) for entry in plan.entries)
    return check_activations(model, replace(plan, entries=entries), scheme, None)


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
    _check_calibration(scheme, calibration)
    note_sources(model)
    if scheme.outside:
        from qbench_quantizers.third_party.running import quantize_outside

        plan = quantize_outside(model, scheme.outside, keep_float=keep_float)
        for name in (name for entry in plan.entries if entry.format for name in (entry.name, *entry.aliases)):
            mark_quantized(model.get_submodule(name.rpartition(".")[0]))
        return plan
    _check_float(model)
    scheme = _for_model(model, scheme)
    if scheme.path:
        plan = _load_file(model, scheme.path, observe)
    else:
        plan = _quantize(model, scheme, calibration, observe, keep_float, ready or {})
    remember(model, scheme, plan)
    return plan


def pack_weight(
    entry: PlanEntry,
    weight: torch.Tensor,
    scheme: Scheme,
    observe: Observer | None = None,
    keep_float: bool = False,
    peak: float | None = None,
) -> PackedWeight:
    """One weight [..., out, in] by itself, for a scheme that needs no calibration."""
    return pack(entry, weight, steps_of(scheme.method), Learnt(peak=peak), observe, keep_float)


def warm_up_encoders(model: nn.Module, scheme: Scheme) -> None:
    """Encodes a few rows of each kind of weight, and keeps nothing: a GPU's first call compiles and checks a kernel."""
    if scheme.path or scheme.outside:
        return
    done = set()
    for entry in (one for one in plan_model(model, scheme).entries if one.format):
        rows, format = site_of(model, entry).weight()[..., :_WARM_UP_ROWS, :], get_format(str(entry.format))
        steered = needs_importance(format) or (gives_importance(scheme.method) and is_steered(entry, scheme))
        if (kind := (entry.format, rows.shape[-1], rows.dtype, steered)) not in done:
            done.add(kind)
            with suppress(QbenchError):  # `quantize` reports it
                encode(rows, format, torch.ones(rows.shape[-1]) if steered else None)


def kernel_paths(model: nn.Module) -> dict[str, str]:
    """For each format in the model, the code that its matmuls run on."""
    paths: dict[str, set[str]] = {}
    for module in model.modules():
        if isinstance(module, PackedWeight):
            packed = module.tensor()
            path = module.activations.kernel_path(packed) if module.reads_inputs else packed.kernel_path()
            paths.setdefault(module.format.name, set()).update(path.split(" and "))
    return {name: " and ".join(sorted(found)) for name, found in sorted(paths.items())}


def settle_weights(model: nn.Module) -> None:
    """RWKV divides some weights in place on its first forward in eval mode, which it cannot do once they are packed."""
    for module in model.modules():
        if callable(rescale := getattr(module, "_rescale_layers", None)):
            rescale()


def _for_model(model: nn.Module, scheme: Scheme) -> Scheme:
    return scheme.for_encoder() if scheme.is_plain and is_encoder(model) else scheme


def _quantize(
    model: nn.Module,
    scheme: Scheme,
    calibration: Iterable[Any] | None,
    observe: Observer | None,
    keep_float: bool,
    ready: Mapping[str, PackedWeight],
) -> Plan:
    # Static activations and fine-tuning read the inputs a second time.
    inputs = kept_inputs(calibration) if isinstance(calibration, Iterator) else calibration
    batches = None if isinstance(inputs, Recorded) else inputs
    plan = check_activations(model, make_plan(*describe_model(model), scheme), scheme, batches)
    steps, entries = steps_of(scheme.method), [entry for entry in plan.entries if entry.format]
    unpacked = [entry for entry in entries if entry.name not in ready]
    _check_values_exist(model, unpacked)
    for entry in unpacked:
        _check_encodable(model, entry, get_format(str(entry.format)))
    importance, notices = _importances(model, scheme, entries, inputs)
    notices += unserved_notices(entries, scheme.method)
    layerwise = Layerwise(model, entries, steps, batches) if steps.works_by_layer and batches is not None else None
    if steps.finetune and layerwise is None and batches is not None:
        watch_rows(model, {}, batches, lambda *_: None)  # to find faulty ones while the model is whole

    untrained: list[tuple[Site, torch.Tensor | None, Learnt]] = []

    def packed(site: Site, learnt: Learnt) -> PackedWeight:
        if steps.finetune:  # it needs the floats, and the codes are not yet final
            untrained.append((site, site.weight() if observe else None, replace(learnt, inputs={})))
            return pack(site.entry, site.weight(), steps, learnt, None, True)
        return pack(site.entry, site.weight(), steps, learnt, observe, keep_float)

    peaks = SharedPeaks(unpacked)
    settle_weights(model)
    with _changing(model, entries):
        if layerwise is not None:
            layerwise.run(packed, peaks)
            notices += layerwise.notices
        for entry in entries:
            if (site := site_of(model, entry)).installed() is None:
                learnt = Learnt(importance=importance.get(entry.name), peak=peaks.peak(model, entry.name))
                site.install(ready.get(entry.name) or packed(site, learnt))
        if steps.scaler is not None:  # its scales were folded into floats
            plan = _with_rounded_floats(model, plan)
        plan = install_activations(model, plan, scheme, batches)
        if steps.finetune and batches is not None:
            from qbench_quantizers.training.finetuning import distil

            notices += distil(model, batches, **asdict(steps.finetune))
        for site, original, learnt in untrained:
            trained = site.installed()
            assert trained is not None
            if observe is not None and original is not None:
                observe(site.entry, original, as_original(trained, learnt))
            trained.floats = trained.floats if keep_float else None
    return replace(recount(model, plan), notices=(*plan.notices, *notices))


def _with_rounded_floats(model: nn.Module, plan: Plan) -> Plan:
    """Rounds what stays float to the dtype that it ships in, and counts any that cannot be."""
    widened = round_to_labels(model)
    entries = (
        replace(one, dtype="float32", nbytes=4 * one.numel) if one.name in widened else one for one in plan.entries
    )
    return replace(plan, entries=tuple(entries))


def _check_calibration(scheme: Scheme, calibration: Iterable[Any] | None) -> None:
    if scheme.needs_calibration and calibration is None:
        raise QbenchError(f'calibration: method = "{scheme.method}" needs data. Pass an iterable of model inputs.')
    if calibration is not None and not scheme.takes_calibration:
        cause = f'method = "{scheme.method}" needs none' if scheme.method else "the scheme has no method"
        raise QbenchError(
            f'calibration: {cause}, so the data would go unused. Add a method such as "gptq" or "{IMATRIX}", '
            "or leave it out."
        )


def _importances(
    model: nn.Module, scheme: Scheme, entries: Sequence[PlanEntry], inputs: Iterable[Any] | None
) -> tuple[dict[str, Floats], list[str]]:
    if not gives_importance(scheme.method) or inputs is None:
        return {}, []
    sites = {entry.name: site_of(model, entry) for entry in entries if is_steered(entry, scheme)}
    return importances(inputs if isinstance(inputs, Recorded) else collect_squares(model, sites, inputs), sites)


def _with_balance(model: nn.Module, entry: PlanEntry, steps: Steps) -> PlanEntry:
    """Counts the float32 scales that a rotation holds."""
    if entry.format is None or steps.rotation is None:
        return entry
    shape = site_of(model, entry).weight().shape
    return replace(entry, nbytes=entry.nbytes + 4 * shape[:-2].numel() * shape[-1] * balances(steps, entry, shape[-1]))


def _check_float(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise QbenchError(f"model: expected a torch.nn.Module, not a {type(model).__name__}. Load the model first.")
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise QbenchError(f"{name or 'model'}: a TorchScript module's layers are fixed. Pass the eager model.")
        if isinstance(module, PackedWeight):
            raise QbenchError(
                f"{name}: the model is already quantized, and its float weights are gone. "
                "Load it again, or quantize a copy.deepcopy of the float model."
            )
    for name, module in model.named_modules():
        if origin_of(module) and any(placed(module)):
            raise QbenchError(
                f"{name or 'model'}: it already has the quantizers of a scheme, which a second plan would leave out. "
                "Load it again, and put all the keys into one scheme."
            )


def _attachment(model: nn.Module, path: Path) -> "Attachment":
    from qbench_quantizers.gguf.conversion.attach import (
        Attachment,  # Only files need the gguf package, which is slow to import.
    )

    with unlabelled(model):  # a file's floats are float32, whatever the checkpoint's
        return Attachment(model, path)


def _load_file(model: nn.Module, path: Path, observe: Observer | None) -> Plan:
    attachment = _attachment(model, path)
    plan = attachment.plan
    _check_values_exist(model, plan.entries)
    notices = attachment.check_values()
    with _changing(model, plan.entries):
        note_dtypes(model, {})
        notices += attachment.load(observe)
    return replace(plan, notices=(*plan.notices, *notices))


@contextmanager
def _changing(model: nn.Module, entries: Sequence[PlanEntry]) -> Iterator[None]:
    storages = {model.get_parameter(entry.name).untyped_storage().data_ptr() for entry in entries}
    try:
        yield
    except BaseException as error:
        if kernel_paths(model):
            left = (one for one in entries if one.format and site_of(model, one).installed() is None)
            name = next(left, entries[-1]).name
            error.add_note(f"qbench stopped at {name}, so the model is partly packed. Load it again.")
        raise
    finally:
        guard_saving(model)
    _release_shared_memory(model, storages)


def _check_values_exist(model: nn.Module, entries: Sequence[PlanEntry]) -> None:
    if name := next((entry.name for entry in entries if model.get_parameter(entry.name).is_meta), None):
        raise QbenchError(f"{name}: this weight is on the meta device and has no values. Load the weights first.")


def _check_encodable(model: nn.Module, entry: PlanEntry, format: Format) -> None:
    """Undoing a half-done job would need every float weight kept, so failures are looked for beforehand."""
    weight = site_of(model, entry).weight()
    low, high = torch.aminmax(model.get_parameter(entry.name).detach())
    if not (low > -_SURELY_ENCODABLE and high < _SURELY_ENCODABLE):  # true of NaN as well
        encode(weight, format, torch.ones(weight.shape[-1]) if needs_importance(format) else None, name=entry.name)


def _release_shared_memory(model: nn.Module, packed_storages: set[int]) -> None:
    """Tensors may be windows on one mapped file or flat buffer, where a single norm would keep every weight alive."""
    windows = [
        (tensor, (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()))
        for tensor in (*model.parameters(), *model.buffers())
        if _is_window(tensor, packed_storages)
    ]
    copies: dict[object, torch.Tensor] = {}
    for tensor, place in windows:
        if place not in copies:
            with torch.inference_mode(tensor.is_inference()):
                copies[place] = tensor.detach().clone()
        tensor.data = copies[place]


def _is_window(tensor: torch.Tensor, packed_storages: set[int]) -> bool:
    if type(tensor) not in (nn.Parameter, torch.Tensor) or tensor.layout != torch.strided or tensor.is_meta:
        return False
    storage = tensor.untyped_storage()
    # Memory that torch does not own cannot be resized. Packed planes are such memory too, but are already private.
    is_mapped = not storage.resizable() and tensor.dtype != torch.uint8
    return is_mapped or (storage.data_ptr() in packed_storages and storage.nbytes() > tensor.nbytes)

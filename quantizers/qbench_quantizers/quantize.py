"""Packs a torch model's weights in qbench's own formats. `dispatch` also serves files and third-party quantizers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from qbench_quantizers.activations.install import check_activations, install_activations
from qbench_quantizers.activations.places import placed
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.compat.model_building import settle_weights
from qbench_quantizers.compat.save_pretrained import guard_saving
from qbench_quantizers.formats import Floats, Format, get_format, needs_importance
from qbench_quantizers.layers.blocks import blocks_of, is_loaded
from qbench_quantizers.layers.inventory import describe_model, is_encoder
from qbench_quantizers.layers.parameters import ParameterRef, check_model, parameter_ref, recount
from qbench_quantizers.layers.stored_dtypes import round_to_labels
from qbench_quantizers.methods.calibration import CalibrationResult, kept_inputs, watch_rows
from qbench_quantizers.methods.imatrix import Recorded, collect_squares, importances
from qbench_quantizers.methods.joined import SharedPeaks
from qbench_quantizers.methods.layerwise import Layerwise
from qbench_quantizers.methods.packing import Observer, as_original, balances, pack
from qbench_quantizers.packed import encode
from qbench_quantizers.packed_weight import PackedWeight
from qbench_quantizers.plan import Plan, PlanEntry
from qbench_quantizers.planning.methods import Steps, steps_of, takes_importance, unserved_notices
from qbench_quantizers.planning.planner import make_plan
from qbench_quantizers.planning.scheme import Scheme
from qbench_quantizers.saving.origin import origin_of
from qbench_quantizers.training import distil

# Far below 65504, where a float16 value or scale overflows, and far above a trained weight.
_SURELY_ENCODABLE = 1024.0
_WARM_UP_ROWS = 64


def plan_packing(model: nn.Module, scheme: Scheme | None) -> Plan:
    """The plan that `pack_model` would carry out. The model may be on the meta device.

    Which of a method's scales fold away is known only once the model has run, so none of those is counted here.
    """
    scheme = scheme and for_model(model, scheme)
    plan = make_plan(*describe_model(model), scheme)
    if scheme is None:
        return plan
    entries = tuple(_with_balance(model, entry, steps_of(scheme.method)) for entry in plan.entries)
    return check_activations(model, replace(plan, entries=entries), scheme, None)


def pack_weight(
    entry: PlanEntry,
    weight: torch.Tensor,
    scheme: Scheme,
    observe: Observer | None = None,
    keep_float: bool = False,
    peak: float | None = None,
) -> PackedWeight:
    """Packs one weight [..., out, in] by itself, for a scheme that needs no calibration."""
    return pack(entry, weight, steps_of(scheme.method), CalibrationResult(peak=peak), observe, keep_float)


def warm_up_encoders(model: nn.Module, scheme: Scheme) -> None:
    """Encodes a few rows of each kind of weight, and keeps nothing: a GPU's first call compiles and checks a kernel."""
    if scheme.path or scheme.outside:
        return
    done = set()
    for entry in (one for one in plan_packing(model, scheme).entries if one.format):
        ref, format = parameter_ref(model, entry), get_format(str(entry.format))
        has_importance = takes_importance(entry, scheme.method, scheme.mix) or needs_importance(format)
        if (kind := (entry.format, ref.shape[-1], entry.dtype, has_importance)) not in done:
            done.add(kind)
            rows = ref.weight()[..., :_WARM_UP_ROWS, :]
            with suppress(QbenchError):  # `quantize` reports it
                encode(rows, format, torch.ones(rows.shape[-1]) if has_importance else None)


def kernel_paths(model: nn.Module) -> dict[str, str]:
    """For each format in the model, the code that its matmuls run on."""
    paths: dict[str, set[str]] = {}
    seen = set()
    for module in model.modules():
        if isinstance(module, PackedWeight):
            kind = module.format.name, module.shape, module.reads_inputs and module.activations.format_name
            if kind in seen and not is_loaded(module):  # asking would load all of a split model
                continue
            seen.add(kind)
            packed = module.tensor()
            path = module.activations.kernel_path(packed) if module.reads_inputs else packed.kernel_path()
            paths.setdefault(module.format.name, set()).update(path.split(" and "))
    return {name: " and ".join(sorted(found)) for name, found in sorted(paths.items())}


def for_model(model: nn.Module, scheme: Scheme) -> Scheme:
    """The scheme as it applies to this model: in an encoder, a format's name also packs the token table."""
    return scheme.for_encoder() if scheme.is_plain and is_encoder(model) else scheme


def pack_model(
    model: nn.Module,
    scheme: Scheme,
    calibration: Iterable[Any] | None,
    observe: Observer | None,
    keep_float: bool,
    ready: Mapping[str, PackedWeight],
) -> Plan:
    """Calibrates, packs and fine-tunes a float model in place. `dispatch.quantize` describes the arguments."""
    # Static activations and fine-tuning read the inputs a second time.
    inputs = kept_inputs(calibration) if isinstance(calibration, Iterator) else calibration
    batches = None if isinstance(inputs, Recorded) else inputs
    plan = check_activations(model, make_plan(*describe_model(model), scheme), scheme, batches)
    steps, entries = steps_of(scheme.method), [entry for entry in plan.entries if entry.format]
    unpacked = [entry for entry in entries if entry.name not in ready]
    check_values_exist(model, unpacked)
    for entry in unpacked if blocks_of(model) is None else ():  # a split model would be read twice for it
        _check_encodable(model, entry, get_format(str(entry.format)))
    notices = steps.basis.rotate(model, scheme, batches) if steps.basis is not None else []
    importance, idle = _importances(model, scheme, entries, inputs)
    notices += idle + unserved_notices(entries, scheme.method)
    layerwise = Layerwise(model, entries, steps, batches) if steps.works_by_layer and batches is not None else None
    if steps.finetune and layerwise is None and batches is not None:
        watch_rows(model, {}, batches, lambda *_: None)  # to find faulty ones while the model is whole

    untrained: list[tuple[ParameterRef, torch.Tensor | None, CalibrationResult]] = []

    def packed(ref: ParameterRef, result: CalibrationResult) -> PackedWeight:
        if steps.finetune:  # it needs the floats, and the codes are not yet final
            untrained.append(
                (ref, ref.weight() if observe else None, replace(result, inputs={}, target=None, curvature=None))
            )
            return pack(ref.entry, ref.weight(), steps, result, None, True)
        return pack(ref.entry, ref.weight() if layerwise else ref.stored_weight(), steps, result, observe, keep_float)

    peaks = SharedPeaks(unpacked)
    settle_weights(model)
    with packing(model, entries):
        if layerwise is not None:
            layerwise.run(packed, peaks)
            notices += layerwise.notices
        for entry in entries:
            if (ref := parameter_ref(model, entry)).installed() is None:
                result = CalibrationResult(importance=importance.get(entry.name), peak=peaks.peak(model, entry.name))
                ref.install(ready.get(entry.name) or packed(ref, result))
        if steps.scaler is not None or steps.basis is not None:  # they change floats too
            plan = _with_rounded_floats(model, plan)
        plan = install_activations(model, plan, scheme, batches)
        if steps.finetune and batches is not None:
            notices += distil(model, batches, steps, keep_float=keep_float)
        for ref, original, result in untrained:
            trained = ref.installed()
            assert trained is not None
            if observe is not None and original is not None:
                observe(ref.entry, original, as_original(trained, result))
            trained.floats = trained.floats if keep_float else None
    return replace(recount(model, plan), notices=(*plan.notices, *notices))


def _with_rounded_floats(model: nn.Module, plan: Plan) -> Plan:
    """Rounds what stays float to the dtype that it ships in, and counts any that cannot be."""
    widened = round_to_labels(model)
    entries = (
        replace(one, dtype="float32", nbytes=4 * one.numel) if one.name in widened else one for one in plan.entries
    )
    return replace(plan, entries=tuple(entries))


def _importances(
    model: nn.Module, scheme: Scheme, entries: Sequence[PlanEntry], inputs: Iterable[Any] | None
) -> tuple[dict[str, Floats], list[str]]:
    steered = [entry for entry in entries if takes_importance(entry, scheme.method, scheme.mix)]
    if not steered or inputs is None:
        return {}, []
    refs = {entry.name: parameter_ref(model, entry) for entry in steered}
    return importances(inputs if isinstance(inputs, Recorded) else collect_squares(model, refs, inputs), refs)


def _with_balance(model: nn.Module, entry: PlanEntry, steps: Steps) -> PlanEntry:
    """Counts the float32 scales that a rotation holds."""
    if entry.format is None or steps.rotation is None:
        return entry
    shape = parameter_ref(model, entry).shape
    return replace(entry, nbytes=entry.nbytes + 4 * shape[:-2].numel() * shape[-1] * balances(steps, entry, shape[-1]))


def check_float(model: nn.Module) -> None:
    """Refuses a model that cannot be quantized, or already is."""
    check_model(model)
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


@contextmanager
def packing(model: nn.Module, entries: Sequence[PlanEntry]) -> Iterator[None]:
    """A context in which the entries are packed. It notes a partial result on errors, and frees their memory after."""
    storages = {model.get_parameter(entry.name).untyped_storage().data_ptr() for entry in entries}
    try:
        yield
    except BaseException as error:
        if kernel_paths(model):
            left = (one for one in entries if one.format and parameter_ref(model, one).installed() is None)
            name = next(left, entries[-1]).name
            error.add_note(f"qbench stopped at {name}, so the model is partly packed. Load it again.")
        raise
    finally:
        guard_saving(model)
    _release_shared_memory(model, storages)


def check_values_exist(model: nn.Module, entries: Sequence[PlanEntry]) -> None:
    if name := next((entry.name for entry in entries if model.get_parameter(entry.name).is_meta), None):
        raise QbenchError(f"{name}: this weight is on the meta device and has no values. Load the weights first.")


def _check_encodable(model: nn.Module, entry: PlanEntry, format: Format) -> None:
    """Raises now if a weight cannot be encoded. Undoing a half-done job would need every float weight kept."""
    weight = parameter_ref(model, entry).weight()
    low, high = torch.aminmax(model.get_parameter(entry.name).detach())
    if not (low > -_SURELY_ENCODABLE and high < _SURELY_ENCODABLE):  # true of NaN as well
        encode(weight, format, torch.ones(weight.shape[-1]) if needs_importance(format) else None, name=entry.name)


def _release_shared_memory(model: nn.Module, packed_storages: set[int]) -> None:
    """Copies tensors out of a mapped file or flat buffer, where a single norm would keep every weight alive."""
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

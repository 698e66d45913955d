"""Plans and quantizes torch models."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import nn

from qbench_quantizers.activations.install import check_activations, install_activations
from qbench_quantizers.errors import QbenchError
from qbench_quantizers.formats import Format, get_format
from qbench_quantizers.formats.base import needs_importance
from qbench_quantizers.inventory import describe_model
from qbench_quantizers.methods.base import Calibrated
from qbench_quantizers.methods.choice import IMATRIX, is_steered
from qbench_quantizers.methods.imatrix import Recorded, calibrate_importance
from qbench_quantizers.packed import PackedTensor, encode
from qbench_quantizers.packed_weight import PackedWeight
from qbench_quantizers.plan import Plan, PlanEntry
from qbench_quantizers.planner import make_plan
from qbench_quantizers.scheme import Scheme, parse_scheme
from qbench_quantizers.sites import site_of

if TYPE_CHECKING:
    from qbench_quantizers.gguf.attach import Attachment

Observer = Callable[[PlanEntry, torch.Tensor, PackedTensor], None]

# Far below 65504, where a float16 value or scale overflows, and far above a trained weight.
_SURELY_ENCODABLE = 1024.0
_WARM_UP_ROWS = 64


def plan_model(model: nn.Module, scheme: Scheme | None) -> Plan:
    """What `quantize` would do. The model may be on the meta device. With no scheme, the float baseline's plan."""
    _check_float(model)
    if scheme and scheme.path:
        return _attachment(model, scheme.path).plan
    plan = make_plan(*describe_model(model), scheme)
    return check_activations(model, plan, scheme, None) if scheme else plan


def quantize(
    model: nn.Module,
    scheme: str | Mapping[str, Any] | Scheme,
    *,
    calibration: Iterable[Any] | None = None,
    observe: Observer | None = None,
    keep_float: bool = False,
) -> Plan:
    """Packs the model's weights in place, releasing each float weight before the next is encoded.

    `calibration` holds the model inputs that the scheme's method needs.
    `observe(entry, weight, packed)` sees each weight, as [out, in], while its floats still exist.
    A bad scheme, bad calibration or a weight that cannot be encoded raises before the model changes.
    """
    scheme = scheme if isinstance(scheme, Scheme) else parse_scheme(scheme)
    if scheme.needs_calibration and calibration is None:
        raise QbenchError(f'calibration: method = "{scheme.method}" needs data. Pass an iterable of model inputs.')
    if calibration is not None and not scheme.takes_calibration:
        raise QbenchError(
            f'calibration: the scheme has no method, so the data would go unused. Add method = "{IMATRIX}", '
            "or leave it out."
        )
    if scheme.path:
        return _load_file(model, scheme.path, observe)

    # Static activations read the inputs a second time.
    inputs = list(calibration) if isinstance(calibration, Iterator) else calibration
    batches = None if isinstance(inputs, Recorded) else inputs
    _check_float(model)
    plan = check_activations(model, make_plan(*describe_model(model), scheme), scheme, batches)
    work = [(entry, get_format(entry.format)) for entry in plan.entries if entry.format]
    _check_values_exist(model, [entry for entry, _ in work])
    for entry, format in work:
        _check_encodable(model, entry, format)
    method: Calibrated = _Nearest()
    if scheme.method and inputs is not None:
        watched = {entry.name: _matmuls(model, entry) for entry in plan.entries if is_steered(entry, scheme)}
        method = calibrate_importance(model, watched, inputs)
    _settle_weights(model)
    with _changing(model, [entry for entry, _ in work]):
        for entry, format in work:
            _pack(model, entry, format, method, observe, keep_float)
        plan = install_activations(model, plan, scheme, batches)
    return replace(plan, notices=(*plan.notices, *method.notices))


def warm_up_encoders(model: nn.Module, scheme: Scheme) -> None:
    """Encodes a few rows of each kind of weight, and keeps nothing: a GPU's first call compiles and checks a kernel."""
    if scheme.path:
        return
    done = set()
    for entry in (one for one in plan_model(model, scheme).entries if one.format):
        rows, format = site_of(model, entry).weight()[..., :_WARM_UP_ROWS, :], get_format(str(entry.format))
        steered = needs_importance(format) or (scheme.method is not None and is_steered(entry, scheme))
        if (kind := (entry.format, rows.shape[-1], rows.dtype, steered)) not in done:
            done.add(kind)
            with suppress(QbenchError):  # `quantize` reports it
                encode(rows, format, torch.ones(rows.shape[-1]) if steered else None)


def kernel_paths(model: nn.Module) -> dict[str, str]:
    """For each format in the model, the code that its matmuls run on."""
    paths: dict[str, set[str]] = {}
    for module in model.modules():
        if isinstance(module, PackedWeight):
            paths.setdefault(module.format.name, set()).add(module.tensor().kernel_path())
    return {name: " and ".join(sorted(found)) for name, found in sorted(paths.items())}


class _Nearest:
    notices = ()

    def encode(self, name: str, weight: torch.Tensor, format: Format) -> PackedTensor:
        return encode(weight, format, name=name)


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


def _attachment(model: nn.Module, path: Path) -> "Attachment":
    from qbench_quantizers.gguf.attach import Attachment  # Only files need the gguf package, which is slow to import.

    return Attachment(model, path)


def _load_file(model: nn.Module, path: Path, observe: Observer | None) -> Plan:
    _check_float(model)
    attachment = _attachment(model, path)
    plan = attachment.plan
    _check_values_exist(model, plan.entries)
    notices = attachment.check_values()
    with _changing(model, plan.entries):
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
        _guard_saving(model)
    _release_shared_memory(model, storages)


def _matmuls(model: nn.Module, entry: PlanEntry) -> list[nn.Module]:
    return [layer for layer in site_of(model, entry).layers if not isinstance(layer, nn.Embedding)]


def _check_values_exist(model: nn.Module, entries: Sequence[PlanEntry]) -> None:
    if name := next((entry.name for entry in entries if model.get_parameter(entry.name).is_meta), None):
        raise QbenchError(f"{name}: this weight is on the meta device and has no values. Load the weights first.")


def _check_encodable(model: nn.Module, entry: PlanEntry, format: Format) -> None:
    """Undoing a half-done job would need every float weight kept, so failures are looked for beforehand."""
    weight = site_of(model, entry).weight()
    low, high = torch.aminmax(model.get_parameter(entry.name).detach())
    if not (low > -_SURELY_ENCODABLE and high < _SURELY_ENCODABLE):  # true of NaN as well
        encode(weight, format, torch.ones(weight.shape[-1]) if needs_importance(format) else None, name=entry.name)


def _settle_weights(model: nn.Module) -> None:
    """RWKV divides some weights in place on its first forward in eval mode, which it cannot do once they are packed."""
    for module in model.modules():
        if callable(rescale := getattr(module, "_rescale_layers", None)):
            rescale()


def _pack(
    model: nn.Module, entry: PlanEntry, format: Format, method: Calibrated, observe: Observer | None, keep_float: bool
) -> None:
    site = site_of(model, entry)
    weight = site.weight()
    packed = method.encode(entry.name, weight, format)
    if observe is not None:
        observe(entry, weight, packed)
    site.install(PackedWeight(packed, like=weight, keep_float=keep_float))


def _guard_saving(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(module, "save_pretrained") and kernel_paths(module):
            module.__dict__["save_pretrained"] = _refuse_to_save


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise QbenchError(
        "save_pretrained: from_pretrained would load this quantized model with random weights in its packed layers. "
        "Save model.state_dict() with torch.save, and load it into a model quantized with the same scheme."
    )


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

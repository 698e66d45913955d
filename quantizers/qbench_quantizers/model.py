"""Plans and quantizes torch models."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import nn

from qbench_quantizers.errors import QbenchError
from qbench_quantizers.formats import get_format
from qbench_quantizers.inventory import describe_model
from qbench_quantizers.modules import PackedWeight, is_transposed, pack_layer
from qbench_quantizers.packed import PackedTensor, encode
from qbench_quantizers.plan import Plan, PlanEntry
from qbench_quantizers.planner import make_plan
from qbench_quantizers.scheme import Scheme, parse_scheme

Observer = Callable[[PlanEntry, torch.Tensor, PackedTensor], None]

# Far below 65504, where a float16 value or scale overflows, and far above a trained weight.
_SURELY_ENCODABLE = 1024.0


def plan_model(model: nn.Module, scheme: Scheme | None) -> Plan:
    """What `quantize` would do. The model may be on the meta device. With no scheme, the float baseline's plan."""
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
    return make_plan(*describe_model(model), scheme)


def quantize(model: nn.Module, scheme: str | Mapping[str, Any] | Scheme, *, observe: Observer | None = None) -> Plan:
    """Packs the model's weights in place, releasing each float weight before the next is encoded.

    `observe(entry, weight, packed)` sees each weight, as [out, in], while its floats still exist.
    A bad scheme or a weight that cannot be encoded raises before the model changes.
    """
    plan = plan_model(model, scheme if isinstance(scheme, Scheme) else parse_scheme(scheme))
    work = [(entry, entry.format) for entry in plan.entries if entry.format]
    for entry, format_name in work:
        _check_encodable(model, entry, format_name)
    _settle_weights(model)
    storages = {model.get_parameter(entry.name).untyped_storage().data_ptr() for entry, _ in work}
    try:
        for entry, format_name in work:
            _pack(model, entry, format_name, observe)
    except BaseException as error:
        if kernel_paths(model):
            error.add_note(f"qbench stopped at {entry.name}, so the model is partly packed. Load it again.")
        raise
    finally:
        _guard_saving(model)
    _release_shared_memory(model, storages)
    return plan


def kernel_paths(model: nn.Module) -> dict[str, str]:
    """For each format in the model, the code that its matmuls run on."""
    paths: dict[str, set[str]] = {}
    for module in model.modules():
        if isinstance(module, PackedWeight):
            paths.setdefault(module.format.name, set()).add(module.tensor().kernel_path())
    return {name: " and ".join(sorted(found)) for name, found in sorted(paths.items())}


def _layers(model: nn.Module, entry: PlanEntry) -> list[nn.Module]:
    """The distinct layers that hold an entry: two for a tied head, one for a layer that is used twice."""
    return list(dict.fromkeys(model.get_submodule(name.rpartition(".")[0]) for name in (entry.name, *entry.aliases)))


def _out_by_in(layer: nn.Module) -> torch.Tensor:
    weight = layer.get_parameter("weight").detach()
    return weight.T if is_transposed(layer) else weight


def _check_encodable(model: nn.Module, entry: PlanEntry, format_name: str) -> None:
    """Undoing a half-done job would need every float weight kept, so failures are looked for beforehand."""
    weight = model.get_parameter(entry.name).detach()
    if weight.is_meta:
        raise QbenchError(f"{entry.name}: this weight is on the meta device and has no values. Load the weights first.")
    low, high = torch.aminmax(weight)
    if not (low > -_SURELY_ENCODABLE and high < _SURELY_ENCODABLE):  # true of NaN as well
        encode(_out_by_in(_layers(model, entry)[0]), get_format(format_name), name=entry.name)


def _settle_weights(model: nn.Module) -> None:
    """RWKV divides some weights in place on its first forward in eval mode, which it cannot do once they are packed."""
    for module in model.modules():
        if callable(rescale := getattr(module, "_rescale_layers", None)):
            rescale()


def _pack(model: nn.Module, entry: PlanEntry, format_name: str, observe: Observer | None) -> None:
    layers = _layers(model, entry)
    weight = _out_by_in(layers[0])
    packed = encode(weight, get_format(format_name), name=entry.name)
    if observe is not None:
        observe(entry, weight, packed)
    shared = PackedWeight(packed, like=weight)
    for layer in layers:
        pack_layer(layer, shared)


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

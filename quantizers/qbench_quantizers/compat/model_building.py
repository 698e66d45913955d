"""The private members of transformers' models and configs that building, packing and saving a model need."""

import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

_IMPLEMENTATIONS = {"attention": "_attn_implementation_internal", "experts": "_experts_implementation_internal"}
_NAMES_CODE = re.compile(r"auto_map|trust_remote_code|_?(attn|experts)_implementation(_internal)?")


def is_own_code(kind: type) -> bool:
    """Whether a class comes from a checkpoint's own Python files."""
    return kind.__module__.startswith("transformers_modules.")


def meta_model(kind: Any, config: Any, dtype: torch.dtype | None, trust_remote_code: bool = False) -> Any:
    """Build a model on the meta device, with no weights. `kind` is a model's class or an Auto class."""
    from transformers import PreTrainedModel, initialization

    with torch.device("meta"), initialization.meta_device_safe_creation_ops():
        if issubclass(kind, PreTrainedModel):
            return kind._from_config(config, dtype=dtype)
        return kind.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)


def initialize_again(skeleton: Any) -> None:
    """Run the initializers of a model on the meta device, as loading it would."""
    from transformers import initialization

    for module in skeleton.modules():
        vars(module).pop("_is_hf_initialized", None)
    with torch.device("meta"), initialization.meta_device_safe_creation_ops():
        skeleton.initialize_weights()


def initialize_all_but(skeleton: Any, left: Iterable[Tensor]) -> None:
    """Give a model on the meta device its initial values on the CPU, apart from the parameters that are `left`."""
    made = {one: one for one in left}
    for module in skeleton.modules():
        vars(module).pop("_is_hf_initialized", None)
        for holder in (module._parameters, module._buffers):
            for name, one in holder.items():
                if one is not None and one.is_meta:
                    if one not in made:
                        zeros = torch.zeros_like(one, device="cpu")
                        made[one] = nn.Parameter(zeros, False) if isinstance(one, nn.Parameter) else zeros
                    holder[name] = made[one]
    skeleton.initialize_weights()


def is_transformers(model: nn.Module) -> bool:
    """Whether transformers built the model. It does not import transformers, which takes seconds."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    return base is not None and isinstance(model, base)


def compute_buffers(model: Any, saved: Collection[str]) -> None:
    """Fill the non-persistent buffers that are not among the `saved` names, as `from_pretrained` does.

    A buffer that its initializer does not write stays on the meta device.
    """
    owners = {path: module for path, module in model.named_modules() if is_transformers(module)}
    for path, module in model.named_modules():
        for name in module._non_persistent_buffers_set:
            empty = module._buffers.get(name)
            if empty is None or not empty.is_meta or f"{path}.{name}".removeprefix(".") in saved:
                continue
            owner = owners[max((one for one in owners if f".{path}.".startswith(f".{one}." * bool(one))), key=len)]
            tries = [torch.full_like(empty, fill, device="cpu") for fill in (0, 1)]
            try:
                for one in tries:
                    module._buffers[name] = one
                    owner._init_weights(module)
            finally:
                module._buffers[name] = tries[0] if torch.equal(*tries) else empty


def implementations(config: Any, kind: str) -> dict[str, str]:
    """Return the chosen "attention" or "experts" implementation by sub-config, with "" for the config itself."""
    return {path: chosen for path, part in _configs(config) if (chosen := getattr(part, _IMPLEMENTATIONS[kind], None))}


def set_implementations(config: Any, kind: str, chosen: Mapping[str, str]) -> None:
    for path, part in _configs(config):
        setattr(part, _IMPLEMENTATIONS[kind], chosen.get(path))


def _configs(config: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    yield path, config
    for name in config.sub_configs:
        if hasattr(part := getattr(config, name, None), "sub_configs"):
            yield from _configs(part, f"{path}.{name}".removeprefix("."))


def without_code(value: Any) -> Any:
    """Return a config's JSON without the keys, at any depth, that can name code to be fetched or imported."""
    if isinstance(value, list):
        return [without_code(one) for one in value]
    if not isinstance(value, dict):
        return value
    return {key: without_code(one) for key, one in value.items() if not _NAMES_CODE.fullmatch(key)}


def loaded_commit(config: Any) -> str | None:
    """Return the hub commit that a config was loaded from. Later releases of transformers 5 do not record it."""
    return getattr(config, "_commit_hash", None)


def is_declared_extra(model: Any, name: str) -> bool:
    """Whether the model's class lists the tensor among those that its checkpoints hold and it does not use."""
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_unexpected or ())


def device_map_hints(model: nn.Module) -> tuple[list[str], Any]:
    """Return the classes that must not be split over devices, and the arguments that must stay where they are."""
    return sorted(getattr(model, "_no_split_modules", None) or ()), getattr(model, "_skip_keys_device_placement", None)


def rescales_weights(module: nn.Module) -> bool:
    """Whether the module rescales its weights in place as it runs, as RWKV does."""
    return hasattr(module, "_rescale_layers")


def is_rebuilt_by(method: str, module: nn.Module) -> bool:
    """Whether transformers swaps the module for one of another layout when it loads this quantization method."""
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

    return method in MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__, {}).get("quantization_methods", ())


def settle_weights(model: nn.Module) -> None:
    """Lets RWKV rescale its weights now. It would do so in place on its first forward, which packed ones refuse."""
    for module in model.modules():
        if callable(rescale := getattr(module, "_rescale_layers", None)):
            rescale()


def experts_implementation(config: Any) -> Any:
    """The name under which the experts registry holds the function that runs this config's experts."""
    return config._experts_implementation


def experts_activation(experts: Any, x: Tensor, *, gated: bool) -> Any:
    """What a module of the experts registry does between its up and down projections."""
    return experts._apply_gate(x) if gated else experts.act_fn(x)


def post_expert_norm(experts: Any, outputs: Tensor, chosen: Tensor) -> Tensor:
    """Normalizes each row of `outputs` for the expert that it came from, in the few models that do."""
    has_norm = getattr(experts, "has_post_expert_norm", False)
    return cast(Tensor, experts._apply_post_expert_norm(outputs, chosen)) if has_norm else outputs

"""Loads a float checkpoint through transformers, and refuses one that would not be the model that was saved."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from qbench_quantizers.checkpoint.files import CONFIG, has_adapter, quantization_config, read_table
from qbench_quantizers.checkpoint.quantized.folder import drop_quantization, layout_of
from qbench_quantizers.checkpoint.quantized.layout import UnknownVariantError
from qbench_quantizers.checkpoint.tensors import UNLOADABLE, float_tensors, is_buffer, quantized_folder
from qbench_quantizers.common.errors import QbenchError, first_line
from qbench_quantizers.compat.checkpoint_loading import on_load_report, replacing_tensors
from qbench_quantizers.compat.model_building import is_declared_extra

_LEFT_OUT = "_qbench_left_out"
_SWITCH = "--trust-remote-code"
_OWN_CONFIG = "Use the config that was saved with these weights."
# Modules beside the network that is run: encoders of images and sound, further predictors, and other tasks' heads.
_SIDE_MODULE = re.compile(
    r"\w*(vision|visual|image|audio|speech|multi_?modal|mtp|nextn|medusa)\w*|mm_projector|talker|token2wav|pooler|cls"
    r"|(lm|v|value)_head|score|classifier|summary|multiple_choice_head|masked_spec_embed|mask_token"
)
_LAYER = re.compile(r"(.*?\blayers\.(\d+))\.")
_PREDICTOR_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")


def untrusted(switch: str = _SWITCH) -> QbenchError:
    return QbenchError(f"the checkpoint comes with its own code. Pass {switch} if you trust it.")


def refusal(error: Exception, what: str, switch: str = _SWITCH) -> QbenchError:
    """Reword one of transformers' errors. `switch` is the option by which a user trusts a checkpoint's own code."""
    if "trust_remote_code" in str(error):
        return untrusted(switch)
    return QbenchError(f"{what}: {first_line(error)}.")


@contextmanager
def refusing(what: str, switch: str = _SWITCH) -> Iterator[None]:
    """Turn any failure but a lack of memory into a `refusal`. Configs and checkpoints' own code can raise anything."""
    try:
        yield
    except (QbenchError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise refusal(error, what, switch) from error


def auto_config(folder: Path, trust_remote_code: bool) -> Any:
    """Return the config of any checkpoint, float or quantized, with transformers' own errors."""
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)


def read_config(folder: Path, trust_remote_code: bool, switch: str = _SWITCH) -> Any:
    """Return the config of a float checkpoint, or of one released in small floats such as FP8. Its weights need not
    be there yet.
    """
    if has_adapter(folder):
        raise QbenchError(f"{folder} holds an adapter that is not merged. Load it with qbench.load, or in a suite.")
    read_table(folder / CONFIG)
    with refusing(f"{CONFIG} cannot be read", switch):
        config = auto_config(folder, trust_remote_code)
    if quantization_config(folder) is None:
        return config
    try:
        layout = layout_of(folder)
    except UnknownVariantError as error:
        raise QbenchError(f"{error} So it cannot be the model: give it to a scheme as its `checkpoint`.") from None
    if layout is None or layout.has_integers:
        raise QbenchError(
            "the checkpoint is already quantized, and not to FP8 or 4-bit floats as a release may be. Name its float "
            "original, and give this one to a scheme as its `checkpoint`."
        )
    return drop_quantization(config)


def saved_class(folder: Path, config: Any, trust_remote_code: bool) -> Any:
    """Return the model class that the config names."""
    import transformers
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    named = (getattr(config, "architectures", None) or [""])[0]
    own = {key: one for key, one in getattr(config, "auto_map", {}).items() if key.startswith("AutoModel")}
    reference = next((one for one in own.values() if one.endswith(f".{named}")), own.get("AutoModelForCausalLM"))
    if reference and trust_remote_code:
        return get_class_from_dynamic_module(reference, str(folder))
    found = getattr(transformers, named, None) if named else None
    if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
        return found
    for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
        if not reference and type(config) in mapping and isinstance(mapping[type(config)], type):
            return mapping[type(config)]
    raise ValueError("trust_remote_code" if reference else f'transformers has no model "{named}"')


def read_model(kind: Any, folder: Path, *, optional: str | tuple[str, ...] = (), **options: Any) -> Any:
    """Load a model. Refuse a checkpoint that lacks a weight, holds one that has no place, or cannot be decoded.

    The weights whose names start with `optional` may be absent, or of another shape.
    """
    stored = float_tensors(folder)
    if coded := quantized_folder(folder):
        if "config" not in options:
            options["config"] = drop_quantization(auto_config(folder, options.get("trust_remote_code", False)))
        with replacing_tensors(coded.hidden, {name: partial(coded.decode, name) for name in coded.weights}):
            model, report = from_pretrained(kind, folder, optional, **options)
    else:
        model, report = from_pretrained(kind, folder, optional, **options)
    if missing := [name for name in report["missing_keys"] if not name.startswith(optional)]:
        raise QbenchError(
            f"the checkpoint lacks {len(missing)} of the model's weights, such as {min(missing)}; they would be "
            f"random. {_OWN_CONFIG}"
        )
    prefix = f"{model.base_model_prefix}."
    held = {name.removeprefix(prefix) for name in model.state_dict()}
    # transformers does not report the tensors that a class is known to skip.
    skipped = [name for name in stored if is_declared_extra(model, name) and name.removeprefix(prefix) not in held]
    unexpected = [name for name in report["unexpected_keys"] if not (coded and coded.is_idle(name))]
    vars(model)[_LEFT_OUT] = check_left_out(model, {*unexpected, *skipped})
    return model


def left_out(model: object) -> dict[str, str]:
    """Map each checkpoint tensor that `read_model` did not load to the module that it belongs to."""
    return dict(vars(model).get(_LEFT_OUT, {}))


def checkpoint_notices(model: object) -> list[str]:
    return left_out_notices(left_out(model))


def left_out_notices(modules: Mapping[str, str]) -> list[str]:
    parts = ", ".join(dict.fromkeys(modules.values()))
    notice = f"{len(modules)} of the checkpoint's tensors are left out, as this model does not run {parts}."
    return [notice] if modules else []


def from_pretrained(
    kind: Any, folder: Path, optional: str | tuple[str, ...] = (), **options: Any
) -> tuple[Any, Mapping[str, Any]]:
    """Return the model and transformers' loading report. A tensor that does not fit is named, unless `optional`."""

    def check(mismatched: Any, unjoined: Any) -> None:
        if misfits := [one for one in mismatched if not one[0].startswith(optional)]:
            raise QbenchError(f"{UNLOADABLE}: {wrong_shape(*min(misfits))}")
        if unjoined:
            raise QbenchError(
                f"the checkpoint's tensors cannot be joined into {min(unjoined)}: some are missing, or differ in "
                "shape. Download or save the checkpoint again."
            )

    options |= {"output_loading_info": True, "ignore_mismatched_sizes": bool(optional)}
    with on_load_report(check):
        model, report = kind.from_pretrained(folder, **options)
    return model, report


def wrong_shape(name: str, found: Any, expected: Any) -> QbenchError:
    return QbenchError(f"{name} has the shape {list(found)}, but {CONFIG} calls for {list(expected)}. {_OWN_CONFIG}")


def check_left_out(model: Any, names: Iterable[str]) -> dict[str, str]:
    """Map each tensor that `model` has no place for to the side module that holds it, such as a vision tower.

    Buffers are passed over. Any other tensor is of a network that the config does not describe, and is refused.
    """
    parts = {name: side_module(model, name) for name in sorted(names) if not is_buffer(name)}
    if strays := [name for name, part in parts.items() if part is None]:
        raise QbenchError(
            f"the checkpoint holds {len(strays)} tensor{'s' * (len(strays) > 1)} that config.json has no place for, "
            f"such as {strays[0]}; the model would run without them. {_OWN_CONFIG}"
        )
    return {name: str(part) for name, part in parts.items()}


def side_module(model: Any, name: str) -> str | None:
    """The outermost module on the tensor's path that the model lacks, if the model is whole without it."""
    steps, config = name.split("."), model.config
    depth = max(depth_in(root, steps) for root in (model, model.base_model))
    if name.startswith(f"{model.base_model_prefix}."):
        depth = max(depth, 1 + depth_in(model.base_model, steps[1:]))
    part, in_a_layer = ".".join(steps[: depth + 1]), any(step.isdigit() for step in steps[: depth + 1])
    if is_declared_extra(model, name) or (not in_a_layer and _SIDE_MODULE.fullmatch(steps[depth])):
        return part
    if depth == 0 and _is_of_another_class(model):
        return part
    text, layer = config.get_text_config(), _LAYER.match(name)
    predictors = max(getattr(text, key, None) or 0 for key in _PREDICTOR_COUNTS)
    return layer[1] if predictors and layer and 0 <= int(layer[2]) - text.num_hidden_layers < predictors else None


def _is_of_another_class(model: Any) -> bool:
    """Whether a class that transformers or the checkpoint's code has saved it, with a head or a decoder of its own."""
    import transformers

    saved_by, own = (model.config.architectures or [""])[0], getattr(model.config, "auto_map", None) or {}
    is_known = hasattr(transformers, saved_by) or any(str(one).endswith(f".{saved_by}") for one in own.values())
    return is_known and saved_by != type(model).__name__


def depth_in(module: Any, steps: list[str]) -> int:
    """How many of the path's first steps lead through modules that exist."""
    for depth, step in enumerate(steps[:-1]):
        if (module := module._modules.get(step)) is None:
            return depth
    return len(steps) - 1

"""Loads checkpoints through transformers, refusing those that would give figures with no meaning."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from qbench.backends.torch.loading import dtypes
from qbench.system.errors import ran_out, shortage
from qbench_kernels.errors import QbenchError
from qbench_quantizers.checkpoint.models import read_config, read_model, untrusted
from qbench_quantizers.checkpoint.models import refusal as refusal
from qbench_quantizers.checkpoint.tokenizer import read_tokenizer
from qbench_quantizers.common.devices import dtype_name
from qbench_quantizers.common.heap import return_freed_pages
from qbench_quantizers.compat.checkpoint_loading import reading_unmapped
from qbench_quantizers.compat.model_building import meta_model
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.inference.narrowing import narrow
from qbench_quantizers.methods.packing import Observer
from qbench_quantizers.plan import Plan
from qbench_quantizers.planning.scheme import Scheme
from qbench_quantizers.saving import streaming
from qbench_quantizers.saving.architecture import UntrustedCodeError
from qbench_quantizers.saving.contents import current_plan
from qbench_quantizers.saving.loading import load_saved as read_saved
from qbench_quantizers.saving.manifest import is_saved
from qbench_quantizers.saving.origin import origin_of
from qbench_quantizers.saving.placement import NoRoomError, Placement

# Of the change at the later position. Experts that are batched otherwise round otherwise, so it is not quite zero.
_MOST_LEAK = 0.05
_BIDIRECTIONAL = {"use_bidirectional_attention": (True, "all"), "is_causal": (False,)}
_OTHER_HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")
_CPU = torch.device("cpu")
_NAME_ITS_WORKLOAD = "In a suite, another kind of model needs a `workload`."


def auto_class(config: Any) -> Any:
    """The class that loads the checkpoint. A vision-language model with no class for text alone is loaded whole."""
    return AutoModelForImageTextToText if _takes_images(config) else AutoModelForCausalLM


def check_causal_config(config: Any) -> None:
    text = config.get_text_config()
    for key, values in _BIDIRECTIONAL.items():
        if (value := getattr(text, key, None)) in values:
            raise _not_causal(f'config.json sets {key} to {value}, so "{config.model_type}"')
    saved_by, own = (config.architectures or [""])[0], getattr(config, "auto_map", None) or {}
    # Its own code may attend in both directions, as LLM2Vec's does, and transformers' class would run in its place.
    is_own_encoder = "For" not in saved_by and str(own.get("AutoModel")).endswith(f".{saved_by}")
    if saved_by.endswith(_OTHER_HEADS) or (is_own_encoder and "AutoModelForCausalLM" not in own):
        raise QbenchError(
            f"the checkpoint is of a {saved_by}, which is not a causal language model. In a suite, give it a "
            "`workload`."
        )


def check_causal(model: Any) -> None:
    """Refuses a model in which a token changes the output before it: it would see what it is to predict.

    Not every config says so. PaliGemma's and XLNet's do not, nor need one with its own code.
    """
    check_causal_config(model.config)
    origin = origin_of(model)
    if origin and (origin.plan.quantizers or any(entry.activations for entry in origin.plan.entries)):
        return  # rounded activations magnify the least difference in arithmetic, and the float model is checked
    with torch.no_grad():
        check_trials(model, *(trial() for trial in causal_trials(model)))


def causal_trials(model: Any) -> list[Callable[[], torch.Tensor]]:
    """Two passes that differ in their second token. Each gives [2, vocabulary] logits."""

    def trial(*ids: int) -> torch.Tensor:
        logits: torch.Tensor = model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits
        return logits[0].float()

    middle = model.config.get_text_config().vocab_size // 2
    return [partial(trial, middle, middle + 1), partial(trial, middle, middle - 1)]


def check_trials(model: Any, one: torch.Tensor, other: torch.Tensor) -> None:
    earlier, later = (one - other).nan_to_num().norm(dim=-1)
    if earlier > _MOST_LEAK * later:
        raise _not_causal(f'"{model.config.model_type}"')


def _not_causal(model: str) -> QbenchError:
    return QbenchError(
        f"{model} lets a token see the text after it, and so is not a causal language model. In a suite, give an "
        "encoder a `workload`. Quantize any other from Python."
    )


def _takes_images(config: Any) -> bool:
    if "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ()):
        return False
    kind = config.model_type
    return kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def has_encoder(config: Any) -> bool:
    """Whether the model has an encoder. transformers would build it as a "causal" model that sees later tokens."""
    masked = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
    return masked or bool(getattr(config, "is_encoder_decoder", False))


def dtype_of(model: torch.nn.Module) -> torch.dtype:
    """The dtype that a module computes in, whether it is packed or not."""
    if isinstance(declared := getattr(model, "dtype", None), torch.dtype):
        return declared
    return next((one.dtype for one in model.parameters() if one.is_floating_point()), torch.float32)


def load_config(folder: Path, trust_remote_code: bool) -> Any:
    """The config of a causal language model. Any other kind is refused."""
    if has_encoder(config := load_any_config(folder, trust_remote_code)):
        raise QbenchError(f'"{config.model_type}" is not a causal language model. {_NAME_ITS_WORKLOAD}')
    return config


def load_any_config(folder: Path, trust_remote_code: bool) -> Any:
    if is_saved(folder):
        raise QbenchError(
            "qbench.save wrote it, so it cannot be a baseline. Name its float original, and give this folder to a "
            "scheme as its `checkpoint`."
        )
    return read_config(folder, trust_remote_code)


def load_skeleton(folder: Path, dtype: str | None, trust_remote_code: bool) -> Any:
    """The model's structure with no weights behind it. With no dtype, plans count its floats as they are stored."""
    config = load_config(folder, trust_remote_code)
    try:
        model = meta_model(auto_class(config), config, getattr(torch, dtype or "float32"), trust_remote_code)
    except ValueError as error:
        what = f'transformers cannot build a causal language model from "{config.model_type}". {_NAME_ITS_WORKLOAD}'
        raise refusal(error, f"{what} The cause") from None
    if dtype is None:
        dtypes.note_checkpoint(model, folder)
    return model


def load_model(
    folder: Path, dtype: str | None, device: torch.device, trust_remote_code: bool, device_map: Any = None
) -> tuple[Any, torch.dtype]:
    """The model, and the checkpoint's dtype.

    With no dtype it is in the checkpoint's. On a CPU it is in float32, and labelled with the checkpoint's.
    """
    stored, chosen = dtypes_of(folder, dtype, device, trust_remote_code)
    read = partial(read_float, folder, chosen, dtypes.keeps_stored_dtypes(dtype, device), trust_remote_code)
    if device_map is not None:
        # As a quantized model is placed, so that the two are timed alike.
        with needing_room():
            placement = Placement(load_skeleton(folder, dtype_name(chosen), trust_remote_code), {}, device_map)
        return streaming.read_placed(read, placement).eval().requires_grad_(False), stored
    with reading_unmapped(threads=device.type != "cpu"):
        model = read({"": device} if device.type == "cuda" else None)
    return _settled(model, device), stored


def load_narrow(folder: Path, trust_remote_code: bool) -> tuple[Any, Plan]:
    """The baseline on a CPU, and its plan. It never takes the room of its float32 weights."""
    stored = dtypes.checkpoint_dtypes(load_skeleton(folder, "float32", trust_remote_code), folder)
    read = partial(read_float, folder, torch.float32, True, trust_remote_code)
    model = _settled(streaming.read_narrow(read, stored), _CPU)
    plan = plan_model(model, None)
    narrow(model)
    return model, plan


def load_as(
    kind: Any, folder: Path, dtype: str | None, device: torch.device, trust_remote_code: bool, unused: str | None
) -> tuple[Any, torch.dtype]:
    """Loads a model into any of transformers' classes. The checkpoint may lack the weights under `unused`."""
    with reading_weights(), reading_unmapped(threads=device.type != "cpu"):
        load_any_config(folder, trust_remote_code)
        stored = dtypes.checkpoint_dtype(folder)
        options = {"dtype": dtypes.choose_dtype(dtype, stored, device), "trust_remote_code": trust_remote_code}
        model = read_model(kind, folder, optional=unused or (), **options)
    dtypes.note_checkpoint(model, folder, label=dtypes.keeps_stored_dtypes(dtype, device))
    return _settled(model, device), stored


def _settled(model: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        # One tensor left in a file's mapping would keep all of its pages resident after the rest are packed.
        # torch's own memory, which alone can be resized, is also aligned as its matmuls like it.
        for tensor in (*model.parameters(), *model.buffers()):
            if not tensor.untyped_storage().resizable():
                return_freed_pages()
                tensor.data = tensor.data.clone()
        return_freed_pages()
        for parameter in model.parameters():  # each goes when it is packed
            weakref.finalize(parameter.untyped_storage(), return_freed_pages).atexit = False
    return model.to(device).eval().requires_grad_(False)


def load_packed(
    folder: Path,
    dtype: str | None,
    device: torch.device,
    trust_remote_code: bool,
    scheme: Scheme,
    device_map: Any = None,
    observe: Observer | None = None,
    calibration: Iterable[Any] | None = None,
) -> tuple[Any, torch.dtype, Plan, float]:
    """Packs each weight as it is read. Also gives the checkpoint's dtype, the plan, and the seconds of quantizing."""
    stored, chosen = dtypes_of(folder, dtype, device, trust_remote_code)
    label = dtypes.keeps_stored_dtypes(dtype, device)
    skeleton = load_skeleton(folder, None if label else dtype_name(chosen), trust_remote_code)
    with needing_room():
        sizes = streaming.packed_bytes(plan_model(skeleton, scheme))
        placement = Placement(skeleton, sizes, device if device_map is None else device_map)
    read = partial(read_float, folder, chosen, label, trust_remote_code)
    done = streaming.stream(read, skeleton, scheme, placement, observe, calibration)
    return done.model.eval().requires_grad_(False), stored, done.plan, done.seconds


def load_saved(
    folder: Path, dtype: str | None, device: torch.device, trust_remote_code: bool, device_map: Any = None
) -> tuple[Any, Plan]:
    """Loads a folder that `qbench.save` wrote. With no dtype, it runs in the one that it was saved in."""
    try:
        with needing_room():
            where = device if device_map is None else device_map
            model = read_saved(folder, None, dtype, trust_remote_code, device_map=where)
    except UntrustedCodeError:
        raise untrusted() from None
    return model.requires_grad_(False), current_plan(model)


def dtypes_of(
    folder: Path, requested: str | None, device: torch.device, trust_remote_code: bool
) -> tuple[torch.dtype, torch.dtype]:
    """The checkpoint's dtype, and the one to compute in."""
    load_config(folder, trust_remote_code)
    stored = dtypes.checkpoint_dtype(folder)
    return stored, dtypes.choose_dtype(requested, stored, device)


def read_float(folder: Path, dtype: torch.dtype, label: bool, trust_remote_code: bool, device_map: Any = None) -> Any:
    """The model as transformers reads it. With `label`, plans count its floats as the checkpoint stores them."""
    kind = auto_class(load_config(folder, trust_remote_code))
    with reading_weights():
        model = read_model(kind, folder, dtype=dtype, device_map=device_map, trust_remote_code=trust_remote_code)
    dtypes.note_checkpoint(model, folder, label=label)
    return model


@contextmanager
def reading_weights() -> Iterator[None]:
    """Rewords any other library's failure to load weights."""
    try:
        yield
    except Exception as error:  # safetensors, pickle and transformers each have their own
        if isinstance(error, QbenchError) or ran_out(error):
            raise
        raise refusal(error, "the weights cannot be loaded") from None


@contextmanager
def needing_room() -> Iterator[None]:
    """Reports weights that would be offloaded as a lack of memory, since timing them would time the disk."""
    try:
        yield
    except NoRoomError:
        raise shortage("memory", "device_map would put some weights on disk, where they are not measured") from None


def load_tokenizer(folder: Path, trust_remote_code: bool, needed_by: str = "[fidelity] and [tasks]") -> Any:
    return read_tokenizer(folder, trust_remote_code, f"Save the tokenizer beside the model, or remove {needed_by}")[0]

"""Loads checkpoints through transformers, refusing those that would give figures with no meaning."""

import os
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from qbench.data.models import weight_files
from qbench.measure.exhaustion import ran_out, shortage
from qbench.measure.model_classes import auto_class
from qbench_kernels.errors import QbenchError
from qbench_quantizers.methods.packing import Observer
from qbench_quantizers.model import plan_model
from qbench_quantizers.plan import Plan
from qbench_quantizers.saving import streaming
from qbench_quantizers.saving.api import load
from qbench_quantizers.saving.contents import current_plan
from qbench_quantizers.saving.manifest import is_saved
from qbench_quantizers.saving.placement import NoRoomError, Placement
from qbench_quantizers.saving.streaming import return_freed_pages
from qbench_quantizers.scheme import Scheme

_NAME_ITS_WORKLOAD = "In a suite, another kind of model needs a `workload`."
_SAFETENSORS_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def resolve_device(requested: str) -> torch.device:
    if requested == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = requested.partition(":")
    if kind == "cuda" and not torch.cuda.is_available():
        raise QbenchError(
            f"--device {requested}: there is no CUDA GPU to run on: {_why_no_gpu()}, or use --device cpu."
        )
    present = torch.cuda.device_count() if kind == "cuda" else int(kind == "cpu" or torch.backends.mps.is_available())
    if int(index or 0) >= present:
        remedy = f"They count from {kind}:0" if present else "Use --device cpu"
        raise QbenchError(f"--device {requested}: torch finds {present or 'no'} {kind} devices. {remedy}.")
    return torch.device(requested)


def _why_no_gpu() -> str:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA. Install a CUDA build"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f'torch finds none under CUDA_VISIBLE_DEVICES="{visible}". Change that, check `nvidia-smi`'
    return f"torch finds none. Check that `nvidia-smi` shows one, with a driver for CUDA {torch.version.cuda}"


def has_encoder(config: Any) -> bool:
    """transformers will build a "causal" model from an encoder, whose positions then see the tokens to be predicted."""
    masked = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
    return masked or bool(getattr(config, "is_encoder_decoder", False))


def dtype_of(model: torch.nn.Module) -> torch.dtype:
    """Of any module, packed or not."""
    if isinstance(declared := getattr(model, "dtype", None), torch.dtype):
        return declared
    return next((one.dtype for one in model.parameters() if one.is_floating_point()), torch.float32)


def load_config(folder: Path, trust_remote_code: bool) -> Any:
    """Of a causal language model."""
    if has_encoder(config := load_any_config(folder, trust_remote_code)):
        raise QbenchError(f'"{config.model_type}" is not a causal language model. {_NAME_ITS_WORKLOAD}')
    return config


def load_any_config(folder: Path, trust_remote_code: bool) -> Any:
    if is_saved(folder):
        raise QbenchError(
            "qbench.save wrote it, so it cannot be a baseline. Name its float original, and give this folder to a "
            "scheme as its `checkpoint`."
        )
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise refusal(error, "config.json cannot be read") from None
    if getattr(config, "quantization_config", None):
        raise QbenchError("the checkpoint is already quantized, so it cannot be a baseline. Name its float original.")
    return config


def load_skeleton(folder: Path, dtype: str | None, trust_remote_code: bool) -> Any:
    """The model's structure with no weights behind it."""
    config = load_config(folder, trust_remote_code)
    try:
        with torch.device("meta"):
            return auto_class(config).from_config(
                config, dtype=getattr(torch, dtype or "float32"), trust_remote_code=trust_remote_code
            )
    except ValueError as error:
        what = f'transformers cannot build a causal language model from "{config.model_type}". {_NAME_ITS_WORKLOAD}'
        raise refusal(error, f"{what} The cause") from None


def checkpoint_dtype(folder: Path, config: Any) -> torch.dtype:
    """The dtype of most stored weights. A config often names none, or a wrong one."""
    elements: Counter[torch.dtype] = Counter()
    for path in (folder / name for name in weight_files([entry.name for entry in folder.iterdir()])):
        if path.suffix != ".safetensors":
            tensors = torch.load(path, map_location="meta", weights_only=True).values()
            for tensor in (one for one in tensors if torch.is_tensor(one) and one.is_floating_point()):
                elements[tensor.dtype] += tensor.numel()
            continue
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 - it is no dict
                part = file.get_slice(name)
                if part.get_dtype() in _SAFETENSORS_DTYPES:
                    elements[_SAFETENSORS_DTYPES[part.get_dtype()]] += torch.Size(part.get_shape()).numel()
    return elements.most_common(1)[0][0] if elements else declared_dtype(config)


def declared_dtype(config: Any) -> torch.dtype:
    declared = getattr(config, "dtype", None)
    return declared if isinstance(declared, torch.dtype) else torch.float32


def choose_dtype(requested: str | None, stored: torch.dtype, device: torch.device) -> torch.dtype:
    return getattr(torch, requested) if requested else torch.float32 if device.type == "cpu" else stored


def load_model(
    folder: Path, dtype: str | None, device: torch.device, trust_remote_code: bool, device_map: Any = None
) -> tuple[Any, torch.dtype]:
    """The model, and the checkpoint's dtype. The default dtype is float32 on a CPU and the checkpoint's elsewhere."""
    stored, chosen = _dtypes(folder, dtype, device, trust_remote_code)
    if device_map is not None:
        # As a quantized model is placed, so that the two are timed alike.
        with _needing_room():
            placement = Placement(load_skeleton(folder, dtype_name(chosen), trust_remote_code), {}, device_map)
        model = streaming.read_placed(partial(_read, folder, chosen, trust_remote_code), placement)
        return model.eval().requires_grad_(False), stored
    with streaming.reading_unmapped(threads=device.type != "cpu"):
        model = _read(folder, chosen, trust_remote_code, {"": device} if device.type == "cuda" else None)
    return _settled(model, device), stored


def load_as(
    kind: Any, folder: Path, dtype: str | None, device: torch.device, trust_remote_code: bool, unused: str | None
) -> tuple[Any, torch.dtype]:
    """As `load_model`, in any of transformers' classes. The checkpoint may lack the weights under `unused`."""
    with _reading(), streaming.reading_unmapped(threads=device.type != "cpu"):
        stored = checkpoint_dtype(folder, load_any_config(folder, trust_remote_code))
        options = {"dtype": choose_dtype(dtype, stored, device), "trust_remote_code": trust_remote_code}
        model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    missing = [name for name in report["missing_keys"] if not (unused and name.startswith(unused))]
    streaming.check_complete({"missing_keys": missing})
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


def can_stream(scheme: Scheme) -> bool:
    return streaming.can_stream(scheme)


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
    stored, chosen = _dtypes(folder, dtype, device, trust_remote_code)
    skeleton = load_skeleton(folder, dtype_name(chosen), trust_remote_code)
    with _needing_room():
        sizes = streaming.packed_bytes(plan_model(skeleton, scheme))
        placement = Placement(skeleton, sizes, device if device_map is None else device_map)
    read = partial(_read, folder, chosen, trust_remote_code)
    done = streaming.stream(read, skeleton, scheme, placement, observe, calibration)
    return done.model.eval().requires_grad_(False), stored, done.plan, done.seconds


def load_saved(
    folder: Path, dtype: str | None, device: torch.device, trust_remote_code: bool, device_map: Any = None
) -> tuple[Any, Plan]:
    """A folder that `qbench.save` wrote. With no dtype, it runs in the one that it was saved in."""
    try:
        with _needing_room():
            where = device if device_map is None else device_map
            model = load(folder, dtype=dtype, device_map=where, trust_remote_code=trust_remote_code)
    except QbenchError as error:
        raise refusal(error, "") if "trust_remote_code" in str(error) else error from None
    return model.requires_grad_(False), current_plan(model)


def _dtypes(
    folder: Path, requested: str | None, device: torch.device, trust_remote_code: bool
) -> tuple[torch.dtype, torch.dtype]:
    """The checkpoint's, and the one to run in."""
    config = load_config(folder, trust_remote_code)
    with _reading():
        stored = checkpoint_dtype(folder, config)
    return stored, choose_dtype(requested, stored, device)


def _read(folder: Path, dtype: torch.dtype, trust_remote_code: bool, device_map: Any = None) -> Any:
    kind = auto_class(load_config(folder, trust_remote_code))
    with _reading():
        model, report = kind.from_pretrained(
            folder, dtype=dtype, device_map=device_map, trust_remote_code=trust_remote_code, output_loading_info=True
        )
    streaming.check_complete(report)
    return model


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # safetensors, pickle and transformers each have their own
        if isinstance(error, QbenchError) or ran_out(error):
            raise
        raise refusal(error, "the weights cannot be loaded") from None


@contextmanager
def _needing_room() -> Iterator[None]:
    """Weights that are paged from a disk would time the disk."""
    try:
        yield
    except NoRoomError:
        raise shortage("memory", "device_map would put some weights on disk, where they are not measured") from None


def load_tokenizer(folder: Path, trust_remote_code: bool, needed_by: str = "[fidelity] and [tasks]") -> Any:
    remedy = f"Save the tokenizer beside the model, or remove {needed_by}"
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # the tokenizers library raises a bare Exception
        raise refusal(error, f"its tokenizer cannot be loaded. {remedy}. The cause") from None
    # With no files to read, transformers makes up a tokenizer that holds only special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise QbenchError(f"it has no tokenizer. {remedy}.")
    return tokenizer


def max_positions(config: Any) -> int | None:
    text = config.get_text_config()
    names = ("n_positions", "max_position_embeddings", "n_ctx", "max_seq_len")
    return next((limit for name in names if isinstance(limit := getattr(text, name, None), int) and limit > 0), None)


def refusal(error: Exception, what: str) -> QbenchError:
    if "trust_remote_code" in str(error):
        return QbenchError("the checkpoint comes with its own code. Pass --trust-remote-code if you trust it.")
    return QbenchError(f"{what}: {(str(error).strip() or type(error).__name__).splitlines()[0]}")

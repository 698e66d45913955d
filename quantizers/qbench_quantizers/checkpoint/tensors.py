"""The tensors that a checkpoint stores, from its files' headers, and which of them a model may go without."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from qbench_quantizers.checkpoint.files import reading, weight_files
from qbench_quantizers.common.devices import dtype_name
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.compat.model_building import is_declared_extra

FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
UNLOADABLE = "the weights cannot be loaded"

# Masks, position tables and counters that older code saved. They follow from the config.
_BUFFER = re.compile(
    r"(^|\.)((attn|attention|crossattention)\.bias|masked_bias|causal_mask|attn_mask|\w*inv_freq|(cos|sin)_cached"
    r"|rope\.freqs|position_ids|token_type_ids|relative_position_index|num_batches_tracked|_float_tensor|version"
    r"|embed_positions(\.weights)?|_extra_state|EncDecAttention\.relative_attention_bias\.weight)$"
)
# Modules beside the network that is run: encoders of images and sound, further predictors, and other tasks' heads.
_SIDE_MODULE = re.compile(
    r"\w*(vision|visual|image|audio|speech|multi_?modal|mtp|nextn|medusa)\w*|mm_projector|talker|token2wav|pooler|cls"
    r"|(lm|v|value)_head|score|classifier|summary|multiple_choice_head|masked_spec_embed|mask_token"
)
_WEIGHT = re.compile(r"weight|proj|packed|blocks")
_LAYER = re.compile(r"(.*?\blayers\.(\d+))\.")
_SPELLED = {"I": "int", "U": "uint", "F": "float"}
_PREDICTOR_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")


class Stored(NamedTuple):
    """A tensor as its file's header describes it."""

    dtype: str  # as safetensors spells it
    numel: int
    nbytes: int
    shape: tuple[int, ...] = ()

    @property
    def is_codes(self) -> bool:
        return self.dtype not in (*FLOATS, "BOOL")


def describe(tensor: torch.Tensor) -> Stored:
    other = dtype_name(tensor.dtype).upper()
    dtype = next((name for name, kind in FLOATS.items() if kind == tensor.dtype), other)
    return Stored(dtype, tensor.numel(), tensor.nbytes, tuple(tensor.shape))


def read_header(path: Path) -> dict[str, Stored]:
    """Describe the tensors in one weights file, without reading their values."""
    with reading(path):
        if path.suffix != ".safetensors":
            state = torch.load(path, map_location="meta", weights_only=True)
            return {name: describe(one) for name, one in state.items() if torch.is_tensor(one)}
        with safe_open(path, "pt"), path.open("rb") as file:  # the first checks the header against the file
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    header.pop("__metadata__", None)
    found = {}
    for name, one in header.items():
        start, end = one["data_offsets"]
        found[name] = Stored(one["dtype"], math.prod(one["shape"]), end - start, tuple(one["shape"]))
    return found


def stored_tensors(folder: Path) -> dict[str, Stored]:
    files = weight_files(folder)
    with at(UNLOADABLE):
        return {name: one for path in files for name, one in read_header(path).items()}


def float_tensors(folder: Path) -> dict[str, Stored]:
    """Describe all of a float checkpoint's tensors. Refuse one that holds integer or FP8 codes for weights."""
    check_floats(tensors := stored_tensors(folder))
    return tensors


def check_floats(tensors: Mapping[str, Stored]) -> None:
    """Refuse integer or FP8 weights, which transformers would cast to floats without their scales."""
    for name, one in tensors.items():
        # Wide integers and booleans also make tables of indices, and masks.
        is_weight = (one.is_codes and one.nbytes <= one.numel) or _WEIGHT.search(name.rpartition(".")[2])
        if one.dtype not in FLOATS and is_weight and not is_buffer(name):
            kind = re.sub(r"^(I|U|F)(?=\d)", lambda found: _SPELLED[found[0]], one.dtype).lower()
            raise QbenchError(
                f"{name} is stored as {kind}, so the checkpoint is quantized, and config.json has no "
                "quantization_config that says how. Name its float original."
            )


def stored_dtype(tensors: Mapping[str, Stored]) -> torch.dtype | None:
    """The dtype of most of the weights. A config often names none, or a wrong one."""
    elements: Counter[torch.dtype] = Counter()
    for name, one in tensors.items():
        if one.dtype in FLOATS and not is_buffer(name):
            elements[FLOATS[one.dtype]] += one.numel
    return elements.most_common(1)[0][0] if elements else None


def is_buffer(name: str) -> bool:
    return _BUFFER.search(name) is not None


def check_left_out(model: Any, names: Iterable[str]) -> dict[str, str]:
    """Map each tensor that `model` has no place for to the side module that holds it, such as a vision tower.

    Buffers are passed over. Any other tensor is of a network that the config does not describe, and is refused.
    """
    parts = {name: side_module(model, name) for name in sorted(names) if not is_buffer(name)}
    if strays := [name for name, part in parts.items() if part is None]:
        raise QbenchError(
            f"the checkpoint holds {len(strays)} tensor{'s' * (len(strays) > 1)} that config.json has no place for, "
            f"such as {strays[0]}; the model would run without them. Use the config that was saved with these weights."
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

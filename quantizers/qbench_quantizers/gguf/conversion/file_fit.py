"""Whether a GGUF file's header describes a transformers model: its hyperparameters, tensors and types."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.gguf.container.file_types import is_supported
from qbench_quantizers.gguf.container.header import GgufFile
from qbench_quantizers.gguf.container.tensors import ggml_name
from qbench_quantizers.gguf.conversion.architectures import EMBEDDING, HEAD, TensorMapping
from qbench_quantizers.gguf.conversion.families import Family, family_of
from qbench_quantizers.gguf.conversion.hyperparameters import (
    MAGNITUDE,
    ORIGINAL_CONTEXT,
    SCALING,
    WINDOW,
    WINDOW_PERIOD,
    hyperparameters,
)
from qbench_quantizers.gguf.conversion.matrix_scales import scale_tensors

REMEDY = "Name the model that the file was made from."

# The first changes no logit, and the tensors' shapes settle the others.
_NOT_COMPARED = ("context_length", "vocab_size", "expert_feed_forward_length")


def check_fit(file: GgufFile, config: Any, mappings: Sequence[TensorMapping], tied: bool) -> None:
    family = family_of(config.model_type)
    if "general.architecture" not in file.metadata:
        raise QbenchError("it names no architecture, so it is not a model. Name a model's file.")
    if (found := file.metadata["general.architecture"]) != family.architecture:
        raise QbenchError(f'its architecture is "{found}", but the model\'s is "{family.architecture}". {REMEDY}')
    expected = hyperparameters(config)
    _check_hyperparameters(file, family, expected.values)

    shapes = {mapping.tensor: mapping.shape for mapping in mappings}
    if tied and (HEAD not in file.tensors or not family.own_head):
        del shapes[HEAD]
    shapes |= {name: file.tensors[name].shape for name in scale_tensors(file, config)}
    _check_tensors(file, shapes | {name: tuple(factors.shape) for name, factors in expected.rope_factors.items()})
    for name, factors in expected.rope_factors.items():
        stored = file.tensors[name]
        if stored.type != "f32" or not np.allclose(stored.read().view(np.float32), factors.numpy(), 1e-4):
            raise QbenchError(f"its {name} is not the model's rope scaling. {REMEDY}")


def _check_hyperparameters(file: GgufFile, family: Family, expected: Mapping[str, Any]) -> None:
    prefix = f"{family.architecture}."
    stated = {key.removeprefix(prefix): file.metadata[key] for key in file.metadata if key.startswith(prefix)}
    ours, theirs = (_with_defaults(values, expected, family) for values in (expected, stated))
    for key in (key for key in ours if key not in _NOT_COMPARED):
        own, other = ours[key], theirs.get(key)
        close = isinstance(own, float) and isinstance(other, float) and math.isclose(own, other, rel_tol=1e-6)
        if own != other and not close:
            own, other = (f"{value:.7g}" if isinstance(value, float) else value for value in (own, other))
            raise QbenchError(f"its {prefix}{key} is {other or 'not set'}, but the model's is {own}. {REMEDY}")


def _with_defaults(values: Mapping[str, Any], model: Mapping[str, Any], family: Family) -> dict[str, Any]:
    """Add llama.cpp's defaults for the keys that are left out. `model` has the model's own hyperparameters."""
    if "rope.freq_base" not in model:
        return dict(values)
    head_size = model["embedding_length"] // model["attention.head_count"]
    defaults = {
        "attention.head_count_kv": model["attention.head_count"],
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "rope.dimension_count": values.get("attention.key_length", head_size),
        "rope.freq_base": 10000.0,
        MAGNITUDE: 1.0,
        **family.defaults,
    }
    kind = values.get(f"{SCALING}type", "linear")
    factor = values.get(f"{SCALING}factor", values.get("rope.scale_linear")) or 1.0
    scaled = kind not in ("none", "longrope") and factor != 1
    original = values.get(ORIGINAL_CONTEXT, values.get("context_length"))
    has_original = (scaled and kind == "yarn") or (ORIGINAL_CONTEXT in model and f"{SCALING}type" not in model)
    found = {
        **values,
        **{key: value for key, value in defaults.items() if key not in values},
        f"{SCALING}type": kind if scaled else "none",
        f"{SCALING}factor": factor if scaled else 1.0,
        ORIGINAL_CONTEXT: original if has_original else None,
    }
    if family.window_period:  # the window of each layer, since several periods can give the same ones
        period, window = found.pop(WINDOW_PERIOD, family.window_period), found.get(WINDOW, 0)
        steps = range(1, model["block_count"] + 1)
        slides = period if isinstance(period, list) else [not period or step % period for step in steps]
        found[WINDOW] = [window if one else 0 for one in slides]
    return found


def _check_tensors(file: GgufFile, shapes: Mapping[str, tuple[int, ...]]) -> None:
    if missing := [name for name in shapes if name not in file.tensors]:
        raise QbenchError(f"it lacks {_some(missing)}, which the model has. {REMEDY}")
    if extra := [name for name in file.tensors if name not in shapes]:
        raise QbenchError(f"it holds {_some(extra)}, which the model does not have. {REMEDY}")
    for name, stored in file.tensors.items():
        if stored.shape != shapes[name]:
            is_cut = name == EMBEDDING and stored.shape[1:] == shapes[name][1:] and stored.shape < shapes[name]
            cut = ' If it only lacks rows that no token has, score it with runtime = "llama.cpp".' * is_cut
            raise QbenchError(
                f"{name} has the shape {list(stored.shape)}, but the model's is {list(shapes[name])}. {REMEDY}{cut}"
            )
    if unsupported := [one for one in file.tensors.values() if not is_supported(one.type)]:
        types = " and ".join(sorted({ggml_name(one.type) for one in unsupported}))
        raise QbenchError(
            f"qbench cannot run {types}, the type of {_some([one.name for one in unsupported])}. "
            "Use a file whose types `qbench formats` lists, or score this one with llama.cpp as the runtime."
        )


def _some(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more tensors" if len(names) > 1 else "")

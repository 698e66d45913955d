"""Whether a GGUF file is of a given model: the same tensors, and the same arithmetic between them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.formats.registry import BUILT_IN
from qbench_quantizers.gguf.container.header import GgufFile
from qbench_quantizers.gguf.container.tensors import ggml_name
from qbench_quantizers.gguf.conversion import architectures
from qbench_quantizers.gguf.conversion.architectures import HEAD, ROPE_FACTORS, TensorMapping

# The first changes no logit, and the tensors' shapes settle the second.
_NOT_COMPARED = ("context_length", "vocab_size")
_SCALING = "rope.scaling."
_REMEDY = "Name the model that the file was made from."


def check_fit(file: GgufFile, config: Any, mappings: Sequence[TensorMapping], tied: bool) -> None:
    architecture = architectures.architecture_of(config.model_type)
    if "general.architecture" not in file.metadata:
        raise QbenchError("it names no architecture, so it is not a model. Name a model's file.")
    if (found := file.metadata["general.architecture"]) != architecture:
        raise QbenchError(f'its architecture is "{found}", but the model\'s is "{architecture}". {_REMEDY}')
    expected = architectures.hyperparameters(config)
    _check_hyperparameters(file, architecture, expected.values)

    shapes = {mapping.tensor: mapping.shape for mapping in mappings}
    if tied and HEAD not in file.tensors:
        del shapes[HEAD]
    if expected.rope_factors is not None:
        shapes[ROPE_FACTORS] = tuple(expected.rope_factors.shape)
    _check_tensors(file, shapes)
    if expected.rope_factors is not None:
        stored = file.tensors[ROPE_FACTORS]
        if stored.type != "f32" or not np.allclose(stored.read().view(np.float32), expected.rope_factors.numpy(), 1e-4):
            raise QbenchError(f"its {ROPE_FACTORS} is not the model's rope scaling. {_REMEDY}")


def _check_hyperparameters(file: GgufFile, architecture: str, expected: Mapping[str, Any]) -> None:
    prefix = f"{architecture}."
    stated = {key.removeprefix(prefix): file.metadata[key] for key in file.metadata if key.startswith(prefix)}
    ours, theirs = _with_defaults(expected, expected), _with_defaults(stated, expected)
    for key in (key for key in ours if key not in _NOT_COMPARED):
        own, other = ours[key], theirs.get(key)
        close = isinstance(own, float) and isinstance(other, float) and math.isclose(own, other, rel_tol=1e-6)
        if own != other and not close:
            own, other = (f"{value:.7g}" if isinstance(value, float) else value for value in (own, other))
            raise QbenchError(f"its {prefix}{key} is {other or 'not set'}, but the model's is {own}. {_REMEDY}")


def _with_defaults(values: Mapping[str, Any], model: Mapping[str, Any]) -> dict[str, Any]:
    """The keys as llama.cpp takes them, where some are left out. The `model`'s first keys are compared first."""
    if "rope.freq_base" not in model:
        return dict(values)
    head_size = model["embedding_length"] // model["attention.head_count"]
    defaults = {
        "attention.head_count_kv": model["attention.head_count"],
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "rope.dimension_count": values.get("attention.key_length", head_size),
        "rope.freq_base": 10000.0,
        f"{_SCALING}attn_factor": 1.0,
    }
    kind = values.get(f"{_SCALING}type", "linear")
    factor = values.get(f"{_SCALING}factor", values.get("rope.scale_linear")) or 1.0
    scaled = kind != "none" and factor != 1
    original = values.get(f"{_SCALING}original_context_length", values.get("context_length"))
    return {
        **values,
        **{key: value for key, value in defaults.items() if key not in values},
        f"{_SCALING}type": kind if scaled else "none",
        f"{_SCALING}factor": factor if scaled else 1.0,
        f"{_SCALING}original_context_length": original if scaled and kind == "yarn" else None,
    }


def _check_tensors(file: GgufFile, shapes: Mapping[str, tuple[int, ...]]) -> None:
    if missing := [name for name in shapes if name not in file.tensors]:
        raise QbenchError(f"it lacks {_some(missing)}, which the model has. {_REMEDY}")
    if extra := [name for name in file.tensors if name not in shapes]:
        raise QbenchError(f"it holds {_some(extra)}, which the model does not have. {_REMEDY}")
    for name, stored in file.tensors.items():
        if stored.shape != shapes[name]:
            raise QbenchError(
                f"{name} has the shape {list(stored.shape)}, but the model's is {list(shapes[name])}. {_REMEDY}"
            )
    if foreign := [one for one in file.tensors.values() if one.type != "f32" and one.type not in BUILT_IN]:
        types = " and ".join(sorted({ggml_name(one.type) for one in foreign}))
        raise QbenchError(
            f"qbench cannot run {types}, the type of {_some([one.name for one in foreign])}. "
            "Use a file whose types `qbench formats` lists."
        )


def _some(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more tensors" if len(names) > 1 else "")

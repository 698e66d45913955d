"""Writes a transformers checkpoint as a float GGUF file."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from qbench_quantizers.checkpoint.models import left_out_notices, wrong_shape
from qbench_quantizers.checkpoint.tensors import check_left_out
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.gguf.container.file_types import FILE_TYPES
from qbench_quantizers.gguf.container.tensors import TensorInfo, ggml_name
from qbench_quantizers.gguf.container.writer import write_file
from qbench_quantizers.gguf.conversion import architectures
from qbench_quantizers.gguf.conversion.architectures import EMBEDDING, HEAD, ROPE_FACTORS, Place
from qbench_quantizers.gguf.conversion.checkpoint import Checkpoint, check_apart, load_skeleton
from qbench_quantizers.gguf.tokenizer.metadata import NO_TOKENIZER, describe_tokenizer
from qbench_quantizers.planning.mixes import is_quantizable

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# llama.cpp takes a model with Phi-3 or Modern-BERT in its name to have that one's special tokens, or fails to load it.
_NAMES_WITH_MEANING = re.compile(r"(?<=phi)-?(?=3)|(?<=modern)-(?=bert)", re.IGNORECASE)


@dataclass(frozen=True)
class Converted:
    architecture: str
    tensors: int
    parameters: int
    nbytes: int  # of the whole file
    context: int  # the most tokens for which the file is the model
    notices: tuple[str, ...]


def check_convertible(folder: Path, *, tokenizer: bool = True) -> None:
    """Raises what `convert` would for this config and tokenizer. The weights need not be there yet."""
    config = load_skeleton(folder).config
    file_metadata(config, architectures.hyperparameters(config), folder if tokenizer else None, "", 0)


def convert(
    folder: Path,
    out: Path,
    type: str = "f16",
    *,
    tokenizer: bool = True,
    partial: bool = False,
    name: str | None = None,
    progress: Callable[[float], None] | None = None,
) -> Converted:
    """Matrices take `type`: f16, bf16 or f32. A file with no `tokenizer` runs on token ids alone.

    `partial` leaves out the parts of the checkpoint that the model does not run, such as another head.
    """
    model = load_skeleton(folder)
    check_apart(out, folder)
    hyperparameters = architectures.hyperparameters(model.config)
    metadata, notices = file_metadata(
        model.config, hyperparameters, folder if tokenizer else None, name or folder.resolve().name, FILE_TYPES[type]
    )
    checkpoint = Checkpoint(folder)
    sources, unused = _find_sources(model, checkpoint)
    if (rest := check_left_out(model, unused)) and not partial:
        raise QbenchError(
            f"the checkpoint holds more tensors, such as {next(iter(rest))}, for which a GGUF file has "
            "no place. Pass --partial to convert the model without them."
        )
    notices += left_out_notices(rest)

    tensors = [
        TensorInfo(tensor, place.shape, type if is_quantizable(tensor, place.shape) else "f32")
        for tensor, (place, _) in sources.items()
    ]
    parameters, done = sum(tensor.numel for tensor in tensors), 0
    if (factors := hyperparameters.rope_factors) is not None:
        tensors.insert(0, TensorInfo(ROPE_FACTORS, tuple(factors.shape), "f32"))

    def content(tensor: TensorInfo) -> Iterator[Any]:
        nonlocal done
        if factors is not None and tensor.name == ROPE_FACTORS:
            yield factors.numpy()
            return
        place, stored = sources[tensor.name]
        for rows in checkpoint.chunks(stored, place.head_size or 1, transposed=place.transposed):
            yield _cast(place.to_file(rows), tensor.type, stored).view(torch.uint8).numpy()
            done += rows.numel()
            if progress:
                progress(done / parameters)

    nbytes = write_file(out, metadata, tensors, content)
    context = hyperparameters.values["context_length"]
    return Converted(metadata["general.architecture"], len(tensors), parameters, nbytes, context, tuple(notices))


def file_metadata(
    config: Any,
    hyperparameters: architectures.Hyperparameters,
    tokenizer: Path | None,
    name: str,
    file_type: int,
    generation: Any = None,
) -> tuple[dict[str, Any], list[str]]:
    """A model file's metadata, and any notices. `tokenizer` is the folder that holds one.

    The stop tokens are those of `generation`, a GenerationConfig, or else those of that folder.
    """
    architecture = architectures.architecture_of(config.model_type)
    vocabulary, notices = describe_tokenizer(tokenizer, config, generation) if tokenizer else (NO_TOKENIZER, [])
    metadata = {"general.architecture": architecture, "general.type": "model", "general.quantization_version": 2}
    metadata |= {"general.name": _NAMES_WITH_MEANING.sub(" ", name), "general.file_type": file_type}
    metadata |= {f"{architecture}.{key}": value for key, value in hyperparameters.values.items()}
    if "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ()):
        notices.append(f"the checkpoint's own model code is ignored: the file is transformers' {config.model_type}")
    return metadata | vocabulary, [*hyperparameters.notices, *notices]


def _find_sources(model: Any, checkpoint: Checkpoint) -> tuple[dict[str, tuple[Place, str]], list[str]]:
    """For each tensor of the file, its place and its name in the checkpoint; and the names that are not needed."""
    places = {place.tensor: place for place in architectures.places(model)}
    stored = {}
    for tensor, place in places.items():
        # GPT-2's checkpoints were saved from the model without its head.
        names = (place.parameter, place.parameter.removeprefix(f"{model.base_model_prefix}."))
        if name := next((name for name in names if name in checkpoint.shapes), None):
            stored[tensor] = name
            if (found := checkpoint.shapes[name]) != (expected := place.shape[:: -1 if place.transposed else 1]):
                raise wrong_shape(name, found, expected)
    unused = sorted(checkpoint.shapes.keys() - stored.values())

    # Like transformers, take a tied pair from either name, and keep the two apart if both are stored and differ.
    if model.get_input_embeddings().weight is model.get_output_embeddings().weight:
        head = stored.get(HEAD)
        if head is None or _same_values(checkpoint, stored.setdefault(EMBEDDING, head), head):
            del places[HEAD]
    if missing := [place.parameter for tensor, place in places.items() if tensor not in stored]:
        raise QbenchError(
            f"the checkpoint lacks {len(missing)} of the model's weights, such as {missing[0]}. "
            "Name a whole causal language model."
        )
    return {tensor: (place, stored[tensor]) for tensor, place in places.items()}, unused


def _same_values(checkpoint: Checkpoint, first: str, second: str) -> bool:
    return first == second or all(map(torch.equal, checkpoint.chunks(first), checkpoint.chunks(second)))


def _cast(rows: torch.Tensor, type: str, name: str) -> torch.Tensor:
    cast = rows.to(_DTYPES[type]).contiguous()
    if not torch.stack(torch.aminmax(cast)).isfinite().all():
        if not rows.isfinite().all():
            raise QbenchError(f"{name} holds NaN or Inf. Repair the weights.")
        remedy = "Pass --outtype bf16 or f32." if type == "f16" else "Repair the weights."
        raise QbenchError(f"{name} reaches {rows.abs().max():.3g}, which overflows {ggml_name(type)}. {remedy}")
    return cast

"""Writes a transformers checkpoint as a float GGUF file."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qbench_quantizers.checkpoint.files import CONFIG, read_table, reading
from qbench_quantizers.checkpoint.models import check_left_out, left_out_notices, read_config
from qbench_quantizers.checkpoint.tensors import RowReader
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.common.files import check_output
from qbench_quantizers.compat.model_building import meta_model
from qbench_quantizers.gguf.container.file_types import FILE_TYPES, QUANTIZATION_VERSION
from qbench_quantizers.gguf.container.tensors import FLOAT_TYPES, TensorInfo, ggml_name
from qbench_quantizers.gguf.container.writer import lay_out, write_file
from qbench_quantizers.gguf.conversion.architectures import HEAD, TensorMapping
from qbench_quantizers.gguf.conversion.families import family_of
from qbench_quantizers.gguf.conversion.hyperparameters import hyperparameters
from qbench_quantizers.gguf.conversion.sources import find_sources, source_rows
from qbench_quantizers.gguf.tokenizer.metadata import NO_TOKENIZER, describe_tokenizer, plain_name
from qbench_quantizers.planning.mixes import is_quantizable


@dataclass(frozen=True)
class Converted:
    architecture: str
    tensors: int
    parameters: int
    nbytes: int  # of the whole file
    context: int  # the most tokens for which the file is the model
    notices: tuple[str, ...]


def load_skeleton(folder: Path) -> Any:
    """Build the model on the meta device, if it has a GGUF form. None of the checkpoint's own code runs."""
    from transformers import AutoModelForCausalLM

    # transformers would ask for the code of an architecture that it does not know.
    family_of(read_table(folder / CONFIG).get("model_type"))
    config = read_config(folder, False)
    with reading(folder / CONFIG):
        return meta_model(AutoModelForCausalLM, config, config.dtype)


def check_apart(out: Path, folder: Path) -> None:
    """Refuses an output that is one of the checkpoint's files. An earlier output may lie among them."""
    check_output(out, [path for path in folder.iterdir() if path.suffix != ".gguf"])


def check_convertible(folder: Path, *, tokenizer: bool = True) -> None:
    """Raises what `convert` would for this config and tokenizer. The weights need not be there yet."""
    ModelFile(load_skeleton(folder).config, folder if tokenizer else None, "")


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
    """Write a checkpoint as a GGUF file with matrices of `type`: f16, bf16 or f32. Without `tokenizer` it takes ids.

    `partial` leaves out the parts of the checkpoint that the model does not run, such as another head.
    """
    model = load_skeleton(folder)
    check_apart(out, folder)
    file = ModelFile(model.config, folder if tokenizer else None, name or folder.resolve().name)
    checkpoint = RowReader(folder)
    sources, unused = find_sources(model, checkpoint)
    if (rest := check_left_out(model, unused)) and not partial:
        raise QbenchError(
            f"the checkpoint holds more tensors, such as {next(iter(rest))}, for which a GGUF file has "
            "no place. Pass --partial to convert the model without them."
        )

    types = {mapping: type if is_quantizable(mapping.tensor, mapping.shape) else "f32" for mapping in sources}
    parameters, done = sum(math.prod(mapping.shape) for mapping in sources), 0

    def rows(mapping: TensorMapping) -> Iterator[Tensor]:
        nonlocal done
        for name, chunk in source_rows(checkpoint, mapping, sources[mapping]):
            yield _cast(chunk, types[mapping], name)
            done += chunk.numel()
            if progress:
                progress(done / parameters)

    nbytes = file.write(out, FILE_TYPES[type], types, rows)
    count, notices = len(types) + len(file.vectors), (*file.notices, *left_out_notices(rest))
    return Converted(file.architecture, count, parameters, nbytes, file.context, notices)


class ModelFile:
    """The metadata of a transformers model's GGUF file, and the writing of it. `convert` and exports both use it."""

    def __init__(self, config: Any, tokenizer: Path | None, name: str, generation: Any = None) -> None:
        """`tokenizer` is a folder. The stop tokens are those of `generation`, a GenerationConfig, or the folder's."""
        self._family, found = family_of(config.model_type), hyperparameters(config)
        self.architecture, values, text = self._family.architecture, found.values, config.get_text_config()
        if text is not config and (stops := getattr(config, "eos_token_id", None)) is not None:
            text = copy.copy(text)
            text.eos_token_id = stops
        vocabulary, more = describe_tokenizer(tokenizer, text, name, generation) if tokenizer else (NO_TOKENIZER, [])
        self.context, self.notices = values["context_length"], [*found.notices, *more]
        self.vectors = found.rope_factors  # float32 tensors that are no parameters
        self._metadata = {
            "general.architecture": self.architecture,
            "general.type": "model",
            "general.quantization_version": QUANTIZATION_VERSION,
            "general.name": plain_name(name),
            "general.file_type": None,
            **{f"{self.architecture}.{key}": value for key, value in values.items()},
            **vocabulary,
        }
        if self._family.language_model:
            self.notices.append("the file holds the language model alone: llama.cpp keeps a vision tower in another")
        if "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ()):
            self.notices.append(
                f"the checkpoint's own model code is ignored: the file is transformers' {config.model_type}"
            )

    def write(
        self,
        path: Path,
        file_type: int,
        types: Mapping[TensorMapping, str],
        rows: Callable[[TensorMapping], Iterable[Tensor]],
    ) -> int:
        """Return the file's size. `rows` gives a tensor in its type, whole heads at a time, in the model's order."""
        if not self._family.own_head and any(mapping.tensor == HEAD for mapping in types):
            raise QbenchError(
                f"the head differs from the embedding, and llama.cpp's {self.architecture} has one tensor for both. "
                "Tie them."
            )
        parts: dict[str, Iterable[Tensor]] = {name: [values] for name, values in self.vectors.items()}
        parts |= {mapping.tensor: map(mapping.to_file, rows(mapping)) for mapping in types}

        def content(tensor: TensorInfo) -> Iterator[Any]:
            return (part.contiguous().view(torch.uint8).numpy() for part in parts[tensor.name])

        return write_file(path, self._metadata | {"general.file_type": file_type}, self._tensors(types), content)

    def size(self, types: Mapping[TensorMapping, str]) -> int:
        """Return the size of the file that `write` would make."""
        return lay_out(self._metadata | {"general.file_type": 0}, self._tensors(types)).size

    def _tensors(self, types: Mapping[TensorMapping, str]) -> list[TensorInfo]:
        vectors = [TensorInfo(name, tuple(values.shape), "f32") for name, values in self.vectors.items()]
        return vectors + [TensorInfo(mapping.tensor, mapping.shape, type) for mapping, type in types.items()]


def _cast(rows: torch.Tensor, type: str, name: str) -> torch.Tensor:
    cast = rows.to(getattr(torch, FLOAT_TYPES[type])).contiguous()
    if not torch.stack(torch.aminmax(cast)).isfinite().all():
        if not rows.isfinite().all():
            raise QbenchError(f"{name} holds NaN or Inf. Repair the weights.")
        remedy = "Pass --outtype bf16 or f32." if type == "f16" else "Repair the weights."
        raise QbenchError(f"{name} reaches {rows.abs().max():.3g}, which overflows {ggml_name(type)}. {remedy}")
    return cast

"""The exact size of a GGUF export, known before any weight is read."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from qbench_quantizers.export.contents import outline_of
from qbench_quantizers.export.gguf_file import GgufWriter
from qbench_quantizers.planning.scheme import Scheme


def gguf_size(skeleton: Any, scheme: Scheme, name: str, tokenizer: Path | None = None) -> int:
    """Returns the size of the file that a scheme of GGML's types gives. `name` is the model's, which the file holds."""
    outline = replace(outline_of(skeleton, scheme), name=name)  # its skeleton is untied if the method unties
    is_tied = outline.skeleton.get_input_embeddings().weight is outline.skeleton.get_output_embeddings().weight
    return GgufWriter(outline, tokenizer).size(is_tied)

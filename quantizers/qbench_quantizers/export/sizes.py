"""The exact size of a GGUF export, known before any weight is read."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from qbench_quantizers.export.contents import outline_of
from qbench_quantizers.export.gguf_file import GgufWriter
from qbench_quantizers.planning.methods import steps_of
from qbench_quantizers.planning.rotations import unties
from qbench_quantizers.planning.scheme import Scheme


def gguf_size(skeleton: Any, scheme: Scheme, name: str, tokenizer: Path | None = None) -> int:
    """Returns the size of the file that a scheme of GGML's types gives. `name` is the model's, which the file holds."""
    is_tied = skeleton.get_input_embeddings().weight is skeleton.get_output_embeddings().weight
    is_tied &= not unties(steps_of(scheme.method).basis)
    return GgufWriter(replace(outline_of(skeleton, scheme), name=name), tokenizer).size(is_tied)

"""Small GGUF files of any architecture and depth, and the types that llama-quantize gives their tensors."""

import re
import subprocess
from pathlib import Path

import gguf
import numpy as np

from llama_cpp_reference import llama_quantize_path
from qbench_quantizers.mixes import ModelFacts

Shapes = dict[str, tuple[int, ...]]

# "[ 2/ 9] token_embd.weight - [256, 4, 1, 1], type = f32, size = 0.004 MiB -> 0.001 MiB (q4_K)"
_REPORT_LINE = re.compile(r"^\[ *\d+/ *\d+\] +(\S+) +- \[[^\]]*\], type = +\w+, (.*)$", re.MULTILINE)


def write_gguf(path: Path, shapes: Shapes, model: ModelFacts) -> Path:
    """All tensors are float32 zeros: a type depends on names and shapes alone."""
    writer = gguf.GGUFWriter(path, model.architecture)
    writer.add_block_count(model.layers)
    writer.add_context_length(64)
    writer.add_embedding_length(64 * model.heads)
    writer.add_feed_forward_length(256)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_layer_norm_eps(1e-5)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_dimension_sections([8, 12, 12, 0])
    if model.experts:
        writer.add_expert_count(model.experts)
        writer.add_expert_used_count(2)
    for name, shape in shapes.items():
        writer.add_tensor(name, np.zeros(shape, np.float32))
    return _finish(writer, path)


def write_imatrix(path: Path, shapes: Shapes) -> Path:
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_array("imatrix.datasets", ["synthetic"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 64)
    for name, shape in shapes.items():
        if len(shape) > 1:
            matrices = shape[0] if len(shape) == 3 else 1
            writer.add_tensor(f"{name}.in_sum2", np.ones((matrices, shape[-1]), np.float32))
            writer.add_tensor(f"{name}.counts", np.ones((matrices, 1), np.float32))
    return _finish(writer, path)


def llama_quantize_types(path: Path, mix: str, *options: str) -> dict[str, str | None]:
    """Each tensor's type, with None for one that is left as it is. Raises RuntimeError if the program refuses."""
    command = [llama_quantize_path(), "--dry-run", *options, path, mix]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode:
        raise RuntimeError(run.stderr[-500:])
    reports = {name: re.search(r"\((\w+)\)", rest) for name, rest in _REPORT_LINE.findall(run.stderr)}
    return {name: found[1].lower() if found else None for name, found in reports.items()}


def _finish(writer: gguf.GGUFWriter, path: Path) -> Path:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path

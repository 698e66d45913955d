"""Small GGUF files of any architecture and depth, and what llama-quantize makes of them."""

import re
import struct
import subprocess
import zlib
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np

from llama_cpp_reference import llama_quantize_path
from qbench_quantizers.planning.mixes import ModelFacts

Shapes = dict[str, tuple[int, ...]]

# "[ 2/ 9] token_embd.weight - [256, 4, 1, 1], type = f32, size = 0.004 MiB -> 0.001 MiB (q4_K)"
_REPORT_LINE = re.compile(r"^\[ *\d+/ *\d+\] +(\S+) +- \[[^\]]*\], type = +\w+, (.*)$", re.MULTILINE)


def transformer_shapes(model: ModelFacts, *, width=256, inner=512, rows=3, tied=False) -> Shapes:
    """A decoder's tensors in a converter's order. Matrices have only a few rows, since the reference is slow."""
    shapes = {"token_embd.weight": (rows + 2, width)}
    for layer in range(model.layers):
        block = {"attn_norm": (width,), **{f"attn_{name}": (rows, width) for name in ("q", "k", "v", "output")}}
        feed_forward = {"ffn_gate": (rows, width), "ffn_up": (rows, width), "ffn_down": (rows, inner)}
        if model.experts:
            block |= {f"{name}_exps": (model.experts, 2, cols) for name, (_, cols) in feed_forward.items()}
            block |= {"ffn_gate_inp": (model.experts, width), "ffn_down_shexp": (rows, inner)}
        else:
            block |= feed_forward
        shapes |= {f"blk.{layer}.{name}.weight": shape for name, shape in block.items()}
        shapes[f"blk.{layer}.attn_q.bias"] = (rows,)
    return shapes | {"output_norm.weight": (width,)} | ({} if tied else {"output.weight": (rows + 2, width)})


def random_weight(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Heavy-tailed, as real weights are, and the same for a name wherever it lies in a file."""
    return (0.02 * np.random.default_rng(zlib.crc32(name.encode())).standard_t(5, shape)).astype(np.float32)


def write_gguf(
    path: Path,
    shapes: Shapes,
    model: ModelFacts,
    *,
    dtype: str = "f32",
    values: Callable[[str, tuple[int, ...]], np.ndarray] = random_weight,
    edit: Callable[[gguf.GGUFWriter], object] = lambda writer: None,
    **sharding,
) -> Path:
    """Matrices are of `dtype`, and vectors float32. `edit` adds metadata. Returns the file, or its first shard."""
    writer = gguf.GGUFWriter(path, model.architecture, **sharding)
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
    edit(writer)
    for name, shape in shapes.items():
        stored = gguf.GGMLQuantizationType[dtype.upper() if len(shape) > 1 else "F32"]
        writer.add_tensor(name, gguf.quants.quantize(values(name, shape), stored), raw_dtype=stored)
    first = writer.format_shard_names(path)[0]
    _finish(writer)
    return first


def importance_sums(shapes: Shapes) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each matrix's sums [experts, cols] and counts [experts, 1]. No token reaches the second expert."""
    entries = {}
    for name, shape in shapes.items():
        if len(shape) > 1:
            generator = np.random.default_rng(zlib.crc32(name.encode()) + 1)
            counts = generator.integers(3, 999, (shape[0] if len(shape) == 3 else 1, 1)).astype(np.float32)
            counts[1:2] = 0
            entries[name] = (counts * generator.lognormal(0, 1.5, (len(counts), shape[-1]))).astype(np.float32), counts
    return entries


def write_imatrix(path: Path, shapes: Shapes, entries=None) -> Path:
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_array("imatrix.datasets", ["synthetic", "second"])
    writer.add_uint32("imatrix.chunk_count", 7)
    writer.add_uint32("imatrix.chunk_size", 64)
    for name, (sums, counts) in (entries or importance_sums(shapes)).items():
        writer.add_tensor(f"{name}.in_sum2", sums)
        writer.add_tensor(f"{name}.counts", counts)
    _finish(writer)
    return path


def write_legacy_imatrix(path: Path, shapes: Shapes, dataset: bytes | None = b"wiki.train.raw") -> Path:
    """With no `dataset`, the oldest kind, which ends after its entries."""
    entries = importance_sums(shapes)
    parts = [struct.pack("<i", len(entries))]
    for calls, (name, (sums, _)) in enumerate(entries.items()):
        parts += [struct.pack(f"<i{len(name)}sii", len(name), name.encode(), calls, sums.size), (sums + 1).tobytes()]
    if dataset is not None:
        parts += [struct.pack("<ii", 12, len(dataset)), dataset]
    path.write_bytes(b"".join(parts))
    return path


def llama_quantize(*arguments) -> str:
    """What the program logged. Raises RuntimeError if it refuses."""
    command = [llama_quantize_path(), *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if run.returncode:
        raise RuntimeError(run.stderr[-500:])
    return run.stderr


def llama_quantize_types(path: Path, mix: str, *options: str) -> dict[str, str | None]:
    """Each tensor's type, with None for one that is left as it is. Raises RuntimeError if the program refuses."""
    log = llama_quantize("--dry-run", *options, path, mix).replace("(mxfp4)", "(ggml_mxfp4)")
    reports = {name: re.search(r"\((\w+)\)", rest) for name, rest in _REPORT_LINE.findall(log)}
    return {name: found[1].lower() if found else None for name, found in reports.items()}


def read_tensors(path: Path) -> dict[str, tuple[str, bytes]]:
    """Each tensor's type and bytes, as the gguf package reads them."""
    return {tensor.name: (tensor.tensor_type.name, tensor.data.tobytes()) for tensor in gguf.GGUFReader(path).tensors}


def read_metadata(path: Path) -> list[tuple[str, list, object]]:
    fields = gguf.GGUFReader(path).fields.values()
    return [(field.name, field.types, field.contents()) for field in fields if not field.name.startswith("GGUF.")]


def assert_same_file(ours: Path, theirs: Path) -> None:
    """Byte for byte. A failure says which keys or tensors differ."""
    if ours.read_bytes() != theirs.read_bytes():
        assert read_metadata(ours) == read_metadata(theirs)
        mine, others = read_tensors(ours), read_tensors(theirs)
        assert [(name, type) for name, (type, _) in mine.items()] == [
            (name, type) for name, (type, _) in others.items()
        ]
        different = [f"{name} ({mine[name][0]})" for name in mine if mine[name] != others[name]]
        raise AssertionError(f"{ours.name} differs in {different or 'its shapes or padding'}")


def _finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

"""How fast the CUDA encoders pack the GGML types. `python benchmarks/gpu/encode_ggml.py` prints a row for each."""

import filecmp
import json
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from qbench_kernels import core
from qbench_kernels.encoding import NEED_IMPORTANCE
from qbench_kernels.gpu.encoding import ggml
from qbench_kernels.layouts import GGML_BLOCKS

SHAPE = (4096, 14336)  # the down projection of an 8B Llama, which is larger than any GPU's cache
ROUNDS = 3
FILE_LAYERS = 2  # of that Llama, which make 0.9 GB in F16


def measure() -> list[dict[str, Any]]:
    device = torch.device("cuda", torch.cuda.current_device())
    ggml.build_ahead(GGML_BLOCKS, device, os.cpu_count() or 1)
    return [*_kernel_rows(device), *_file_rows(device)]


def _kernel_rows(device: torch.device) -> Iterator[dict[str, Any]]:
    generator = torch.Generator(device).manual_seed(0)
    weight = (0.02 * torch.randn(SHAPE, device=device, generator=generator)).bfloat16()
    spread = torch.randn(SHAPE[1], device=device, generator=generator).exp()
    for kind in GGML_BLOCKS:
        encoder = ggml.encoder(kind, device)
        for importance in (spread,) if kind in NEED_IMPORTANCE else (None, spread):
            row = {"kernel": "encode", "format": kind, "shape": list(SHAPE), "importance": importance is not None}
            row["path"] = ggml.path(kind, device)
            if encoder is None:
                yield row | {"weights_per_second": None, "reason": "no trusted CUDA encoder"}
            else:
                yield row | {"weights_per_second": weight.numel() / _seconds(encoder, weight, importance)}


def _seconds(encoder: ggml.BlockEncoder, weight: torch.Tensor, importance: torch.Tensor | None) -> float:
    """The median of whole calls, each with its allocations and its wait for the verdict on the range."""
    times = []
    for _ in range(1 + ROUNDS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        encoder.encode(weight, importance)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return statistics.median(times[1:])


def _file_rows(device: torch.device) -> Iterator[dict[str, Any]]:
    """`gguf quantize` from planning to the synced output, with the input in the page cache and torch imported."""
    from qbench_quantizers.gguf.container.header import open_model
    from qbench_quantizers.gguf.quantizing import quantize
    from qbench_quantizers.gguf.quantizing.file_plan import plan_file
    from qbench_quantizers.gguf.quantizing.request import Request
    from qbench_quantizers.gguf.quantizing.streaming import choose_encoder

    threads = quantize.thread_count(os.cpu_count())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        weights = _write_model(folder / "in.gguf", device)
        # Without the compiled core the CPU would take minutes.
        for where in ("cuda", "cpu") if core.compiled() else ("cuda",):
            times = []
            for round in range(ROUNDS):
                started = time.perf_counter()
                plan = plan_file(open_model(folder / "in.gguf"), Request("q4_k_m"))
                encoder = choose_encoder(where, threads)
                quantize.prepare_encoder(encoder, plan)
                quantize.write_plan(plan, quantize.lay_out_files(plan, folder / f"{where}-{round}"), encoder, threads)
                times.append(time.perf_counter() - started)
            row = {"kernel": "gguf quantize", "format": "q4_k_m", "weights": weights, "path": encoder.name}
            row |= {"threads": threads, "seconds": times, "weights_per_second": weights / statistics.median(times)}
            if where == "cpu":
                row["same_bytes_as_cuda"] = filecmp.cmp(folder / "cpu-0", folder / "cuda-0", shallow=False)
            yield row


def _write_model(path: Path, device: torch.device) -> int:
    """Returns its number of weights."""
    from qbench_quantizers.gguf.container.tensors import TensorInfo
    from qbench_quantizers.gguf.container.writer import write_file

    width, inner = SHAPE
    shapes = {"attn_q": (width, width), "attn_k": (1024, width), "attn_v": (1024, width), "attn_output": (width, width)}
    shapes |= {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    tensors = [
        TensorInfo(f"blk.{layer}.{name}.weight", shape, "f16")
        for layer in range(FILE_LAYERS)
        for name, shape in shapes.items()
    ]
    counts = {"block_count": FILE_LAYERS, "attention.head_count": 32, "attention.head_count_kv": 8}
    metadata = {"general.architecture": "llama"} | {f"llama.{key}": count for key, count in counts.items()}
    generator = torch.Generator(device).manual_seed(0)

    def content(tensor: TensorInfo) -> list[Any]:
        return [(0.02 * torch.randn(tensor.shape, device=device, generator=generator)).half().cpu().numpy()]

    write_file(path, metadata, tensors, content)
    return sum(tensor.numel for tensor in tensors)


if __name__ == "__main__":
    for result in measure():
        print(json.dumps(result))

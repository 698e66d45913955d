"""How fast the CUDA encoders pack the GGML types. `python benchmarks/gpu/encode_ggml.py` prints a row for each."""

import json
import os
import statistics
from collections.abc import Iterator
from typing import Any

import torch

from qbench_kernels.encoding import NEED_IMPORTANCE
from qbench_kernels.gpu import ggml
from qbench_kernels.layouts import GGML_BLOCKS

SHAPE = (4096, 14336)  # the down projection of an 8B Llama, which is larger than any GPU's cache
ROUNDS = 3


def measure() -> list[dict[str, Any]]:
    device = torch.device("cuda", torch.cuda.current_device())
    ggml.build_ahead(GGML_BLOCKS, device, os.cpu_count() or 1)
    return [*_kernel_rows(device)]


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


if __name__ == "__main__":
    for result in measure():
        print(json.dumps(result))

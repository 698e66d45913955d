"""W8A8 against cuBLAS in BF16. `python benchmarks/gpu/w8a8.py` prints the rows."""

import json
from functools import partial
from typing import Any

import torch
from timing import seconds

from qbench_kernels.gpu.products import w8a8
from qbench_kernels.gpu.tuning import OutOfResources
from qbench_quantizers.packed import encode, linear

SHAPE = (8192, 28672)  # several times any GPU's cache
BATCHES = (16, 512)


def measure() -> list[dict[str, Any]]:
    """`speedup` is for the whole call, which encodes the tokens. `variants` has each matmul's seconds without that."""
    generator = torch.Generator("cuda").manual_seed(0)
    weight = torch.randn(SHAPE, device="cuda", dtype=torch.bfloat16, generator=generator)
    inputs = {n: torch.randn(n, SHAPE[1], device="cuda", dtype=torch.bfloat16, generator=generator) for n in BATCHES}
    baselines = {batch: seconds(partial(torch.nn.functional.linear, x, weight)) for batch, x in inputs.items()}
    rows = []
    for kind in ("int8", "fp8"):
        packed = encode(weight, kind)
        for batch, x in inputs.items():
            taken = seconds(partial(linear, x, packed, activations=kind))
            operands = w8a8.prepare(x, kind, packed.planes["data"], packed.planes["scales"], None)
            rows.append(
                {
                    "kernel": "w8a8",
                    "format": kind,
                    "shape": list(SHAPE),
                    "batch": batch,
                    "path": w8a8.path(kind, x.dtype, SHAPE[1], x.device) or "torch reference",
                    "seconds": taken,
                    "cublas_bf16_seconds": baselines[batch],
                    "speedup": baselines[batch] / taken,
                    "variants": {name: _seconds(call, operands) for name, call in w8a8.variants(operands).items()},
                }
            )
    return rows


def _seconds(variant: w8a8.Variant, operands: w8a8.Operands) -> float | None:
    try:
        return seconds(partial(variant, operands))
    except OutOfResources:
        return None


if __name__ == "__main__":
    print(*map(json.dumps, measure()), sep="\n")

"""How near the Triton encoders come to a copy's bandwidth. `python benchmarks/gpu/encode_triton.py` prints the rows."""

import json
from functools import partial
from typing import Any

import torch
from timing import copy_bandwidth, seconds

from qbench_kernels.gpu.encoding import encode
from qbench_kernels.gpu.encoding.encode_bytes import encode_tokens
from qbench_kernels.layouts import layout
from qbench_kernels.rounding import resolve

SHAPE = (8192, 28672)
KINDS = ("int8", "fp8", "fp8_tensor", "fp8_block", "int4", "mxfp4", "mxfp6", "mxfp8", "nvfp4", "mx4")
# A scale for the whole matrix must be known before any code, so these read the weight twice.
TWO_PASSES = ("fp8_tensor", "nvfp4")
TOKENS = 512


def measure() -> list[dict[str, Any]]:
    """`of_copy` counts the bytes that must be read and written, against those that a copy moves in the same time."""
    generator = torch.Generator("cuda").manual_seed(0)
    weight = torch.randn(SHAPE, device="cuda", dtype=torch.bfloat16, generator=generator)
    bandwidth, rows = copy_bandwidth(), []
    for kind in KINDS:
        stored = layout(kind)
        row = {"kernel": "encode", "format": kind, "shape": list(SHAPE), "dtype": "bfloat16"}
        encoded = encode.encode(stored, weight)
        if encoded is None:
            rows.append(row | {"of_copy": None, "reason": "the kernel failed its check"})
            continue
        moved = weight.nbytes * (1 + (kind in TWO_PASSES)) + sum(plane.nbytes for plane in encoded[0].values())
        taken = seconds(partial(encode.launch, stored, weight, resolve(stored, None)))
        rows.append(row | _rates(weight.numel(), moved, taken, bandwidth))
    for kind in ("int8", "fp8"):
        batches = weight.split(TOKENS)
        taken = seconds(*(partial(encode_tokens, x, kind) for x in batches))
        row = {"kernel": "encode tokens", "format": kind, "shape": list(batches[0].shape), "dtype": "bfloat16"}
        rows.append(row | _rates(batches[0].numel(), 3 * batches[0].numel(), taken, bandwidth))
    return rows


def _rates(values: int, moved: int, taken: float, bandwidth: float) -> dict[str, float]:
    return {"seconds": taken, "weights_per_second": values / taken, "of_copy": moved / taken / bandwidth}


if __name__ == "__main__":
    print(*map(json.dumps, measure()), sep="\n")

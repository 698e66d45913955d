"""Decoding beside a plain copy, and the products beside cuBLAS, through the calls that users make."""

import functools
import importlib.util
import json
import sys

import torch
from timing import copy_bandwidth, seconds

from qbench_quantizers.packed import PackedTensor, encode, linear

ROWS, COLS = 8192, 28672
BATCHES = 1, 16, 512
FORMATS = [
    *("int8", "fp8", "mxfp8", "q8_0", "mxfp6", "q6_k", "q5_k", "q5_0", "q5_1"),
    *("int4", "mxfp4", "mx4", "nvfp4", "q4_k", "q4_0", "q3_k", "q2_k"),
    *(["iq4_xs"] if importlib.util.find_spec("gguf") else []),
]
# These rows are encoded on the CPU and repeated. A kernel's time does not depend on that, as it would on zeros.
_DISTINCT_ROWS = 16


def _normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def repeated_weights(name, rows=ROWS, cols=COLS, copies=2):
    """Copies of a packed weight, and the float rows that it repeats. The default two exceed the L2 cache."""
    few = encode(0.02 * _normal(_DISTINCT_ROWS, cols), name).to("cuda")

    def repeated():
        return {key: p.repeat(rows // _DISTINCT_ROWS, 1) if p.ndim == 2 else p for key, p in few.planes.items()}

    return [PackedTensor(name, (rows, cols), repeated()) for _ in range(copies)], few.to("cpu").decode().cuda()


def _inputs():
    return {batch: _normal(batch, COLS).cuda().bfloat16() for batch in BATCHES}


def compile_jobs():
    """Calls that fill the compilers' caches. Many can run at once, which timing cannot."""
    return [functools.partial(_compile, name, batch) for batch in BATCHES for name in FORMATS]


def _compile(name, batch):
    (weight, _), _ = repeated_weights(name)
    weight.decode(torch.bfloat16)
    linear(_inputs()[batch], weight)


def measure(formats=FORMATS):
    inputs, bandwidth = _inputs(), copy_bandwidth()
    dense = (0.02 * torch.randn(ROWS, COLS, device="cuda")).bfloat16()
    rows = [{"kernel": "copy", "bytes_per_second": bandwidth}]
    for name in formats:
        weights, values = repeated_weights(name)
        took = seconds(*(functools.partial(weight.decode, torch.bfloat16) for weight in weights))
        found = [
            {"kernel": "decode", "seconds": took, "of_copy": (weights[0].nbytes + dense.nbytes) / took / bandwidth}
        ]
        for batch, x in inputs.items():
            exact = (x.double() @ values.double().T).repeat(1, ROWS // _DISTINCT_ROWS)
            error = ((linear(x, weights[0]) - exact).norm() / exact.norm()).item()
            # Timed anew for each format, since the clock falls as the GPU warms.
            cublas = seconds(functools.partial(torch.nn.functional.linear, x, dense))
            took = seconds(*(functools.partial(linear, x, weight) for weight in weights))
            found.append(
                {"kernel": "linear", "batch": batch, "seconds": took, "times_cublas": cublas / took, "error": error}
            )
        rows += [{"format": name, "shape": [ROWS, COLS], "path": weights[0].kernel_path(), **row} for row in found]
    return rows


if __name__ == "__main__":
    for row in measure(sys.argv[1:] or FORMATS):
        print(json.dumps(row))

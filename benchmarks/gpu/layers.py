"""Products at an 8B Llama's own shapes, beside cuBLAS and two 4-bit peers, and the host's time for one call."""

import importlib.util
import json
import statistics
import time
from functools import partial

import torch
from products import repeated_weights
from timing import seconds

from qbench_quantizers.packed import linear

SHAPES = (4096, 4096), (6144, 4096), (14336, 4096), (28672, 4096), (4096, 14336)
BATCHES = 1, 16, 32
FORMATS = "q4_k", "q6_k", "int4", "int8", "fp8", "mxfp4", "mx4", "nvfp4"
# GemLite tunes itself for some seconds at each shape and batch size, so the peers get one shape.
PEERS_SHAPE = 14336, 4096
_GROUP = 32  # as in `int4`


def _copies(rows, cols):
    """Enough to exceed the L2 cache several times over, at four bits."""
    return 2 + int(4e8 / rows / cols)


def _int4pack(codes, scales, zeros):
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    table = torch.stack([scales, (8 - zeros) * scales], -1).transpose(0, 1).contiguous()
    return lambda x: torch._weight_int4pack_mm(x, packed, _GROUP, table)


def _gemlite(codes, scales, zeros):
    from gemlite import DType, GemLiteLinear

    layer = GemLiteLinear(4, _GROUP, codes.shape[1], len(codes), DType.BF16, DType.BF16)
    layer.pack(codes, scales, zeros, None)
    return layer


PEERS = {"torch._weight_int4pack_mm": _int4pack} | (
    {"gemlite": _gemlite} if importlib.util.find_spec("gemlite") else {}
)


def _peer(make, rows, cols):
    """Copies of a peer's layer, and the float weights that they stand for."""
    codes = torch.randint(16, (rows, cols), dtype=torch.uint8, device="cuda")
    scales = (0.002 + 0.002 * torch.rand(rows, cols // _GROUP, device="cuda")).bfloat16()
    zeros = torch.randint(6, 10, scales.shape, device="cuda").bfloat16()
    values = (codes.view(rows, -1, _GROUP) - zeros[..., None].float()) * scales[..., None]
    return [make(codes, scales.clone(), zeros) for _ in range(_copies(rows, cols))], values.view(rows, cols)


def _ours(name, rows, cols):
    weights, values = repeated_weights(name, rows, cols, _copies(rows, cols))
    return [partial(linear, packed=weight) for weight in weights], values.repeat(rows // len(values), 1)


def _inputs(cols):
    return {batch: torch.randn(batch, cols, device="cuda").bfloat16() for batch in BATCHES}


def compile_jobs():
    peers = [partial(_compile_peer, name, batch) for name in PEERS for batch in BATCHES]
    return peers + [partial(_compile, name, cols) for name in FORMATS for cols in {cols for _, cols in SHAPES}]


def _compile(name, cols):
    (weight,), _ = repeated_weights(name, 16, cols, 1)
    for x in _inputs(cols).values():
        linear(x, weight)


def _compile_peer(name, batch):
    _peer(PEERS[name], *PEERS_SHAPE)[0][0](_inputs(PEERS_SHAPE[1])[batch])


def host_seconds(call):
    times = []
    for _ in range(7):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(200):
            call()
        times.append((time.perf_counter() - start) / 200)
    return statistics.median(times)


def measure():
    for shape in SHAPES:
        inputs = _inputs(shape[1])
        dense = [(0.02 * torch.randn(shape, device="cuda")).bfloat16() for _ in range(_copies(*shape) // 2)]
        cublas = {n: seconds(*(partial(torch.nn.functional.linear, x, w) for w in dense)) for n, x in inputs.items()}
        makers = {name: partial(_ours, name) for name in FORMATS}
        makers |= {name: partial(_peer, make) for name, make in PEERS.items() if shape == PEERS_SHAPE}
        for name, make in makers.items():
            layers, values = make(*shape)
            for batch, x in inputs.items():
                exact, took = x.double() @ values.double().T, seconds(*(partial(layer, x) for layer in layers))
                row = {"kernel": "layer", "format": name, "shape": list(shape), "batch": batch, "seconds": took}
                error = ((layers[0](x) - exact).norm() / exact.norm()).item()
                path = name if name in PEERS else layers[0].keywords["packed"].kernel_path()
                yield row | {"times_cublas": cublas[batch] / took, "error": error, "path": path}

    dense = torch.randn(256, 4096, device="cuda").bfloat16()
    calls = {name: _ours(name, 256, 4096)[0][0] for name in ("q4_k", "int8", "q5_k")}
    for name, call in (calls | {"torch's linear": partial(torch.nn.functional.linear, weight=dense)}).items():
        for batch, x in _inputs(4096).items():
            took = host_seconds(partial(call, x))
            yield {"kernel": "host", "format": name, "batch": batch, "seconds": took, "calls_per_second": 1 / took}


if __name__ == "__main__":
    for row in measure():
        print(json.dumps(row))

"""`qbench gguf` in a process of its own, and files large enough to show its speed and memory."""

import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np

from synthetic_gguf import Shapes

COMMAND = (sys.executable, "-m", "qbench", "gguf")

# ru_maxrss would start from the parent's. VmHWM is the new program's alone.
_REPORTING_PEAK = """
import atexit, re, runpy
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
runpy.run_module("qbench", run_name="__main__")
"""


def peak_memory(*arguments) -> int:
    """The most bytes that were resident while `qbench gguf` ran with these arguments. Linux only."""
    command = [sys.executable, "-c", _REPORTING_PEAK, "gguf", *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    return 1024 * int(run.stdout.split()[-1])


def llama_shapes(layers: int, width: int, inner: int, vocabulary: int) -> Shapes:
    """With four heads to a KV head, and a head of its own."""
    shapes = {"token_embd.weight": (vocabulary, width)}
    block = {"attn_norm": (width,), "attn_q": (width, width), "attn_k": (width // 4, width)}
    block |= {"attn_v": (width // 4, width), "attn_output": (width, width), "ffn_norm": (width,)}
    block |= {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    shapes |= {f"blk.{layer}.{name}.weight": shape for layer in range(layers) for name, shape in block.items()}
    return shapes | {"output_norm.weight": (width,), "output.weight": (vocabulary, width)}


def write_large_gguf(path: Path, shapes: Shapes, *, tokens: int = 0) -> Path:
    """A Llama in F16, written piece by piece. Its weights are random stretches of a heavy-tailed sample."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(max(sum(name.endswith("attn_q.weight") for name in shapes), 1))
    writer.add_context_length(2048)
    writer.add_embedding_length(2048)
    writer.add_feed_forward_length(2048)
    writer.add_head_count(16)
    writer.add_head_count_kv(4)
    writer.add_layer_norm_rms_eps(1e-5)
    if tokens:
        writer.add_token_list([f"token{index}" for index in range(tokens)])
        writer.add_token_merges([f"token {index}" for index in range(tokens)])
    dtypes = {name: np.dtype(np.float16 if len(shape) > 1 else np.float32) for name, shape in shapes.items()}
    for name, shape in shapes.items():
        writer.add_tensor_info(name, shape, dtypes[name], int(np.prod(shape)) * dtypes[name].itemsize)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    generator, stretch = np.random.default_rng(0), 1 << 20
    sample = (0.02 * generator.standard_t(6, 2 * stretch)).astype(np.float16)
    with path.open("ab") as file:
        for name, shape in shapes.items():
            file.write(bytes(-file.tell() % 32))
            for left in range(int(np.prod(shape)), 0, -stretch):
                file.write(sample[generator.integers(stretch) :][: min(left, stretch)].astype(dtypes[name], copy=False))
    return path

"""What the tests of the GGUF pipeline share, with a GPU and without."""

import numpy as np

from qbench_quantizers.gguf.container.header import open_model
from qbench_quantizers.gguf.quantizing import quantize
from qbench_quantizers.gguf.quantizing.file_plan import plan_file
from qbench_quantizers.gguf.quantizing.streaming import CoreEncoder
from qbench_quantizers.planning.mixes import ModelFacts
from synthetic_gguf import random_weight, transformer_shapes, write_gguf

MODEL = ModelFacts("llama", 2, 8, 2, experts=3)
# With a tensor of many batches, one whose rows take a fallback, and an empty one.
SHAPES = transformer_shapes(MODEL) | {
    "token_embd.weight": (700, 256),
    "blk.0.attn_k.weight": (5, 96),
    "blk.1.attn_k.weight": (0, 256),
}


def quantized(source, output, request, encoder=None, memory=10**6, **options):
    """On the CPU's own path, unless an encoder is given."""
    plan, encoder = plan_file(open_model(source), request), encoder or CoreEncoder()
    assert quantize.prepare_encoder(encoder, plan) == []
    quantize.write_plan(plan, quantize.lay_out_files(plan, output), encoder, 2, memory, **options)
    return output


def spoilt_model(path, dtype, faults):
    """`faults` gives some tensors a value for one weight, two thirds of the way in."""

    def values(name, shape):
        weight = random_weight(name, shape)
        if name in faults:
            weight.flat[2 * weight.size // 3] = faults[name]
        return weight

    return write_gguf(path, SHAPES, MODEL, dtype=dtype, values=values)


FAULTS = [
    ("f16", "q8_0", {"token_embd.weight": np.nan}),
    ("bf16", "q8_0", {"blk.1.ffn_up_exps.weight": -np.inf}),
    ("f32", "q8_0", {"blk.1.attn_q.weight": 1e7}),
    ("bf16", "f16", {"output.weight": 1e5}),
    ("f16", "q8_0", {"blk.0.attn_norm.weight": np.nan, "blk.0.attn_q.weight": np.inf}),
    ("f16", "q8_0", {"blk.0.attn_q.weight": np.inf, "blk.1.attn_norm.weight": np.nan}),
]

"""effort=high: better scales and codes for GGML blocks that the reference encoder has already made."""

import numpy as np

from qbench_kernels import core, decoding
from qbench_kernels.ggml.blocks import BLOCK_TYPES, Bytes, Floats, Reach
from qbench_kernels.layouts import layout

REACHES = {
    "q2_k": Reach(3, 3),
    "q3_k": Reach(8),
    "q4_k": Reach(6, 3),
    "q5_k": Reach(5, 3),
    "q6_k": Reach(20),
    "q4_0": Reach(20, 0, 1 / 80),
    "q4_1": Reach(8, 3, 1 / 48),
    "q5_0": Reach(24, 0, 1 / 160),
    "q5_1": Reach(8, 3, 1 / 80),
    "q8_0": Reach(24, 0, 1 / 512),
    "iq4_nl": Reach(20, 0, 1 / 80),
    "iq4_xs": Reach(8),
}


def refit(kind: str, weight: Floats, importance: Floats | None, data: Bytes) -> Bytes:
    """`data` encodes `weight` [rows, cols]. A block is replaced only where its sum of importance x error² falls."""
    if not weight.size:
        return data
    type, reach = BLOCK_TYPES[kind], REACHES[kind]
    weight = np.require(weight, np.float32, ["C", "A"])
    importance = None if importance is None else np.require(importance, np.float32, ["C", "A"])
    rows, cols = weight.shape
    earlier, fields = decoding.decode(layout(kind), {"data": data}, cols), type.read_scales(data)
    if module := core.compiled():
        codes, better = np.empty(weight.shape, np.uint8), np.empty((rows, len(fields) // rows), np.uint8)
        arguments = (type.size, type.count, *type.levels, *type.scales, type.is_affine, *reach)
        module.refit(arguments, type.table, weight, importance, earlier, fields.reshape(rows, -1), codes, better)
    else:
        from qbench_kernels.reference.refit import refit_blocks

        fields, codes, better = refit_blocks(type, reach, weight, importance, earlier, fields)
    blocks = type.write(fields, codes)
    return np.where(better.reshape(-1, 1), blocks, data.reshape(blocks.shape)).reshape(data.shape)

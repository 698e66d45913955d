"""Plug-in formats that declare a grid and exports. Importing this file imports no torch."""

from typing import ClassVar

import numpy as np

from qbench_quantizers.formats import get_format

GROUP = 32


class Bytewise:
    """Codes from -7 to 7, a byte each, with a float16 scale for each group. No kernel knows these planes."""

    name, summary, granularity = "bytewise", "15 levels in a byte", f"groups of {GROUP}"
    block, fallback, uses_importance, layout = GROUP, None, False, None
    exports: ClassVar = {"gguf": "int4:symmetric=true", "compressed-tensors": "int4:symmetric=true"}

    def nbytes(self, rows, cols):
        return rows * (cols + 2 * cols // GROUP)

    def encode(self, weight, importance=None):
        steps = (np.abs(weight).reshape(len(weight), -1, GROUP).max(2) / 7).astype(np.float16)
        spread = steps.astype(np.float32).repeat(GROUP, 1)
        codes = np.rint(weight / np.where(spread > 0, spread, 1)).clip(-7, 7).astype(np.int8)
        return {"codes": codes.view(np.uint8), "steps": steps.view(np.uint8)}

    def decode(self, planes, cols):
        return planes["codes"].view(np.int8) * planes["steps"].view(np.float16).astype(np.float32).repeat(GROUP, 1)

    def grid(self):
        import torch

        from qbench_quantizers.granularity import Tile
        from qbench_quantizers.grids import Grid, Scales

        class BytewiseGrid(Grid):
            bits, lowest, highest, scale_dtype = 4, -7, 7, torch.float16

            def fit_scales(self, weight):
                return self.storable(weight.abs().unflatten(-1, (-1, GROUP)).amax(-1) / 7)

            def round_codes(self, weight, scales, first_column):
                steps = self.spread(scales.step, *weight.shape[-2:])
                return (weight / torch.where(steps > 0, steps, 1)).round().clamp(-7, 7)

            def to_planes(self, codes, scales):
                return {"codes": codes.to(torch.int8).view(torch.uint8), "steps": scales.scale.half().view(torch.uint8)}

            def from_planes(self, planes, cols):
                return planes["codes"].view(torch.int8).float(), Scales(planes["steps"].view(torch.float16).float())

        return BytewiseGrid(self, Tile(1, GROUP))


class Unexported(Bytewise):
    name, exports = "unexported", {}


class Doubled(Bytewise):
    """Its values are not what its grid says, so its exports would be another model."""

    name = "doubled"

    def decode(self, planes, cols):
        return 2 * super().decode(planes, cols)


class Clipped:
    """int8's planes from another encoder, so it borrows int8's kernels, grid and exports."""

    name, summary, uses_importance, fallback = "clipped", "int8 of the weight clipped to 0.03", False, None
    int8 = get_format("int8")
    granularity, block, layout, nbytes, decode = int8.granularity, int8.block, int8.layout, int8.nbytes, int8.decode
    grid, exports = staticmethod(int8.grid), int8.exports

    def encode(self, weight, importance=None):
        return self.int8.encode(weight.clip(-0.03, 0.03))

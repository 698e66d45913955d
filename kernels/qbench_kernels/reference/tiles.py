"""Between a stack of matrices [..., rows, cols] and one number for each of its tiles, [..., bands, groups].

A tile is a (height, width), where None stands for the whole axis. Tiles at an edge may be partial.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

Sides = tuple[int | None, int | None]


def tile_counts(tile: Sides, rows: int, cols: int) -> tuple[int, int]:
    height, width = tile
    return 1 if height is None else -(-rows // height), 1 if width is None else -(-cols // width)


def tile_ranges(weight: Tensor, tile: Sides) -> tuple[Tensor, Tensor]:
    """The least and the largest value of each tile, widened to hold 0."""
    rows, cols = weight.shape[-2:]
    bands, groups = tile_counts(tile, rows, cols)
    if weight.numel() == 0:
        nothing = weight.new_zeros(*weight.shape[:-2], bands, groups)
        return nothing, nothing
    height, width = min(tile[0] or rows, rows), min(tile[1] or cols, cols)
    if rows % height or cols % width:
        weight = pad(weight, (0, -cols % width, 0, -rows % height))
    tiles = weight.reshape(*weight.shape[:-2], bands, height, groups, width)
    return tiles.amin((-3, -1)).clamp(max=0), tiles.amax((-3, -1)).clamp(min=0)


def tile_peaks(weight: Tensor, tile: Sides) -> Tensor:
    low, high = tile_ranges(weight, tile)
    return torch.maximum(-low, high).abs()  # abs: a tile of -0 has the peak +0


def spread(per_tile: Tensor, tile: Sides, rows: int, cols: int) -> Tensor:
    """The numbers of the tiles, in a shape that broadcasts against the matrices."""
    height, width = tile
    if width and width > 1 and per_tile.shape[-1] != 1:
        per_tile = per_tile.repeat_interleave(width, -1)[..., :cols]
    if height and height > 1 and per_tile.shape[-2] != 1:
        per_tile = per_tile.repeat_interleave(height, -2)[..., :rows, :]
    return per_tile

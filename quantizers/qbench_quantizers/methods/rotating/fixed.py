"""The rotations and scales of `rotate`, which come from the weights alone."""

import math

import torch
from torch import Tensor

from qbench_quantizers.methods.packing import balancing_scales
from qbench_quantizers.methods.rotating.changes import Changes
from qbench_quantizers.methods.rotating.structure import Stream, Structure
from qbench_quantizers.methods.transforms import hadamard_matrix


def fixed_changes(structure: Structure) -> Changes:
    changes = Changes()
    if (stream := structure.stream) is not None:
        rotation = stream_rotation(stream)
        changes.stream(stream, lambda x: x @ rotation, {one: torch.ones_like(one.gain) for one in structure.norms})
    for heads in structure.heads:
        count, size = heads.rows.shape
        changes.heads(heads, spreading(size).to(heads.rows.device).expand(count, -1, -1))
    for hidden in structure.hidden:
        scales = balancing_scales(hidden.output.values(), 0.5)
        changes.hidden(hidden, scales, scales.argsort(stable=True))
    return changes


def spreading(width: int) -> Tensor:
    """An orthogonal matrix with entries of like size: Hadamard's, times Hartley's for the odd part of the width."""
    even = width & -width
    angles = torch.arange(width // even, dtype=torch.float64)
    angles = angles.outer(angles) * (2 * math.pi / len(angles))
    hartley = (angles.cos() + angles.sin()) / math.sqrt(len(angles))
    return torch.kron(hadamard_matrix(even, torch.device("cpu")), hartley.float())


def stream_rotation(stream: Stream) -> Tensor:
    """A spreading rotation. If a norm subtracts the mean, a reflection puts a row of ones back where it was."""
    rotation = spreading(stream.width)
    if not stream.norms or any(norm.centres for norm in stream.norms):
        normal = torch.nn.functional.normalize(rotation.sum(0) - 1, dim=0)
        rotation -= 2 * (rotation @ normal).outer(normal)
    return rotation.to(stream.writers[0].parameter.device)

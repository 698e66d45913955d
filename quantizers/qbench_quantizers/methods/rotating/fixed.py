"""The rotations and scales of `rotate`, which come from the weights alone."""

import math

import torch
from torch import Tensor

from qbench_quantizers.methods.packing import balancing_scales
from qbench_quantizers.methods.rotating.changes import STREAM, Choices
from qbench_quantizers.methods.rotating.structure import Stream, Structure
from qbench_quantizers.methods.transforms import hadamard_matrix

_BALANCE = 0.5  # an MLP's columns are divided by their norm to this power


def fixed_choices(structure: Structure) -> Choices:
    choices = {norm.name: torch.ones_like(norm.gain) for norm in structure.turned}
    if structure.stream is not None:
        choices[STREAM] = stream_rotation(structure.stream)
    for heads in structure.heads:
        count, size = heads.rows.shape
        choices[heads.name] = spreading(size).expand(count, -1, -1)
    for hidden in structure.hidden:
        scales = balancing_scales(hidden.output.values(), _BALANCE)
        choices[hidden.name] = scales if hidden.scales else scales.argsort(stable=True)
    return choices


def spreading(width: int) -> Tensor:
    """An orthogonal matrix with entries of like size: Hadamard's, times Hartley's for the odd part of the width."""
    even = width & -width
    angles = torch.arange(width // even, dtype=torch.float64)
    angles = angles.outer(angles) * (2 * math.pi / len(angles))
    hartley = (angles.cos() + angles.sin()) / math.sqrt(len(angles))
    return torch.kron(hadamard_matrix(even, torch.device("cpu")), hartley.float())


def stream_rotation(stream: Stream) -> Tensor:
    return keeping_mean(stream, spreading(stream.width).to(stream.writers[0].parameter.device))


def keeping_mean(stream: Stream, rotation: Tensor) -> Tensor:
    """If a norm subtracts the mean, a reflection after the rotation puts a row of ones back where it was."""
    if not stream.centres:
        return rotation
    normal = torch.nn.functional.normalize(rotation.sum(0) - 1, dim=0)
    return rotation - 2 * (rotation @ normal).outer(normal)

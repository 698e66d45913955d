"""A model's calibration, run once and stored for all of its schemes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from qbench.protocols.inputs import CalibrationWindows
from qbench_quantizers.common.atomic import atomic_file
from qbench_quantizers.methods.imatrix import Recorded, Squares, collect_all


def model_inputs(calibration: CalibrationWindows) -> Iterator[torch.Tensor]:
    return (torch.tensor([ids]) for ids in calibration.ids)


def record(model: Any, calibration: CalibrationWindows, path: Path) -> None:
    """Writes the importance matrix of every matmul that some scheme could pack."""
    found = collect_all(model, model_inputs(calibration))
    sums, tokens = [one.sums for one in found.values()], [one.tokens for one in found.values()]
    with atomic_file(path) as scratch, scratch.open("wb") as file:
        np.savez(file, *sums, names=list(found), tokens=tokens)


def read(path: Path) -> Recorded:
    with np.load(path) as stored:
        counts = enumerate(zip(stored["names"].tolist(), stored["tokens"].tolist(), strict=True))
        return Recorded({name: Squares(stored[f"arr_{index}"], tokens) for index, (name, tokens) in counts})

"""Checks the arguments that the three functions share."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.files import user_path
from qbench_quantizers.onnx.graph.files import Model
from qbench_quantizers.onnx.running.feeds import Feeds, Normalization, read_feeds
from qbench_quantizers.onnx.running.signature import inputs_of

PathLike = str | os.PathLike[str]
Samples = PathLike | NDArray[Any] | Mapping[str, NDArray[Any]]
Moments = float | Sequence[float] | None


def as_path(value: object, what: str) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
        raise QbenchError(f"{what}: expected a path, not {value!r:.80}.")
    return user_path(value)


def whole_number(value: object, what: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise QbenchError(f"{what} is {value!r}. Give a whole number of at least {least}.")
    return int(value)


def feeds_of(model: Model, mean: Moments, std: Moments, *sources: Samples | None) -> list[Feeds | None]:
    """Reads each source of samples as feeds for the model. A source that is None gives None."""
    try:
        given = {"mean": mean, "std": std}
        moments = {key: tuple(map(float, np.atleast_1d(one))) for key, one in given.items() if one is not None}
    except (TypeError, ValueError):
        raise QbenchError("an image's mean and deviation are numbers, as in 0.485,0.456,0.406.") from None
    found = [
        one if one is None or isinstance(one, np.ndarray | Mapping) else as_path(one, "samples") for one in sources
    ]
    if moments and not any(isinstance(one, Path) and one.is_dir() for one in found):
        raise QbenchError("a mean and a deviation apply to a folder of images only. Leave them out.")
    ports, normalization = inputs_of(model.proto.graph), Normalization(**moments)
    return [None if one is None else read_feeds(one, ports, normalization) for one in found]

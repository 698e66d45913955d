"""llama.cpp's importance matrix: the error in a weight's column counts by the mean square of that column's input."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from qbench_kernels.encoding import IMPORTANCE_LIMIT
from qbench_quantizers.errors import QbenchError
from qbench_quantizers.formats import Floats, Format
from qbench_quantizers.methods.base import Calibrated, Layers
from qbench_quantizers.methods.calibration import watch_inputs
from qbench_quantizers.packed import PackedTensor, encode


class Squares(NamedTuple):
    """As a file holds them, so that a model packed from these and a file quantized from that get the same bytes."""

    sums: Floats  # for each column
    tokens: int

    def mean(self) -> Floats:
        return self.sums / np.float32(self.tokens)


class Recorded(dict[str, Squares]):
    """What `collect_squares` found earlier. As a calibration it stands for the inputs, and no model runs."""


def collect_squares(model: nn.Module, layers: Layers, inputs: Iterable[Any]) -> dict[str, Squares]:
    """For each weight that some token reached."""
    sums: dict[str, Tensor] = {}
    tokens = dict.fromkeys(layers, 0)

    def see(name: str, rows: Tensor) -> None:
        squares = rows.float().square().sum(0)
        # A CUDA GPU keeps its sums, so that no layer waits for it. Apple's has no float64.
        sums[name] = (squares if squares.is_cuda else squares.cpu()).double() + sums.get(name, 0)
        tokens[name] += len(rows)

    watch_inputs(model, layers, inputs, see)
    found = {name: Squares(total.float().cpu().numpy(), tokens[name]) for name, total in sums.items() if tokens[name]}
    if not found:
        raise QbenchError("calibration: no token reached a layer that is to be packed. Pass inputs that are not empty.")
    for name, squares in found.items():
        if not (squares.mean() <= IMPORTANCE_LIMIT).all():  # true of NaN as well
            raise QbenchError(
                f"calibration: the input of {name} is NaN or overflows. Check the inputs, or run the model in float32."
            )
    return found


@dataclass(frozen=True)
class _Importances:
    means: Mapping[str, Floats | None]  # None: the same for every column
    notices: Sequence[str]

    def encode(self, name: str, weight: Tensor, format: Format) -> PackedTensor:
        importance = self.means.get(name)
        if importance is None and name in self.means:
            importance = np.ones(weight.shape[-1], np.float32)
        return encode(weight, format, importance, name=name)


def calibrate_importance(model: nn.Module, layers: Layers, inputs: Iterable[Any]) -> Calibrated:
    squares = inputs if isinstance(inputs, Recorded) else collect_squares(model, layers, inputs)
    found = {name: mean for name, one in squares.items() if (mean := one.mean()).any()}
    notices = []
    if idle := [name for name in layers if name not in found]:
        notices.append(f"calibration gave {len(idle)} weights no input, such as {idle[0]}: their importance is uniform")
    return _Importances({name: found.get(name) for name in layers}, notices)

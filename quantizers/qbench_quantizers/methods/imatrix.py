"""llama.cpp's importance matrix: the error in a weight's column counts by the mean square of that column's input."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from qbench_kernels.encoding import IMPORTANCE_LIMIT
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.formats import Floats
from qbench_quantizers.layers.inventory import describe_model
from qbench_quantizers.layers.parameters import ParameterRef, parameter_ref
from qbench_quantizers.methods.calibration import NOTHING_REACHED, Layers, overflow_error, watch_rows
from qbench_quantizers.planning.planner import make_plan


class Squares(NamedTuple):
    """A weight's summed squared inputs, as an imatrix file holds them, so that both give the same packed bytes."""

    sums: Floats  # [in], or [matrices, in] with each matrix's sums scaled as if it had seen every token
    tokens: int

    def mean(self) -> Floats:
        return self.sums / np.float32(self.tokens)


class Recorded(dict[str, Squares]):
    """An earlier result of `collect_squares`. It can be passed as the calibration, and then no model runs."""


def collect_squares(model: nn.Module, layers: Layers, inputs: Iterable[Any]) -> dict[str, Squares]:
    """Sums the squares of the inputs of each weight that some token reaches."""
    sums: dict[str, dict[int | None, Tensor]] = defaultdict(dict)
    tokens: dict[str, Counter[int | None]] = defaultdict(Counter)

    def see(name: str, rows: Tensor, matrix: int | None) -> None:
        squares = rows.float().square().sum(0)
        # A CUDA GPU keeps its sums, so that no layer waits for it. Apple's has no float64.
        sums[name][matrix] = (squares if squares.is_cuda else squares.cpu()).double() + sums[name].get(matrix, 0)
        tokens[name][matrix] += len(rows)

    watch_rows(model, layers, inputs, see)
    found = {name: _squares(parts, tokens[name], layers[name]) for name, parts in sums.items()}
    if not found:
        raise QbenchError(NOTHING_REACHED)
    for name, squares in found.items():
        if not (squares.mean() <= IMPORTANCE_LIMIT).all():  # true of NaN as well
            raise overflow_error(name)
    return found


def collect_all(model: nn.Module, inputs: Iterable[Any]) -> Recorded:
    """Watches every matmul that some scheme could pack."""
    parameters, facts = describe_model(model)
    pairs = zip(parameters, make_plan(parameters, facts, None).entries, strict=True)
    refs = {entry.name: parameter_ref(model, entry) for parameter, entry in pairs if not parameter.obstacle}
    return Recorded(collect_squares(model, refs, inputs))


def _squares(sums: Mapping[int | None, Tensor], tokens: Counter[int | None], place: Any) -> Squares:
    count = tokens.total()
    if None in sums:
        return Squares(sums[None].float().cpu().numpy(), count)
    stacked = np.zeros(place.shape[::2], np.float32)
    for matrix, total in sums.items():
        stacked[matrix] = (total * (count / tokens[matrix])).cpu().numpy()
    return Squares(stacked, count)


def importances(
    squares: Mapping[str, Squares], refs: Mapping[str, ParameterRef]
) -> tuple[dict[str, Floats], list[str]]:
    """The importance of each weight, and any notices. It is uniform where calibration gave no input."""
    found, idle, idle_matrices = {}, [], []
    for name, ref in refs.items():
        mean = squares[name].mean() if name in squares else np.zeros(ref.shape[-1], np.float32)
        reached = mean.any(-1, keepdims=True)
        found[name] = np.where(reached, mean, np.float32(1))
        if not reached.any():
            idle.append(name)
        else:
            idle_matrices += [f"{name}[{index}]" for index in np.flatnonzero(~reached)]
    return found, [
        f"calibration gave {len(names)} {kind} no input, such as {names[0]}: their importance is uniform"
        for kind, names in (("weights", idle), ("expert matrices", idle_matrices))
        if names
    ]

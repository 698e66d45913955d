"""Corrects a search's estimates by what a few runs measured.

Each estimate is multiplied by a factor for its kind of tensor, its depth and its bits. The factors are those that
explain the runs best while staying near 1, so a single noisy run cannot move them far.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import optimize

from qbench.search.allocation import Option, Options
from qbench.search.space import Candidate
from qbench_quantizers.planning.roles import Role, split_at_layer

_TABLES = (Role.HEAD, Role.EMBEDDING, Role.POSITION_EMBEDDING)
_RUN_ERROR = 0.04  # of a measured figure's logarithm
# How far each factor's logarithm is expected to lie from 0: for all, for each of the three parts, and for one bit.
_SPREADS = np.array([10.0, 0.7, 0.3, 0.3, 0.1])
_USUAL_BITS, _MOST_BITS = 4, 8


def parts(tensors: Sequence[Candidate]) -> dict[str, set[str]]:
    """Returns the sets of tensors that get a factor of their own, in the order in which they are worth a run."""
    depths = {one.name: split[1] for one in tensors if (split := split_at_layer(one.name))}
    last = max(depths.values(), default=0)
    return {
        "tables": {one.name for one in tensors if one.role in _TABLES},
        "attention": {one.name for one in tensors if one.role.startswith("attn_")},
        "first half": {name for name, depth in depths.items() if 2 * depth < last},
    }


def corrected(
    options: Options, tensors: Sequence[Candidate], runs: Sequence[tuple[Mapping[str, str], float]]
) -> Options:
    """Returns the options with corrected estimates. A run is the formats of its packed tensors, and its figure."""
    sets, numels = parts(tensors).values(), {one.name: one.numel for one in tensors}

    def traits(name: str, option: Option) -> NDArray[np.float64]:
        bits = min(8 * option.nbytes / numels[name], _MOST_BITS)
        return np.array([1, *(name in one for one in sets), bits - _USUAL_BITS], float)

    known = []
    for formats, figure in runs:
        own = [(name, one) for name in formats for one in options[name] if one.format == formats[name] and one.kl > 0]
        if own and figure > 0:
            known.append((np.array([traits(*one) for one in own]), np.array([one.kl for _, one in own]), figure))
    if not known:
        return options

    def misses(logs: NDArray[np.float64]) -> NDArray[np.float64]:
        ratios = [np.exp(table @ logs) @ estimates / figure for table, estimates, figure in known]
        return np.concatenate([np.log(ratios) / _RUN_ERROR, logs / _SPREADS])

    logs = optimize.least_squares(misses, np.zeros(len(_SPREADS))).x
    return {
        name: [one._replace(kl=one.kl * math.exp(traits(name, one) @ logs)) for one in own]
        for name, own in options.items()
    }

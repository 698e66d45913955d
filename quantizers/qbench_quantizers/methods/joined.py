"""The projections that vLLM joins into one matrix, such as q, k and v, and the NVFP4 scale that each set shares."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import nn

from qbench_quantizers.common.options import family_of
from qbench_quantizers.formats import Format
from qbench_quantizers.formats.base import KernelFormat
from qbench_quantizers.formats.microscaling import NVFP4
from qbench_quantizers.layers.parameters import parameter_ref
from qbench_quantizers.methods.calibration import CalibrationResult
from qbench_quantizers.methods.transforms import Transform
from qbench_quantizers.plan import PlanEntry

# Layers of one module that have these names. A stack of experts holds its gate and up in one matrix already.
_SETS = (
    ("q_proj", "k_proj", "v_proj", "g_proj", "b_proj", "f_a_proj", "g_a_proj"),  # the last four in linear attention
    ("query", "key", "value"),
    ("wq", "wk", "wv", "weights_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)
_SET_OF = {layer: index for index, layers in enumerate(_SETS) for layer in layers}


def joined_sets(entries: Iterable[PlanEntry]) -> list[tuple[PlanEntry, ...]]:
    """The sets of two or more of these weights that vLLM loads into one matrix."""
    found: dict[tuple[str, int, int], list[PlanEntry]] = defaultdict(list)
    for entry in entries:
        parent, _, layer = entry.name.removesuffix(".weight").rpartition(".")
        if entry.name.endswith(".weight") and len(entry.shape) == 2 and layer in _SET_OF:
            found[parent, _SET_OF[layer], entry.shape[-1]].append(entry)
    return [tuple(members) for members in found.values() if len(members) > 1]


class SharedPeaks:
    """The largest magnitude in each joined set of NVFP4 weights, from which the set's one global scale follows.

    vLLM keeps a single global scale for a joined matrix. Weights that were packed under another would be multiplied
    by the ratio of the two.
    """

    def __init__(self, entries: Sequence[PlanEntry]) -> None:
        sets = joined_sets(entry for entry in entries if family_of(entry.format or "") == NVFP4.name)
        self._sets = {entry.name: members for members in sets for entry in members}
        self._peaks: dict[str, float] = {}

    def members(self, entry: PlanEntry) -> tuple[PlanEntry, ...]:
        """The weights that share this one's scale, itself among them."""
        return self._sets.get(entry.name, (entry,))

    def peak(self, model: nn.Module, name: str, results: Mapping[str, CalibrationResult] | None = None) -> float | None:
        """The peak of a weight's set, or None if it is in none. The first call needs the floats of the whole set.

        `results` has the scales by which a method multiplies the weights before they are packed.
        """
        if name in self._sets and name not in self._peaks:
            members = self._sets[name]
            peak = max(_peak_of(model, one, results.get(one.name) if results else None) for one in members)
            self._peaks |= dict.fromkeys((one.name for one in members), peak)
        return self._peaks.get(name)


def at_peak(format: Format, peak: float | None) -> Format:
    """The format, with a global scale that also fits a weight of magnitude `peak`."""
    return replace(format, least_peak=peak) if peak and isinstance(format, KernelFormat) else format


def _peak_of(model: nn.Module, entry: PlanEntry, result: CalibrationResult | None) -> float:
    weight = parameter_ref(model, entry).stored_weight()
    if result is not None and result.row_divisors is not None:
        weight = weight.float() / result.row_divisors[:, None]
    if result is not None and result.scales is not None:
        weight = Transform(result.scales).weight(weight)
    # NaN and Inf are left for the encoder, which names the weight that holds them.
    return float(torch.stack(weight.aminmax()).float().abs().nan_to_num(0.0, 0.0).max())

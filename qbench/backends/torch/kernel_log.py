"""Which kernels really ran. One that fails its check on first use warns once, and a slower path takes over."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from qbench.protocols.inputs import Round
from qbench.store.measurement_result import MeasurementResult
from qbench_kernels.gpu.trust import KernelWarning
from qbench_quantizers.activations.places import is_quantizer, quantizer_paths
from qbench_quantizers.compat import tensor_subclasses
from qbench_quantizers.plan import Plan
from qbench_quantizers.quantize import kernel_paths

_THIRD_PARTY = "_qbench_third_party"


class ThirdPartyLayers(NamedTuple):
    """How the layers run that another library has quantized."""

    paths: dict[str, str]
    notices: list[str]
    activations: frozenset[str] = frozenset()


def note_third_party(model: Any, found: ThirdPartyLayers) -> None:
    vars(model)[_THIRD_PARTY] = found


def note_subclasses(model: Any, plan: Plan) -> None:
    """Adds what multiplies by each kind of tensor subclass, and how the model's inputs are quantized."""
    found = _third_party(model)
    seen: set[tuple[str | None, str | None]] = set()
    paths, activations = dict(found.paths), {entry.activations for entry in plan.entries}
    activations |= {one.format for one in plan.quantizers}
    weights = dict(model.named_parameters(remove_duplicate=False))
    for entry in (one for one in plan.entries if one.format):
        own = (weights[name] for name in (entry.name, *entry.aliases) if name in weights)
        for weight in filter(tensor_subclasses.is_wrapper, own):
            if (kind := (entry.format, tensor_subclasses.activations_of(weight))) not in seen:
                path = f"{type(weight).__module__.partition('.')[0]}: {tensor_subclasses.matmul_of(weight)}"
                again = any(format == entry.format for format, _ in seen)
                paths[str(entry.format)] = f"{paths[str(entry.format)]} and {path}" if again else path
                seen.add(kind)
                activations.add(kind[1])
    note_third_party(model, ThirdPartyLayers(paths, found.notices, frozenset(filter(None, activations))))


def _third_party(model: Any) -> ThirdPartyLayers:
    found: ThirdPartyLayers = vars(model).get(_THIRD_PARTY, ThirdPartyLayers({}, []))
    return found


def third_party_notices(model: Any) -> list[str]:
    return _third_party(model).notices


def paths_of(model: Any) -> dict[str, str]:
    """For each format and quantizer in the model, the code that it runs on."""
    return kernel_paths(model) | quantizer_paths(model) | _third_party(model).paths


def rounds_activations(model: Any) -> bool:
    """Whether any activations are rounded, which turns a difference in a sum's last bit into a whole step."""
    return bool(_third_party(model).activations) or any(map(is_quantizer, model.modules()))


def scales_across_tokens(model: Any) -> bool:
    """Whether a sequence's logits depend on what it is batched with. qbench's own quantizers never do."""
    return any(tensor_subclasses.ACROSS_TOKENS in name for name in _third_party(model).activations)


class KernelLog:
    def __init__(self) -> None:
        self._faults: dict[str, None] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Records the kernels' warnings. Every warning is still shown."""
        with warnings.catch_warnings(action="always", category=KernelWarning):
            show = warnings.showwarning

            def keep(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
                if issubclass(category, KernelWarning):
                    self._faults[str(message)] = None
                show(message, category, *place, **more)

            warnings.showwarning = keep
            yield

    def noted(self, measurement: MeasurementResult, model: Any) -> MeasurementResult:
        """Adds the kernels that ran, and every fault so far, since each still decides the path."""
        with self.watching():
            measurement.kernels = paths_of(model)
        measurement.kernel_faults = list(self._faults)
        return measurement

    def noted_round(self, seconds: Round, model: Any) -> Round:
        found = self.noted(MeasurementResult(), model)
        return seconds._replace(setup=seconds.setup._replace(kernels=found.kernels, kernel_faults=found.kernel_faults))

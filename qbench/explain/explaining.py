"""What a worker does for `qbench explain`. Answers are plain data, which load without torch."""

import math
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from qbench.backends.torch import importance
from qbench.backends.torch.loading import checkpoints as loading
from qbench.backends.torch.loading.model_classes import check_causal
from qbench.backends.torch.weights import check_inference
from qbench.data.held_out import CalibrationText
from qbench.explain import attribution, examples
from qbench.explain.changes import quantize_copy
from qbench.explain.findings import Item, Offender, Token
from qbench.protocols.inputs import CalibrationWindows, DataAccess, TaskRequest
from qbench.store.cache import Cache
from qbench.store.suite_schema import Calibration
from qbench.system.errors import NotFiniteError
from qbench.workers.calls import Progress
from qbench.workloads.text.windows import calibration_windows, text_windows, usual_context, worded_as_flags
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.devices import resolve_device
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.planning.scheme import Scheme
from qbench_quantizers.third_party.running import check_third_party


class Explainer:
    """Making one refuses all that the config and the tokenizer can tell, and needs no weights."""

    def __init__(self, folder: Path, scheme: Scheme, dtype: str | None, device: str, trust_remote_code: bool) -> None:
        self._scheme, self._settings = scheme, (dtype, resolve_device(device), trust_remote_code)
        self._skeleton = loading.load_skeleton(folder, dtype, trust_remote_code)
        if scheme.outside:
            check_third_party(self._skeleton, scheme.outside)
        else:
            plan_model(self._skeleton, scheme)
        self._tokenizer = loading.load_tokenizer(folder, trust_remote_code, "this model from the command")
        self._calibration: CalibrationWindows | None = None

    def cut_windows(self, text: str, tokens: int, context: int | None, protocol: str) -> tuple[list[int], int]:
        """Returns their lengths, and the first position that is scored."""
        with worded_as_flags("fidelity", self._skeleton, context):
            context = usual_context(context, self._skeleton)
            self._windows = text_windows(self._tokenizer, text, tokens, context, protocol, self._skeleton)
        if min(map(len, self._windows.ids)) <= self._windows.first + 1:
            raise QbenchError(f"{protocol} scores nothing in such short windows. Raise --context and --tokens.")
        return list(map(len, self._windows.ids)), self._windows.first

    def cut_calibration(self, text: CalibrationText, section: Calibration) -> None:
        with worded_as_flags("calibration", self._skeleton, section.context, from_flags=False):
            self._calibration = calibration_windows(self._tokenizer, text, section, self._skeleton)

    def quantize(self, folder: Path) -> list[str]:
        """Returns the notices."""
        self._model, _ = loading.load_model(folder, *self._settings)
        check_causal(self._model)
        of_file: list[str] = []
        if self._scheme.path is not None:
            from qbench.backends.torch.gguf_metadata import compare_with_model  # it imports gguf, which is slow

            failure, of_file = compare_with_model(self._scheme.path, self._model, self._tokenizer)
            of_file += [failure] if failure else []
        inputs = list(importance.model_inputs(self._calibration)) if self._calibration else None
        self._quantized, self._plan, self._changes = quantize_copy(self._model, self._scheme, inputs)
        if not self._changes:
            raise QbenchError(f'"{self._scheme.name}" packs no weight whose values can be read, so none can be ranked.')
        if self._scheme.outside:
            check_inference(self._quantized)
        notices = [*self._windows.notices, *(self._calibration.notices if self._calibration else ())]
        return [*of_file, *notices, *self._plan.notices, *self._gaps()]

    def _gaps(self) -> list[str]:
        """What the total KL holds, and no weight's does."""
        gaps = sorted({one.kind for one in self._plan.quantizers})
        rounded = {name for name, change in self._changes.items() if change.round_input}
        if left := [one.name for one in self._plan.entries if one.activations and one.name not in rounded]:
            gaps.append(f"the inputs of {len(left)} weights, such as {left[0]}")
        if unread := [one.name for one in self._plan.entries if one.format and one.name not in self._changes]:
            gaps.append(f"{len(unread)} weights whose values cannot be read, such as {unread[0]}")
        return [f"The ranking leaves out what the scheme does to {'; '.join(gaps)}. The total has it"] if gaps else []

    def rank(self, progress: Progress) -> tuple[list[Offender], float]:
        """Every packed weight, the worst first; and the seconds that the estimate took."""
        started = time.perf_counter()
        kl = _finite(attribution.estimate(self._model, self._changes, self._windows.ids, progress, self._windows.first))
        seconds = time.perf_counter() - started
        figures = attribution.profile(self._model, self._changes, self._windows.ids)
        ranked = [
            Offender(
                name=one.name,
                aliases=list(one.aliases),
                role=one.role,
                layer=one.layer,
                format=str(one.format),
                activations=one.activations,
                nbytes=one.nbytes,
                kl=kl[one.name],
                **figures[one.name],
            )
            for one in self._plan.entries
            if one.name in kl
        ]
        return sorted(ranked, key=lambda one: -one.kl), seconds

    def ablate(self, offenders: list[Offender], progress: Progress) -> tuple[list[Offender], float]:
        started = time.perf_counter()
        kl = _finite(attribution.ablate(self._model, self._changes, self._windows.ids, progress, self._windows.first))
        return [replace(one, ablated_kl=kl[one.name]) for one in offenders], time.perf_counter() - started

    def tokens(self, count: int, progress: Progress) -> tuple[list[float], list[Token]]:
        models = self._model, self._quantized
        return examples.compare_tokens(models, self._tokenizer, self._windows, count, progress)

    def items(self, request: TaskRequest, access: DataAccess, cache: Cache, progress: Progress) -> list[Item]:
        # Imported here, so that with no tasks neither lm-eval nor datasets is needed.
        from qbench.measurements.harness.lm import ScoredModel
        from qbench.measurements.harness.tasks import evaluate
        from qbench.workloads.datasets.loader import DataLoader

        def answers(model: Any, start: float) -> Any:
            scored = ScoredModel(model, self._tokenizer, lambda done: progress(start + done / 2), cache)
            return evaluate(scored, request, DataLoader(access, cache))[1]["samples"]

        try:
            return list(examples.compare_items(answers(self._model, 0), answers(self._quantized, 0.5)))
        except NotFiniteError as error:
            raise QbenchError(f"{request.name}: {error}. Try a scheme with more range.") from None


def _finite(kl: dict[str, float]) -> dict[str, float]:
    if name := next((name for name, value in kl.items() if not math.isfinite(value)), None):
        raise QbenchError(f"{name}: its KL is not finite. Try --dtype float32.")
    return kl

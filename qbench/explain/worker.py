"""What a worker does for `qbench explain`: it ranks the weights, and finds the tokens and items that change most."""

import heapq
import math
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from qbench.backends.torch import importance
from qbench.backends.torch.loading import checkpoints
from qbench.backends.torch.loading.checkpoints import check_causal
from qbench.backends.torch.scoring.reference import window_logits
from qbench.backends.torch.weights import check_inference
from qbench.explain import attribution
from qbench.explain.attribution import quantize_copy
from qbench.explain.findings import Ablation, Estimate, Explanation, Item, Offender, Token
from qbench.measurements.divergence import compare_logits
from qbench.protocols.inputs import CalibrationWindows, TaskRequest, Windows
from qbench.report.text import sentence
from qbench.standalone.request import Request
from qbench.standalone.worker import RequestWorker, why_unavailable
from qbench.stats.intervals import positive_mean
from qbench.store.cache import Cache
from qbench.system.errors import NotFiniteError
from qbench.workers.calls import Progress
from qbench.workloads.text.windows import fidelity_windows, usual_context, worded_as_flags
from qbench_kernels.errors import QbenchError
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.third_party.running import check_third_party

_KEPT_EXAMPLES = 20
_CONTEXT_TOKENS = 16


class Explainer(RequestWorker):
    def __init__(self, folder: Path, request: Request, context: int | None, progress: Callable[[str], None]) -> None:
        super().__init__(folder, request, progress)
        self._scheme, section = request.scheme, request.fidelity
        assert section is not None
        if self._scheme.outside:
            check_third_party(self._skeleton, self._scheme.outside)
        else:
            plan_model(self._skeleton, self._scheme)
        self._tokenizer = checkpoints.load_tokenizer(folder, request.trust_remote_code, "this model from the command")
        self._text_name = section.text if isinstance(section.text, str) else section.text.dataset
        text = self._read_text(section)
        with worded_as_flags("fidelity", self._skeleton, context):
            if isinstance(text, str):
                section = section.model_copy(update={"context": usual_context(context, self._skeleton)})
            elif context is not None:
                section = section.model_copy(update={"context": context})
            self._windows = fidelity_windows(self._tokenizer, self._answered(text, section), section, self._skeleton)
        if not all(self._windows.scored):
            raise QbenchError(f"{section.protocol} scores nothing in such short windows. Raise --context and --tokens.")
        self._calibration: CalibrationWindows | None = None
        if request.calibration is not None:
            self._calibration = self._calibration_windows(self._tokenizer, request.calibration, from_flags=False)

    def explain(self, folder: Path, ablate: bool, progress: Callable[[str], None]) -> Explanation:
        """Loads and quantizes the model, and compares the two. `progress` is told what is under way."""

        def stage(name: str) -> Progress:
            return lambda done: progress(f"{name} {done:.0%}")

        progress("quantizing")
        notices, windows = self._quantize(folder), self._windows
        ranked, seconds = self._rank(stage("estimating"))
        models = self._model, self._quantized
        means, tokens = compare_tokens(models, self._tokenizer, windows, _KEPT_EXAMPLES, stage("comparing tokens"))
        items: list[Item] = []
        for task in self._request.tasks:
            if (unavailable := why_unavailable(task, self._request.access)) is None:
                items += self._items(task, stage(task.name))
            else:
                notices.append(f"The task {task.name} is skipped: {unavailable}")
        ranked, ablation = self._ablate(ranked, stage("ablating")) if ablate else (ranked, None)
        kl = positive_mean(means, list(map(len, windows.scored)))
        changed = sorted((one for one in items if one.changed), key=lambda one: (not one.flipped, -abs(one.shift or 0)))
        return Explanation(
            model=self._request.model.name,
            scheme=self._scheme.name,
            definition=self._scheme.to_dict(),
            text=self._text_name,
            text_tokens=sum(map(len, windows.masks or windows.ids)),
            context=max(map(len, windows.ids)),
            kl=Estimate(kl.value or 0.0, kl.low, kl.high),
            estimate_seconds=seconds,
            parameters=ranked,
            tokens=tokens,
            items=changed[:_KEPT_EXAMPLES],
            items_scored=len(items),
            items_flipped=sum(one.flipped for one in items),
            ablation=ablation,
            notices=list(map(sentence, notices)),
        )

    def _quantize(self, folder: Path) -> list[str]:
        """Loads the model and makes its quantized copy. Returns the notices."""
        self._model = self._load_model(folder)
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
        """Returns a notice if the scheme quantizes something that counts in the total KL and in no weight's."""
        gaps = sorted({one.kind for one in self._plan.quantizers})
        rounded = {name for name, change in self._changes.items() if change.round_input}
        if left := [one.name for one in self._plan.entries if one.activations and one.name not in rounded]:
            gaps.append(f"the inputs of {len(left)} weights, such as {left[0]}")
        if unread := [one.name for one in self._plan.entries if one.format and one.name not in self._changes]:
            gaps.append(f"{len(unread)} weights whose values cannot be read, such as {unread[0]}")
        return [f"The ranking leaves out what the scheme does to {'; '.join(gaps)}. The total has it"] if gaps else []

    def _rank(self, progress: Progress) -> tuple[list[Offender], float]:
        """Returns every packed weight, the worst first, and the seconds that the estimate took."""
        started = time.perf_counter()
        kl = _finite(
            attribution.estimate(self._model, self._changes, self._windows.ids, progress, self._windows.scored)
        )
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

    def _ablate(self, ranked: list[Offender], progress: Progress) -> tuple[list[Offender], Ablation]:
        """Returns the weights with their ablated KL, and how well that agrees with the estimate."""
        from scipy.stats import spearmanr

        started = time.perf_counter()
        kl = _finite(attribution.ablate(self._model, self._changes, self._windows.ids, progress, self._windows.scored))
        seconds, columns = time.perf_counter() - started, ([one.kl for one in ranked], [kl[one.name] for one in ranked])
        correlation = float(spearmanr(*columns)[0]) if all(len(set(column)) > 1 for column in columns) else None
        return [replace(one, ablated_kl=kl[one.name]) for one in ranked], Ablation(correlation, seconds)

    def _items(self, request: TaskRequest, progress: Progress) -> list[Item]:
        # Imported here, so that with no tasks neither lm-eval nor datasets is needed.
        from qbench.explain.items import compare_items
        from qbench.measurements.harness.lm import ScoredModel
        from qbench.measurements.harness.tasks import evaluate
        from qbench.workloads.datasets.loader import DataLoader

        def answers(model: Any, start: float) -> Any:
            scored = ScoredModel(model, self._tokenizer, lambda done: progress(start + done / 2), Cache())
            return evaluate(scored, request, DataLoader(self._request.access, Cache()))

        try:
            (loaded, before), (_, after) = answers(self._model, 0), answers(self._quantized, 0.5)
            return list(compare_items(loaded["tasks"], before["samples"], after["samples"]))
        except NotFiniteError as error:
            raise QbenchError(f"{request.name}: {error}. Try a scheme with more range.") from None


def _finite(kl: dict[str, float]) -> dict[str, float]:
    if name := next((name for name, value in kl.items() if not math.isfinite(value)), None):
        raise QbenchError(f"{name}: its KL is not finite. Try --dtype float32.")
    return kl


@torch.no_grad()
def compare_tokens(
    models: tuple[Any, Any], tokenizer: Any, windows: Windows, count: int, progress: Progress
) -> tuple[list[float], list[Token]]:
    """Returns each window's mean KL, and the `count` positions with the most."""
    means, found = [], []
    for number, (ids, scored) in enumerate(zip(windows.ids, map(list, windows.scored), strict=True)):
        batch = torch.tensor([ids], device=models[0].device)
        logits = [window_logits(model, batch)[0, scored] for model in models]
        kl = compare_logits(logits[0], logits[1], batch[0, 1:][scored])[0]
        if not kl.isfinite().all():
            raise QbenchError(f"the logits in window {number + 1} are not finite. Try a scheme with more range.")
        means.append(float(kl.mean()))
        for row in kl.topk(min(count, len(kl))).indices.tolist():
            at, (before, after) = scored[row], (one[row].float().softmax(0) for one in logits)
            # The token that lost the most probability, and the one that gained it.
            lost, gained = int((before - after).argmax()), int((after - before).argmax())
            moves = [(tokenizer.decode([one]), float(before[one]), float(after[one])) for one in (lost, gained)]
            context = tokenizer.decode(list(ids[max(0, at + 1 - _CONTEXT_TOKENS) : at + 1]))
            found.append(Token(number, at, float(kl[row]), context, tokenizer.decode([ids[at + 1]]), *moves))
        progress((number + 1) / len(windows.ids))
    return means, heapq.nlargest(count, (one for one in found if one.kl > 0), key=lambda token: token.kl)

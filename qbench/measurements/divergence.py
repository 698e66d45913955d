"""How far a model's next-token distribution is from the baseline's."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from qbench.backends.torch.scoring import reference
from qbench.measurements import parts
from qbench.measurements.precision import checkpoints, is_enough
from qbench.protocols.inputs import Windows
from qbench.protocols.models import TorchModule, checked_logits
from qbench.store.measurement_result import MeasurementResult
from qbench.store.samples import KL_PERCENTILES, LossSamples, Samples, WindowSamples
from qbench.store.suite_schema import LLAMA_PERPLEXITY
from qbench.system.errors import NotFiniteError, UnavailableError
from qbench.workers.calls import Progress
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.atomic import atomic_file
from qbench_quantizers.layers.blocks import blocks_of

_CHUNK_ELEMENTS = 1 << 19  # logits that are compared at once; small enough to stay in the cache
_GPU_CHUNK_ELEMENTS = 1 << 23  # each chunk waits for the device

# The baseline's logits and the cell's, [positions, vocabulary], for each window or each slice of one, from its first
# scored position to its end.
LogitPairs = Iterable[tuple[torch.Tensor, torch.Tensor]]


def record_reference(model: Any, windows: Windows, path: Path, progress: Progress) -> MeasurementResult:
    """Stores the baseline's logits, and measures it against itself."""

    def recorded(file: IO[bytes]) -> Iterator[torch.Tensor]:
        if isinstance(model, TorchModule):
            frames = reference.recorded_slices(model.torch_module(), windows.ids, [one[0] for one in windows.scored])
        else:
            frames = map(lambda logits: ({"logits": logits[None]}, logits), _slices(model, windows))  # noqa: C417
        for frame, logits in frames:
            reference.write_frame(file, frame)
            yield logits
            del frame, logits  # or they would outlive the making of the next slice

    with atomic_file(path) as partial, partial.open("wb") as file:
        return measure_fidelity(map(_twice, recorded(file)), windows, progress)


def compare_with_reference(
    model: Any, windows: Windows, path: Path, head: Path | None, progress: Progress, precision: float | None = None
) -> MeasurementResult:
    """Compares the model with the stored logits. `head` holds the baseline's output head, if the model's differs."""
    with path.open("rb") as file:
        module = model.torch_module() if isinstance(model, TorchModule) else None
        expected = reference.replayed(file, module, head, model.options, windows.ids[0][0])
        if model.kept_tokens is not None:
            expected = (logits[:, : model.kept_tokens] for logits in expected)
        return measure_fidelity(_paired(expected, _slices(model, windows)), windows, progress, precision)


def compare_with(
    model: Any, windows: Windows, baseline: Any, progress: Progress, precision: float | None = None
) -> MeasurementResult:
    """Compares two models that are in one process."""
    own = _slices(model, windows)
    pairs = map(_twice, own) if model is baseline else _paired(_slices(baseline, windows), own)
    return measure_fidelity(pairs, windows, progress, precision)


def compare_with_exact(model: Any, windows: Windows, progress: Progress) -> MeasurementResult:
    pairs = _paired(_slices(model, windows, model.exact_logits), _slices(model, windows))
    try:
        return MeasurementResult(samples=Samples(runtime=measure_fidelity(pairs, windows, progress).samples.fidelity))
    except UnavailableError as error:
        return MeasurementResult(unavailable=str(error))


def _slices(model: Any, windows: Windows, logits: Any = None) -> Iterator[torch.Tensor]:
    if logits is None and isinstance(model, TorchModule) and blocks_of(module := model.torch_module()):
        starts = [one[0] for one in windows.scored]
        yield from map(lambda one: one[1].logits[0], reference.all_slices(module, windows.ids, starts))  # noqa: C417
        return
    for ids, scored in zip(windows.ids, windows.scored, strict=True):
        model.reset()  # each window runs whole, as in llama-perplexity, whatever it shares with the last
        yield from map(torch.as_tensor, checked_logits(logits or model.logits, ids, scored[0]))


def _twice(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return logits, logits


def _paired(expected: Iterator[torch.Tensor], actual: Iterator[torch.Tensor]) -> LogitPairs:
    """Cuts two streams of slices to the same lengths. No more than one slice of each is alive at a time."""
    rest = None
    for part in actual:
        while len(part):
            rest = next(expected) if rest is None else rest
            if rest.shape[1] != part.shape[1]:
                raise QbenchError(
                    f"the backend gave logits of {part.shape[1]} tokens, and the model has {rest.shape[1]}."
                )
            count = min(len(rest), len(part))
            yield rest[:count], part[:count].to(rest.device)
            rest, part = rest[count:] if count < len(rest) else None, part[count:]
        del part


@torch.inference_mode()
def measure_fidelity(
    pairs: LogitPairs, windows: Windows, progress: Progress, precision: float | None = None
) -> MeasurementResult:
    """Scores every window, or with a `precision` as many of the first as that takes."""
    positions = list(map(len, windows.scored))
    # In one block: a small array kept from each window would pin the heap between its freed logits.
    each_kl, filled = np.empty(sum(positions)), 0
    means, slices, percentiles_at = [], iter(pairs), {}
    stops, total, context = checkpoints(len(positions)) if precision else (), len(positions), max(map(len, windows.ids))
    for number, (ids, scored) in enumerate(zip(windows.ids, windows.scored, strict=True), start=1):
        figures = _compare_window(slices, ids[scored[0] :])
        if len(scored) < figures.shape[1]:
            figures = figures[:, torch.tensor(scored) - scored[0]]
        if not figures.isfinite().all():
            in_text = windows.order[number - 1] + 1 if windows.order else number
            raise NotFiniteError(f"the logits in window {in_text} are not finite")
        means.append(figures.mean(dim=1).tolist())
        each_kl[filled : filled + figures.shape[1]] = figures[0].numpy()
        filled += figures.shape[1]
        progress(number / total)
        if precision and number in stops:
            percentiles_at[number] = _percentiles(each_kl[:filled], windows.protocol)
            if is_enough([one[0] for one in means], positions[:number], precision):
                windows, positions, each_kl = windows.head(number), positions[:number], each_kl[:filled]
                break
    else:
        next(slices, None)  # lets the check of the last window's logits finish
    percentiles = _percentiles(each_kl, windows.protocol)
    kl, nll, top1 = (list(column) for column in zip(*means, strict=True))
    categories = [one.category for one in windows.records or ()]
    samples = WindowSamples(
        fingerprint=windows.fingerprint,
        positions=positions,
        kl=kl,
        nll=nll,
        top1=top1,
        kl_p99=percentiles.pop("kl_p99"),
        kl_percentiles=percentiles,
        by_position=parts.by_position(each_kl, windows.scored),
        by_category=parts.by_category(kl, positions, categories),
        stopped_early=len(positions) < total,
        percentiles_at=percentiles_at,
    )
    protocol = windows.described() | {"context": context}
    notices = [*windows.notices, *parts.category_notices(categories)]
    return MeasurementResult(samples=Samples(fidelity=samples), protocol=protocol, notices=notices)


def _percentiles(each_kl: Any, protocol: str) -> dict[str, float]:
    wanted = {"kl_p99": 99.0} | (KL_PERCENTILES if protocol == LLAMA_PERPLEXITY else {})
    return {name: float(np.percentile(each_kl, at)) for name, at in wanted.items()}


def measure_losses(model: Any, windows: Windows, progress: Progress) -> MeasurementResult:
    """The model's loss in each window, which needs no baseline."""
    measurement = compare_with(model, windows, model, progress)
    found = measurement.samples.fidelity
    assert found is not None
    losses = LossSamples(fingerprint=found.fingerprint, positions=found.positions, nll=found.nll)
    measurement.samples = Samples(losses=losses)
    return measurement


def _compare_window(slices: Iterator[tuple[torch.Tensor, torch.Tensor]], ids: Sequence[int]) -> torch.Tensor:
    figures, start = [], 0
    while start < len(ids):
        expected, actual = next(slices)
        targets = torch.tensor(ids[start + 1 : start + 1 + len(actual)], dtype=torch.long, device=actual.device)
        if len(targets):  # the window's last position predicts nothing
            figures.append(compare_logits(expected[: len(targets)], actual[: len(targets)], targets))
        start += len(actual)
        del expected, actual
    return torch.cat(figures, dim=1)


def compare_logits(expected: torch.Tensor, actual: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """[positions, vocabulary] twice -> float64 [3, positions]: KL(expected || actual), NLL, top-1 agreement."""
    step = max(1, (_GPU_CHUNK_ELEMENTS if expected.is_cuda else _CHUNK_ELEMENTS) // expected.shape[1])
    wide = torch.float32 if expected.device.type == "mps" else torch.float64
    chunks = []
    for left, right, target in zip(expected.split(step), actual.split(step), targets.split(step), strict=True):
        log_p, log_q = left.float().log_softmax(dim=1), right.float().log_softmax(dim=1)
        p = log_p.exp()
        terms = (log_p - log_q).mul_(p)
        kl = terms.sum(dim=1, dtype=wide)
        if not kl.isfinite().all():  # a token that the model masks with -inf adds nothing
            kl = terms.masked_fill_((p == 0) & ~log_q.isnan(), 0).sum(dim=1, dtype=wide)
        # float32 leaves each distribution's total off 1 by some 1e-7, which is not small beside an 8-bit format's KL.
        total_p, total_q = p.sum(dim=1, dtype=wide), log_q.exp().sum(dim=1, dtype=wide)
        kl = (kl / total_p + (total_q / total_p).log()).clamp(min=0)
        nll = -log_q.gather(1, target[:, None])[:, 0]
        agree = left.argmax(dim=1) == right.argmax(dim=1)
        chunks.append(torch.stack([part.cpu().double() for part in (kl, nll, agree)]))
    return torch.cat(chunks, dim=1)

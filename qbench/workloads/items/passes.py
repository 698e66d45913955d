"""Runs items through a model in batches, and compares the results with the baseline's."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from qbench.store.samples import TaskSamples, TaskScore, WindowSamples
from qbench.system.errors import NotFiniteError
from qbench.workers.calls import Progress
from qbench.workloads import Feed, Processor, Workload
from qbench.workloads.items.classes import Classes
from qbench_kernels.errors import QbenchError

Vectors = NDArray[np.float32]

_HELD_BYTES, _HELD_ITEMS = 1 << 25, 1024
_BATCH_ITEMS, _BATCH_TOKENS = 8, 512


def stacked(feeds: Sequence[Feed]) -> Feed:
    return {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}


def dummy_inputs(workload: Workload, processor: Processor, batch: int, tokens: int, seed: int = 0) -> Feed:
    rng = np.random.default_rng(seed)
    return stacked([workload.made_up(processor, tokens, rng) for _ in range(batch)])


def batches(feeds: Iterable[Feed], fixed: int | None) -> Iterator[tuple[list[int], Feed]]:
    """Batches of the feeds, each with its items' numbers. Only inputs of one shape go together, so nothing is padded.

    A model whose batch is `fixed` gets its last item again to fill one.
    """
    numbered = enumerate(feeds)
    for first in numbered:
        room = min(_HELD_BYTES // sum(one.nbytes for one in first[1].values()), _HELD_ITEMS)
        alike = defaultdict(list)
        for number, feed in (first, *itertools.islice(numbered, max(room, (fixed or 1) - 1))):
            alike[tuple(one.shape for one in feed.values())].append((number, feed))
        for (shape, *_), group in alike.items():
            size = fixed or (max(1, _BATCH_TOKENS // shape[1]) if len(shape) == 2 else _BATCH_ITEMS)
            for start in range(0, len(group), size):
                numbers, part = zip(*group[start : start + size], strict=True)
                yield list(numbers), stacked([*part, *part[-1:] * ((fixed or 0) - len(part))])


def vectors_of(
    forward: Callable[[Feed], Vectors],
    workload: Workload,
    feeds: Iterable[Feed],
    count: int,
    fixed: int | None,
    progress: Progress,
) -> Vectors:
    found: dict[int, Any] = {}
    for numbers, feed in batches(feeds, fixed):
        vectors = np.array(workload.vectors(forward(feed), feed), np.float32)
        if vectors.ndim != 2 or len(vectors) != len(next(iter(feed.values()))):
            raise QbenchError(
                f"a batch of {len(numbers)} gave results of shape {list(vectors.shape)}. Check `workload`."
            )
        if not np.isfinite(vectors).all():
            raise NotFiniteError("the model's output holds NaN or Inf")
        found.update(zip(numbers, vectors, strict=False))
        progress(len(found) / count)
    return np.stack([found[number] for number in range(count)])


def as_logits(vectors: Vectors, baseline: Vectors, classes: Classes) -> tuple[Vectors, Vectors]:
    """Undoes the Softmax or Sigmoid that many ONNX classifiers end in, since a second would hide most of the KL."""
    if classes.are_logits or baseline.min() < 0 or baseline.max() > 1:
        return vectors, baseline
    limits = np.finfo(np.float32)
    if classes.multi_label:  # 1 - p is known only to float32's step, so p is cut there too
        bounds = limits.epsneg, 1 - limits.epsneg
        return special.logit(vectors.clip(*bounds)), special.logit(baseline.clip(*bounds))
    if np.allclose(baseline.sum(1), 1, atol=1e-2):
        return np.log(vectors.clip(min=limits.tiny)), np.log(baseline.clip(min=limits.tiny))
    return vectors, baseline


def fidelity(logits: Vectors, baseline: Vectors, fingerprint: str, multi_label: bool = False) -> WindowSamples:
    """KL and agreement, with each item as a window of one position. With `multi_label` each class is a yes or no."""

    def choices(values: Vectors) -> NDArray[np.float64]:  # [items, choices, answers]
        wide = values.astype(np.float64)
        return np.asarray(special.log_softmax(np.stack([0 * wide, wide], 2) if multi_label else wide[:, None], axis=2))

    own, floats = choices(logits), choices(baseline)
    kl, best = (np.exp(floats) * (floats - own)).sum((1, 2)).clip(min=0), floats.argmax(2)
    return WindowSamples(
        fingerprint=fingerprint,
        positions=[1] * len(kl),
        kl=kl.tolist(),
        nll=(-np.take_along_axis(own, best[..., None], 2).sum((1, 2))).tolist(),
        top1=(own.argmax(2) == best).all(1).astype(float).tolist(),
        kl_p99=float(np.percentile(kl, 99)),
    )


def scores(
    workload: Workload, vectors: Vectors, baseline: Vectors, labels: NDArray[np.int64] | None, fingerprint: str
) -> TaskSamples:
    found = {}
    for name, given in workload.score(vectors, baseline, labels).items():
        items = np.asarray(given, np.float64)
        if name not in workload.scores or items.shape != (len(vectors),):
            raise QbenchError(f'the workload\'s score "{name}" is not among its `scores`, or not one for each item.')
        if not np.isfinite(items).all():
            raise NotFiniteError(f"the score {name} holds NaN or Inf")
        found[name] = TaskScore(value=items.mean(), higher_is_better=True, link="identity", items=items.tolist())
    return TaskSamples(fingerprint=fingerprint, scores=found)

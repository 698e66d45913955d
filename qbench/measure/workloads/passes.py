"""Items through a model, and what their results show beside the baseline's."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from scipy import special

from qbench.measure.inputs import NotFiniteError, Progress
from qbench.store.samples import TaskSamples, TaskScore, WindowSamples
from qbench.workloads import Feed, Processor, Workload
from qbench_kernels.errors import QbenchError

Vectors = NDArray[np.float32]

_HELD_BYTES, _HELD_ITEMS = 1 << 25, 1024
_BATCH_ITEMS, _BATCH_TOKENS = 8, 512


class Runs(Protocol):
    @property
    def batch(self) -> int | None: ...

    def run(self, feed: Feed) -> NDArray[np.float32]: ...


def stacked(feeds: Sequence[Feed]) -> Feed:
    return {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}


def made_up(workload: Workload, processor: Processor, batch: int, tokens: int, seed: int = 0) -> Feed:
    rng = np.random.default_rng(seed)
    return stacked([workload.made_up(processor, tokens, rng) for _ in range(batch)])


def batches(feeds: Iterable[Feed], fixed: int | None) -> Iterator[tuple[list[int], Feed]]:
    """Each with its items' numbers. Only inputs of one shape go together, so nothing is padded.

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
    model: Runs, workload: Workload, feeds: Iterable[Feed], count: int, fixed: int | None, progress: Progress
) -> Vectors:
    found: dict[int, Any] = {}
    for numbers, feed in batches(feeds, fixed):
        vectors = np.array(workload.vectors(model.run(feed), feed), np.float32)
        if vectors.ndim != 2 or len(vectors) != len(next(iter(feed.values()))):
            raise QbenchError(
                f"a batch of {len(numbers)} gave results of shape {list(vectors.shape)}. Check `workload`."
            )
        if not np.isfinite(vectors).all():
            raise NotFiniteError("the model's output holds NaN or Inf")
        found.update(zip(numbers, vectors, strict=False))
        progress(len(found) / count)
    return np.stack([found[number] for number in range(count)])


def are_probabilities(vectors: Vectors) -> bool:
    """Many ONNX classifiers end in a Softmax. A second one would flatten them, and hide nearly all of the KL."""
    return bool(vectors.min() >= 0 and np.allclose(vectors.sum(1), 1, atol=1e-2))


def fidelity(vectors: Vectors, baseline: Vectors, fingerprint: str) -> WindowSamples:
    """An item is a window of one position."""
    own, floats = vectors.astype(np.float64), baseline.astype(np.float64)
    if are_probabilities(baseline):
        own, floats = (np.log(one.clip(min=np.finfo(np.float32).tiny)) for one in (own, floats))
    own, floats = special.log_softmax(own, axis=1), special.log_softmax(floats, axis=1)
    kl, best = (np.exp(floats) * (floats - own)).sum(1).clip(min=0), baseline.argmax(1)
    return WindowSamples(
        fingerprint=fingerprint,
        positions=[1] * len(kl),
        kl=kl.tolist(),
        nll=(-own[np.arange(len(best)), best]).tolist(),
        top1=(vectors.argmax(1) == best).astype(float).tolist(),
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

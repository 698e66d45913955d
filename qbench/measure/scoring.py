"""Log-likelihoods of continuations under a causal model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from qbench.measure.inputs import NotFiniteError, Progress

_BATCH_TOKENS = 1024
_SOFTMAX_ROWS = 64

Ids = tuple[int, ...]


@torch.inference_mode()
def score_continuations(
    model: Any, requests: Sequence[tuple[list[int], list[int]]], max_length: int, progress: Progress
) -> list[tuple[float, bool]]:
    """For each (context, continuation): its log-likelihood, and whether greedy decoding would produce it."""
    # The last token is never an input, so choices of one token share a row.
    rows: dict[Ids, list[int]] = defaultdict(list)
    for number, (context, continuation) in enumerate(requests):
        rows[tuple((context + continuation)[-(max_length + 1) : -1])].append(number)
    scores: dict[int, tuple[float, bool]] = {}
    done, total = 0, sum(map(len, rows))
    for batch in _batches(list(rows)):
        tails = [max(len(requests[number][1]) for number in rows[row]) for row in batch]
        for row, logits in zip(batch, _tail_logits(model, batch, tails), strict=True):
            for number in rows[row]:
                targets = requests[number][1]
                scores[number] = _score(logits[-len(targets) :], torch.tensor(targets, device=logits.device))
        done += sum(map(len, batch))
        progress(done / total)
    return [scores[number] for number in range(len(requests))]


def _batches(rows: list[Ids]) -> Iterator[list[Ids]]:
    rows = sorted(rows, key=len, reverse=True)
    start = 0
    while start < len(rows):
        count = max(1, _BATCH_TOKENS // len(rows[start]))
        yield rows[start : start + count]
        start += count


def _tail_logits(model: Any, batch: list[Ids], tails: list[int]) -> Sequence[torch.Tensor]:
    """For each row, the logits of its last `tail` positions: [tail, vocabulary]."""
    width = len(batch[0])
    # Padding goes on the right, where no real position of a causal model can see it.
    ids = torch.tensor([row + row[-1:] * (width - len(row)) for row in batch], device=model.device)
    positions = torch.arange(width, device=model.device)
    ends = torch.tensor([len(row) for row in batch], device=model.device)[:, None]
    wanted = (positions < ends) & (positions >= ends - torch.tensor(tails, device=model.device)[:, None])
    narrowed = False

    def narrow(_: torch.nn.Module, args: tuple[torch.Tensor, ...]) -> torch.Tensor | None:
        nonlocal narrowed
        narrowed = len(args) == 1 and args[0].shape[:-1] == wanted.shape
        return args[0][wanted][None] if narrowed else None

    with ExitStack() as hooks:
        # The head is up to a third of a small model's work, and most positions need none of it.
        if (head := model.get_output_embeddings()) is not None:
            hooks.enter_context(head.register_forward_pre_hook(narrow))
        logits = model(input_ids=ids, use_cache=False).logits
    parts: Sequence[torch.Tensor] = (logits[0] if narrowed else logits[wanted]).split(tails)
    return parts


def _score(logits: torch.Tensor, targets: torch.Tensor) -> tuple[float, bool]:
    chosen = [
        part.float().log_softmax(dim=1).gather(1, wanted[:, None])
        for part, wanted in zip(logits.split(_SOFTMAX_ROWS), targets.split(_SOFTMAX_ROWS), strict=True)
    ]
    total = torch.cat(chosen).cpu().double().sum()
    if total.isnan():
        raise NotFiniteError("a log-likelihood is NaN")
    return float(total), bool((logits.argmax(dim=1) == targets).all())

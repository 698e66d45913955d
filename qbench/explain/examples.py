"""The tokens and task items on which a quantized model differs most from its float original."""

import heapq
from collections.abc import Iterator
from numbers import Real
from typing import Any

import torch

from qbench.backends.torch.scoring.reference import window_logits
from qbench.explain.findings import Item, Token
from qbench.measurements.divergence import compare_logits
from qbench.protocols.inputs import Windows
from qbench.workers.calls import Progress
from qbench_kernels.errors import QbenchError

_CONTEXT_TOKENS, _PROMPT_CHARACTERS, _ANSWER_CHARACTERS = 16, 300, 200
_VERDICTS = ("acc", "exact_match")


@torch.no_grad()
def compare_tokens(
    models: tuple[Any, Any], tokenizer: Any, windows: Windows, count: int, progress: Progress
) -> tuple[list[float], list[Token]]:
    """Returns each window's mean KL, and the `count` positions with the most."""
    means, found, first = [], [], windows.first
    for number, ids in enumerate(windows.ids):
        batch = torch.tensor([ids], device=models[0].device)
        logits = [window_logits(model, batch)[0, first:-1] for model in models]
        kl = compare_logits(logits[0], logits[1], batch[0, first + 1 :])[0]
        if not kl.isfinite().all():
            raise QbenchError(f"the logits in window {number + 1} are not finite. Try a scheme with more range.")
        means.append(float(kl.mean()))
        for at in (kl.topk(min(count, len(kl))).indices + first).tolist():
            before, after = (one[at - first].float().softmax(0) for one in logits)
            # The token that lost the most probability, and the one that gained it.
            lost, gained = int((before - after).argmax()), int((after - before).argmax())
            moves = [(tokenizer.decode([one]), float(before[one]), float(after[one])) for one in (lost, gained)]
            context = tokenizer.decode(list(ids[max(0, at + 1 - _CONTEXT_TOKENS) : at + 1]))
            found.append(Token(number, at, float(kl[at - first]), context, tokenizer.decode([ids[at + 1]]), *moves))
        progress((number + 1) / len(windows.ids))
    return means, heapq.nlargest(count, (one for one in found if one.kl > 0), key=lambda token: token.kl)


def compare_items(before: dict[str, list[Any]], after: dict[str, list[Any]]) -> Iterator[Item]:
    """Yields each task item once, from lm-eval's logged samples of the two models."""
    for task, samples in before.items():
        seen = set()
        for old, new in zip(samples, after[task], strict=True):
            if old["doc_id"] not in seen:
                seen.add(old["doc_id"])
                yield _item(task, old, new)


def _item(task: str, old: dict[str, Any], new: dict[str, Any]) -> Item:
    requests = old["arguments"]
    verdict = next((name for name in _VERDICTS if isinstance(old.get(name), Real)), None)
    right = None if verdict is None else (bool(old[verdict]), bool(new[verdict]))
    answers = [[response[0] for response in sample["resps"]] for sample in (old, new)]
    prompt, shift = str(requests[0][0]), None
    if isinstance(answers[0][0], str):
        shown = [one[0][:_ANSWER_CHARACTERS] for one in answers]
        changed = answers[0] != answers[1]
    else:
        scores = [[float(one if isinstance(one, Real) else one[0]) for one in each] for each in answers]
        shift = max((b - a for a, b in zip(*scores, strict=True)), key=abs)
        # Choices differ in their continuation, or as in Winogrande in their context.
        by_context = len({one[0] for one in requests}) > 1
        texts = [str(one[0 if by_context else -1])[-_ANSWER_CHARACTERS:].strip() for one in requests]
        best = [max(range(len(one)), key=one.__getitem__) for one in scores]
        names = texts if len(requests[0]) > 1 else ["the text"] * len(texts)
        shown = [f"{names[index]} ({one[index]:.2f})" for index, one in zip(best, scores, strict=True)]
        changed = shift != 0
    cut = prompt if len(prompt) <= _PROMPT_CHARACTERS else "..." + prompt[-_PROMPT_CHARACTERS:]
    return Item(task, int(old["doc_id"]), cut, (shown[0], shown[1]), right, shift, changed)

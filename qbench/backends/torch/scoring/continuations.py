"""Log-likelihoods of continuations under a causal model."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from qbench.backends.torch.kernel_log import scales_across_tokens
from qbench.backends.torch.scoring import sharing
from qbench.backends.torch.scoring.logits import logit_slices, uniform_length
from qbench.backends.torch.scoring.sharing import CannotShareError, Ids, Nodes, SharedRun
from qbench.protocols.models import checked_logits
from qbench.system.errors import NotFiniteError
from qbench.workers.calls import Progress

_BATCH_TOKENS = 1024
_SOFTMAX_ELEMENTS = 1 << 19  # small enough to stay in the cache
_GPU_SOFTMAX_ELEMENTS = 1 << 24
_WORTH_SHARING = 0.85  # of the unshared tokens, at most: a masked pass costs more for each

Score = tuple[float, bool]
Rows = dict[Ids, dict[int, list[int]]]  # the model's input -> number of a request that it serves -> its continuation


class LogitsModel(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    """Any backend's logits as a transformers model, so that `generate` and its settings work as they do in torch."""

    def __init__(self, model: Any) -> None:
        """`model` is a `LoadedModel` that has `Logits`."""
        super().__init__(type(config := model.config()).from_dict(config.to_dict(), attn_implementation="eager"))
        if model.options.ref.file is None and (model.options.folder / "generation_config.json").is_file():
            self.generation_config = GenerationConfig.from_pretrained(model.options.folder)
        self._placed = torch.nn.Parameter(torch.empty(0))  # transformers reads the device off a parameter
        self._model = model

    def tail_logits(self, ids: Sequence[int], count: int) -> Iterator[torch.Tensor]:
        """The logits at the last `count` positions, in [positions, vocabulary] slices."""
        return (torch.as_tensor(part).cpu() for part in checked_logits(self._model.logits, ids, len(ids) - count))

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **_: Any) -> Any:
        """The last position's logits alone."""
        return CausalLMOutput(logits=torch.stack([next(self.tail_logits(row, 1)) for row in input_ids.tolist()]))

    def generate(self, **settings: Any) -> Any:
        # With no cache of its own to fill, transformers hands over the whole sequence each time.
        return super().generate(**settings | {"use_cache": False})


@torch.inference_mode()
def score_continuations(
    model: Any, requests: Sequence[tuple[list[int], list[int]]], max_length: int, progress: Progress
) -> list[Score]:
    """For each (context, continuation): its log-likelihood, and whether greedy decoding would produce it."""
    limit = uniform_length(model.config)
    short: Rows = defaultdict(dict)
    long: Rows = defaultdict(dict)
    for number, (context, continuation) in enumerate(requests):
        # The last token is never an input, so choices of one token share a row.
        row = tuple((context + continuation)[-(max_length + 1) : -1])
        (short if len(row) <= limit else long)[row][number] = continuation
    if isinstance(model, LogitsModel):
        return [score for _, score in sorted(_score_apart(model, short | long, progress).items())]
    short_share = sum(map(len, short)) / max(1, sum(map(len, (*short, *long))))

    def short_progress(done: float) -> None:
        progress(done * short_share)

    scores = _score_shared(model, short, max_length, short_progress) or _score_apart(model, short, short_progress)
    # Batched apart from the short ones, whose rope would change if they were padded beyond the limit.
    scores |= _score_apart(model, long, lambda done: progress(short_share + done * (1 - short_share)))
    return [scores[number] for number in range(len(requests))]


def _score_shared(model: Any, rows: Rows, max_length: int, progress: Progress) -> dict[int, Score] | None:
    """Scores rows as a prefix tree. None where sharing saves too little, or would be wrong."""
    if not rows or scales_across_tokens(model):
        return None
    tree = sharing.merge((row, _tail(rows, row)) for row in rows)
    run = SharedRun(model, tree, max_length)
    if run.cost <= _WORTH_SHARING * sum(map(len, rows)):
        with suppress(CannotShareError):
            return _tally(rows, tree.tails, run, lambda node: progress((node + 1) / len(tree.tokens)))
    return None


def _score_apart(model: Any, rows: Rows, progress: Progress) -> dict[int, Score]:
    if not rows:
        return {}
    one_by_one = isinstance(model, LogitsModel)
    order, tails, total = sorted(rows) if one_by_one else sorted(rows, key=len, reverse=True), {}, 0
    for row in order:
        total += len(row)
        tails[row] = list(range(total - _tail(rows, row), total))
    passes = (_single_passes if one_by_one else _padded_passes)(model, order, tails)
    return _tally(rows, tails, passes, lambda node: progress((node + 1) / total))


def _tail(rows: Rows, row: Ids) -> int:
    return max(map(len, rows[row].values()))


def _single_passes(model: Any, rows: list[Ids], tails: dict[Ids, list[int]]) -> Iterator[tuple[Nodes, torch.Tensor]]:
    """Runs one row at a time. They come sorted, so each shares the longest prefix with the one before."""
    for row in rows:
        nodes = np.array(tails[row])
        for logits in model.tail_logits(row, len(nodes)):
            yield nodes[: len(logits)], logits
            nodes = nodes[len(logits) :]


def _padded_passes(model: Any, rows: list[Ids], tails: dict[Ids, list[int]]) -> Iterator[tuple[Nodes, torch.Tensor]]:
    """Runs the rows in padded batches. They come longest first."""
    start, tokens = 0, 1 if scales_across_tokens(model) else _BATCH_TOKENS
    while start < len(rows):
        width = len(rows[start])
        batch = rows[start : start + max(1, tokens // width)]
        # Padding goes on the right, where no real position of a causal model can see it.
        ids = torch.tensor([row + row[-1:] * (width - len(row)) for row in batch], device=model.device)
        wanted = torch.zeros(ids.shape, dtype=torch.bool)
        for number, row in enumerate(batch):
            wanted[number, len(row) - len(tails[row]) : len(row)] = True
        nodes = np.concatenate([tails[row] for row in batch])
        for _, logits in logit_slices(model, ids, wanted.to(ids.device)):
            yield nodes[: logits.shape[1]], logits[0]
            nodes = nodes[logits.shape[1] :]
        start += len(batch)


def _tally(
    rows: Rows,
    tails: dict[Ids, list[int]],
    passes: Iterable[tuple[Nodes, torch.Tensor]],
    reached: Callable[[int], None],
) -> dict[int, Score]:
    """Sums each request's tokens. `passes` gives the logits of every node in `tails`, in rising order."""
    nodes, targets, owners = np.array(
        sorted(
            (node, target, number)
            for row, served in rows.items()
            for number, continuation in served.items()
            for node, target in zip(tails[row][-len(continuation) :], continuation, strict=True)
        )
    ).T
    chosen, greedy = np.full(len(nodes), np.nan), np.zeros(len(nodes), dtype=bool)
    for computed, logits in passes:
        span = slice(np.searchsorted(nodes, computed[0]), np.searchsorted(nodes, computed[-1], side="right"))
        chosen[span], greedy[span] = _look_up(logits, np.searchsorted(computed, nodes[span]), targets[span])
        if np.isnan(chosen[span]).any():
            raise NotFiniteError("a log-likelihood is NaN")
        reached(int(computed[-1]))
    totals, misses = np.bincount(owners, chosen), np.bincount(owners, ~greedy)
    return {number: (float(totals[number]), not misses[number]) for served in rows.values() for number in served}


def _look_up(logits: torch.Tensor, rows: Nodes, targets: Nodes) -> tuple[Any, Any]:
    """The log-probability of each target in its row of the logits, and whether it is the likeliest. `rows` rise."""
    elements = _GPU_SOFTMAX_ELEMENTS if logits.is_cuda else _SOFTMAX_ELEMENTS
    step, chosen, greedy = max(1, elements // logits.shape[1]), [], []
    for start in range(0, len(logits), step):
        span = slice(*np.searchsorted(rows, [start, start + step]))
        row, target = (torch.tensor(array, device=logits.device) for array in (rows[span] - start, targets[span]))
        part = logits[start : start + step]
        chosen.append(part.float().log_softmax(dim=1)[row, target])
        greedy.append(part.argmax(dim=1)[row] == target)
    return torch.cat(chosen).cpu().numpy(), torch.cat(greedy).cpu().numpy()

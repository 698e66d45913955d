"""A model behind a server, behind lm-eval's interface."""

from collections import defaultdict
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from qbench.backends.torch.scoring.continuations import Score
from qbench.measurements.harness.lm import ScoredModel
from qbench.system.errors import UnavailableError
from qbench.workers.calls import Progress


class Served(SimpleNamespace):
    """Holds a `model` that has `TopTokens` and `Replying`, and the reference's `config`."""


class ScoredServer(ScoredModel):
    def _score(self, requests: Sequence[tuple[list[int], list[int]]], progress: Progress) -> list[Score]:
        served, scores = self.model.model, dict[int, Score]()
        if not served.scores_prompts:
            raise UnavailableError("the task needs the log-probabilities of a prompt's tokens, and the server has none")
        # Choices of one token share a request, as far as they are among the likeliest.
        siblings: dict[tuple[int, ...], dict[int, float]] = defaultdict(dict)
        best: dict[tuple[int, ...], int | None] = {}
        for number, (context, continuation) in enumerate(requests):
            ids = (context + continuation)[-(self.max_length + 1) :]
            if len(continuation) == 1 and ids[-1] in siblings[row := tuple(ids[:-1])]:
                scores[number] = siblings[row][ids[-1]], best[row] == ids[-1]
                continue
            found = list(served.top_tokens(ids, range(len(ids) - len(continuation) - 1, len(ids) - 1)))
            scores[number] = sum(one.logprob for one in found), [one.best for one in found] == continuation
            if len(continuation) == 1:
                siblings[row], best[row] = found[0].top, found[0].best
            progress((number + 1) / len(requests))
        return [scores[number] for number in range(len(requests))]

    def _write(
        self,
        prompts: list[list[int]],
        room: int,
        settings: dict[str, Any],
        stops: list[str],
        seeds: list[int],
        progress: Progress,
    ) -> list[str]:
        if settings["do_sample"] or settings.get("num_beams", 1) != 1:
            raise UnavailableError(
                "the task does not decode greedily, and a server would not draw as the baseline does"
            )
        texts = []
        for number, prompt in enumerate(prompts, 1):
            texts.append(self.model.model.reply(prompt, None, room, stops).text)
            progress(number / len(prompts))
        return texts

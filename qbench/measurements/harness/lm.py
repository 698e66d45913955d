"""A causal or an encoder-decoder model behind lm-eval's interface.

lm-eval's own `HFLM` re-ties weights, which would bring back a float head, and its response cache leaves the model
out of its key. Neither is used.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from lm_eval.api.model import LM
from lm_eval.models import utils as generation

from qbench.backends.torch.scoring.continuations import Score, score_continuations
from qbench.backends.torch.scoring.generation import generate
from qbench.store.cache import Cache
from qbench.system.errors import NotFiniteError
from qbench.workers.calls import Progress
from qbench.workloads.text.tokens import Encoder, name_tokens, render_chat, without_prefix
from qbench_kernels.errors import QbenchError

# What is held as tokens at a time.
_PART_CHARACTERS = 1 << 21
_PART_PROMPTS = 2048


class ScoredModel(LM):  # type: ignore[misc]
    tokenizer_name = ""  # lm-eval asks for it to name a cache that is not used

    def __init__(self, model: Any, tokenizer: Any, progress: Progress, cache: Cache | None = None) -> None:
        super().__init__()
        self.model, self.tokenizer, self._progress = model, tokenizer, progress
        self.max_length: int = generation.resolve_max_length(model.config, tokenizer)
        self.template_arguments: dict[str, Any] = {}
        self._encoder = Encoder(tokenizer, cache)
        # A window holds its prefix, and the last token that is scored is no input.
        self._most_scored = self.max_length + 1 - max(1, len(self._encoder.prefix))

    @property
    def bos_policy(self) -> str:
        if not (prefix := self._encoder.prefix):
            return "no BOS, as the tokenizer adds none"
        added = "one BOS" if len(prefix) == 1 else name_tokens(self.tokenizer, prefix)
        return f"{added}, as the tokenizer adds, in every window"

    @property
    def _empty_context(self) -> list[int]:
        """What the first token of a text with no context is predicted from."""
        if self._encoder.prefix:
            return self._encoder.prefix
        for token in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id):
            if token is not None:
                return [int(token)]
        raise QbenchError("the task scores text with no context, which needs a tokenizer with BOS or EOS.")

    def tok_encode(self, string: str) -> list[int]:
        return self._encoder.with_prefix(self._encoder.plain(string))

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return render_chat(self.tokenizer, chat_history, add_generation_prompt, self.template_arguments)

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[Score]:
        scores: dict[tuple[str, ...], Score] = {}
        for part, progress in self._parts(requests):
            # Spaces at the end of a context are tokenized with the answer.
            ids = self._encoder.plain_all([text for one in part for text in (one[0].rstrip(), "".join(one))])
            pairs = [self._split(context, answer, ids) for context, answer in part]
            scores.update(zip(part, self._score(pairs, progress), strict=True))
        return [scores[tuple(request.args)] for request in requests]

    def _score(self, requests: Sequence[tuple[list[int], list[int]]], progress: Progress) -> list[Score]:
        return score_continuations(self.model, requests, self.max_length, progress)

    def _split(self, context: str, answer: str, ids: dict[str, list[int]]) -> tuple[list[int], list[int]]:
        whole = ids[context + answer]
        if context:
            given = self._encoder.with_prefix(ids[context.rstrip()])
            scored = self._encoder.with_prefix(whole)[len(given) :]
        else:
            given, scored = [], list(without_prefix(whole, self._empty_context))
        if not 0 < len(scored) <= self._most_scored:
            raise QbenchError(f"an answer is {len(scored)} tokens; the model scores 1 to {self._most_scored}.")
        return self._encoder.last(given or self._empty_context, self.max_length + 1 - len(scored)), scored

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        totals = dict.fromkeys((request.args[0] for request in requests), 0.0)
        for part, progress in self._parts(requests):
            owners, windows = [], []
            for text, ids in self._encoder.plain_all([one[0] for one in part]).items():
                for window in self._rolling_windows(ids):
                    owners.append(text)
                    windows.append(window)
            scores = self._score(windows, progress)
            for text, (score, _) in zip(owners, scores, strict=True):
                totals[text] += score
        return [totals[request.args[0]] for request in requests]

    def _rolling_windows(self, ids: list[int]) -> Iterator[tuple[list[int], list[int]]]:
        """Contexts and continuations that score each token once. As in lm-eval, a short last one gets more context."""
        start = self._empty_context
        whole, done = [*start, *without_prefix(ids, self._encoder.prefix or [self.tokenizer.bos_token_id])], len(start)
        while done < len(whole):
            # After the first window, the context also holds at least the token before.
            most = self._most_scored if done == len(start) else max(1, self.max_length - len(self._encoder.prefix))
            scored = whole[done : done + most]
            yield self._encoder.last(whole[:done], self.max_length + 1 - len(scored)), scored
            done += len(scored)

    def _parts(self, requests: list[Any]) -> Iterator[tuple[list[tuple[str, ...]], Progress]]:
        """The distinct arguments, a bounded amount of text at a time. Sorting keeps shared prefixes together."""
        arguments = sorted({tuple(request.args) for request in requests})
        ends = [0, *accumulate(sum(map(len, one)) + 1 for one in arguments)]
        start = 0
        while start < len(arguments):
            stop = min(bisect_left(ends, ends[start] + _PART_CHARACTERS), len(arguments))
            yield arguments[start:stop], partial(self._report, ends[start] / ends[-1], ends[stop] / ends[-1])
            start = stop

    def _report(self, start: float, stop: float, done: float) -> None:
        self._progress(start + done * (stop - start))

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        alike: dict[str, list[int]] = defaultdict(list)
        for number, request in enumerate(requests):
            alike[repr(request.args[1])].append(number)
        answers: dict[int, str] = {}
        for numbers in alike.values():
            for start in range(0, len(numbers), _PART_PROMPTS):
                part = numbers[start : start + _PART_PROMPTS]
                shares = len(answers) / len(requests), (len(answers) + len(part)) / len(requests)
                contexts, settings = [requests[number].args[0] for number in part], requests[part[0]].args[1]
                # Seeded by their numbers, so that a task that samples draws the same in every cell.
                replies = self._generate(contexts, settings, part, partial(self._report, *shares))
                answers.update(zip(part, replies, strict=True))
        return [answers[number] for number in range(len(requests))]

    def _generate(self, contexts: list[str], asked: dict[str, Any], seeds: list[int], progress: Progress) -> list[str]:
        settings = dict(generation.normalize_gen_kwargs(asked))
        stops = generation.handle_stop_sequences(settings.pop("until"), eos=self.tokenizer.eos_token)
        room = settings.pop("max_gen_toks")
        if not settings["do_sample"]:
            settings.pop("temperature", None)
        texts = self._write(self._prompts(contexts, room), room, settings, stops, seeds, progress)
        return [str(generation.postprocess_generated_text(text, stops, None)) for text in texts]

    def _write(
        self,
        prompts: list[list[int]],
        room: int,
        settings: dict[str, Any],
        stops: list[str],
        seeds: list[int],
        progress: Progress,
    ) -> list[str]:
        # As in lm-eval, two tokens more are searched, since a model may spell a stop in other tokens.
        tail = 2 + max((len(self.tokenizer.encode(stop, add_special_tokens=False)) for stop in stops), default=0)

        def stopped(reply: list[int]) -> bool:
            text = self.tokenizer.decode(reply[-tail:])
            return any(stop in text for stop in stops)

        replies = generate(self.model, prompts, room, settings=settings, seeds=seeds, until=stopped, progress=progress)
        return [self.tokenizer.decode(reply, skip_special_tokens=True) for reply in replies]

    def _prompts(self, contexts: list[str], room: int) -> list[list[int]]:
        """The contexts' tokens, cut to leave `room` for those that are generated."""
        if room >= self._most_scored:
            raise QbenchError(f"the task generates up to {room} tokens, and the model holds {self.max_length} in all.")
        ids = self._encoder.plain_all(contexts)
        whole = (self._encoder.with_prefix(ids[context]) or self._empty_context for context in contexts)
        return [self._encoder.last(one, self.max_length - room) for one in whole]


class ScoredSeq2seq(ScoredModel):
    """An encoder-decoder model. The encoder gets the context, and the decoder the answer."""

    @property
    def bos_policy(self) -> str:
        return "the tokenizer's special tokens around the context, and none around the answer"

    def tok_encode(self, string: str) -> list[int]:
        return self._encoder.with_prefix(self.tokenizer.encode(string, verbose=False))

    @torch.inference_mode()
    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[Score]:
        """A context is encoded once for all its answers, and nothing is padded."""
        answers: dict[tuple[int, ...], dict[int, list[int]]] = defaultdict(dict)
        for number, (context, answer) in enumerate(request.args for request in requests):
            # Spaces at the end of a context are tokenized with the answer.
            given = self.tok_encode(context.rstrip()) if context else self._empty_context
            scored = self.tokenizer.encode(context[len(context.rstrip()) :] + answer, add_special_tokens=False)
            if not 0 < len(scored) <= self.max_length:
                raise QbenchError(f"an answer is {len(scored)} tokens; the model scores 1 to {self.max_length}.")
            answers[tuple(self._encoder.last(given, self.max_length))][number] = scored
        scores, device = {}, self.model.device
        for context, own in answers.items():
            encoded = self.model.get_encoder()(input_ids=torch.tensor([context], device=device))
            for number, answer in own.items():
                labels = torch.tensor([answer], device=device)
                logits = self.model(encoder_outputs=encoded, labels=labels, use_cache=False).logits[0]
                total = logits.float().log_softmax(-1).gather(1, labels.T).double().sum()
                if total.isnan():
                    raise NotFiniteError("a log-likelihood is NaN")
                scores[number] = float(total), bool((logits.argmax(-1) == labels[0]).all())
            self._progress(len(scores) / len(requests))
        return [scores[number] for number in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        raise QbenchError("it is a perplexity over running text, which an encoder-decoder model has not. Remove it.")

    def _prompts(self, contexts: list[str], room: int) -> list[list[int]]:
        return [self._encoder.last(self.tok_encode(context), self.max_length) for context in contexts]

"""An encoder-decoder model behind lm-eval's interface. The encoder gets the context, and the decoder the answer."""

from collections import defaultdict
from typing import Any

import torch

from qbench.backends.torch.scoring.continuations import Score
from qbench.measurements.harness.lm import ScoredModel
from qbench.system.errors import NotFiniteError
from qbench_kernels.errors import QbenchError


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
                raise QbenchError(
                    f"the answer {answer[:40]!r} is {len(scored)} tokens; the model scores 1 to {self.max_length}."
                )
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

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        answers: list[str] = []
        for context, settings in (request.args for request in requests):
            torch.manual_seed(len(answers))  # a task that samples draws the same numbers in every cell
            answers.append(self._generate(self.tok_encode(context), settings))
            self._progress(len(answers) / len(requests))
        return answers

    def _prompt(self, context: list[int], room: int) -> list[int]:
        return self._encoder.last(context, self.max_length)

"""Our model behind lm-eval's interface.

lm-eval's own `HFLM` re-ties weights, which would bring back a float head, and its response cache leaves the model
out of its key. Neither is used.
"""

from typing import Any

import torch
from lm_eval.api.model import TemplateLM
from lm_eval.models import utils as generation
from lm_eval.models.utils_hf import stop_sequences_criteria
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from qbench.measure.inputs import NotFiniteError, Progress
from qbench.measure.scoring import score_continuations
from qbench_kernels.errors import QbenchError


class ScoredModel(TemplateLM):  # type: ignore[misc]
    def __init__(self, model: Any, tokenizer: Any, progress: Progress) -> None:
        super().__init__()
        self.model, self.tokenizer, self._progress = model, tokenizer, progress
        self.max_length: int = generation.resolve_max_length(model.config, tokenizer)
        bos = tokenizer.bos_token_id
        self.adds_bos = bos is not None and tokenizer.encode("a")[:1] == [bos] != self._plain("a")[:1]

    @property
    def bos_policy(self) -> str:
        return "one BOS, as the tokenizer adds" if self.adds_bos else "no BOS, as the tokenizer adds none"

    @property
    def eot_token_id(self) -> int | None:
        token: int | None = self.tokenizer.eos_token_id
        return token

    @property
    def prefix_token_id(self) -> int:
        for token in (self.tokenizer.bos_token_id, self.eot_token_id):
            if token is not None:
                return int(token)
        raise QbenchError("the task scores text with no context, which needs a tokenizer with BOS or EOS.")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        ids, bos = self._plain(string), self.tokenizer.bos_token_id
        return [bos, *ids] if self.adds_bos and add_special_tokens is not False and ids[:1] != [bos] else ids

    def _plain(self, string: str) -> list[int]:
        return list(self.tokenizer.encode(string, add_special_tokens=False))

    def _loglikelihood_tokens(self, requests: list[tuple[Any, list[int], list[int]]], **_: Any) -> list[Any]:
        pairs = []
        for text, context, continuation in requests:
            if not 0 < len(continuation) <= self.max_length:
                raise QbenchError(
                    f"the answer {text[1][:40]!r} is {len(continuation)} tokens; the model scores 1 to {self.max_length}."
                )
            pairs.append((context or [self.prefix_token_id], continuation))
        return score_continuations(self.model, pairs, self.max_length, self._progress)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        owners, windows = [], []
        for number, request in enumerate(requests):
            # The first window starts from the prefix token, which is the one BOS.
            ids = self._plain(request.args[0])
            ids = ids[1:] if ids[:1] == [self.tokenizer.bos_token_id] else ids
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, context_len=1):
                owners.append(number)
                windows.append(make_disjoint_window(window))
        totals = [0.0] * len(requests)
        scores = score_continuations(self.model, windows, self.max_length, self._progress)
        for number, (score, _) in zip(owners, scores, strict=True):
            totals[number] += score
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        answers = []
        for number, request in enumerate(requests):
            torch.manual_seed(number)  # a task that samples draws the same numbers in every cell
            answers.append(self._generate(*request.args))
            self._progress(len(answers) / len(requests))
        return answers

    @torch.inference_mode()
    def _generate(self, context: str, task_settings: dict[str, Any]) -> str:
        settings = dict(generation.normalize_gen_kwargs(task_settings))
        stops = generation.handle_stop_sequences(settings.pop("until"), eos=self.tokenizer.eos_token)
        room = settings.pop("max_gen_toks")
        if room >= self.max_length:
            raise QbenchError(f"the task generates up to {room} tokens, and the model holds {self.max_length} in all.")
        if not settings["do_sample"]:
            settings.pop("temperature", None)
        prompt = (self.tok_encode(context) or [self.prefix_token_id])[room - self.max_length :]
        ids = torch.tensor([prompt], device=self.model.device)
        settings.setdefault("max_length", len(prompt) + room)
        with self.model.register_forward_hook(_refuse_nan):
            output = self.model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                stopping_criteria=stop_sequences_criteria(self.tokenizer, stops, len(prompt), 1),
                max_new_tokens=None,
                use_cache=True,
                **settings,
            )
        text = self.tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True)
        return str(generation.postprocess_generated_text(text, stops, None))


def _refuse_nan(_model: Any, _args: Any, output: Any) -> None:
    if output.logits[:, -1].isnan().any():
        raise NotFiniteError("the logits are NaN while generating")

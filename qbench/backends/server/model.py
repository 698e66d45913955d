"""A model behind a server, in a worker. Its tokenizer is the reference's."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from qbench.backends.server.connection import Connection, DeniedError, GarbledError, RefusedError, ServerError
from qbench.backends.server.openai import Answer, Entry, Prompt, Step
from qbench.backends.server.probe import connect, is_distribution, next_tokens, probe
from qbench.backends.server.prompt_scores import SCORERS
from qbench.backends.server.timing import Timer
from qbench.backends.server.vocabulary import Vocabulary
from qbench.protocols.backend import Inspector
from qbench.protocols.inputs import Conversation, LoadOptions, Prediction, Round, ServedReply
from qbench.protocols.models import LoadedModel
from qbench.store.measurement_result import MeasurementResult
from qbench.store.suite_schema import Speed
from qbench.system.errors import NotFiniteError, UnavailableError
from qbench.workloads.text.chat import Chat
from qbench_quantizers.planning.endpoint import Endpoint

_MOST_STOPS = 4  # that OpenAI takes. A task cuts the text at the others itself
_PLAIN_KEY = "The key was sent unencrypted to another machine. Use an https:// address."


class ServedModel(LoadedModel):
    def __init__(self, endpoint: Endpoint, reference: Inspector, options: LoadOptions) -> None:
        super().__init__(options)
        self._reference, self._connection = reference, Connection(endpoint)
        weakref.finalize(self, self._connection.close)
        self._vocabulary = Vocabulary(reference.tokenizer("the scheme that has a `url`"))
        self._api, self._facts = connect(self._connection, endpoint.served_model, self._vocabulary)
        self._can = probe(self._api)
        self._timer = Timer(self._api, self._timed_prompt)
        self.top_k, self.scores_prompts = self._can.top_k, self._can.scorer is not None

    def weights(self) -> MeasurementResult:
        """In place of the weights: what the server is, and what it was found to give."""
        source = f"prompts, by {self._can.scorer}" if self._can.scorer else "generated tokens" if self.top_k else "none"
        return MeasurementResult(
            unavailable="a server does not give out its weights",
            protocol=self._facts | {"logprobs": source} | ({"top_k": self.top_k} if self.top_k else {}),
            notices=[_PLAIN_KEY] * self._connection.exposes_key,
        )

    def tokenizer(self) -> Any:
        return self._vocabulary.tokenizer

    def config(self) -> Any:
        return self._reference.config()

    def measure(self, function: Callable[..., MeasurementResult], /, *args: Any, **options: Any) -> MeasurementResult:
        try:
            return function(self, *args, **options)
        except UnavailableError as error:
            return MeasurementResult(unavailable=str(error))

    def top_tokens(self, ids: Sequence[int], positions: Sequence[int]) -> Iterator[Prediction | None]:
        if not self.top_k:
            raise UnavailableError(self._can.no_top_tokens)
        if self._can.scorer is None:
            yield from self._of_generated(list(ids), positions)
            return
        steps = SCORERS[self._can.scorer](self._api, sent := list(ids[: positions[-1] + 2]), self.top_k)
        if len(steps) != len(sent) - 1:
            raise ServerError(_cut(len(steps) + 1, len(sent)))
        yield from (self._prediction(steps[at], steps[at].chosen.logprob) for at in positions)

    def can_be_asked(self, ids: Sequence[int]) -> bool:
        return self._prompt(ids) is not None

    def reply(
        self, ids: Sequence[int], conversation: Conversation | None, limit: int, stops: Sequence[str] = ()
    ) -> ServedReply:
        if conversation is None:
            return self._reply(self._continue(ids, limit, **({"stop": stops[:_MOST_STOPS]} if stops else {})))
        own = self._api.template_ids(conversation)
        try:
            answer = self._api.chat(conversation, limit)
        except GarbledError:
            answer = self._token_by_token(own or ids, limit)._replace(prompt_tokens=None)
        except RefusedError as error:
            if isinstance(error, DeniedError):
                raise
            return ServedReply("", False, own, None, refusal=str(error))
        if answer.is_parsed:  # the text as the model wrote it is needed
            with suppress(UnavailableError):
                answer = self._continue(own or ids, limit)._replace(prompt_tokens=answer.prompt_tokens)
        return self._reply(answer)._replace(prompt_ids=own)

    def time_round(self, speed: Speed, batch: int, steps: int) -> Round:
        return self._timer.time_round(speed.prompt, batch, steps)

    def _reply(self, answer: Answer) -> ServedReply:
        text = self._connection.hide_in_reply(answer.text.encode(errors="replace").decode())
        return ServedReply(text, answer.has_ended, None, answer.prompt_tokens, answer.is_parsed)

    def _prompt(self, ids: Sequence[int]) -> Prompt | None:
        if self._can.takes_ids:
            return list(ids)
        return self._vocabulary.as_text(ids) if self._can.takes_text else None

    def _timed_prompt(self, ids: list[int]) -> Prompt | Conversation:
        text = self._vocabulary.decode(ids[len(self._vocabulary.prefix) :])
        if self._can.takes_ids or self._can.takes_text:
            return ids if self._can.takes_ids else text
        return Conversation([{"role": "user", "content": text}])

    def _continue(self, ids: Sequence[int], limit: int, **more: Any) -> Answer:
        if (prompt := self._prompt(ids)) is None:
            raise UnavailableError("the server cannot be given the reference's own tokens")
        try:
            answer = self._api.complete(prompt, limit, **more)
        except GarbledError:
            return self._token_by_token(ids, limit)
        if answer.prompt_tokens not in (None, len(ids)):
            raise ServerError(_cut(answer.prompt_tokens, len(ids)))
        return answer

    def _token_by_token(self, ids: Sequence[int], limit: int) -> Answer:
        """The greedy reply that a server fails to send whole, from the likeliest token at each step."""
        written: list[int] = []
        endings = set(Chat(self.tokenizer()).endings(getattr(self.config(), "eos_token_id", None)))
        while len(written) < limit and endings.isdisjoint(written[-1:]):
            so_far = [*ids, *written]
            found = next(self._of_generated(so_far, [len(so_far) - 1])) if self.top_k else None
            if found is None or found.best is None:
                raise UnavailableError("the server cannot send what its model writes")
            written.append(found.best)
        has_ended = written[-1] in endings
        text = self._vocabulary.decode([*ids[-1:], *written[: len(written) - has_ended]])
        return Answer(text.removeprefix(self._vocabulary.decode(ids[-1:])), has_ended, len(ids))

    def _of_generated(self, ids: list[int], positions: Sequence[int]) -> Iterator[Prediction | None]:
        """One request for each position, whose prompt is the text so far. The server's cache holds all but a token."""
        ahead: dict[int, Step] = {}
        for at in positions:
            if (prompt := self._prompt(ids[: at + 1])) is not None and at not in ahead:
                answer = next_tokens(self._api, prompt, self.top_k)
                if answer is not None and answer.prompt_tokens not in (None, at + 1):
                    if isinstance(prompt, list) or answer.prompt_tokens is None or 2 + answer.prompt_tokens < at:
                        raise ServerError(_cut(answer.prompt_tokens, at + 1))
                    answer = None  # its tokenizer cuts this text a little differently
                # The steps after the first hold too, for as long as the model wrote what the text has.
                for place, step in enumerate(answer.steps if answer else (), at):
                    ahead[place] = step
                    if [self._identify(step.chosen)] != ids[place + 1 : place + 2]:
                        break
            yield self._prediction(ahead.pop(at), None) if prompt is not None and at in ahead else None

    def _identify(self, entry: Entry) -> int | None:
        return self._vocabulary.id_of(entry.text or "") if entry.id is None else entry.id

    def _prediction(self, step: Step, logprob: float | None) -> Prediction:
        """A token that cannot be told by its text joins the rest, which keeps the KL a lower bound."""
        if not step.top or not is_distribution(step.top) or not (logprob or 0) < 0.01:
            raise NotFiniteError("the server's log-probabilities are missing, NaN or above 0")
        top = sorted(step.top, key=lambda entry: -entry.logprob)[: self.top_k]
        known = {token: one.logprob for one in reversed(top) if (token := self._identify(one)) is not None}
        return Prediction(known, self._identify(top[0]), logprob)


def _cut(read: int | None, sent: int) -> str:
    return f"the server read {read} tokens of a prompt of {sent}. Raise its context length, or lower `context`."

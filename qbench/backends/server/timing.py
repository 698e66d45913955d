"""Times a round of streamed requests that are sent at once."""

import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from qbench.backends.server.connection import GarbledError
from qbench.backends.server.openai import OpenAiApi, Prompt, Stream
from qbench.protocols.inputs import Conversation, Round, TimingSetup
from qbench.system.errors import UnavailableError
from qbench_quantizers.planning.endpoint import SERVER

_ATTEMPTS = 12
_OPENING = ". Here is a long story. It began when the"  # ends each prompt: after mere words, a model often stops
# A decode step is never this much quicker than one token of a prompt, unless the answer was held back and sent whole.
_HELD_BACK, _LEAST_PROMPT = 20, 128


class Timer:
    """`as_prompt` turns token ids into what the server takes."""

    def __init__(self, api: OpenAiApi, as_prompt: Callable[[list[int]], Prompt | Conversation]) -> None:
        self._api, self._as_prompt, self._is_forced = api, as_prompt, False
        self._random = random.SystemRandom()  # a server's cache outlasts a run, so no prompt may ever come again

    def time_round(self, length: int, batch: int, steps: int) -> Round:
        """The first token has come when every request has one. Decoding lasts from the earliest of them to the end."""
        for _ in range(_ATTEMPTS):
            retries = self._api.connection.retries
            try:
                start, streams = self._send(length, batch, steps + 1)
            except GarbledError:
                self._is_forced, fault = True, "cannot send what its model writes"
                continue
            fault = "turned requests away" if self._api.connection.retries > retries else ""
            if not (fault := fault or _fault(start, streams, length, steps)):
                firsts, end = [one.arrivals[0] for one in streams], max(one.arrivals[-1] for one in streams)
                # For the tokens that were asked for, at the rate of those that came.
                decode = (end - min(firsts)) * batch * steps / sum(map(_decoded, streams))
                return Round(max(firsts) - start, max(firsts) - start, decode, TimingSetup(SERVER))
        raise UnavailableError(f"the server cannot be timed at batch {batch}: it {fault}")

    def _send(self, length: int, batch: int, tokens: int) -> tuple[float, list[Stream]]:
        vocabulary, starts = self._api.vocabulary, list[float]()
        ending = vocabulary.encode(f"a{_OPENING}")[1:]
        ending = ending if 2 * len(ending) <= length else []
        count = max(length - len(vocabulary.prefix) - len(ending), 1)
        prompts = [
            [*vocabulary.prefix, *self._random.choices(vocabulary.words, k=count), *ending] for _ in range(batch)
        ]
        together = Barrier(batch, lambda: starts.append(time.perf_counter()))

        def send(prompt: Prompt | Conversation) -> Stream:
            together.wait()
            return self._api.stream(prompt, tokens, is_forced=self._is_forced)

        with ThreadPoolExecutor(batch) as threads:
            streams = list(threads.map(send, list(map(self._as_prompt, prompts))))
        return starts[0], streams


def _decoded(stream: Stream) -> int:
    """The tokens after the first. Where the server does not count them, each event holds at least one."""
    return max((len(stream.arrivals) - 1 if stream.tokens is None else stream.tokens) - 1, 0)


def _fault(start: float, streams: list[Stream], length: int, steps: int) -> str:
    """Why the round says nothing of the server's speed."""
    if any(one.cached_tokens > max(length // 2, 1) for one in streams):
        return "reads new prompts from a cache"
    if not all(one.arrivals for one in streams):
        return "does not stream its replies"
    if 2 * sum(map(_decoded, streams)) < steps * len(streams):
        return "ends its replies too early"
    wait = min(one.arrivals[0] for one in streams) - start
    step = sum(one.arrivals[-1] - one.arrivals[0] for one in streams) / sum(map(_decoded, streams))
    is_held_back = _HELD_BACK * step * len(streams) * max(length, _LEAST_PROMPT) <= wait
    return "sends each reply all at once, as a proxy that buffers does" if is_held_back else ""

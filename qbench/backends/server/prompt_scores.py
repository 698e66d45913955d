"""The three ways in which servers give the log-probabilities of a prompt's own tokens.

Each returns a step for every token but the first, or fewer if the server ignored the request.
"""

from collections.abc import Callable

from qbench.backends.server.connection import reading
from qbench.backends.server.openai import Entry, OpenAiApi, Step, read_steps

Scorer = Callable[[OpenAiApi, list[int], int], list[Step]]  # (api, ids, how many of the likeliest tokens)


def _by_prompt_logprobs(api: OpenAiApi, ids: list[int], top: int) -> list[Step]:
    """vLLM: for each position a table by id, of the likeliest tokens and the one that stands there."""
    answer = api.completion(ids, 1, prompt_logprobs=top)
    with reading():
        tables = (answer["choices"][0].get("prompt_logprobs") or [])[1:]
        entries = [
            {int(id): Entry(int(id), one.get("decoded_token"), float(one["logprob"])) for id, one in table.items()}
            for table in tables
        ]
        return [Step(table[token], list(table.values())) for token, table in zip(ids[1:], entries, strict=True)]


def _by_generate(api: OpenAiApi, ids: list[int], top: int) -> list[Step]:
    """SGLang's own method: each token is [log-probability, id, text]."""
    body = {"input_ids": ids, "sampling_params": {"max_new_tokens": 1, "temperature": 0}, "return_logprob": True}
    body |= {"logprob_start_len": 0, "top_logprobs_num": top, "return_text_in_logprobs": True}
    answer = api.connection.ask(f"{api.connection.root}/generate", body)
    with reading():
        found = answer["meta_info"]
        rows = zip(found["input_token_logprobs"][1:], found["input_top_logprobs"][1:], strict=True)
        return [Step(_triple(*own), [_triple(*one) for one in likeliest]) for own, likeliest in rows]


def _triple(logprob: float, id: int, text: str | None) -> Entry:
    return Entry(int(id), text, float(logprob))


def _by_echo(api: OpenAiApi, ids: list[int], top: int) -> list[Step]:
    """OpenAI's old way: the prompt comes back before the generated token."""
    more = {"return_tokens_as_token_ids": True} if api.takes_additions else {}
    answer = api.completion(ids, 1, echo=True, logprobs=top, **more)
    with reading():
        logprobs = answer["choices"][0]["logprobs"]
        is_echoed = logprobs["token_logprobs"][0] is None and len(logprobs["tokens"]) - len(ids) in (0, 1)
        return read_steps(logprobs)[: len(ids) - 1] if is_echoed else []


SCORERS: dict[str, Scorer] = {"prompt_logprobs": _by_prompt_logprobs, "/generate": _by_generate, "echo": _by_echo}

"""The same requests in Ollama's own API.

Its OpenAI methods put every prompt through the chat template, and cannot turn off its penalty on repeats.
"""

from contextlib import suppress
from typing import Any

from qbench.backends.server.connection import RefusedError, reading
from qbench.backends.server.openai import Answer, OpenAiApi, Prompt, Stream, count, read_steps
from qbench.protocols.inputs import Conversation

_GREEDY = {"temperature": 0, "top_k": 1, "repeat_penalty": 1.0, "presence_penalty": 0, "frequency_penalty": 0}
_ANY_TOKEN = {"temperature": 100, "top_k": 1000, "top_p": 1.0, "min_p": 0.0}


class OllamaApi(OpenAiApi):
    look_ahead = 4  # each request costs it as much as several tokens

    def complete(self, prompt: Prompt, limit: int, *, top: int = 0, seed: int | None = None, **more: Any) -> Answer:
        if not isinstance(prompt, str):
            raise RefusedError("Ollama takes no token ids.")
        body = self._request(limit, prompt, **more, **({} if seed is None else _ANY_TOKEN | {"seed": seed}))
        answer = self._ask("generate", body | ({"logprobs": True, "top_logprobs": top} if top else {}))
        with reading():
            steps, has_ended = read_steps({"content": answer.get("logprobs")}), answer.get("done_reason") == "stop"
            # It leaves out the token that ends a reply, but also any that it cannot send, and does not say which.
            is_aligned = len(steps) + has_ended == answer.get("eval_count")
            return Answer("" + answer["response"], has_ended, _prompt_tokens(answer), steps if is_aligned else ())

    def completion(self, prompt: Prompt, limit: int, **more: Any) -> Any:
        raise RefusedError("Ollama's /completions applies the chat template.")

    def chat(self, conversation: Conversation, limit: int) -> Answer:
        answer = self._ask("chat", self._request(limit, conversation))
        with reading():
            message = answer["message"]
            text = (message.get("thinking") or "") + message["content"]
            is_parsed = bool(message.get("thinking") or message.get("tool_calls"))
            return Answer(text, answer.get("done_reason") == "stop", _prompt_tokens(answer), is_parsed=is_parsed)

    def template_ids(self, conversation: Conversation) -> list[int] | None:
        """It shows the template's text, and has no method that tokenizes."""
        with suppress(RefusedError), reading():
            answer = self._ask("chat", self._request(1, conversation) | {"_debug_render_only": True})
            return [*self.vocabulary.prefix, *self.vocabulary.encode(answer["_debug_info"]["rendered_template"])]
        return None

    def stream(self, prompt: Prompt | Conversation, limit: int, *, is_forced: bool = False) -> Stream:
        method = "chat" if isinstance(prompt, Conversation) else "generate"
        body = self._request(limit, prompt) | {"stream": True}
        events = self.connection.events(f"{self.connection.root}/api/{method}", body)
        with reading():
            return Stream([at for at, _ in events], count(events[-1][1].get("eval_count")))

    def _ask(self, method: str, body: dict[str, Any]) -> Any:
        return self.connection.ask(f"{self.connection.root}/api/{method}", body)

    def _request(self, limit: int, prompt: Prompt | Conversation, **options: Any) -> dict[str, Any]:
        body = {"model": self.model, "stream": False, "options": _GREEDY | {"num_predict": limit} | options}
        if not isinstance(prompt, Conversation):
            return body | {"prompt": prompt, "raw": True}
        turns = [
            turn | {"thinking": turn["reasoning_content"]} if "reasoning_content" in turn else turn
            for turn in prompt.messages
        ]
        body |= {"think": False} if prompt.arguments.get("enable_thinking") is False else {}
        return body | {"messages": turns} | ({"tools": prompt.tools} if prompt.tools else {})


def _prompt_tokens(answer: Any) -> int | None:
    return count(answer.get("prompt_eval_count"))

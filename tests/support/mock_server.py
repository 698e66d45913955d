"""A local server that answers as vLLM's does, over any function that gives logits. It can be made to misbehave.

What it takes from vLLM's source (entrypoints/openai/completion and entrypoints/serve/tokenize) and SGLang's:
- a prompt is text or ids, and a field that it does not know is ignored;
- `prompt_logprobs` gives null for the first token, and then a table by id of the actual token and the top k, each
  with `logprob`, `rank` and `decoded_token`. More than `--max-logprobs` is refused with a 400;
- `echo` with `logprobs` puts the prompt's tokens before the generated ones, the first with nulls;
- minus infinity is written as -9999, and `return_tokens_as_token_ids` writes a token as "token_id:N";
- /tokenize takes `messages`, and is beside /v1; the key is asked only under /v1;
- a stream's usage comes in a last event with no choices;
- SGLang's /generate gives [logprob, id, text] under `meta_info`.
"""

import json
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import numpy as np
from scipy.special import log_softmax


class RefusalError(Exception):
    """Its arguments are a status, a message and any headers."""


@dataclass
class MockServer:
    logits: Any  # ids -> [positions, vocabulary]
    tokenizer: Any
    endings: tuple = ()
    models: tuple = ("tiny",)
    # Which of "prompt_logprobs", "echo", "/generate", "logprobs", "ids", "completions", "/tokenize" and "additions"
    # it lacks. It ignores a field that it lacks, and refuses the rest.
    lacks: tuple = ("/generate",)
    max_logprobs: int = 20
    key: str | None = None
    template: str | None = None
    context: int = 10_000  # it silently drops the start of a longer prompt
    after_sampling: bool = False  # its log-probabilities follow the temperature
    gives_logits: bool = False
    reasoning_end: str | None = None  # it sends a reply up to this text as reasoning
    seconds: tuple = (0, 0)  # before the first token, and for each further one
    buffers: bool = False
    slots: int = 64
    faults: list = field(default_factory=list)  # the RefusalError's arguments for the next requests
    requests: list = field(default_factory=list)  # path, headers, body
    url: str = ""

    def answer(self, path, headers, body):
        self.requests.append((path, headers, body))
        if self.faults:
            raise RefusalError(*self.faults.pop(0))
        if self.key and path.startswith("/v1") and headers.get("Authorization") != f"Bearer {self.key}":
            raise RefusalError(401, f"Incorrect key: {headers.get('Authorization')}")
        if "additions" in self.lacks and {"top_k", "ignore_eos", "prompt_logprobs"} & set(body or ()):
            raise RefusalError(400, "Unrecognized request argument")
        if body and body.get("model", self.models[0]) not in self.models:
            raise RefusalError(404, "The model does not exist.")
        if path == "/v1/models":
            return {"object": "list", "data": [{"id": name, "owned_by": "vllm"} for name in self.models]}
        if path == "/version":
            return {"version": "0.0"}
        if path == "/tokenize" and path not in self.lacks:
            return {"tokens": (ids := self._rendered(body)), "count": len(ids), "max_model_len": self.context}
        if path == "/generate" and path not in self.lacks:
            return self._generate(body)
        if path == "/v1/chat/completions" or (path == "/v1/completions" and "completions" not in self.lacks):
            return self._complete(body, is_chat="chat" in path)
        raise RefusalError(404, "Not Found")

    def _rendered(self, body):
        options = {"chat_template": self.template, "tools": body.get("tools"), **body.get("chat_template_kwargs", {})}
        text = self.tokenizer.apply_chat_template(
            body["messages"], tokenize=False, add_generation_prompt=True, **options
        )
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _rows(self, ids, temperature=1):
        logits = np.asarray(self.logits(ids), np.float32)
        if self.gives_logits:
            return logits
        return log_softmax(logits / max(temperature, 1e-3) if self.after_sampling else logits, axis=1).clip(-9999)

    def _top(self, row, count):
        if count > self.max_logprobs:
            raise RefusalError(400, f"{count} log-probabilities are more than the {self.max_logprobs} allowed")
        return np.argsort(-row, kind="stable")[:count].tolist()

    def _generate(self, body):
        ids, rows = body["input_ids"], self._rows(body["input_ids"])

        def triple(row, token):
            return [float(row[token]), token, self.tokenizer.decode([token])]

        own = [[None, ids[0], None], *map(triple, rows, ids[1:])]
        top = [None, *([triple(row, one) for one in self._top(row, body["top_logprobs_num"])] for row in rows[:-1])]
        return {"text": "", "meta_info": {"input_token_logprobs": own, "input_top_logprobs": top}}

    def _complete(self, body, is_chat):
        prompt = self._rendered(body) if is_chat else body["prompt"]
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt, add_special_tokens=False)
        elif not is_chat and "ids" in self.lacks:
            raise RefusalError(400, "prompt must be a string")
        prompt, written, ended = prompt[-self.context :], [], False
        while len(written) < body["max_tokens"] and not ended:
            written.append(int(np.argmax(self.logits(prompt + written)[-1])))
            ended = written[-1] in self.endings and not body.get("ignore_eos")
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(written)}
        text = self.tokenizer.decode(written, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        choice = {"index": 0, "finish_reason": "stop" if ended else "length"}
        if body.get("stream"):
            piece = {"delta": {"content": "x"}} if is_chat else {"text": "x"}
            return [*[{"choices": [piece]}] * len(written), {"choices": [], "usage": usage}]
        if not is_chat:
            choice |= {"text": text, **self._scores(body, prompt, written)}
        elif self.reasoning_end:
            reasoning, _, content = text.partition(self.reasoning_end)
            choice["message"] = {"role": "assistant", "reasoning": reasoning, "content": content or None}
        else:
            choice["message"] = {"role": "assistant", "content": text}
        return {"choices": [choice], "usage": usage}

    def _scores(self, body, prompt, written):
        asked = {name: body.get(name) for name in ("prompt_logprobs", "logprobs", "echo") if name not in self.lacks}
        if not (asked.get("prompt_logprobs") or asked.get("logprobs")):
            return {"logprobs": None, "prompt_logprobs": None}
        ids = prompt + written
        rows = self._rows(ids, body["temperature"])

        def tables(start, stop, count):
            for row, token in zip(rows[start - 1 : stop - 1], ids[start:stop], strict=True):
                yield {one: float(row[one]) for one in (token, *self._top(row, count))}

        if count := asked.get("prompt_logprobs"):
            found = [
                {
                    str(one): {"logprob": logprob, "rank": 1 + int((row > row[one]).sum())}
                    | {"decoded_token": self.tokenizer.decode([one])}
                    for one, logprob in table.items()
                }
                for row, table in zip(rows, tables(1, len(prompt), count), strict=False)
            ]
            return {"logprobs": None, "prompt_logprobs": [None, *found]}

        def name(token):
            is_id = body.get("return_tokens_as_token_ids") and "ids" not in self.lacks
            return f"token_id:{token}" if is_id else self.tokenizer.decode([token])

        start, nulls = (1, [None]) if asked.get("echo") else (len(prompt), [])
        found = list(tables(start, len(ids), asked["logprobs"]))
        columns = {
            "tokens": list(map(name, ids[start - len(nulls) :])),
            "token_logprobs": nulls + [table[token] for table, token in zip(found, ids[start:], strict=True)],
            "top_logprobs": nulls + [{name(one): logprob for one, logprob in table.items()} for table in found],
        }
        return {"logprobs": columns}


@contextmanager
def serving(mock):
    slots = threading.Semaphore(mock.slots)

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self, body=None):
            status, headers = 200, {}
            try:
                answer = mock.answer(self.path, dict(self.headers), body)
            except RefusalError as refusal:
                status, message, headers = (*refusal.args, {})[:3]
                answer = {"error": {"message": message, "code": status}}
            is_stream = isinstance(answer, list)
            events = [f"data: {json.dumps(one)}\n\n" for one in answer] if is_stream else [json.dumps(answer)]
            events += ["data: [DONE]\n\n"] * is_stream
            with slots, suppress(OSError):
                self.send_response(status)
                for name, value in (headers | {"Content-Length": sum(map(len, events))}).items():
                    self.send_header(name, str(value))
                self.end_headers()
                first, step = mock.seconds if is_stream else (0, 0)
                start, last = time.perf_counter(), max(len(events) - 3, 0)
                for number, event in enumerate(["".join(events)] if mock.buffers else events):
                    due = start + first + step * (last if mock.buffers else min(number, last))
                    threading.Event().wait(due - time.perf_counter())
                    self.wfile.write(event.encode())

        def do_POST(self):
            self.do_GET(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        mock.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield mock
        finally:
            server.shutdown()


def served_table(url, name="served", **keys):
    return "\n".join([f"[scheme.{name}]", *(f"{key} = '{value}'" for key, value in ({"url": url} | keys).items()), ""])


def plain_kl_topk(expected, actual, count):
    """For each row of two arrays of logits, by the definition."""
    found = []
    for p, q in zip(*(np.exp(log_softmax(np.float64(one), axis=1)) for one in (expected, actual)), strict=True):
        top, rest = np.split(np.argsort(-q), [count])
        p, q = (np.append(one[top], one[rest].sum()) for one in (p, q))
        found.append(np.sum(p * np.log(p / q)))
    return np.array(found)

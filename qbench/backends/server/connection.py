"""HTTP requests to one server, with time-outs and bounded retries. No error holds the key or the address."""

import ipaddress
import json
import math
import os
import time
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote, urlsplit

import httpx2

from qbench_kernels.errors import QbenchError
from qbench_quantizers.planning.endpoint import Endpoint

TIMEOUT_VARIABLE = "QBENCH_SERVER_TIMEOUT"
BACK_OFF = (0.25, 1.0, 2.0, 4.0)  # the seconds before each retry, where the server names none

_USUAL_TIMEOUT, _CONNECT_SECONDS, _LONGEST_WAIT = 600.0, 10.0, 60.0
_PASSING = (408, 429, 500, 502, 503, 504, 529)  # statuses that may be gone a moment later
_MOST_BYTES = 1 << 29
_QUOTED = 200  # characters of a server's own message
_SECRET_RUN, _TEXT_RUN = 8, 16  # so many characters in a row of the key, or of what was sent, are hidden
_GARBLED = ("Failed to parse input", "produced output that does not match")  # llama-server, of a model's output


class ServerError(QbenchError):
    """A request failed."""


class RefusedError(ServerError):
    """The server is up, and does not serve this request."""


class DeniedError(RefusedError):
    """It wants another key, or another address."""


class GarbledError(RefusedError):
    """The server cannot send what its model wrote, as when that is not UTF-8."""


class Connection:
    """Threads may share it."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.base, self._variable = endpoint.url, endpoint.api_key_env
        self.root = self.base.removesuffix("/v1")  # where a server's own methods are
        self.retries = 0  # so far
        self._key, self._seconds, parts = _read_key(self._variable), _timeout(), urlsplit(self.base)
        is_local = _is_loopback(parts.hostname or "")
        self.exposes_key = bool(self._key) and parts.scheme == "http" and not is_local
        self._client = httpx2.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx2.Timeout(self._seconds, connect=min(_CONNECT_SECONDS, self._seconds)),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None),
            follow_redirects=False,
            trust_env=not is_local or parts.scheme == "https",  # a proxy cannot reach this machine's own ports
        )

    def ask(self, url: str, body: dict[str, Any] | None = None) -> Any:
        """The JSON that answers a POST of `body`, or with none a GET."""
        for attempt in range(len(BACK_OFF) + 1):
            with self._attempt(attempt), self._open(url, body) as response:
                return self._parsed(b"".join(self._chunks(response)))
        raise AssertionError("the last attempt raises")

    def offer(self, url: str, body: dict[str, Any] | None = None) -> Any:
        """As `ask`, of a method that the server may lack: None then."""
        with suppress(RefusedError):
            return self.ask(url, body)
        return None

    def events(self, url: str, body: dict[str, Any]) -> list[tuple[float, Any]]:
        """Each event of a streamed answer, or each line of JSON, with the `perf_counter` at which it came."""
        for attempt in range(len(BACK_OFF) + 1):
            with self._attempt(attempt), self._open(url, body) as response:
                arrivals = [(time.perf_counter(), chunk) for chunk in self._chunks(response)]
                return [(at, self._parsed(line)) for at, line in _data_lines(arrivals)]
        raise AssertionError("the last attempt raises")

    def hide(self, text: str) -> str:
        """A server's message without the key, or any long part of it."""
        forms = {self._key, quote(self._key, safe=""), b64encode(self._key.encode()).decode()} - {""}
        return _masked(text, {form: min(_SECRET_RUN, len(form)) for form in forms})

    def hide_in_reply(self, text: str) -> str:
        """A reply is scored, so a key that could be a word of it, as dummy keys are, must stay."""
        could_be_written = len(self._key) < _SECRET_RUN or self._key.isalpha()
        return text if could_be_written else text.replace(self._key, "***")

    def close(self) -> None:
        self._client.close()

    @contextmanager
    def _open(self, url: str, body: dict[str, Any] | None) -> Iterator[httpx2.Response]:
        content = None if body is None else json.dumps(body).encode()
        method, headers = ("GET", {}) if body is None else ("POST", {"Content-Type": "application/json"})
        with self._client.stream(method, url, content=content, headers=headers) as response:
            if not response.is_success:
                raise self._failure(response, body or {})
            yield response

    @contextmanager
    def _attempt(self, number: int) -> Iterator[None]:
        """Waits and returns if the request is to be sent again. httpx's own errors are dropped: they hold the key."""
        wait: float | None = None
        try:
            yield
            return
        except _PassingError as passing:
            error, wait = passing.error, passing.wait
        except httpx2.TimeoutException:
            raise ServerError(
                f"the server did not answer within {self._seconds:g} s. Check it, or raise {TIMEOUT_VARIABLE}."
            ) from None
        except httpx2.ConnectError as failure:
            cause = "its certificate is not trusted" if "CERTIFICATE" in str(failure) else "nothing answers there"
            error = ServerError(f"the server cannot be reached: {cause}. Check `url`, and that the server is running.")
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as failure:
            error = ServerError(f"the connection to the server failed ({type(failure).__name__}). Check it, and `url`.")
        if number == len(BACK_OFF) or (wait or 0) > _LONGEST_WAIT:
            raise error from None
        self.retries += 1
        time.sleep(BACK_OFF[number] if wait is None else wait)

    def _chunks(self, response: httpx2.Response) -> Iterator[bytes]:
        """httpx's time-out is for one read, so a server that trickles would never meet it."""
        deadline, size = time.monotonic() + self._seconds, 0
        for chunk in response.iter_bytes():
            if time.monotonic() > deadline:
                raise httpx2.ReadTimeout("")
            if (size := size + len(chunk)) > _MOST_BYTES:
                raise ServerError(f"the server's answer is over {_MOST_BYTES >> 20} MiB. Lower the `context`.")
            yield chunk

    def _failure(self, response: httpx2.Response, body: dict[str, Any]) -> Exception:
        status = response.status_code
        if 300 <= status < 400:
            return DeniedError(f"the server redirects (HTTP {status}), which is not followed. Put its target in `url`.")
        if status in (401, 403):  # their messages often show a part of the key
            remedy = f"Check the key in {self._variable}" if self._key else "Name its key's variable in `api_key_env`"
            return DeniedError(f"the server denies access (HTTP {status}). {remedy}.")
        said = b"".join(self._chunks(response)).decode(errors="replace")
        with suppress(ValueError, RecursionError):
            said = _message(json.loads(said))
        sent = repr([body.get(key) for key in ("prompt", "messages", "content", "tools")])
        said = _masked(self.hide(said[: 10 * _QUOTED]), {sent: _TEXT_RUN})  # results hold none of the user's text
        error = self._error(said, f"HTTP {status}", is_refusal=status == 500 or status not in _PASSING)
        if status not in _PASSING or isinstance(error, GarbledError):
            return error
        return _PassingError(error, _retry_after(response.headers.get("Retry-After")))

    def _error(self, said: str, status: str, *, is_refusal: bool) -> ServerError:
        if any(words in said[:_QUOTED] for words in _GARBLED):  # the rest of it quotes the reply
            return GarbledError("the server cannot parse what its model wrote.")
        shown = " ".join(self.hide(said[: 10 * _QUOTED]).split())[:_QUOTED].encode(errors="replace").decode()
        return (RefusedError if is_refusal else ServerError)(f"the server answered {status}: {shown.rstrip('.')}.")

    def _parsed(self, content: bytes) -> Any:
        try:
            answer = json.loads(content.decode(errors="replace"))
        except (ValueError, RecursionError):
            raise RefusedError("the server's answer is not JSON. Check `url`, which usually ends in /v1.") from None
        if isinstance(answer, dict) and answer.get("error"):
            raise self._error(_message(answer), "an error", is_refusal=True)
        return answer


class _PassingError(Exception):
    def __init__(self, error: ServerError, wait: float | None) -> None:
        self.error, self.wait = error, wait


@contextmanager
def reading() -> Iterator[None]:
    """Reports an answer that lacks a field, or has one of another type, without quoting it."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        raise RefusedError("the server's answer is not in the form of OpenAI's API. Check `url`.") from None


def _masked(text: str, widths: dict[str, int]) -> str:
    """The text with a star for each character of a run that a source has too. `widths` is each one's shortest run."""
    hidden = [False] * len(text)
    for source, width in widths.items():
        for start in (start for start in range(len(text) - width + 1) if text[start : start + width] in source):
            hidden[start : start + width] = [True] * width
    return "".join("*" if is_hidden else char for char, is_hidden in zip(text, hidden, strict=True))


def _data_lines(arrivals: list[tuple[float, bytes]]) -> Iterator[tuple[float, bytes]]:
    rest = b""
    for at, chunk in [*arrivals, *((at, b"\n") for at, _ in arrivals[-1:])]:
        *lines, rest = (rest + chunk).split(b"\n")
        found = (line.removeprefix(b"data:").strip() for line in lines)
        yield from ((at, line) for line in found if line.startswith(b"{"))


def _message(answer: Any) -> str:
    for key in ("error", "message", "detail"):
        answer = answer[key] if isinstance(answer, dict) and answer.get(key) else answer
    return answer if isinstance(answer, str) else json.dumps(answer)


def _retry_after(header: str | None) -> float | None:
    """Seconds or a date."""
    with suppress(TypeError, ValueError):
        return max(seconds, 0.0) if math.isfinite(seconds := float(header or "")) else None
    with suppress(TypeError, ValueError, OverflowError):
        return max(parsedate_to_datetime(header or "").timestamp() - time.time(), 0.0)
    return None


def _read_key(variable: str | None) -> str:
    key = os.environ.get(variable, "").strip() if variable else ""
    if variable and not key:
        raise QbenchError(f"api_key_env: the variable {variable} is not set, or is empty. Set it to the server's key.")
    if not (key.isascii() and key.isprintable()):
        raise QbenchError(f"api_key_env: {variable} holds a line break or a letter that no key has. Set it again.")
    return key


def _timeout() -> float:
    with suppress(ValueError):
        if 0 < (seconds := float(os.environ.get(TIMEOUT_VARIABLE) or _USUAL_TIMEOUT)) < 1e6:
            return seconds
    raise QbenchError(f"{TIMEOUT_VARIABLE}: expected a number of seconds, such as {_USUAL_TIMEOUT:g}.")


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"

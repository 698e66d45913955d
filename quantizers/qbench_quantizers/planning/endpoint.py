"""A scheme that is a running server. No error here quotes the URL or the key's variable, which may hold a secret."""

import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any
from urllib.parse import urlsplit

from qbench_quantizers.common.errors import QbenchError, did_you_mean
from qbench_quantizers.planning.third_party import parse_text

SERVER = "server"  # the runtime of such a scheme
ENDPOINT_KEYS = ("url", "served_model", "api_key_env")
EXAMPLE_URL = "http://127.0.0.1:8080/v1"

_METHODS = re.compile(r"(/chat/completions|/completions|/models)?/*$")  # which people paste along with the base
_KEY_REMEDY = 'Put the key in an environment variable, and name that, as in api_key_env = "MY_API_KEY".'


@dataclass(frozen=True)
class Endpoint:
    """Where an OpenAI-compatible server is."""

    url: str  # the base, to which "/completions" is added
    served_model: str | None = None  # None: the only one that it lists
    api_key_env: str | None = None  # the name of the environment variable that holds its key

    def to_dict(self) -> dict[str, str]:
        return {key: value for key, value in asdict(self).items() if value}


def is_url(text: str) -> bool:
    return re.match(r"\s*https?://", text, re.IGNORECASE) is not None


def parse_endpoint(spec: Mapping[str, Any]) -> Endpoint | None:
    """Reads a table that has any of ENDPOINT_KEYS. None for any other."""
    if spec.keys().isdisjoint(ENDPOINT_KEYS):
        return None
    for key in spec:
        if key in ("api_key", "key", "token"):
            raise QbenchError(f"{key}: a suite is copied into its results, so it holds no key. {_KEY_REMEDY}")
        if key not in ENDPOINT_KEYS and (key, spec[key]) != ("runtime", SERVER):
            raise QbenchError(
                f"{key}: a server runs its model as it is, and takes only {', '.join(ENDPOINT_KEYS)}."
                f"{did_you_mean(str(key), ENDPOINT_KEYS)} Remove {key}."
            )
    if "url" not in spec:
        raise QbenchError(f'url: this key is missing. Add the server\'s address, as in url = "{EXAMPLE_URL}".')
    model = parse_text(spec["served_model"], "served_model", "a model's name") if "served_model" in spec else None
    return Endpoint(parse_url(spec["url"]), model, _variable(spec["api_key_env"]) if "api_key_env" in spec else None)


def parse_url(value: object) -> str:
    """The base of an OpenAI-compatible API. An address with no path gets the usual one, /v1."""
    text = value.strip() if isinstance(value, str) else ""
    if re.search(r"[@?#]", text):
        raise QbenchError(
            f'url: it has a password or a query ("@", "?" or "#"), which results would show. {_KEY_REMEDY}'
        )
    try:
        parts = urlsplit(text)
        is_whole = is_url(text) and parts.hostname and parts.port != 0 and text.isprintable() and " " not in text
    except ValueError:
        is_whole = False
    if not is_whole:
        raise QbenchError(f'url: expected an address that starts with http:// or https://, such as "{EXAMPLE_URL}".')
    return f"{parts.scheme}://{parts.netloc}{_METHODS.sub('', parts.path) or '/v1'}"


def _variable(value: object) -> str:
    """Many keys would pass for a variable's name, but hardly any for one in capitals."""
    if not isinstance(value, str) or not (re.fullmatch(r"[A-Z_][A-Z0-9_]*", value) or value in os.environ):
        raise QbenchError(f"api_key_env: expected the name of an environment variable, not the key. {_KEY_REMEDY}")
    return value

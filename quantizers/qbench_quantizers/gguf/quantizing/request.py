"""What a user asks of a quantization, and the texts in which llama-quantize's options say it."""

import re
import struct
import warnings
from dataclasses import dataclass, field
from typing import Any

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.formats.ggml import EFFORTS
from qbench_quantizers.gguf.container.file_types import parse_tensor_type
from qbench_quantizers.gguf.container.values import Value
from qbench_quantizers.planning.matching import Expression
from qbench_quantizers.planning.mixes import Overrides

# llama-quantize's patterns are C++'s, which differ from Python's in little but these.
_POSIX_CLASSES = {"digit": "0-9", "alpha": "a-zA-Z", "alnum": "a-zA-Z0-9", "lower": "a-z", "upper": "A-Z"}
_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]*)?|\.[0-9]+)\s*(?:([kmgt])(i?b?)|b)?")
_MIN_MEMORY = 10**6
_READERS: dict[str, Any] = {"int": int, "float": float, "bool": {"true": True, "false": False}.__getitem__, "str": str}


@dataclass(frozen=True)
class Request:
    """The options of one quantization."""

    mix: str  # a key of FILE_TYPES, or COPY
    overrides: Overrides = field(default_factory=Overrides)
    imatrix: str | None = None  # the path as it was typed, which is how the output records it
    include_weights: tuple[str, ...] = ()
    exclude_weights: tuple[str, ...] = ()
    metadata: tuple[tuple[str, bool | int | float | str], ...] = ()
    prune_layers: frozenset[int] = frozenset()
    keep_split: bool = False
    allow_requantize: bool = False
    effort: str | None = None
    expects_imatrix: bool = False  # for a plan alone: it chooses the types that it would with one


def parse_pattern(text: str) -> tuple[Expression, str]:
    """Parse `--tensor-type`'s REGEX=TYPE. The whole pattern is put in lower case, as llama-quantize does."""
    pattern, _, type = text.rpartition("=")
    if not pattern or not type:
        raise QbenchError(f'"{text}" is not a pattern and a type. Write it as in attn_v=q8_0.')
    if re.search(r"(?<![?<])=", pattern):  # no name holds one, but a look-ahead or look-behind does
        raise QbenchError(
            f'"{text}" holds more than one "=". Give each pattern its own --tensor-type, or its own line in a file.'
        )
    source = re.sub(r"\[:(\w+):\]", lambda found: _POSIX_CLASSES.get(found[1], found[0]), pattern.lower())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # "[[" that is left would quietly mean something else
            compiled = Expression(source)
    except (re.error, Warning, OverflowError, RecursionError) as error:
        raise QbenchError(f'"{pattern}" is not a regular expression: {error}. Write ".*" for any text.') from None
    return compiled, parse_tensor_type(type)


def parse_metadata(text: str) -> tuple[str, bool | int | float | str]:
    """Parse `--override-kv`'s KEY=TYPE:VALUE."""
    key, _, rest = text.partition("=")
    type, colon, written = rest.partition(":")
    if not key or not colon or type not in _READERS:
        raise QbenchError(f'"{text}" is not KEY=TYPE:VALUE with a type of int, float, bool or str. Write it so.')
    try:
        value = _READERS[type](written)
        stored_value(value)
    except (KeyError, ValueError, OverflowError, struct.error):
        expected = {"bool": "true or false", "int": "a whole number below 2^32", "float": "a number that fits float32"}
        raise QbenchError(f'{key} is given "{written}". Give {expected[type]}.') from None
    return key, value


def stored_value(value: bool | int | float | str) -> Value:
    """Encode an override as llama-quantize does, which stores every integer as a uint32 and so drops its sign."""
    return Value.of(abs(value) if type(value) is int else value)


def parse_layers(text: str) -> frozenset[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(re.fullmatch("[0-9]{1,9}", part) for part in parts):
        raise QbenchError(f'"{text}" is not a list of layers. Give their numbers, as in 20,21,22.')
    return frozenset(map(int, parts))


def parse_effort(text: str) -> str:
    if (effort := text.strip().lower()) not in EFFORTS:
        raise QbenchError(f'unknown effort "{text}". Use {" or ".join(EFFORTS)}.')
    return effort


def parse_size(text: str, least: int = _MIN_MEMORY) -> int:
    """Parse a number of bytes. As for `dd`, 4G and 4GiB are powers of 1024, and 4GB is a power of 1000."""
    found = _SIZE.fullmatch(text.strip().lower())
    if not found:
        raise QbenchError(f'"{text}" is not a size. Write it as in 4G, 4GB or 512MiB.')
    number, prefix, suffix = found.groups()
    size = int(float(number) * (1000 if suffix == "b" else 1024) ** (" kmgt".index(prefix or " ")))
    if size < least:
        raise QbenchError(f'"{text}" is {size:,} bytes, and the least is {least:,}. Give a unit, as in 4G or 512M.')
    return size

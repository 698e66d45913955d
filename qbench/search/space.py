"""What a search works with: the formats, the tensors, the budget, and the texts to learn from and to be judged on."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, Context, Decimal
from pathlib import Path
from typing import Any, NamedTuple

from qbench.data.conversations import Corpus
from qbench.data.held_out import CalibrationText, ScoredText, hold_out
from qbench.report.text import size as size_text
from qbench.search.allocation import Option
from qbench.standalone.request import read_option, text_file
from qbench.stats.intervals import MIN_UNITS
from qbench.store.suite_schema import BUILTIN_TEXT
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.common.options import require_choice
from qbench_quantizers.formats import format_names, get_format, needs_importance
from qbench_quantizers.formats.base import COMPRESSED_TENSORS, GGUF, ONNX
from qbench_quantizers.formats.ggml import GGML_FORMATS, HIGH, SPECIAL_TYPES, with_effort
from qbench_quantizers.gguf.quantizing.file_plan import POOR_WITHOUT_IMPORTANCE
from qbench_quantizers.gguf.quantizing.request import parse_effort, parse_size
from qbench_quantizers.planning.methods import IMATRIX, parse_method, steps_of
from qbench_quantizers.planning.roles import split_at_layer
from qbench_quantizers.planning.scheme import KEEP, is_mix

TARGETS = (GGUF, COMPRESSED_TENSORS, ONNX)
GRADIENT_TOKENS = 4096  # the most whose gradients price a method
FIXED_MIXES = ("q2_k", "q3_k_m", "iq4_xs", "q4_k_m", "q5_k_m", "q6_k", "q8_0")

_GGUF_TYPES = (*(name for name in GGML_FORMATS if name not in SPECIAL_TYPES), "f16")
# GGML has nothing at these sizes for a row that is not whole blocks of 256.
_INTEGERS = ("int2", "int3", "int6", "int7", "int8")
# Those that compressed-tensors can hold. Each layer is offered the ones that vLLM runs in it.
_VLLM_FORMATS = (
    *(f"int{bits}:group={size}" for bits in (2, 3, 4, 5, 6) for size in (32, 64, 128)),
    *(f"int{bits}:symmetric=true,group={size}" for bits in (3, 4, 5, 6) for size in (32, 64, 128)),
    *("int8", "int8:group=32", "fp8", KEEP),
)
_CHECKED_RUNS, _CORRECTED_RUNS = 2, 4
_SEARCHED_SHARE = 2 / 3
_CHARACTERS_IN_A_TOKEN = 16  # far more than any tokenizer's mean


class Candidate(NamedTuple):
    """A tensor whose format is to be chosen."""

    name: str
    role: str
    numel: int
    has_importance: bool  # whether calibration measures one for it
    file_names: list[str]  # in a GGUF file, which has the experts' gate and up projection apart
    sizes: dict[str, int]  # by format
    steered: list[str]  # the formats in which the method has a say in its codes
    group: str = ""  # tensors with the same one must have the same format


@dataclass(frozen=True)
class Settings:
    formats: tuple[str, ...]
    listed: tuple[str, ...]  # those that the user named one by one
    needs_gguf: bool
    method: str | None
    effort: str | None
    target: str | None = None  # the kind of export that the result must suit

    @property
    def fits_gguf(self) -> bool:
        return all(map(_is_gguf_type, self.formats))

    @property
    def is_slow(self) -> bool:
        """Whether the method calibrates anew for each scheme. If not, llama-quantize can do the same."""
        return self.method not in (None, IMATRIX)

    @property
    def usual_runs(self) -> int:
        """Without such a method, the estimates come from the very errors that the weights will have."""
        return _CORRECTED_RUNS if self.is_slow else _CHECKED_RUNS


class Reference(NamedTuple):
    """A stock scheme: one of llama-quantize's mixes, or one format for all."""

    scheme: dict[str, Any]
    nbytes: int
    formats: dict[str, str]  # of the tensors that are searched
    is_shown: bool = True  # whether a report measures it


class Choice(NamedTuple):
    """A format for each tensor."""

    formats: dict[str, str]
    scheme: dict[str, Any]  # as a suite's table
    nbytes: int  # of all the weights
    estimate: float  # of its KL

    @property
    def packs(self) -> bool:
        return any(format != KEEP for format in self.formats.values())


@dataclass(frozen=True)
class Space:
    tensors: list[Candidate]
    other_bytes: int  # of all that stays float
    parameters: int
    is_gguf: bool
    references: dict[str, Reference]
    notices: list[str]
    keys: dict[str, Any] = field(default_factory=dict)  # that every scheme has too, such as a runtime

    @property
    def smallest(self) -> int:
        return self.other_bytes + sum(map(min, self._group_sizes()))

    @property
    def largest(self) -> int:
        return self.other_bytes + sum(map(max, self._group_sizes()))

    def nearest_mix(self, formats: Mapping[str, str]) -> str:
        """Returns the llama.cpp mix closest in size. It only labels the GGUF file: the recipe sets each format."""
        nbytes = self.other_bytes + sum(one.sizes.get(formats[one.name], 0) for one in self.tensors)
        sizes = {name: one.nbytes for name, one in self.references.items() if name in FIXED_MIXES}
        return min(sizes, key=lambda name: abs(sizes[name] - nbytes), default="q8_0")

    def scheme(self, formats: Mapping[str, str], settings: Settings) -> dict[str, Any]:
        """Returns the scheme's table. A method or an effort with nothing to act on would be refused, so is left out."""
        keys = {
            "mix": self.nearest_mix(formats) if self.is_gguf else None,
            "method": settings.method if any(formats[one.name] in one.steered for one in self.tensors) else None,
            "effort": any(with_effort(name, settings.effort) != name for name in formats.values()) and settings.effort,
            "rules": [{"match": match, "weights": name} for match, name in _patterns(formats)],
        }
        return self.keys | {key: value for key, value in keys.items() if value}

    def _group_sizes(self) -> Iterator[list[int]]:
        """Yields the sizes that each set of tensors with one format can have."""
        groups = defaultdict(list)
        for tensor in self.tensors:
            groups[tensor.group or tensor.name].append(tensor.sizes)
        for own in groups.values():
            yield [sum(one[name] for one in own) for name in own[0] if all(name in one for one in own)]


class Costs(NamedTuple):
    options: dict[str, list[Option]]  # by tensor, each format's size and the KL that it alone would cause
    source_type: str  # the GGUF type that holds the checkpoint exactly
    notices: list[str]
    rarely_reached: tuple[str, ...] = ()  # tensors with an expert that too few tokens reached to price it


def _patterns(formats: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yields a pattern and a format for each kind of weight and format, with its layers in braces."""
    layers: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for name, format in formats.items():
        split = split_at_layer(name)
        if not re.fullmatch(r"[\w.]+", name):
            yield f"re:{re.escape(name)}", format
        elif split is None or name != "{}.{}.{}".format(*split):
            yield name, format
        else:
            layers[split[0], split[2], format].append(str(split[1]))
    for (stack, rest, format), own in sorted(layers.items()):
        yield f"{stack}.{own[0] if len(own) == 1 else '{' + ','.join(own) + '}'}.{rest}", format


def parse_settings(formats: str | None, method: str | None, effort: str | None, target: str | None = None) -> Settings:
    """Reads --formats, --method, --effort and --to."""
    with at("--method"):
        method = None if method is None else parse_method(method)
    with at("--effort"):
        effort = HIGH if effort is not None and parse_effort(effort) == HIGH else None
    if target is not None:
        require_choice("--to", "target", target := target.strip().lower(), TARGETS)
    if formats is None:
        usual = {GGUF: _GGUF_TYPES, COMPRESSED_TENSORS: _VLLM_FORMATS}.get(str(target), (*_GGUF_TYPES, *_INTEGERS))
        names = tuple(dict.fromkeys(name if name == KEEP else get_format(name).name for name in usual))
        return Settings(names, (), target == GGUF, method, effort, target)
    # A comma starts a format, unless an option follows it: int4:group=64,symmetric=true,int8.
    words = [word.strip() for word in re.split(r",(?![^,:]*=)", formats.lower()) if word.strip()]
    with at("--formats"):
        listed = tuple(dict.fromkeys(_format_name(word, method) for word in words if word != GGUF))
        if not set(words) - {KEEP}:
            raise QbenchError(f'it names no format. Give "{GGUF}", or a list such as int4,int8,keep.')
        every = tuple(dict.fromkeys((*(_GGUF_TYPES if GGUF in words else ()), *listed)))
        if target == GGUF and (other := next((name for name in every if not _is_gguf_type(name)), None)):
            raise QbenchError(f'"{other}" is not one of GGML\'s types. Leave it out, or leave out --to {GGUF}.')
    return Settings(every, listed, not listed or target == GGUF, method, effort, target)


def _is_gguf_type(name: str) -> bool:
    return name in (*GGML_FORMATS, "f16", "bf16")


def _format_name(word: str, method: str | None) -> str:
    if is_mix(word) and word.partition(":")[0] not in format_names():
        raise QbenchError(f'"{word}" is a mix. Name its formats, or "{GGUF}" for all.')
    if word == KEEP:
        return word
    name = get_format(word).name
    if f"effort={HIGH}" in name:
        raise QbenchError(f"write {name.partition(':')[0]}, and add --effort {HIGH}.")
    if not weighs_columns(method) and (needs_importance(get_format(name)) or name in POOR_WITHOUT_IMPORTANCE):
        raise QbenchError(f"{name} needs an importance matrix. Add --method {IMATRIX}.")
    return name


def weighs_columns(method: str | None) -> bool:
    """Whether the method can give a format the importance of each column."""
    return steps_of(method).imatrix is not None or steps_of(method).rounds_with_data


@dataclass(frozen=True)
class Budget:
    """The limit that a search must stay within: exactly one of these three."""

    bits: float | None = None
    size: int | None = None
    max_kl: float | None = None
    overhead: int = 0  # the bytes of `size` that are no weights, such as a file's header

    def __str__(self) -> str:
        if self.size is not None:
            return f"--size {self.size}"
        return f"--max-kl {self.max_kl}" if self.bits is None else f"--bits {self.bits}"

    def nbytes(self, parameters: int) -> int | None:
        """Returns the most bytes of weights, or None for a limit on KL."""
        if self.size is not None:
            return self.size - self.overhead
        return None if self.bits is None else int(Decimal(str(self.bits)) * parameters / 8)

    def check_windows(self, count: int) -> None:
        if self.max_kl is not None and count < MIN_UNITS:
            raise QbenchError(
                f"--max-kl is held to an interval, which takes {MIN_UNITS} windows of each text, not {count}. "
                "Give more tokens, or lower --context."
            )

    def check_reachable(self, smallest: int, parameters: int) -> None:
        if (nbytes := self.nbytes(parameters)) is None or smallest <= nbytes:
            return
        bits = rounded_up(Decimal(8 * smallest) / parameters)
        smallest += self.overhead * (self.bits is None)
        nearest = f"--size {rounded_up(Decimal(smallest) / (1 << 20))}MiB" if self.bits is None else f"--bits {bits}"
        raise QbenchError(
            f"{self} cannot be met: the smallest mix of these formats takes {smallest:,} bytes ({size_text(smallest)}, "
            f"{bits} bits per weight). The nearest budget that can is {nearest}, or add smaller --formats."
        )


def rounded_up(value: Decimal | float) -> str:
    return f"{Context(prec=4, rounding=ROUND_CEILING).plus(Decimal(value)).normalize():f}"


def parse_budget(bits: float | None, size: str | None, max_kl: float | None) -> Budget:
    if sum(one is not None for one in (bits, size, max_kl)) != 1:
        raise QbenchError("give exactly one budget: --bits 4.5, --size 80MiB or --max-kl 0.02.")
    for option, value, example in (("--bits", bits, 4.5), ("--max-kl", max_kl, 0.02)):
        if value is not None and not 0 < value < math.inf:
            raise QbenchError(f"{option} is {value}. Give a number above 0, such as {example}.")
    with at("--size"):
        return Budget(bits, None if size is None else parse_size(size, least=1000), max_kl)


class Lengths(NamedTuple):
    """In tokens."""

    searched: int
    held_out: int
    context: int
    windows: int  # of the text that has fewer


class Tuning(NamedTuple):
    """The texts of the runs that check a recipe before it meets the held-out text."""

    calibration: Corpus
    scored: Corpus  # searched text too. If there is enough, it is what follows the tokens that calibrate the recipe
    tokens: int  # that are scored
    fingerprint: str  # of the windows that calibrate the recipe
    spares: list[Corpus]  # further parts of the held-out text, which nothing has been measured on


@dataclass(frozen=True)
class Texts:
    whole: Corpus  # the text that the search reads from its start
    searched: Corpus  # the part of it that is not held out
    held_out: Corpus
    file: Path | None  # that holds `whole`. None: it is built in
    held_out_file: Path | None = None
    is_split: bool = False  # whether the held-out text is only a part of a text, and so needs a file of its own
    has_replies: bool = False  # whether the model answered prompts in `whole`, which then needs a file of its own too

    def calibration(self, lengths: Lengths) -> CalibrationText:
        """Returns the calibration text as a run of the recipe will have it."""
        return hold_out(self.whole, ScoredText(self.held_out, lengths.held_out, lengths.context), {})


def read_texts(text: str | None, held_out: str | None, tokens: int, held_out_tokens: int) -> Texts:
    """Reads --text and --held-out. By default they are the two parts of one built-in text."""
    file = text_file(text) if text is not None else None
    reach = 3 * max(tokens, held_out_tokens)
    whole = read_option("--text", BUILTIN_TEXT if text is None else text, reach, calibration=True)
    if file is not None and held_out is None:
        return _split(whole, file, held_out_tokens)
    held_out = (text or BUILTIN_TEXT) if held_out is None else held_out
    texts = Texts(whole, whole, read_option("--held-out", held_out, held_out_tokens), file, text_file(held_out))
    if texts.held_out_file is not None and texts.held_out == whole:
        raise QbenchError("--held-out: it is the searched text. Name another, or leave it out to split --text.")
    return texts


def _split(text: Corpus, file: Path, held_out_tokens: int) -> Texts:
    """Holds out the last third of a text, from the next start of a line, or else of a word."""
    start = int(len(text) * _SEARCHED_SHARE)
    if not isinstance(text, str):
        if not start:
            raise QbenchError(f"--text: {file} is too short to hold a part out. Use a longer text.")
        return Texts(text, text[:start], text[: start - 1 : -1], file, None, True)  # in the order that fidelity reads
    near = text[start : start + len(text) // 20]
    found = re.search(r"\n+", near) or re.search(r"\s+", near)
    cut = start + (found.end() if found else 0)
    if not text[:cut].strip() or not text[cut:].strip():
        raise QbenchError(f"--text: {file} is too short to hold a part out. Use a longer text.")
    return Texts(text, text[:cut], text[cut : cut + _CHARACTERS_IN_A_TOKEN * held_out_tokens], file, None, True)
